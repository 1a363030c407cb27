"""One training step, as pure functions of the state and a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from singax.algorithms import Step
from singax.compiler.lower import named_key
from singax.data import augment
from singax.graph.variables import Parameter
from singax.layers import Loss
from singax.layers.layer import Arrays, Spec
from singax.layers.measure import Sums
from singax.prepare import PreparedJob
from singax.training.state import LossScale, TrainState

_FIRST_LOSS_SCALE = 2.0**15
_STEPS_BEFORE_GROWTH = 2000

Part = tuple[Arrays, Mapping[str, Sums]]
"""The gradients and the metrics' sums of a batch, or of some of its parts."""

ROW = "row"
"""The one field of a batch whose data is already on the device."""


class Measure(NamedTuple):
    """What the update must know of all gradients, when each stage holds only its own."""

    squares: Array
    finite: Array


class TrainStep:
    """A step is `gradients` and then `update`; all randomness comes from the seed and the step."""

    def __init__(self, prepared: PreparedJob) -> None:
        self._prepared, self._net = prepared, prepared.net
        self._train, self._updater = prepared.job.train, prepared.job.updater
        self._trained = {k: p for k, p in prepared.net.parameters.items() if not p.frozen}
        self.shown = [
            name for name, layer in prepared.net.metrics("train").items() if layer.additive
        ]

    def first_weights(self, given: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        """Those of step 0; ``given`` replaces parameters and statistics by name."""
        key, put = named_key(jax.random.key(self._train.seed), "init"), self._prepared.placement.put
        params: dict[str, Array] = {}
        for name in self._net.parameters:  # one by one, since all may not fit on one device
            params |= put({name: given[name] if name in given else self._net.draw(key, name)})
        return params, put({k: given.get(k, v) for k, v in self._net.statistics(key).items()})

    def template(self) -> TrainState:
        """The state's shapes and types."""
        params = {name: Spec(p.shape, jnp.float32) for name, p in self._net.parameters.items()}
        state = {k: Spec(s.shape, jnp.float32) for k, s in self._net.state.items() if not s.carry}
        return jax.eval_shape(self.initial, params, state)

    def initial(self, params: Arrays, state: Arrays) -> TrainState:
        """The whole state at step 0."""
        trained = self.trained_of(params)
        carries, scaled = self._train.algorithm.carries, self._train.precision == "f16"
        return TrainState(
            step=jnp.int32(0),
            params=params,
            state=state,
            carry=self._net.carry(self._train.batch_size) if carries else {},
            updater=self._updater.chain(self.rate(0), self._settings(trained)).init(trained),
            average=trained if self._updater.average else {},
            loss_scale=LossScale(jnp.float32(_FIRST_LOSS_SCALE), jnp.int32(0)) if scaled else None,
            window=self._empty_window(),
            diverged_at=jnp.int32(0),
            rate_factor=jnp.float32(1),
        )

    def _empty_window(self) -> dict[str, Sums]:
        signatures = self._net.signatures["train"]
        specs = {name: signatures[name].outputs[0] for name in self.shown}
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape, jnp.float32), specs)

    def __call__(self, state: TrainState, batch: Arrays) -> TrainState:
        rows = jnp.arange(self._train.batch_size)
        after = self.update(*self.gradients(state, self.augmented(state, batch), rows))
        return after._replace(
            carry=optax.tree.where(after.diverged_at == 0, after.carry, state.carry)
        )

    def augmented(self, state: TrainState, batch: Arrays) -> Arrays:
        return self._augmented(state.step, batch)

    def gathered(self, batch: Arrays, table: Arrays) -> Arrays:
        """A batch on its devices. With a ``table`` of all the data, it was just row numbers."""
        if table:
            batch = {name: values[batch[ROW]] for name, values in table.items()}
        return self._prepared.placement.by_rows(batch)

    def split(
        self, step: Array, batch: Arrays, table: Arrays, parts: int
    ) -> list[tuple[Arrays, Array]]:
        """The augmented batch in parts, each with its rows' places in the whole."""
        batch = self._augmented(step, self.gathered(batch, table))
        size = self._train.batch_size // parts
        return [
            (
                self._prepared.placement.by_rows({k: v[at : at + size] for k, v in batch.items()}),
                at + jnp.arange(size),
            )
            for at in range(0, self._train.batch_size, size)
        ]

    def carried(self, step: Array, variables: Arrays) -> Arrays:
        """The layers' state as a step begins: an epoch starts with fresh carries."""
        epoch_starts, specs = step % self._prepared.steps_per_epoch == 0, self._net.state
        return {
            name: jnp.where(epoch_starts, specs[name].fill, array) if specs[name].carry else array
            for name, array in variables.items()
        }

    def gradients(
        self, state: TrainState, batch: Arrays, rows: Array, counts: Arrays | None = None
    ) -> tuple[TrainState, Part]:
        """The state with new statistics, and the gradients of one batch or part."""
        scale = state.loss_scale and state.loss_scale.scale
        step = Step(self.key(state.step, "net"), rows, scale, counts)
        variables = self.carried(state.step, {**state.state, **state.carry})
        found, (variables, sums) = self._train.algorithm.gradients(
            self._net, state.params, variables, batch, step
        )
        gradients = {k: found.get(k, jnp.zeros_like(state.params[k])) for k in self._trained}
        state = state._replace(
            state={name: variables[name] for name in state.state},
            carry={name: variables[name] for name in state.carry},
        )
        return state, (gradients, {name: sums[name] for name in self.shown})

    def counts(self, state: TrainState, batch: Arrays) -> Arrays:
        """Each loss's count in a whole batch, per part. XLA drops the layers that it does not need."""
        _, (_, sums) = self._net.loss(state.params, state.state, batch, self.key(state.step, "net"))
        losses = [k for k, layer in self._net.metrics("train").items() if isinstance(layer, Loss)]
        return {name: sums[name]["count"] / self._train.accumulate for name in losses}

    @property
    def needs_measure(self) -> bool:
        return bool(self._updater.clip_norm or self._train.precision == "f16" or self._train.debug)

    def measure(self, gradients: Arrays) -> Measure:
        clamped = self._updater.clamp().update(self._mean(gradients), optax.EmptyState())[0]
        squares = sum((jnp.square(g).sum() for g in clamped.values()), jnp.float32(0))
        return Measure(squares, _all_finite(gradients))

    def update(
        self, state: TrainState, whole: Part, measures: list[Measure] | None = None
    ) -> TrainState:
        """Apply the gradients, which are summed over the parts of the batch.

        A stage passes its own part of the state, and the ``measures`` of all stages.
        """
        gradients, sums = self._mean(whole[0]), whole[1]
        trained, rule = self.trained(state), self._updater
        finite = (
            jnp.stack([m.finite for m in measures]).all() if measures else _all_finite(gradients)
        )
        if measures and rule.clip_norm:
            norm = jnp.sqrt(sum(measure.squares for measure in measures))
            clamped = rule.clamp().update(gradients, optax.EmptyState())[0]
            gradients = optax.tree.scale(jnp.minimum(1, rule.clip_norm / norm), clamped)
            rule = rule.model_copy(update={"clip_value": None, "clip_norm": None})
        chain = rule.chain(self.rate(state.step) * state.rate_factor, self._settings(trained))
        updates, updater = chain.update(gradients, state.updater, trained)
        step, loss_scale = state.step + 1, state.loss_scale
        sound = jnp.isfinite(self._net.objective(sums))
        if self._train.debug and loss_scale is None:  # it costs a pass over the gradients
            sound &= finite
        diverged_at = jnp.where((state.diverged_at == 0) & ~sound, step, state.diverged_at)
        # The parameters then stay as they were, so that the step can be replayed.
        updates = jax.tree.map(lambda update: jnp.where(diverged_at == 0, update, 0), updates)
        moved = optax.apply_updates(trained, updates), updater
        if loss_scale is not None:
            moved = optax.tree.where(finite, moved, (trained, state.updater))
            loss_scale = _adjusted(loss_scale, finite)
        return state._replace(
            step=step,
            params={**state.params, **moved[0]},
            updater=moved[1],
            average=self._averaged(state.average, moved[0], step),
            loss_scale=loss_scale,
            window=jax.tree.map(lambda a, b: a + b.astype(a.dtype), state.window, sums),
            diverged_at=diverged_at,
        )

    def trained(self, state: TrainState) -> Arrays:
        return self.trained_of(state.params)

    def trained_of(self, params: Arrays) -> Arrays:
        return {name: params[name] for name in self._trained if name in params}

    def rate(self, step: Array | int) -> Array:
        return self._updater.schedule(self._updater.lr, step, self._prepared.total_steps)

    def _averaged(self, average: Arrays, params: Arrays, step: Array) -> Arrays:
        if self._updater.average is None:
            return average
        # The plain mean at first, so that the random initial weights have no part in it.
        share = jnp.maximum(1 - self._updater.average, 1 / step)
        return optax.incremental_update(params, average, share)

    def key(self, step: Array, purpose: str) -> Array:
        return jax.random.fold_in(named_key(jax.random.key(self._train.seed), purpose), step)

    def _augmented(self, step: Array, batch: Arrays) -> Arrays:
        job, key = self._prepared.job, self.key(step, "data")
        rows = jnp.arange(self._train.batch_size)
        return augment(
            job.data, self._prepared.data.schema, batch, key=key, rows=rows, training=True
        )

    def _mean(self, gradients: Arrays) -> Arrays:
        return jax.tree.map(lambda g: g / self._train.accumulate, gradients)

    def _settings(self, trained: Arrays) -> dict[str, Parameter]:
        return {name: self._trained[name] for name in trained}


def _all_finite(gradients: Arrays) -> Array:
    return jnp.array([jnp.isfinite(g).all() for g in gradients.values()], bool).all()


def _adjusted(loss_scale: LossScale, finite: Array) -> LossScale:
    good_steps = jnp.where(finite, loss_scale.good_steps + 1, 0)
    grows = good_steps == _STEPS_BEFORE_GROWTH
    scale = loss_scale.scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
    return LossScale(jnp.clip(scale, 2.0**-14, 2.0**24), jnp.where(grows, 0, good_steps))
