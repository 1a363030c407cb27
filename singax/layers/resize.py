"""Layers that change the spatial size of an image or sequence: upsample, crop and pad."""

from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from singax.base.errors import InputError
from singax.layers import masks
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import Margins, Offsets, Sizes, margins, per_axis, show, spatial


@register_layer("upsample")
class Upsample(Layer):
    """Upsamples each spatial axis of ``[batch, *sizes, channels]`` by an integer factor."""

    scale: Sizes = 2
    """The upsampling factor."""
    mode: Literal["nearest", "linear", "bilinear"] = "nearest"
    """The interpolation. ``nearest`` repeats values. ``linear``, or ``bilinear``, interpolates
    between pixel centres, as PyTorch does with ``align_corners=False``.
    """

    def check(self, *inputs: Spec) -> None:
        per_axis(self.scale, len(spatial(inputs[0])), "scale")

    def _enlarged(self, x: Array) -> Array:
        for axis, factor in enumerate(per_axis(self.scale, x.ndim - 2, "scale"), 1):
            if self.mode == "nearest":
                x = jnp.repeat(x, factor, axis)
            else:
                shape = (*x.shape[:axis], x.shape[axis] * factor, *x.shape[axis + 1 :])
                x = jax.image.resize(x, shape, "linear")
        return x

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), valid = inputs, context.valid(inputs[0])
        y = self._enlarged(context.filled(x))
        if valid is None or self.mode == "nearest":
            return (y,), state
        # Next to the padding, the weights of the valid positions must sum to 1, as at any border.
        share = self._enlarged(jnp.broadcast_to(valid, (*x.shape[:-1], 1)).astype(x.dtype))
        return (y / masks.fill(share, self.mask(y, inputs, context), 1),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if context.masks[0] is None:
            return None
        factor = output.shape[1] // inputs[0].shape[1]
        return masks.at(context.masks[0], np.arange(output.shape[1]) // factor)


@register_layer("crop")
class Crop(Layer):
    """Crops ``[batch, *sizes, channels]`` to ``size``, or to the spatial size of a second input."""

    size: Sizes | None = None
    """The spatial size of the output. Leave it out when there is a second input."""
    offset: Offsets | None = None
    """The index at which the crop starts. By default the crop is centred; Caffe's default is 0."""

    arity: ClassVar = (1, 2)
    moves_only: ClassVar = True

    def _kept(self, *inputs: Spec | Array) -> list[slice]:
        sizes = inputs[0].shape[1:-1]
        wanted = per_axis(self.size or inputs[-1].shape[1:-1], len(sizes), "size")
        centred = tuple((size - kept) // 2 for size, kept in zip(sizes, wanted, strict=True))
        starts = per_axis(centred if self.offset is None else self.offset, len(sizes), "offset")
        if any(s < 0 or s + w > size for s, w, size in zip(starts, wanted, sizes, strict=True)):
            place = "" if self.offset is None else f" at {show(starts)}"
            raise InputError(
                f"{show(wanted)}{place} does not fit into {show(sizes)}",
                hint="the first input is the one that is cut; a pad layer enlarges",
            )
        return [slice(start, start + kept) for start, kept in zip(starts, wanted, strict=True)]

    def check(self, *inputs: Spec) -> None:
        spatial(inputs[0])
        if (self.size is None) == (len(inputs) == 1) or inputs[0].ndim != inputs[-1].ndim:
            raise InputError(
                "it needs either size, or a second input with as many axes as the first",
                hint="from: [large, small] crops large to the sizes of small",
            )
        self._kept(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        if self.offset is None:
            masks.refuse(context.masks[0], "the centre depends on the length", "give an offset")
        return (inputs[0][:, *self._kept(*inputs)],), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        own = masks.at(context.masks[0], np.arange(inputs[0].shape[1])[self._kept(*inputs)[0]])
        return masks.intersection([own, *context.masks[1:]])


@register_layer("pad")
class Pad(Layer):
    """Pads each spatial axis of ``[batch, *sizes, channels]``."""

    padding: Margins
    """The number of positions added on each side."""
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    """How the padding is filled, as in ``numpy.pad``."""
    value: float = 0.0
    """The fill value, for ``mode: constant``."""

    @model_validator(mode="after")
    def _value_is_used(self) -> Self:
        if self.value and self.mode != "constant":
            raise ValueError("value goes with mode: constant")
        return self

    def check(self, *inputs: Spec) -> None:
        margins(self.padding, len(spatial(inputs[0])))

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        widths = ((0, 0), *margins(self.padding, x.ndim - 2), (0, 0))
        if self.mode == "constant":
            filled = context.filled(x, self.value)
            return (jnp.pad(filled, widths, constant_values=self.value),), state
        if any(widths[1]):
            cause = f"mode: {self.mode} would read the padding"
            masks.refuse(context.masks[0], cause, "use mode: constant")
        return (jnp.pad(x, widths, self.mode),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        added = output.shape[1] - inputs[0].shape[1]
        return masks.of_windows(context.masks[0], output.shape[1], 1, -added)
