"""One training step, as pure functions of the prepared job, the state and a batch.

All randomness comes from the seed and the step number, so a resumed run repeats it exactly.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from singax.algorithms import Step
from singax.algorithms.extras import as_sums
from singax.compiler.lower import named_key
from singax.data import augment
from singax.graph.variables import MAIN_UPDATER
from singax.job.job import updaters_of
from singax.kernels.native import Library
from singax.layers import Loss
from singax.layers.layer import Arrays
from singax.layers.measure import Sums
from singax.prepare import PreparedJob
from singax.training.state import GRADIENT_NORM, LossScale, TrainState, logged_metrics, trainable
from singax.updaters import Updater
from singax.updaters.fused import can_fuse, fused_update
from singax.updaters.groups import group_of, learning_rate

_STEPS_BEFORE_GROWTH = 2000


class Gradients(NamedTuple):
    """The gradients of the trainable parameters, and the metrics' sums over the same rows."""

    grads: Arrays
    sums: Mapping[str, Sums]


class StageNorm(NamedTuple):
    """Squared gradient norm and finiteness of one pipeline stage, for clipping and the log."""

    squared: Array
    finite: Array


def train_step(prepared: PreparedJob, state: TrainState, batch: Arrays) -> TrainState:
    """Augment a batch, compute its gradients and update the state."""
    rows = jnp.arange(prepared.job.train.batch_size)
    batch = augment_batch(prepared, state.step, batch)
    after, gradients = compute_gradients(prepared, state, batch, rows)
    after = apply_gradients(prepared, after, gradients)
    # A step that diverged is replayed to find the cause, so it must leave its inputs as they were.
    return after._replace(carry=optax.tree.where(after.diverged_at == 0, after.carry, state.carry))


def step_key(prepared: PreparedJob, step: Array, purpose: str) -> Array:
    """A step's random key for one purpose: ``"data"`` for augmentation, ``"net"`` for dropout."""
    return jax.random.fold_in(named_key(jax.random.key(prepared.job.train.seed), purpose), step)


def augment_batch(prepared: PreparedJob, step: Array, batch: Arrays) -> Arrays:
    """Apply the job's transforms to a whole training batch."""
    job, key = prepared.job, step_key(prepared, step, "data")
    rows = jnp.arange(job.train.batch_size)
    return augment(job.data, prepared.data.schema, batch, key=key, rows=rows, training=True)


def split_batch(
    prepared: PreparedJob, step: Array, batch: Arrays, parts: int
) -> list[tuple[Arrays, Array]]:
    """Augment a batch and cut it into equal parts, each with its rows' indices in the whole."""
    constrain_batch, batch_size = prepared.placement.constrain_batch, prepared.job.train.batch_size
    batch, size = augment_batch(prepared, step, batch), batch_size // parts
    return [
        (constrain_batch({k: v[at : at + size] for k, v in batch.items()}), at + jnp.arange(size))
        for at in range(0, batch_size, size)
    ]


def loss_counts(prepared: PreparedJob, state: TrainState, batch: Arrays) -> Arrays:
    """For each loss, the mean number of targets in one accumulated part of an augmented batch.

    This costs little under ``jit``: XLA drops every layer that the counts do not depend on.
    """
    net, key = prepared.net, step_key(prepared, state.step, "net")
    _, (_, sums) = net.loss(state.params, state.state, batch, key)
    losses = [name for name, layer in net.metrics("train").items() if isinstance(layer, Loss)]
    return {name: sums[name]["count"] / prepared.job.train.accumulate for name in losses}


def reset_carries(prepared: PreparedJob, step: Array, variables: Arrays) -> Arrays:
    """The layers' state, with the recurrent carries reset if ``step`` begins an epoch."""
    epoch_starts, specs = step % prepared.steps_per_epoch == 0, prepared.net.state
    return {
        name: jnp.where(epoch_starts, specs[name].fill, array) if specs[name].carry else array
        for name, array in variables.items()
    }


