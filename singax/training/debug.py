"""Looking inside a step: the size of each layer's values, and where they stop being finite."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.algorithms import Step
from singax.compiler.lower import Call, Value
from singax.graph import Node
from singax.graph.node import edge
from singax.layers import Context, Loss
from singax.layers.layer import Arrays
from singax.training.compiled_step import CompiledStep
from singax.training.state import TrainState

_ROWS_SHOWN = 5


class Probe:
    """Runs a step's batch through the layers as they were declared, unfused. It changes nothing."""

    def __init__(self, program: CompiledStep) -> None:
        self._program, self._prepared, self._step = program, program.prepared, program.step
        self._net = self._prepared.net
        self._graph = self._net.optimized_graph("train", fused=False)
        self._layers = [n for n in self._graph if n.name in self._net.phases["train"].by_name]
        self._split = jax.jit(self._step.split, static_argnums=3)
        self._look = jax.jit(self._looked, out_shardings=self._prepared.placement.whole(0))

    def magnitudes(self, state: TrainState, step: int) -> dict[str, float]:
        """Mean absolute values, by ``<layer>/activation`` and so on, in the step after ``step``."""
        found, _ = next(self._parts(state, step))
        names = [name for node in self._layers for name in (node.name, *self._parameters(node))]
        return {
            f"{name}/{kind}": float(found[kind][name])
            for name in dict.fromkeys(names)
            for kind in ("activation", "value", "gradient")
            if name in found[kind]
        }

    def explain(self, state: TrainState, step: int) -> list[str]:
        """Where the step of this number first leaves the finite numbers, from the state before it."""
        try:
            for found, rows in self._parts(state, step - 1):
                if lines := self._forward_fault(found, rows) or self._backward_fault(found):
                    return lines
        except (jax.errors.JaxRuntimeError, MemoryError) as error:  # it keeps more than a step does
            return [f"the step could not be replayed: {str(error)[:100]}"]
        return ["replayed, the step stays finite, so it is the rounding that decides"]

    def _forward_fault(self, found: Mapping[str, Any], rows: np.ndarray) -> list[str]:
        for node in self._layers:
            where = f"{node.position}: " * bool(node.position) + node.subject
            for name in self._parameters(node):
                if not math.isfinite(found["value"][name]):
                    cause = f"{where}: its {name} was not finite when the step began"
                    tip = "train.debug: true stops at the gradient that made it so"
                    return [cause] if self._prepared.job.train.debug else [cause, tip]
            if node.name in found["flawed"] and (flawed := found["flawed"][node.name]).any():
                ranges = [
                    f"{name.partition('^')[0]} runs from {low:.4g} to {high:.4g}"
                    for name, (low, high) in found["range"][node.name].items()
                ]
                lines = [f"{where} is the first whose output is not finite", *ranges]
                return lines + (self._rows(rows, flawed) if flawed.shape == rows.shape else [])
        return []

    def _backward_fault(self, found: Mapping[str, Any]) -> list[str]:
        for node in reversed(self._layers):
            made = [*self._parameters(node), *(name.partition("^")[0] for name in node.inputs)]
            for name in made:
                if not math.isfinite(found["gradient"].get(name, 0)):
                    where = f"{node.position}: " * bool(node.position) + node.subject
                    return [
                        f"{where} is the first to give a gradient that is not finite, for {name}"
                    ]
        return []

    def _rows(self, rows: np.ndarray, flawed: np.ndarray) -> list[str]:
        places = map(self._prepared.data.train.position, rows[flawed][:_ROWS_SHOWN].tolist())
        named = "; ".join(f"{position}: {row}" for position, row in places)
        more = "; ..." if flawed.sum() > _ROWS_SHOWN else ""
        return [f"in {flawed.sum()} of {len(rows)} rows: {named}{more}"]

    def _parameters(self, node: Node) -> list[str]:
        return list(map(node.stored_name, self._net.signatures["train"][node.name].parameters))

    def _parts(self, state: TrainState, step: int) -> Iterator[tuple[Any, np.ndarray]]:
        """What is found in each accumulated part of a batch, with the data set's numbers of its rows."""
        placement, (batch, numbers) = self._prepared.placement, self._program.batch(step)
        number = placement.put(np.array(step, np.int32), 0)
        lean = state._replace(step=number, updater=None, average={}, window={})
        if len(placement.stages) > 1:
            lean = placement.put(lean, 0)
        parts = self._split(lean.step, batch, {}, self._prepared.job.train.accumulate)
        for (part, rows), own in zip(parts, np.split(numbers, len(parts)), strict=True):
            yield jax.device_get(self._look(lean, part, rows)), own

    def _looked(self, state: TrainState, batch: Arrays, rows: Array) -> dict[str, Any]:
        key = self._step.key(state.step, "net")
        call = self._net.call(Context("train", rows=rows), key)
        variables = self._step.carried(state.step, {**state.state, **state.carry})
        walk = functools.partial(self._walk, call, state.params, variables, batch)
        # The gradient of a layer's output is that of a zero which is added to it.
        specs = jax.eval_shape(walk, {})[1]
        floats = {n.name: specs[n.name].array for n in self._layers if not n.measures}
        floats = {k: x for k, x in floats.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        scale = state.loss_scale and state.loss_scale.scale
        zeros = {name: jnp.zeros(spec.shape) for name, spec in floats.items()}
        nudged, aux = Step(key, rows, scale).grad(walk, zeros)
        values: Any = aux
        _, (gradients, _) = self._step.gradients(state, batch, rows)
        judged = [n for n in self._layers if n.name in floats or isinstance(n.layer, Loss)]
        return {
            "activation": {name: _size(values[name].array) for name in floats},
            "value": jax.tree.map(_size, dict(state.params)),
            "gradient": jax.tree.map(_size, {**nudged, **gradients}),
            "flawed": {n.name: _flawed(call, n, state.params, variables, values) for n in judged},
            "range": {
                n.name: {
                    name: (values[name].array.min(), values[name].array.max()) for name in n.inputs
                }
                for n in judged
            },
        }

    def _walk(
        self, call: Call, params: Arrays, state: Arrays, batch: Arrays, nudges: Arrays
    ) -> tuple[Array, dict[str, Value]]:
        values = {name: Value(array) for name, array in batch.items()}
        for node in self._graph:
            outputs, _ = call.run_node(node, params, state, [values[name] for name in node.inputs])
            if node.name in nudges:
                array, mask = outputs[0]
                outputs[0] = Value(array + nudges[node.name].astype(array.dtype), mask)
            values.update((edge(node.name, index), value) for index, value in enumerate(outputs))
        sums = {node.name: values[node.name].array for node in self._graph if node.measures}
        return self._net.objective(sums), values


def _size(array: Array) -> Array:
    return (jnp.abs(array.astype(jnp.float32)) / array.size).sum()  # a plain sum might overflow


def _flawed(
    call: Call, node: Node, params: Arrays, state: Arrays, values: Mapping[str, Value]
) -> Array:
    """For each row, whether the node's output is not finite; or that for all of it, as a scalar."""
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
