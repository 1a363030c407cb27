"""Everything that a step reads and writes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from singax.base.errors import InputError
from singax.layers.layer import Arrays
from singax.layers.measure import Sums


class LossScale(NamedTuple):
    """Dynamic loss scaling for float16: ``scale`` doubles after enough ``good_steps`` in a row."""

    scale: Array
    good_steps: Array


class TrainState(NamedTuple):
    """The field names are the first parts of a checkpoint's keys.

    Attributes:
        step: Updates made so far.
        state: The layers' statistics.
        carry: Recurrent state handed from batch to batch, under truncated BPTT.
        average: The moving average of the parameters, if the updater keeps one.
        window: The sums of the training metrics since they were last displayed.
        diverged_at: The first step whose loss was not finite, or 0. From then on the parameters stay.
        rate_factor: What the plateau schedule has made of the rate.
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
        """The parameters and statistics to evaluate with."""
        return {**self.params, **self.average}, self.state


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def to_arrays(tree: Any, *, keep: bool = True) -> dict[str, np.ndarray]:
    """Copies on the host, by name. The device's own buffers are donated to the next step.

    Every process must call this, and those that do not ``keep`` the arrays only lend their parts.
    """
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        if isinstance(array, Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = _whole(array.sharding)(array)
        if keep:
            arrays[_key(path)] = np.array(array)
    return arrays


@functools.cache
def _whole(sharding: Any) -> Any:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))


def from_arrays(arrays: Mapping[str, np.ndarray], template: TrainState) -> TrainState:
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
