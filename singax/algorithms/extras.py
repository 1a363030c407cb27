"""What a custom algorithm returns besides the net's own gradients, state and sums."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from singax.algorithms.algorithm import Algorithm, Step
from singax.base.errors import InputError
from singax.compiler import Net
from singax.layers.layer import Spec
from singax.layers.measure import Sums

log = logging.getLogger("singax")


def extra_sums(algorithm: Algorithm, net: Net, rows: int) -> tuple[str, ...]:
    """The names of the entries that an algorithm adds to ``sums``, found by tracing it.

    It warns of whatever else the algorithm returns that training cannot use.

    Raises:
        InputError: The sums of one of the net's losses or metrics are missing.
    """
    if type(algorithm).gradients.__module__.startswith(f"{__package__}."):
        return ()
    params = {name: Spec(p.shape, jnp.float32) for name, p in net.parameters.items()}
    state = {
        name: Spec(s.shape, jnp.float32)
        for name, s in net.state.items()
        if algorithm.carries or not s.carry
    }

    def gradients(params: Any, state: Any, batch: Any) -> Any:
        step = Step(jax.random.key(0), jnp.arange(rows))
        return algorithm.gradients(net, params, state, batch, step)

    batch = {name: net.fields[name] for name in algorithm.fields(net)}
    grads, (new_state, sums) = jax.eval_shape(gradients, params, state, batch)
    metrics = net.metrics("train")
    if missing := [name for name, layer in metrics.items() if layer.additive and name not in sums]:
        hint = "return the sums of every layer in net.metrics('train')"
        raise InputError(f"its sums lack {', '.join(missing)}", hint=hint)
    extra = [name for name in sums if name not in metrics]
    unused = {
        "gradients of no parameter": grads.keys() - params.keys(),
        "state of no layer": new_state.keys() - net.state.keys(),
        "sums that are neither a number nor a total and a count": {
            name for name in extra if not _is_mean(sums[name])
        },
    }
    for what, names in unused.items():
        if names:
            log.warning("train.algorithm: %s are ignored: %s", what, ", ".join(sorted(names)))
    return tuple(name for name in extra if _is_mean(sums[name]))


def as_sums(entry: Any) -> Sums:
    """An extra entry as a ``total`` and a ``count``. A bare number counts once."""
    total, count = (entry["total"], entry["count"]) if isinstance(entry, Mapping) else (entry, 1)
    return {"total": jnp.float32(total), "count": jnp.float32(count)}


def extra_results(
    sums: Mapping[str, Sums], extra: tuple[str, ...], taken: Mapping[str, float]
) -> dict[str, float]:
    """The mean of each ``extra`` entry, under a name that is not ``taken`` by the net's results."""
    return {
        f"algorithm_{name}" if name in taken else name: float(
            sums[name]["total"] / (sums[name]["count"] or 1)
        )
        for name in extra
    }


def _is_mean(entry: Any) -> bool:
    parts = [entry.get("total"), entry.get("count")] if isinstance(entry, Mapping) else [entry]
    return all(getattr(part, "shape", None) == () for part in parts)