def compute_gradients(
    prepared: PreparedJob,
    state: TrainState,
    batch: Arrays,
    rows: Array,
    counts: Arrays | None = None,
) -> tuple[TrainState, Gradients]:
    """The forward and backward passes: the state with new statistics, and the gradients.

    Args:
        batch: An augmented batch, or one part of it under gradient accumulation.
        rows: The index of each row in the whole batch, which seeds its dropout.
        counts: Under gradient accumulation, the whole batch's `loss_counts`.
    """
    net, scale = prepared.net, state.loss_scale and state.loss_scale.scale
    step = Step(step_key(prepared, state.step, "net"), rows, scale, counts)
    variables = reset_carries(prepared, state.step, {**state.state, **state.carry})
    found, (variables, sums) = prepared.job.train.algorithm.gradients(
        net, state.params, variables, batch, step
    )
    grads = {k: found.get(k, jnp.zeros_like(p)) for k, p in trainable(net, state.params).items()}
    state = state._replace(
        state={name: variables[name] for name in state.state},
        carry={name: variables[name] for name in state.carry},
    )
    logged = {name: sums[name] for name in logged_metrics(net)}
    return state, Gradients(grads, logged | {k: as_sums(sums[k]) for k in prepared.extra_sums})


def apply_gradients(
    prepared: PreparedJob,
    state: TrainState,
    gradients: Gradients,
    stages: list[StageNorm] | None = None,
) -> TrainState:
    """The optimizer's half of a step: update the parameters, their EMA and the metrics' sums.

    Args:
        state: The whole state, or one pipeline stage's part of it.
        gradients: Summed over the accumulated parts of the batch.
        stages: In a pipeline, the `StageNorm` of every stage.
    """
    net, step = prepared.net, state.step + 1
    params, grads = trainable(net, state.params), _mean_over_parts(prepared, gradients.grads)
    finite = _gradients_finite(prepared, grads, stages)
    diverged_at = _diverged_at(prepared, state, gradients.sums, finite)
    updated, norm = _optimizer_step(prepared, state, grads, stages, apply=diverged_at == 0)
    sums = {**gradients.sums, GRADIENT_NORM: _norm_sums(norm)}
    if state.loss_scale is not None:  # float16 skips a step whose gradients overflowed
        updated = optax.tree.where(finite, updated, (params, state.updater))
    return state._replace(
        step=step,
        params={**state.params, **updated[0]},
        updater=updated[1],
        average=_update_ema(prepared.job.updater.average, state.average, updated[0], step),
        loss_scale=state.loss_scale and _adjust_loss_scale(state.loss_scale, finite),
        window=jax.tree.map(lambda a, b: a + b.astype(a.dtype), state.window, sums),
        diverged_at=diverged_at,
    )


def native_library(prepared: PreparedJob) -> Library | None:
    """The native kernels, if the job uses them and runs on one CPU device."""
    return (
        prepared.net.kernels.single_device_library() if prepared.placement.mesh.size == 1 else None
    )


def stage_norm(prepared: PreparedJob, grads: Arrays) -> StageNorm:
    """The `StageNorm` of one pipeline stage's gradients, after clipping by value."""
    squared = _squared_norm(prepared.job.updater, _mean_over_parts(prepared, grads))
    return StageNorm(squared, _gradients_finite(prepared, grads, None))


def _squared_norm(updater: Updater, grads: Arrays) -> Array:
    clipped = _clip_by_value(updater, grads)
    return sum((jnp.square(g).sum() for g in clipped.values()), jnp.float32(0))


def _joint_norm(stages: list[StageNorm]) -> Array:
    return jnp.sqrt(sum(stage.squared for stage in stages))


def _norm_sums(norm: Array) -> Sums:
    """A step's share of the logged gradient norm. A step that overflowed has none."""
    finite = jnp.isfinite(norm)
    return {"total": jnp.where(finite, norm, 0), "count": finite}


def _optimizer_step(
    prepared: PreparedJob,
    state: TrainState,
    grads: Arrays,
    stages: list[StageNorm] | None,
    *,
    apply: Array,
) -> tuple[tuple[Arrays, optax.OptState], Array]:
    """The new trainable parameters and optimizer state, and the norm that ``clip_norm`` limits.

    Unless ``apply``, the parameters stay.
    """
    main, updaters = prepared.job.updater, updaters_of(prepared.job)
    if len(updaters) == 1 and not stages:
        return _update(prepared, MAIN_UPDATER, state, grads, apply=apply, clip=True)
    # No updater sees all gradients, so they are clipped here.
    norm = _joint_norm(stages) if stages else jnp.sqrt(_squared_norm(main, grads))
    grads = _clip_by_value(main, grads)
    if main.clip_norm:
        grads = optax.tree.scale(jnp.minimum(1, main.clip_norm / norm), grads)
    if len(updaters) == 1:
        return _update(prepared, MAIN_UPDATER, state, grads, apply=apply)[0], norm
    params, states = dict[str, Array](), {}
    for key, own in state.updater.items():
        group = group_of(key, prepared.net.parameters, grads)
        (new, states[key]), _ = _update(
            prepared, key, state._replace(updater=own), group, apply=apply
        )
        params |= new
    return (params, states), norm


