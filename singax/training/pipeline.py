"""Pipeline parallelism: a training step whose micro-batches flow through stages of devices.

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

from singax.compiler.activations import with_gradient
from singax.compiler.lower import Value
from singax.graph.node import producer
from singax.kernels.weak import weak
from singax.layers import Loss
from singax.layers.layer import Arrays
from singax.layers.measure import Sums
from singax.prepare import PreparedJob
from singax.sharding.stages import Segment, Values, merge_stages, select_stage, split_into_segments
from singax.training.loader import gather_batch
from singax.training.state import TrainState, init_state, logged_metrics, trainable
from singax.training.step import (
    Gradients,
    apply_gradients,
    reset_carries,
    split_batch,
    stage_norm,
    step_key,
)


def schedule(micro_batches: int, segments: int) -> Iterator[tuple[int, int]]:
    """GPipe's order of (micro-batch, segment) pairs. The pairs of one tick run at the same time."""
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
    """A pipelined training step. Each stage holds and updates the parameters of its own layers."""

    def __init__(self, prepared: PreparedJob, template: TrainState) -> None:
        self._prepared, self._net, self._placement = prepared, prepared.net, prepared.placement
        self._stage_of = prepared.placement.stage_of
        self._stages = range(len(prepared.placement.stages))
        self._accumulate = prepared.job.train.accumulate
        self._parts = self._accumulate * prepared.micro_batches
        logged = logged_metrics(prepared.net)
        graph = prepared.net.optimized_graph("train", logged)
        self._logged = dict(zip(logged, graph.outputs, strict=True))
        self._segments = split_into_segments(prepared.net, prepared.placement, "train", graph)
        self._losses = {
            k for k, layer in prepared.net.metrics("train").items() if isinstance(layer, Loss)
        }
        visited, self._template = with_gradient(prepared.net), template
        self._with_gradient = {node.name for node in graph if visited.intersection(node.covers)}
        self._shardings = [
            self._placement.shardings(select_stage(self._template, self._stage_of, stage), stage)
            for stage in self._stages
        ]
        self._updates = [
            jax.jit(
                functools.partial(apply_gradients, prepared), donate_argnums=0, out_shardings=to
            )
            for to in self._shardings
        ]
        self._split = jax.jit(weak(self._micro_batches))
        self._begin = jax.jit(weak(self._begin_segment), static_argnums=0, keep_unused=True)
        self._pull = jax.jit(weak(self._pull_back), static_argnums=0, donate_argnums=1)
        self._norm = jax.jit(functools.partial(stage_norm, prepared))

    def initialize(self, params: Arrays, state: Arrays) -> TrainState:
        """The training state at step 0, with each array created on its own stage."""

        def made_on(stage: int, params: Arrays, state: Arrays) -> TrainState:
            return select_stage(init_state(self._prepared, params, state), self._stage_of, stage)

        parts = [
            jax.jit(functools.partial(made_on, stage), out_shardings=shardings)(
                *select_stage((params, state), self._stage_of, stage)
            )
            for stage, shardings in enumerate(self._shardings)
        ]
        return merge_stages(self._template, self._stage_of, parts)

    def advance(self, state: TrainState, batch: Arrays, device_data: Arrays) -> TrainState:
        """Make one training step: all forward passes, all backward passes, then the updates."""
        put = self._placement.put
        views = [put(select_stage(state, self._stage_of, stage), stage) for stage in self._stages]
        parts = self._split(views[0].step, batch, device_data)
        calls, totals, sums, variables = self._forward(state, views, parts)
        totals = self._backward(calls, totals, sums, views)
        gradients = [self._gradients(totals, views[stage], stage) for stage in self._stages]
        norms = list(map(self._norm, gradients))
        updated = []
        for stage, view in enumerate(views):
            view = view._replace(
                state={name: variables.get(name, old) for name, old in view.state.items()},
                carry={name: variables.get(name, old) for name, old in view.carry.items()},
            )
            own_sums, own_norms = put((sums, norms), stage)
            updated.append(
                self._updates[stage](view, Gradients(gradients[stage], own_sums), own_norms)
            )
        return merge_stages(self._template, self._stage_of, updated)

    def _micro_batches(
        self, step: Array, batch: Arrays, device_data: Arrays
    ) -> list[tuple[Arrays, Array]]:
        batch = gather_batch(self._placement, batch, device_data)
        return split_batch(self._prepared, step, batch, self._parts)

    def _forward(
        self, state: TrainState, views: list[TrainState], parts: list[tuple[Arrays, Array]]
    ) -> tuple[dict[tuple[int, int], _Call], list[Arrays], dict[str, Sums], dict[str, Array]]:
        """Run every micro-batch through the segments.

        Returns:
            The calls made, zero gradients for each segment, the metrics' sums and the layers' state.
        """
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
            inputs, rows = segment.receive(
                ({k: values[part][k] for k in segment.inputs}, parts[part][1])
            )
            calls[part, at] = call = _Call(weights[at][0], variables[at], inputs, keys[at], rows)
            made, variables[at] = segment.compiled(*call)
            values[part].update(made)
        sums = {k: _summed([found[e].array for found in values]) for k, e in self._logged.items()}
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
            given = segment.receive(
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
        """The gradients of one stage's parameters, summed over the segments that share them."""
        found = [
            self._placement.put(select_stage(own, self._stage_of, stage), stage) for own in totals
        ]
        gradients = {}
        for name, parameter in trainable(self._net, view.params).items():
            own = [each[name] for each in found if name in each] or [jnp.zeros_like(parameter)]
            gradients[name] = own[0] if len(own) == 1 else _summed(own)
        return gradients

    def _begin_segment(
        self, segment: Segment, step: Array, params: Arrays, state: Arrays
    ) -> tuple[Array, Arrays, Arrays]:
        """A segment's random key, layer state and zero gradients at the start of a step."""
        zeros = jax.tree.map(jnp.zeros_like, trainable(self._net, params))
        return (
            step_key(self._prepared, step, "net"),
            reset_carries(self._prepared, step, state),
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
        """One micro-batch's backward pass through a segment.

        Returns:
            ``total`` plus the parameters' gradients, and the gradients of the segment's inputs.
        """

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
            if producer(name) in self._with_gradient
            and jnp.issubdtype(value.array.dtype, jnp.inexact)
        }
        (loss, _), pull_back = jax.vjp(outputs, {name: call.params[name] for name in total}, arrays)
        found, onward = pull_back((jnp.ones_like(loss), {k: _summed(v) for k, v in given.items()}))
        # The update divides by the accumulated parts, which the whole batch's counts have done here.
        total = {name: total[name] + found[name] * (self._accumulate / scale) for name in total}
        return self._placed(total, segment), onward

    def _placed(self, arrays: Arrays, segment: Segment) -> Arrays:
        return jax.lax.with_sharding_constraint(
            arrays, self._placement.shardings(arrays, segment.stage)
        )


@jax.jit
def _summed(trees: list[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
