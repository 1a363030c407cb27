"""Layers that rearrange, select or repeat values. None of them changes axis 0, the batch."""

import itertools
import math
from typing import Annotated, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, Integer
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
from singax.layers.shapes import feature_axis, show

_END_MASK = "a flatten layer sets the padding to zero and ends the mask"


class _Rearrangement(Layer):
    """Base class for layers that do no arithmetic, and so keep their input's dtype."""

    moves_only: ClassVar = True


@register_layer("flatten")
class Flatten(_Rearrangement):
    """Flattens ``[batch, ...]`` to ``[batch, features]``, with the channels varying fastest.

    Masked positions become zeros, and the output has no mask.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        return (context.filled(x).reshape(x.shape[0], math.prod(x.shape[1:])),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None


@register_layer("reshape")
class Reshape(_Rearrangement):
    """Reshapes each example, keeping its values in row-major order."""

    shape: tuple[Annotated[Integer, Field(ge=-1)], ...]
    """The new shape, without the batch axis. 0 copies the input's size at that position, and one -1
    is inferred.
    """

    def _sizes(self, x: Spec | Array) -> tuple[int, ...]:
        row = x.shape[1:]
        if self.shape.count(-1) > 1 or 0 in self.shape[len(row) :]:
            raise InputError(
                f"the shape {show(self.shape)} leaves a size open",
                hint="use -1 once at most, and 0 only where the input has an axis",
            )
        sizes = [size or row[axis] for axis, size in enumerate(self.shape)]
        rest = math.prod(row) // math.prod(size for size in sizes if size != -1)
        sizes = [rest if size == -1 else size for size in sizes]
        if math.prod(sizes) != math.prod(row):
            raise InputError(
                f"a row of {math.prod(row)} values does not fit the shape {show(self.shape)}",
                hint="leave the batch out of shape; -1 stands for the size that remains",
            )
        return tuple(sizes)

    def check(self, *inputs: Spec) -> None:
        self._sizes(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        y = x.reshape(x.shape[0], *self._sizes(x))
        if y.shape[:2] != x.shape[:2]:
            masks.refuse(context.masks[0], "it changes the time axis", _END_MASK)
        return (y,), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]


@register_layer("permute")
class Permute(_Rearrangement):
    """Transposes the axes: ``order: [0, 3, 1, 2]`` puts an image's channels first."""

    order: tuple[Integer, ...]
    """The input axis that each output axis comes from. The leading 0 may be left out."""

    def _order(self, x: Spec | Array) -> tuple[int, ...]:
        given = self.order[1:] if self.order[:1] == (0,) else self.order
        order = (0, *(axis + x.ndim if axis < 0 else axis for axis in given))
        if sorted(order) != list(range(x.ndim)):
            raise InputError(
                f"the order {show(self.order)} does not name each axis once, with the batch first",
                hint=f"{show(range(x.ndim))} would leave the input as it is",
            )
        return order

    def check(self, *inputs: Spec) -> None:
        self._order(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        order = self._order(inputs[0])
        if order[:2] != (0, 1):
            masks.refuse(context.masks[0], "it moves the time axis", _END_MASK)
        return (inputs[0].transpose(order),), state


@register_layer("slice")
class Slice(_Rearrangement):
    """Slices one axis, as ``x[start:stop:step]`` does. To cut it into pieces, use ``split``."""

    axis: Integer = -1
    """The axis to slice. Axis 0 is the batch."""
    start: Integer = 0
    """The first index of the slice. A negative one counts from the end."""
    stop: Integer | None = None
    """The index at which the slice stops, exclusive; by default the end. A negative one counts from
    the end.
    """
    step: Count = 1
    """The step between the indices of the slice."""

    def _range(self, x: Spec | Array) -> range:
        return range(x.shape[self.axis])[self.start : self.stop : self.step]

    def check(self, *inputs: Spec) -> None:
        size = inputs[0].shape[feature_axis(self.axis, inputs[0])]
        if max(abs(self.start), abs(self.stop or 0)) > size or not self._range(inputs[0]):
            stop = "" if self.stop is None else self.stop
            raise InputError(
                f"{self.start}:{stop} is not a part of axis {self.axis}, whose size is {size}",
                hint="start counts from 0, and stop is one past the last index",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), kept = inputs, self._range(inputs[0])
        axis = feature_axis(self.axis, x)
        if axis == 1 and self.start < 0:
            hint = "a last layer gives each sequence's own last position"
            masks.refuse(context.masks[0], "a negative start would count from the padding", hint)
        return (lax.slice_in_dim(x, kept.start, kept.stop, kept.step, axis),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if feature_axis(self.axis, output) != 1:
            return context.masks[0]
        kept, dropped = np.array(self._range(inputs[0])), max(-(self.stop or 0), 0)
        return masks.intersection(masks.at(context.masks[0], kept + n) for n in (0, dropped))


@register_layer("split")
class Split(_Rearrangement):
    """Splits one axis into pieces, which other layers read as ``name``, ``name:1`` and so on.

    This is Caffe's and SINGA's slice layer. Their split layer, which makes copies, is never needed:
    any number of layers can read one output.
    """

    axis: Integer = -1
    """The axis to split. Axis 0 is the batch."""
    parts: Count | None = None
    """The number of equal pieces to split into. Give this or ``points``."""
    points: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    """The indices at which the second and later pieces begin. Give this or ``parts``."""

    @model_validator(mode="after")
    def _parts_or_points(self) -> Self:
        if (self.parts is None) == (self.points is None):
            raise ValueError("it needs either parts or points")
        return self

    def check(self, *inputs: Spec) -> None:
        size = inputs[0].shape[feature_axis(self.axis, inputs[0])]
        if self.parts and size % self.parts:
            raise InputError(
                f"a size of {size} does not divide into {self.parts} equal parts",
                hint="points cuts into pieces of any sizes",
            )
        if self.points and any(a >= b for a, b in itertools.pairwise((*self.points, size))):
            raise InputError(
                f"its points must rise, and stay below the size of {size}",
                hint="points are indices, not sizes: [2, 5] gives pieces of 2, 3 and the rest",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        if feature_axis(self.axis, x) == 1:
            masks.refuse(context.masks[0], "it cuts the time axis", "use a slice for each piece")
        return tuple(jnp.split(x, self.parts or self.points or (), self.axis)), state


@register_layer("tile")
class Tile(_Rearrangement):
    """Tiles the input along one axis: ``a b`` becomes ``a b a b``."""

    repeats: Count
    """The number of copies of the input."""
    axis: Integer = -1
    """The axis to tile along. Axis 0 is the batch."""

    def check(self, *inputs: Spec) -> None:
        feature_axis(self.axis, inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), axis = inputs, feature_axis(self.axis, inputs[0])
        return (jnp.tile(x, [self.repeats if a == axis else 1 for a in range(x.ndim)]),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if context.masks[0] is None:
            return None
        positions = np.arange(output.shape[1]) % inputs[0].shape[1]
        return masks.at(context.masks[0], positions)


@register_layer("gather")
class Gather(_Rearrangement):
    """Gathers along axis 1 of the first input, at the indices that the second input holds.

    Values ``[batch, size, ...]`` and indices ``[batch, n]`` give ``[batch, n, ...]``.
    """

    arity: ClassVar = (2, 2)

    def check(self, *inputs: Spec) -> None:
        feature_axis(1, inputs[0])
        if inputs[1].ndim != 2:
            raise InputError(
                "its second input should be a list of indices for each row",
                hint="list the values first and the indices second",
            )

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return {1: Indices(inputs[0].shape[1])}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, picks = inputs
        masks.refuse(context.masks[0], "it picks along the time axis", _END_MASK)
        return (jnp.take_along_axis(x, masks.against(picks.astype(jnp.int32), x), 1),), state
