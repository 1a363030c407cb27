"""One model from the copies of several server groups."""

from collections.abc import Sequence

import numpy as np

from singax.distributed.parameter_server.messages import HostArrays

SYNCED = ("params", "state", "average")
"""The fields that Hogwild averages. Each server keeps its updater's state to itself."""


def merged(copies: Sequence[HostArrays], updates: Sequence[int]) -> dict[str, np.ndarray]:
    """The mean of the copies, weighted by the updates that each has made since the last averaging.

    A copy whose workers are slow or lost therefore does not pull the others back.
    """
    shares = (
        np.divide(updates, sum(updates)) if any(updates) else np.full(len(copies), 1 / len(copies))
    )
    busiest = int(shares.argmax())

    def merge(name: str) -> np.ndarray:
        field, arrays = name.partition("/")[0], [copy[name] for copy in copies]
        base = arrays[busiest]
        if field == "window":
            return np.sum(arrays, axis=0)
        if field == "diverged_at":
            return min(filter(None, arrays), default=base)
        if field not in (*SYNCED, "updater") or base.dtype.kind != "f":
            return base
        # As differences, so that what is the same in every copy stays the same to the bit.
        others = [(float(s), a) for s, a in zip(shares, arrays, strict=True) if s and a is not base]
        return np.asarray(sum((share * (array - base) for share, array in others), base))

    with np.errstate(invalid="ignore", over="ignore"):  # the loop reports a divergence
        return {name: merge(name) for name in copies[0]}


def portion(arrays: HostArrays, server: int) -> HostArrays:
    """What a server gets of a state: all of it, except that only the first has the display's sums."""
    return {
        name: np.zeros_like(array) if server and name.startswith("window/") else array
        for name, array in arrays.items()
    }
