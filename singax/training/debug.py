"""Debugging a training step: the size of each layer's values, and where a NaN first appears."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.algorithms import Step
from singax.base.errors import RunError
from singax.compiler.lower import Call, Value
from singax.graph import Node
from singax.graph.node import edge
from singax.kernels.weak import weak
from singax.layers import Context, Loss
from singax.layers.layer import Arrays
from singax.prepare import PreparedJob
from singax.training.loader import Loader, gather_batch
from singax.training.state import TrainState
from singax.training.step import compute_gradients, reset_carries, split_batch, step_key

_ROWS_SHOWN = 5


class Diverged(RunError):
    """The loss, a gradient or a weight is no longer finite."""


class NanDebugger:
    """Replays a training step through the unfused layers to inspect it. The state is not changed."""

    def __init__(self, prepared: PreparedJob, loader: Loader) -> None:
        self._prepared, self._net, self._loader = prepared, prepared.net, loader
        self._graph = self._net.optimized_graph("train", fused=False)
        self._layers = [n for n in self._graph if n.name in self._net.phases["train"].by_name]
        self._split = jax.jit(weak(self._split_batch))
        self._inspect = jax.jit(
            weak(self._inspect_part), out_shardings=self._prepared.placement.replicated_on(0)
        )

    def magnitudes(self, state: TrainState, step: int) -> dict[str, float]:
        """The mean absolute activations, weights and gradients on the batch that follows ``step``.

        The keys are ``<layer>/activation``, ``<parameter>/value`` and ``<either>/gradient``.
        """
        found, _ = next(self._parts(state, step))
        names = [name for node in self._layers for name in (node.name, *self._parameters(node))]
        return {
            f"{name}/{kind}": float(found[kind][name])
            for name in dict.fromkeys(names)
            for kind in ("activation", "value", "gradient")
            if name in found[kind]
        }

    def explain(self, state: TrainState, step: int) -> list[str]:
        """Lines that name the first layer to go wrong in ``step``, given the state before it."""
        try:
            for found, rows in self._parts(state, step - 1):
                if lines := self._forward_fault(found, rows) or self._backward_fault(found):
                    return lines
        except (jax.errors.JaxRuntimeError, MemoryError) as error:  # it keeps more than a step does
            return [f"the step could not be replayed: {str(error)[:100]}"]
        return ["replayed, the step stays finite, so it is the rounding that decides"]

    def _forward_fault(self, found: Mapping[str, Any], rows: np.ndarray) -> list[str]:
        for node in self._layers:
            where = _describe(node)
            for name in self._parameters(node):
                if not math.isfinite(found["value"][name]):
                    cause = f"{where}: its {name} was not finite when the step began"
                    tip = "train.debug: true stops at the gradient that made it so"
                    return [cause] if self._prepared.job.train.debug else [cause, tip]
            if (
                node.name in found["not_finite"]
                and (not_finite := found["not_finite"][node.name]).any()
            ):
                ranges = [
                    f"{name.partition('^')[0]} runs from {low:.4g} to {high:.4g}"
                    for name, (low, high) in found["range"][node.name].items()
                ]
                lines = [f"{where} is the first whose output is not finite", *ranges]
                return lines + (
                    self._rows(rows, not_finite) if not_finite.shape == rows.shape else []
                )
        return []

    def _backward_fault(self, found: Mapping[str, Any]) -> list[str]:
        for node in reversed(self._layers):
            made = [*self._parameters(node), *(name.partition("^")[0] for name in node.inputs)]
            for name in made:
                if not math.isfinite(found["gradient"].get(name, 0)):
                    where = _describe(node)
                    return [
                        f"{where} is the first to give a gradient that is not finite, for {name}"
                    ]
        return []

    def _rows(self, rows: np.ndarray, not_finite: np.ndarray) -> list[str]:
        places = map(self._loader.dataset.position, rows[not_finite][:_ROWS_SHOWN].tolist())
        named = "; ".join(f"{position}: {row}" for position, row in places)
        more = "; ..." if not_finite.sum() > _ROWS_SHOWN else ""
        return [f"in {not_finite.sum()} of {len(rows)} rows: {named}{more}"]

    def _parameters(self, node: Node) -> list[str]:
        return list(map(node.stored_name, self._net.signatures["train"][node.name].parameters))

    def _parts(self, state: TrainState, step: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Inspect each accumulated part of a batch; yield the findings and the part's row numbers."""
        placement, numbers = self._prepared.placement, self._loader.row_numbers(step)
        batch = placement.put_rows(self._loader.read(numbers), len(numbers))
        number = placement.put(np.array(step, np.int32), 0)
        weights_only = state._replace(step=number, updater=None, average={}, window={})
        if len(placement.stages) > 1:
            weights_only = placement.put(weights_only, 0)
        parts = self._split(weights_only.step, batch)
        for (part, rows), own in zip(parts, np.split(numbers, len(parts)), strict=True):
            yield jax.device_get(self._inspect(weights_only, part, rows)), own

    def _split_batch(self, step: Array, batch: Arrays) -> list[tuple[Arrays, Array]]:
        batch = gather_batch(self._prepared.placement, batch, {})
        return split_batch(self._prepared, step, batch, self._prepared.job.train.accumulate)

    def _inspect_part(self, state: TrainState, batch: Arrays, rows: Array) -> dict[str, Any]:
        key = step_key(self._prepared, state.step, "net")
        call = self._net.call(Context("train", rows=rows), key)
        variables = reset_carries(self._prepared, state.step, {**state.state, **state.carry})
        forward = functools.partial(self._forward, call, state.params, variables, batch)
        # The gradient of a layer's output is that of a zero which is added to it.
        specs = jax.eval_shape(forward, {})[1]
        floats = {n.name: specs[n.name].array for n in self._layers if not n.measures}
        floats = {k: x for k, x in floats.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        scale = state.loss_scale and state.loss_scale.scale
        zeros = {name: jnp.zeros(spec.shape) for name, spec in floats.items()}
        output_grads, aux = Step(key, rows, scale).grad(forward, zeros)
        values: Any = aux
        _, (gradients, _) = compute_gradients(self._prepared, state, batch, rows)
        checked = [n for n in self._layers if n.name in floats or isinstance(n.layer, Loss)]
        return {
            "activation": {name: _mean_abs(values[name].array) for name in floats},
            "value": jax.tree.map(_mean_abs, dict(state.params)),
            "gradient": jax.tree.map(_mean_abs, {**output_grads, **gradients}),
            "not_finite": {
                n.name: _not_finite(call, n, state.params, variables, values) for n in checked
            },
            "range": {
                n.name: {
                    name: (values[name].array.min(), values[name].array.max()) for name in n.inputs
                }
                for n in checked
            },
        }

    def _forward(
        self, call: Call, params: Arrays, state: Arrays, batch: Arrays, offsets: Arrays
    ) -> tuple[Array, dict[str, Value]]:
        """The loss and every layer's output, with ``offsets`` added to the outputs that they name."""
        values = {name: Value(array) for name, array in batch.items()}
        for node in self._graph:
            outputs, _ = call.run_node(node, params, state, [values[name] for name in node.inputs])
            if node.name in offsets:
                array, mask = outputs[0]
                outputs[0] = Value(array + offsets[node.name].astype(array.dtype), mask)
            values.update((edge(node.name, index), value) for index, value in enumerate(outputs))
        sums = {node.name: values[node.name].array for node in self._graph if node.measures}
        return self._net.objective(sums), values


def _describe(node: Node) -> str:
    return f"{node.position}: {node.subject}" if node.position else node.subject


def _mean_abs(array: Array) -> Array:
    return (jnp.abs(array.astype(jnp.float32)) / array.size).sum()  # a plain sum might overflow


def _not_finite(
    call: Call, node: Node, params: Arrays, state: Arrays, values: Mapping[str, Value]
) -> Array:
    """Which rows of a node's output are not finite; one flag if its loss cannot be split by row."""
    output, inputs = values[node.name].array, [values[name] for name in node.inputs]
    if not node.measures:
        return ~jnp.isfinite(output).all(tuple(range(1, output.ndim)))
    whole = ~jnp.isfinite(output["total"])
    if len({value.array.shape[:1] for value in inputs}) > 1 or not inputs[0].array.ndim:
        return whole

    def of_row(row: list[Value]) -> Array:
        (found,), _ = call.run_node(node, params, state, jax.tree.map(lambda x: x[None], row))
        return ~jnp.isfinite(found.array["total"])

    rows = jax.vmap(of_row)(inputs)
    return jnp.where(rows.any(), rows, whole)