def _update(
    prepared: PreparedJob,
    key: str,
    state: TrainState,
    grads: Arrays,
    *,
    apply: Array,
    clip: bool = False,
) -> tuple[tuple[Arrays, optax.OptState], Array]:
    """The step of the updater ``key`` for the parameters in ``grads``, and their gradients' norm."""
    updater, main = updaters_of(prepared.job)[key], prepared.job.updater
    rate = learning_rate(updater, main, state.step, prepared.total_steps, state.rate_factor)
    if not clip:
        updater = updater.model_copy(update={"clip_value": None, "clip_norm": None})
    params = {k: p for k, p in trainable(prepared.net, state.params).items() if k in grads}
    parameters = {name: prepared.net.parameters[name] for name in params}
    if (library := native_library(prepared)) and can_fuse(updater, params):
        return fused_update(
            library, updater, rate, parameters, grads, state.updater, params, apply=apply
        )
    updates, optimizer_state = updater.chain(rate, parameters).update(grads, state.updater, params)
    params = optax.apply_updates(params, _zero_unless(apply, updates))
    return (params, optimizer_state), jnp.sqrt(_squared_norm(updater, grads))


def _mean_over_parts(prepared: PreparedJob, grads: Arrays) -> Arrays:
    parts = prepared.job.train.accumulate
    return grads if parts == 1 else jax.tree.map(lambda g: g / parts, grads)


def _clip_by_value(updater: Updater, grads: Arrays) -> Arrays:
    return updater.clamp().update(grads, optax.EmptyState())[0]


def _gradients_finite(
    prepared: PreparedJob, grads: Arrays, stages: list[StageNorm] | None
) -> Array:
    """Whether all gradients are finite. Only float16 and debugging ask; otherwise this is true."""
    if stages:
        return jnp.stack([stage.finite for stage in stages]).all()
    train = prepared.job.train
    return _all_finite(grads) if train.precision == "f16" or train.debug else jnp.array(True)


def _diverged_at(
    prepared: PreparedJob, state: TrainState, sums: Mapping[str, Sums], grads_finite: Array
) -> Array:
    """The number of the first step that was not finite, the current one included, or 0."""
    finite = jnp.isfinite(prepared.net.objective(sums))
    if prepared.job.train.debug and state.loss_scale is None:  # it costs a pass over the gradients
        finite &= grads_finite
    return jnp.where((state.diverged_at == 0) & ~finite, state.step + 1, state.diverged_at)


def _zero_unless(condition: Array, updates: Arrays) -> Arrays:
    return jax.tree.map(lambda update: jnp.where(condition, update, 0), updates)


def _all_finite(grads: Arrays) -> Array:
    return jnp.array([jnp.isfinite(g).all() for g in grads.values()], bool).all()


def _update_ema(decay: float | None, average: Arrays, params: Arrays, step: Array) -> Arrays:
    """Move the parameters' exponential moving average (EMA) towards their new values.

    It begins as the plain mean, so that the random initial weights have no part in it.
    """
    if decay is None:
        return average
    return optax.incremental_update(params, average, jnp.maximum(1 - decay, 1 / step))


def _adjust_loss_scale(loss_scale: LossScale, finite: Array) -> LossScale:
    """Halve float16's loss scale after an overflow, and double it after many steps without one."""
    good_steps = jnp.where(finite, loss_scale.good_steps + 1, 0)
    grows = good_steps == _STEPS_BEFORE_GROWTH
    scale = loss_scale.scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
    return LossScale(jnp.clip(scale, 2.0**-14, 2.0**24), jnp.where(grows, 0, good_steps))
