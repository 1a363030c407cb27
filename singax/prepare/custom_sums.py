"""Trying a user's own losses and metrics on a few made-up rows, to find mistakes in their sums."""

import logging
from collections.abc import Iterator

import jax
import numpy as np

from singax.base.errors import Problem
from singax.compiler import Net
from singax.graph import Node, views
from singax.graph.node import edge
from singax.graph.shapes import Masks, Signature
from singax.layers import Context, Metric
from singax.layers.layer import Inputs, Spec
from singax.layers.measure import MEAN_OF_HINT, Sums, is_custom

log = logging.getLogger("singax")

_ROWS = 4
_MEAN_OF_MEANS = (
    "its count does not grow with the rows, so its result is a mean of the batches' means, "
    "which depends on the batch size"
)
_COUNTS_POSITIONS = "its sums count the positions that only pad a sequence"
_COUNTS_ROWS = (
    "its sums count padding rows; evaluation is right because it adds none for a custom metric, "
    "but the `weights` of Net.apply and Net.loss have no effect on them"
)


def warn_of_custom_sums(net: Net) -> None:
    """Warn of each custom loss or metric that counts padding, or does not count its rows."""
    tried: set[str] = set()
    for phase, graph in net.phases.items():
        signatures = net.signatures[phase]
        for node in graph:
            if not is_custom(node.layer) or node.name in tried:
                continue
            tried.add(node.name)
            masks = {edge(k, i): m for k, s in signatures.items() for i, m in enumerate(s.masks)}
            try:
                found = _mistakes(node, signatures[node.name], tuple(map(masks.get, node.inputs)))
                cause = next(found, None)
            except Exception:  # it has been traced, so it only rejects these made-up rows
                continue
            if cause:
                problem = Problem(f"{node.subject}: {cause}", node.position, hint=MEAN_OF_HINT)
                log.warning("%s", problem)


def _mistakes(node: Node, signature: Signature, masks: Masks) -> Iterator[str]:
    """What is wrong with a layer's sums, the worst first."""
    layer, specs = node.layer, views.inside(node, signature.inputs)
    assert isinstance(layer, Metric)
    rng = np.random.default_rng(0)
    rows = [_made_up(rng, spec, slot, slot in signature.indices) for slot, spec in enumerate(specs)]

    @jax.jit
    def run(inputs: Inputs, weights: jax.Array, masks: tuple[jax.Array | None, ...]) -> Sums:
        context = Context("test", lambda: jax.random.key(0), weights=weights, masks=masks)
        found: Sums = layer({}, {}, inputs, context)[0][0]
        return found

    def sums(copies: int = 1, *, weight: float = 1, valid: bool = True) -> dict[str, np.ndarray]:
        count = copies * _ROWS
        kept = tuple(None if m is None else np.full((count, m.shape[1]), valid) for m in masks)
        inputs = tuple(np.concatenate([each] * copies) for each in rows)
        return dict(jax.device_get(run(inputs, np.full(count, weight, np.float32), kept)))

    def unchanged_in(other: Sums) -> bool:
        """Whether sums stay as they are when all that they add up is padding."""
        same = [np.array_equal(usual[key], other[key]) for key in usual if np.any(usual[key])]
        # A metric that is not additive may pass its scores on, beside their weights.
        return bool(same) and (any(same) if layer.additive else all(same))

    usual = sums()
    if layer.additive and np.any(usual.get("count")) and np.all(sums(2)["count"] == usual["count"]):
        yield _MEAN_OF_MEANS
    if any(mask is not None for mask in masks) and unchanged_in(sums(valid=False)):
        yield _COUNTS_POSITIONS
    if unchanged_in(sums(weight=0)):
        yield _COUNTS_ROWS


def _made_up(rng: np.random.Generator, spec: Spec, slot: int, indices: bool) -> np.ndarray:
    """Predictions between 0 and 1, and targets of 0 and 1, which suit most losses and metrics."""
    values = rng.random((_ROWS, *spec.shape[1:]), np.float32)
    if slot or indices:
        values = np.rint(values)
    return values.astype(spec.dtype if indices else np.float32)
