"""A training step whose micro-batches flow through stages on different devices.

The schedule is GPipe's: all micro-batches go forward, then all go backward, each stage one tick
behind its neighbour. The backward pass computes a stage's activations again, so that only the
values at the borders are kept. The host never waits: each device works through its own queue.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from singax.compiler.lower import Value
from singax.layers import Loss
from singax.layers.layer import Arrays
from singax.layers.measure import Sums
from singax.prepare import PreparedJob
from singax.sharding.stages import Segment, Values, cut, joined, on_stage
from singax.training.state import TrainState
from singax.training.step import TrainStep


def schedule(micro_batches: int, segments: int) -> Iterator[tuple[int, int]]:
    """Pairs of a micro-batch and a segment, tick by tick. Those of one tick run at once."""
    for tick in range(micro_batches + segments - 1):
        yield from ((tick - at, at) for at in range(segments) if 0 <= tick - at < micro_batches)


class _Call(NamedTuple):
    """The arguments of a segment for one micro-batch, kept for the backward pass."""

    params: Arrays
    state: Arrays
    inputs: Values
    key: Array
    rows: Array


class Pipeline:
    """The state's arrays lie on their stages, and each stage updates its own."""

    def __init__(self, prepared: PreparedJob, step: TrainStep) -> None:
        self._net, self._placement, self._step = prepared.net, prepared.placement, step
        self._homes, self._stages = prepared.placement.homes, range(len(prepared.placement.stages))
        self._accumulate = prepared.job.train.accumulate
        self._parts = self._accumulate * prepared.micro_batches
        graph = prepared.net.optimized_graph("train", step.shown)
        self._segments = cut(prepared.net, prepared.placement, "train", graph)
        self._losses = {
            k for k, layer in prepared.net.metrics("train").items() if isinstance(layer, Loss)
        }
        self._fields, self._template = graph.fields, step.template()
        self._shardings = [
            self._placement.variables(on_stage(self._template, self._homes, stage), stage)
            for stage in self._stages
        ]
        self._updates = [
            jax.jit(step.update, donate_argnums=0, out_shardings=to) for to in self._shardings
        ]
        self._split = jax.jit(step.split, static_argnums=3)
        self._begin = jax.jit(self._beginning, static_argnums=0, keep_unused=True)
        self._pull = jax.jit(self._pull_back, static_argnums=0, donate_argnums=1)
        self._measure = jax.jit(step.measure)

    def initial(self, params: Arrays, state: Arrays) -> TrainState:
        def made_on(stage: int, params: Arrays, state: Arrays) -> TrainState:
            return on_stage(self._step.initial(params, state), self._homes, stage)

        parts = [
            jax.jit(functools.partial(made_on, stage), out_shardings=shardings)(
                *on_stage((params, state), self._homes, stage)
            )
            for stage, shardings in enumerate(self._shardings)
        ]
        return joined(self._template, self._homes, parts)

    def advance(self, state: TrainState, batch: Arrays, table: Arrays) -> TrainState:
        put = self._placement.put
        views = [put(on_stage(state, self._homes, stage), stage) for stage in self._stages]
        parts = self._split(views[0].step, batch, table, self._parts)
        calls, totals, sums, variables = self._forward(state, views, parts)
        totals = self._backward(calls, totals, sums, views)
        gradients = [self._gradients(totals, views[stage], stage) for stage in self._stages]
        measures = list(map(self._measure, gradients)) if self._step.needs_measure else None
        updated = []
        for stage, view in enumerate(views):
            view = view._replace(
                state={name: variables.get(name, old) for name, old in view.state.items()},
                carry={name: variables.get(name, old) for name, old in view.carry.items()},
            )
            own_sums, own_measures = put((sums, measures), stage)
            updated.append(self._updates[stage](view, (gradients[stage], own_sums), own_measures))
        return joined(self._template, self._homes, updated)

    def _forward(
        self, state: TrainState, views: list[TrainState], parts: list[tuple[Arrays, Array]]
    ) -> tuple[dict[tuple[int, int], _Call], list[Arrays], dict[str, Sums], dict[str, Array]]:
        """The calls made, each segment's zeroed gradients, the batch's sums and the new state."""
        weights = [s.weights(state.params, {**state.state, **state.carry}) for s in self._segments]
        begun = [
            self._begin(s, views[s.stage].step, *own)
            for s, own in zip(self._segments, weights, strict=True)
        ]
        keys, variables, zeros = map(list, zip(*begun, strict=True))
        values = [{name: Value(array) for name, array in fields.items()} for fields, _ in parts]
        calls = {}
        for part, at in schedule(self._parts, len(self._segments)):
            segment = self._segments[at]
            inputs, rows = segment.received(
                ({k: values[part][k] for k in segment.inputs}, parts[part][1])
            )
            calls[part, at] = call = _Call(weights[at][0], variables[at], inputs, keys[at], rows)
            made, variables[at] = segment.compiled(*call)
            values[part].update(made)
        sums = {name: _summed([found[name].array for found in values]) for name in self._step.shown}
        return calls, zeros, sums, {name: array for own in variables for name, array in own.items()}

    def _backward(
        self,
        calls: dict[tuple[int, int], _Call],
        totals: list[Arrays],
        sums: Mapping[str, Sums],
        views: list[TrainState],
    ) -> list[Arrays]:
        """Each segment's gradients, summed over the micro-batches."""
        arrived: dict[tuple[int, str], list[Array]] = defaultdict(list)
        for part, from_end in schedule(self._parts, len(self._segments)):
            segment = self._segments[at := len(self._segments) - 1 - from_end]
            leaving, scaling = segment.graph.outputs, views[segment.stage].loss_scale
            given = segment.received(
                {k: arrived.pop((part, k)) for k in leaving if (part, k) in arrived}
            )
            counts = {name: sums[name]["count"] for name in leaving if name in self._losses}
            scale = scaling.scale if scaling else 1.0
            totals[at], onward = self._pull(
                segment, totals[at], calls.pop((part, at)), given, counts, scale
            )
            for name, gradient in onward.items():
                arrived[part, name].append(gradient)
        return totals

    def _gradients(self, totals: list[Arrays], view: TrainState, stage: int) -> Arrays:
        """Those of a stage's parameters. A tied parameter has one from each segment that uses it."""
        found = [self._placement.put(on_stage(own, self._homes, stage), stage) for own in totals]
        gradients = {}
        for name, parameter in self._step.trained(view).items():
            own = [each[name] for each in found if name in each] or [jnp.zeros_like(parameter)]
            gradients[name] = own[0] if len(own) == 1 else _summed(own)
        return gradients

    def _beginning(
        self, segment: Segment, step: Array, params: Arrays, state: Arrays
    ) -> tuple[Array, Arrays, Arrays]:
        zeros = jax.tree.map(jnp.zeros_like, self._step.trained_of(params))
        return (
            self._step.key(step, "net"),
            self._step.carried(step, state),
            self._placed(zeros, segment),
        )

    def _pull_back(
        self,
        segment: Segment,
        total: Arrays,
        call: _Call,
        given: Mapping[str, list[Array]],
        counts: Arrays,
        scale: Array,
    ) -> tuple[Arrays, Arrays]:
        """Add one micro-batch's gradients to ``total``, and give those of the segment's inputs."""

        def outputs(trained: Arrays, arrays: Arrays) -> tuple[Array, Arrays]:
            inputs = call.inputs | {
                k: Value(array, call.inputs[k].mask) for k, array in arrays.items()
            }
            made, _ = segment.run(*call._replace(params={**call.params, **trained}, inputs=inputs))
            losses = {name: {**made[name].array, "count": count} for name, count in counts.items()}
            return self._net.objective(losses) * scale, {name: made[name].array for name in given}

        arrays = {
            name: value.array
            for name, value in call.inputs.items()
            if name not in self._fields and jnp.issubdtype(value.array.dtype, jnp.inexact)
        }
        (loss, _), pull_back = jax.vjp(outputs, {name: call.params[name] for name in total}, arrays)
        found, onward = pull_back((jnp.ones_like(loss), {k: _summed(v) for k, v in given.items()}))
        # The update divides by the accumulated parts, which the whole batch's counts have done here.
        total = {name: total[name] + found[name] * (self._accumulate / scale) for name in total}
        return self._placed(total, segment), onward

    def _placed(self, arrays: Arrays, segment: Segment) -> Arrays:
        return jax.lax.with_sharding_constraint(
            arrays, self._placement.variables(arrays, segment.stage)
        )


@jax.jit
def _summed(trees: list[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
