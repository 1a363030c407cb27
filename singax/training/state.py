"""The training state: its structure, its value at step 0, and its form in a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from singax.algorithms.extras import as_sums
from singax.base.errors import InputError
from singax.compiler import Net
from singax.compiler.lower import named_key
from singax.compiler.net import free_initializers
from singax.job.job import updaters_of
from singax.layers.layer import Arrays, Spec
from singax.layers.measure import Sums
from singax.prepare import PreparedJob
from singax.updaters.groups import init_updaters

GRADIENT_NORM = "gradient_norm:0"
"""The key of the gradients' norm in `TrainState.window`. No layer can have such a name."""
_INITIAL_LOSS_SCALE = 2.0**15
_FEW_SHAPES = 8
"""The initializers of so few shapes stay compiled, for the next of many small runs."""


class LossScale(NamedTuple):
    """Dynamic loss scaling for float16: ``scale`` doubles after enough ``good_steps`` in a row."""

    scale: Array
    good_steps: Array


class TrainState(NamedTuple):
    """Everything that a training step reads and writes. The field names start a checkpoint's keys.

    Attributes:
        step: The number of updates made so far.
        params: The parameters, frozen ones included.
        state: The layers' statistics, such as batch norm's running mean.
        carry: Recurrent state that passes from batch to batch under truncated BPTT.
        updater: The optimizer state of the optax chain.
        average: The exponential moving average (EMA) of the parameters, if the updater keeps one.
        loss_scale: The dynamic loss scale, under float16.
        window: The sums of the training metrics and the gradients' norm since they were last logged.
        diverged_at: The first step whose loss was not finite, or 0. It freezes the parameters.
        rate_factor: The plateau schedule's multiplier of the learning rate.
    """

    step: Array
    params: Arrays
    state: Arrays
    carry: Arrays
    updater: Any
    average: Arrays
    loss_scale: LossScale | None
    window: Mapping[str, Sums]
    diverged_at: Array
    rate_factor: Array

    def weights(self) -> tuple[Arrays, Arrays]:
        """The parameters, or their EMA where there is one, and the running statistics."""
        return {**self.params, **self.average}, self.state

    def metric_sums(self) -> dict[str, Sums]:
        """The part of ``window`` that comes from the forward pass."""
        return {name: sums for name, sums in self.window.items() if name != GRADIENT_NORM}


def init_weights(prepared: PreparedJob, given: dict[str, Any]) -> tuple[Arrays, Arrays]:
    """Initial parameters and batch statistics, on their devices.

    Args:
        given: Arrays to use by name in place of the initializers, as from ``train.init_from``.
            Each is removed once it is on the devices, so that the model is never in memory twice.
    """
    net, put = prepared.net, prepared.placement.put
    key = named_key(jax.random.key(prepared.job.train.seed), "init")
    params: dict[str, Array] = {}
    for name in net.parameters:  # one by one, since all may not fit on one device
        params |= put({name: given.pop(name) if name in given else net.draw(key, name)})
    if len({array.shape for array in params.values()}) > _FEW_SHAPES:
        free_initializers()
    return params, put({k: given.pop(k, v) for k, v in net.statistics(key).items()})


def init_state(prepared: PreparedJob, params: Arrays, statistics: Arrays) -> TrainState:
    """The training state at step 0, around the given weights."""
    net, train, updater = prepared.net, prepared.job.train, prepared.job.updater
    trained = trainable(net, params)
    loss_scale = LossScale(jnp.float32(_INITIAL_LOSS_SCALE), jnp.int32(0))
    sums = {name: net.signatures["train"][name].outputs[0] for name in logged_metrics(net)}
    sums |= {name: as_sums(0) for name in (*prepared.extra_sums, GRADIENT_NORM)}
    return TrainState(
        step=jnp.int32(0),
        params=params,
        state=statistics,
        carry=net.carry(train.batch_size) if train.algorithm.carries else {},
        updater=init_updaters(updaters_of(prepared.job), net.parameters, trained),
        average=trained if updater.average else {},
        loss_scale=loss_scale if train.precision == "f16" else None,
        window=jax.tree.map(lambda spec: jnp.zeros(spec.shape, jnp.float32), sums),
        diverged_at=jnp.int32(0),
        rate_factor=jnp.float32(1),
    )


def abstract_state(prepared: PreparedJob) -> TrainState:
    """The shapes and types of the training state. Nothing is allocated."""
    net = prepared.net
    params = {name: Spec(p.shape, jnp.float32) for name, p in net.parameters.items()}
    statistics = {k: Spec(s.shape, jnp.float32) for k, s in net.state.items() if not s.carry}
    return jax.eval_shape(functools.partial(init_state, prepared), params, statistics)


def trainable(net: Net, params: Arrays) -> Arrays:
    """The entries of ``params`` that are not frozen, in the net's order."""
    return {k: params[k] for k, p in net.parameters.items() if k in params and not p.frozen}


def logged_metrics(net: Net) -> list[str]:
    """The losses and metrics that training logs: those whose sums add up over batches."""
    return [name for name, layer in net.metrics("train").items() if layer.additive]


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def to_arrays(tree: Any, *, keep: bool = True, copy: bool = True) -> dict[str, np.ndarray]:
    """Copy a tree of device arrays to the host, under the keys that a checkpoint gives them.

    Sharded arrays are gathered, so every process must call this; one that passes ``keep=False``
    takes part and gets nothing. Pass ``copy=False`` to get views of a CPU's buffers, but drop them
    before the next step, which reuses those.
    """
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        if isinstance(array, Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = _all_gather(array.sharding)(array)
        if keep:
            arrays[_key(path)] = np.array(array) if copy else np.asarray(array)
    return arrays


@functools.cache
def _all_gather(sharding: Any) -> Any:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))


def from_arrays(arrays: Mapping[str, np.ndarray], template: TrainState) -> TrainState:
    """The inverse of `to_arrays`: a state with the structure of ``template``, still on the host."""

    def stored(path: Any, spec: Any) -> Any:
        array = arrays.get(_key(path))
        if array is not None and _is_key(spec):
            return jax.random.wrap_key_data(jnp.asarray(array))
        if array is not None and array.shape == spec.shape:
            return array.astype(spec.dtype, copy=False)
        if _key(path).startswith("window/"):  # a metric may change its sums; they are only shown
            return np.zeros(spec.shape, spec.dtype)
        raise InputError(
            f"the checkpoint has no {_key(path)} of shape {list(spec.shape)}",
            hint="resume with the releases listed in run.json, or start anew with train.init_from",
        )

    return jax.tree.map_with_path(stored, template)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
