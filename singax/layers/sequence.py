"""Layers for padded batches of variable-length sequences."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.layers import masks
from singax.layers.layer import (
    Arrays,
    Context,
    Indices,
    Inputs,
    Layer,
    Result,
    Spec,
    register_layer,
)
from singax.layers.shapes import show


def _check_time(x: Spec) -> None:
    if x.ndim < 2:
        raise InputError("its input has no time axis", hint="a sequence is [batch, time, ...]")


@register_layer("mask")
class Mask(Layer):
    """Attaches a padding mask to a sequence ``[batch, time, ...]``, and zeroes the padding.

    The second input is either the sequence lengths, ``[batch]``, or ``[batch, time]`` with 1 at the
    valid positions and 0 in the padding. The layers that follow leave the padding out.
    """

    arity: ClassVar = (2, 2)
    moves_only: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        x, extent = inputs
        _check_time(x)
        if extent.shape[1:] not in ((), (1,), x.shape[1:2]):
            raise InputError(
                f"its second input should be lengths, {show(x.shape[:1])}, "
                f"or zeros and ones, {show(x.shape[:2])}",
                hint="list the sequence first, as in from: [x, length]",
            )

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        x, extent = inputs
        return {1: Indices(2 if extent.shape == x.shape[:2] else x.shape[1] + 1)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (masks.fill(inputs[0], self.mask(inputs[0], inputs, context)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        x, extent = inputs
        if extent.shape == x.shape[:2]:
            return masks.intersection([context.masks[0], extent != 0])
        real = jnp.arange(x.shape[1]) < extent.reshape(-1, 1)
        return masks.intersection([context.masks[0], real])


@register_layer("first")
class First(Layer):
    """Takes each sequence's first valid time step: ``[batch, time, ...]`` to ``[batch, ...]``.

    It reads a class token, such as BERT's ``[CLS]``, behind left padding too. An empty sequence
    gives zeros.
    """

    moves_only: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        _check_time(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        if mask is None:
            return (x[:, 0],), state
        starts = mask.astype(jnp.int32).argmax(1)
        y = jnp.take_along_axis(x, masks.against(starts, x), 1)[:, 0]
        return (masks.fill(y, mask.any(1)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None


@register_layer("last")
class Last(Layer):
    """Takes each sequence's last valid time step: ``[batch, time, ...]`` to ``[batch, ...]``.

    An empty sequence gives zeros. At that step, the reverse half of a bidirectional layer has read
    only one position, so pool such a layer's output instead.
    """

    moves_only: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        _check_time(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        if mask is None:
            return (x[:, -1],), state
        ends = masks.ends(mask)
        y = jnp.take_along_axis(x, masks.against(jnp.maximum(ends - 1, 0), x), 1)[:, 0]
        return (masks.fill(y, ends > 0),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None
