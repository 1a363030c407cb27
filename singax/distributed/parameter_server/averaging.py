"""Averaging the model replicas of several parameter servers, as distributed Hogwild does."""

from collections.abc import Sequence

import numpy as np

from singax.distributed.parameter_server.messages import HostArrays

SYNCED = ("params", "state", "average")
"""The `TrainState` fields that Hogwild synchronizes. Each server keeps its own optimizer state."""


def average_replicas(
    replicas: Sequence[HostArrays], updates: Sequence[int]
) -> dict[str, np.ndarray]:
    """Average the servers' training states, weighted by their ``updates`` since the last average.

    With that weighting, a replica whose workers are slow or lost does not pull the others back.
    Metric sums are added up, and integers such as step counts come from the busiest replica.
    """
    counts = updates if any(updates) else [1] * len(replicas)
    weights = np.divide(counts, sum(counts))
    busiest = int(weights.argmax())

    def merge(name: str) -> np.ndarray:
        field, arrays = name.partition("/")[0], [replica[name] for replica in replicas]
        base = arrays[busiest]
        if field == "window":
            return np.sum(arrays, axis=0)
        if field == "diverged_at":
            return min(filter(None, arrays), default=base)
        if field not in (*SYNCED, "updater") or base.dtype.kind != "f":
            return base
        # As differences, so that what is the same in every replica stays the same to the bit.
        mean = base
        for weight, array in zip(weights, arrays, strict=True):
            if weight and array is not base:
                mean = mean + float(weight) * (array - base)
        return np.asarray(mean)

    with np.errstate(invalid="ignore", over="ignore"):  # the loop reports a divergence
        return {name: merge(name) for name in replicas[0]}


def state_for_server(arrays: HostArrays, server: int) -> HostArrays:
    """The state to send to one server. Only server 0 gets the metric sums, so that they count once."""
    return {
        name: np.zeros_like(array) if server and name.startswith("window/") else array
        for name, array in arrays.items()
    }
