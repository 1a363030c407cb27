"""A training step whose micro-batches flow through stages on different devices.

The schedule is GPipe's: all micro-batches go forward, then all go backward, each stage one tick
behind its neighbour. The backward pass computes a stage's activations again, so that only the
values at the borders are kept. The host never waits: each device works through its own queue.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from singax.compiler.lower import Value
from singax.job import Setup
from singax.layers import Loss
from singax.layers.layer import Arrays
from singax.layers.measure import Sums
from singax.partition.stages import Segment, Values, cut
from singax.training.state import TrainState
from singax.training.step import TrainStep


def schedule(micro_batches: int, segments: int) -> Iterator[tuple[int, int]]:
    """Pairs of a micro-batch and a segment, tick by tick. Those of one tick run at once."""
    for tick in range(micro_batches + segments - 1):
        yield from ((tick - at, at) for at in range(segments) if 0 <= tick - at < micro_batches)


class Pipeline:
    def __init__(self, setup: Setup, step: TrainStep) -> None:
        self._net, self._placement, self._step = setup.net, setup.placement, step
        self._train = setup.job.train
        self._parts = self._train.accumulate * setup.micro_batches
        graph = setup.net.program("train", step.shown)
        self._segments = cut(setup.net, setup.placement, "train", graph)
        self._fields = set(graph.fields)
        template = step.template()
        self._updates = [
            jax.jit(
                self._update,
                donate_argnums=0,
                out_shardings=self._placement.variables(self._on_stage(template, stage), stage),
            )
            for stage in range(len(self._placement.stages))
        ]
        self._split = jax.jit(self._split_batch)
        self._backward = jax.jit(self._pull_back, static_argnums=0, donate_argnums=1)
        self._summed = jax.jit(_sum)
        self._measure = jax.jit(step.measure)

    def initial(self, params: Arrays, state: Arrays) -> TrainState:
        """The state of step 0, each stage's part of it made on that stage."""
        template, parts = self._step.template(), []
        for stage in range(len(self._placement.stages)):
            shardings = self._placement.variables(self._on_stage(template, stage), stage)
            own = self._on_stage((params, state), stage)
            parts.append(
                jax.jit(functools.partial(self._initial, stage), out_shardings=shardings)(*own)
            )
        return self._joined(template, parts)

    def advance(self, state: TrainState, batch: Arrays, table: Arrays) -> TrainState:
        # Each stage donates its counters, so each needs copies of its own.
        views = [
            self._placement.put(self._on_stage(state, stage), stage)
            for stage in range(len(self._placement.stages))
        ]
        parts = self._split(views[0].step, batch, table)
        contexts = [
            self._context(segment, state, views[segment.stage]) for segment in self._segments
        ]
        saved, sums, variables = self._forward(contexts, parts)
        gradients = self._backward_all(contexts, saved, sums)
        return self._updated(state, views, gradients, sums, variables)

    def _forward(
        self, contexts: list[dict[str, Any]], parts: list[tuple[Values, Array]]
    ) -> tuple[dict[tuple[int, int], Any], dict[str, Sums], dict[str, Array]]:
        """What each backward call needs, the whole batch's sums, and the new statistics."""
        saved, variables = {}, [context["state"] for context in contexts]
        for part, at in schedule(self._parts, len(self._segments)):
            segment, context, (values, rows) = self._segments[at], contexts[at], parts[part]
            inputs, rows = segment.received(({k: values[k] for k in segment.inputs}, rows))
            saved[part, at] = variables[at], inputs, rows
            made, variables[at] = segment.compiled(
                context["params"], variables[at], inputs, context["key"], rows=rows
            )
            values.update(made)
        shown = self._step.shown
        sums = {name: self._summed([values[name].array for values, _ in parts]) for name in shown}
        return saved, sums, {name: array for found in variables for name, array in found.items()}

    def _backward_all(
        self,
        contexts: list[dict[str, Any]],
        saved: dict[tuple[int, int], Any],
        sums: Mapping[str, Sums],
    ) -> list[Arrays]:
        """Each segment's gradients, summed over the micro-batches."""
        totals = [context.pop("zeros") for context in contexts]
        waiting: dict[tuple[int, str], list[Array]] = defaultdict(list)
        for part, back in schedule(self._parts, len(self._segments)):
            at = len(self._segments) - 1 - back
            segment, context = self._segments[at], contexts[at]
            leaving = segment.graph.outputs
            given = {k: waiting.pop((part, k)) for k in leaving if (part, k) in waiting}
            counts = {k: sums[k]["count"] for k in leaving if self._is_loss(k)}
            totals[at], onward = self._backward(
                segment, totals[at], context, saved.pop((part, at)), segment.received(given), counts
            )
            for name, gradient in onward.items():
                waiting[part, name].append(gradient)
        return totals

    def _updated(
        self,
        state: TrainState,
        views: list[TrainState],
        totals: list[Arrays],
        sums: Mapping[str, Sums],
        variables: Arrays,
    ) -> TrainState:
        gradients, put = [], self._placement.put
        for stage, view in enumerate(views):
            found = [put(self._on_stage(total, stage), stage) for total in totals]
            own = {k: [each[k] for each in found if k in each] for k in self._step.trained(view)}
            gradients.append({k: _added(own[k], view.params[k], self._summed) for k in own})
        measures = list(map(self._measure, gradients)) if self._step.needs_measure else None
        parts = []
        for stage, (view, update) in enumerate(zip(views, self._updates, strict=True)):
            view = view._replace(
                state={k: variables.get(k, v) for k, v in view.state.items()},
                carry={k: variables.get(k, v) for k, v in view.carry.items()},
            )
            parts.append((update, view, gradients[stage], *put((sums, measures), stage)))
        return self._joined(state, [update(*arguments) for update, *arguments in parts])

    def _context(self, segment: Segment, state: TrainState, view: TrainState) -> dict[str, Any]:
        """What is the same for all of a segment's micro-batches."""
        params, statistics = segment.weights(state.params, {**state.state, **state.carry})
        key, statistics, zeros = self._begin(view.step, statistics, self._step.trained_of(params))
        scale = view.loss_scale and view.loss_scale.scale
        return {"params": params, "state": statistics, "key": key, "scale": scale, "zeros": zeros}

    @functools.cached_property
    def _begin(self) -> Any:
        def begin(step: Array, statistics: Arrays, trained: Arrays) -> Any:
            zeros = jax.tree.map(lambda x: jnp.zeros_like(x), trained)
            return self._step.key(step, "net"), self._step.carried(step, statistics), zeros

        return jax.jit(begin, keep_unused=True)

    def _split_batch(self, step: Array, batch: Arrays, table: Arrays) -> list[tuple[Values, Array]]:
        parts = self._step.split(step, batch, table, self._parts)
        return [({k: Value(v) for k, v in part.items()}, rows) for part, rows in parts]

    def _pull_back(
        self,
        segment: Segment,
        total: Arrays,
        context: Mapping[str, Any],
        saved: tuple[Arrays, Values, Array],
        given: Mapping[str, list[Array]],
        counts: Arrays,
    ) -> tuple[Arrays, Arrays]:
        state, inputs, rows = saved
        scale = 1.0 if context["scale"] is None else context["scale"]

        def outputs(trained: Arrays, arrays: Arrays) -> tuple[Array, Arrays]:
            values = inputs | {k: Value(array, inputs[k].mask) for k, array in arrays.items()}
            params = {**context["params"], **trained}
            made, _ = segment.run(params, state, values, context["key"], rows=rows)
            losses = {k: {**made[k].array, "count": count} for k, count in counts.items()}
            return self._net.objective(losses) * scale, {k: made[k].array for k in given}

        arrays = {
            name: value.array
            for name, value in inputs.items()
            if name not in self._fields and jnp.issubdtype(value.array.dtype, jnp.inexact)
        }
        (loss, _), pull_back = jax.vjp(outputs, {k: context["params"][k] for k in total}, arrays)
        found, onward = pull_back((jnp.ones_like(loss), {k: _sum(v) for k, v in given.items()}))
        # The update divides by the accumulated parts, and the counts have done that already.
        total = {k: total[k] + found[k] * (self._train.accumulate / scale) for k in total}
        shardings = self._placement.variables(total, segment.stage)
        return jax.lax.with_sharding_constraint(total, shardings), onward

    def _update(self, view: TrainState, gradients: Arrays, sums: Any, measures: Any) -> TrainState:
        return self._step.update(view, (gradients, sums), measures)

    def _initial(self, stage: int, params: Arrays, state: Arrays) -> TrainState:
        return self._on_stage(self._step.initial(params, state), stage)

    def _is_loss(self, name: str) -> bool:
        return isinstance(self._net.metrics("train").get(name), Loss)

    def _by_name(self, node: Any) -> bool:
        return isinstance(node, dict) and any(name in self._placement.homes for name in node)

    def _on_stage(self, tree: Any, stage: int) -> Any:
        """The tree without the parameters, statistics and updater state of the other stages."""

        def own(node: Any) -> Any:
            homes = self._placement.homes
            return (
                {k: v for k, v in node.items() if homes[k] == stage}
                if self._by_name(node)
                else node
            )

        return jax.tree.map(own, tree, is_leaf=self._by_name)

    def _joined(self, like: TrainState, parts: list[TrainState]) -> TrainState:
        def joined(node: Any, *found: Any) -> Any:
            return (
                {k: v for own in found for k, v in own.items()}
                if self._by_name(node)
                else found[-1]
            )

        return jax.tree.map(joined, like, *parts, is_leaf=self._by_name)


def _sum(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: sum(leaves[1:], leaves[0]), *trees)


def _added(gradients: list[Array], parameter: Array, summed: Any) -> Array:
    if len(gradients) == 1:
        return gradients[0]
    return summed(gradients) if gradients else jnp.zeros_like(parameter)
