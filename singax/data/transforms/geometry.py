"""Transforms that resize, crop, flip or warp images, ``[batch, height, width, channels]``."""

import math
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.scipy.ndimage import map_coordinates

from singax.base.errors import InputError
from singax.base.options import Natural, Positive
from singax.data.readers.resizing import Size
from singax.data.transforms.base import Transform, TransformContext, image_size, register_transform


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("it should be [least, most]")
    return bounds


_Fraction = Annotated[float, pydantic.Field(gt=0, le=1)]


def _max_offset(x: jax.Array, size: tuple[int, int]) -> np.ndarray:
    """The largest top and left offsets at which a crop of ``size`` fits in the images."""
    slack = np.subtract(image_size(x), size)
    if (slack < 0).any():
        raise InputError(f"the crop is {list(size)}, but the images are {list(image_size(x))}")
    return slack


def _centre_crop(x: jax.Array, size: tuple[int, int]) -> jax.Array:
    top, left = _max_offset(x, size) // 2
    return x[:, top : top + size[0], left : left + size[1]]


def _resized(x: jax.Array, size: tuple[int, int], context: TransformContext) -> jax.Array:
    method = "nearest" if context.mask else "bilinear"
    return jax.image.resize(x, (x.shape[0], *size, x.shape[-1]), method)


def _sampled(x: jax.Array, ys: jax.Array, xs: jax.Array, context: TransformContext) -> jax.Array:
    """Interpolate the images at ``[batch, height, width]`` coordinates, with 0 outside."""

    def channel(values: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return map_coordinates(values, [rows, columns], order=0 if context.mask else 1)

    return jax.vmap(jax.vmap(channel, (2, None, None), 2))(x, ys, xs)


def suits_any_size(transform: Transform) -> bool:
    """Whether a transform keeps a mask in line with an image that has another resolution."""
    return isinstance(transform, Resize | Mirror | Rotation)


@register_transform("resize")
class Resize(Transform):
    """Resize images bilinearly, with antialiasing when they shrink."""

    size: Size
    """The height and width of the resized images."""

    geometric: ClassVar = "fixed"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        image_size(x)
        return _resized(x, self.size, context)


@register_transform("centre_crop")
class CentreCrop(Transform):
    """Crop the centre of each image."""

    size: Size
    """The crop's height and width."""

    geometric: ClassVar = "fixed"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        return _centre_crop(x, self.size)


@register_transform("random_crop")
class RandomCrop(Transform):
    """Crop each image at a random position in training, and at its centre otherwise."""

    size: Size | None = None
    """The crop's height and width. By default the image's: with padding, a random shift."""
    padding: Annotated[Natural, pydantic.Field(le=4096)] = 0
    """The width of a border of zeros that is added before cropping."""

    geometric: ClassVar = "random"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        if self.size is None and not self.padding:
            raise InputError('without "size" or "padding" it would do nothing')
        size = self.size or image_size(x)
        image_size(x)
        border = (self.padding, self.padding)
        x = jnp.pad(x, ((0, 0), border, border, (0, 0)))
        if not context.training:
            return _centre_crop(x, size)
        corners = context.uniform((2,), high=_max_offset(x, size) + 1).astype(jnp.int32)
        # With the channels folded into the width, each line of a window is one copy.
        channels = x.shape[-1]

        def window(image: jax.Array, corner: jax.Array) -> jax.Array:
            start = (corner[0], corner[1] * channels)
            return jax.lax.dynamic_slice(image, start, (size[0], size[1] * channels))

        lines = x.reshape(*x.shape[:2], -1)
        return jax.vmap(window)(lines, corners).reshape(len(x), *size, channels)


@register_transform("random_resized_crop")
class RandomResizedCrop(Transform):
    """Crop a region of random area and aspect ratio, and resize it.

    Outside training, it takes the largest centre crop with the result's aspect ratio. A region that
    does not fit is clipped to the image, where torchvision would draw again.
    """

    size: Size
    """The height and width of the result."""
    area: Annotated[tuple[_Fraction, _Fraction], pydantic.AfterValidator(_ascending)] = (0.08, 1.0)
    """The smallest and largest fraction of the image that the crop covers."""
    ratio: Annotated[tuple[Positive, Positive], pydantic.AfterValidator(_ascending)] = (0.75, 4 / 3)
    """The smallest and largest aspect ratio of the crop, as width over height."""

    geometric: ClassVar = "random"

    def central_window(self, full: np.ndarray) -> np.ndarray:
        """The size of the crop outside training, of images whose size is ``full``."""
        size = np.array(self.size)
        return np.asarray(np.maximum(np.rint(size * (full / size).min()), 1), int)

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        full, size = np.array(image_size(x)), np.array(self.size)
        if not context.training:
            height, width = self.central_window(full)
            return _resized(_centre_crop(x, (height, width)), self.size, context)
        low = np.array([self.area[0], math.log(self.ratio[0]), 0, 0])
        high = np.array([self.area[1], math.log(self.ratio[1]), 1, 1])

        def window(image: jax.Array, draws: jax.Array) -> jax.Array:
            stretch = jnp.exp(draws[1] * np.array([-0.5, 0.5]))
            extent = jnp.minimum(jnp.sqrt(draws[0] * full.prod()) * stretch, full)
            zoom, corner = size / extent, draws[2:] * (full - extent)
            if context.mask:
                ys, xs = (corner[i] + (np.arange(size[i]) + 0.5) / zoom[i] for i in (0, 1))
                lines = image.take(ys.astype(jnp.int32), 0, mode="clip")
                return lines.take(xs.astype(jnp.int32), 1, mode="clip")
            shape = (*self.size, image.shape[-1])
            return jax.image.scale_and_translate(
                image, shape, (0, 1), zoom, -corner * zoom, "linear"
            )

        return jax.vmap(window)(x, context.uniform((4,), low, high))


@register_transform("mirror")
class Mirror(Transform):
    """Flip each image with probability 0.5, in training."""

    direction: Literal["horizontal", "vertical"] = "horizontal"
    """The direction of the flip: horizontal swaps left and right."""

    geometric: ClassVar = "random"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        image_size(x)
        if not context.training:
            return x
        flipped = jnp.flip(x, 2 if self.direction == "horizontal" else 1)
        return jnp.where(context.uniform((1, 1, 1)) < 0.5, flipped, x)


@register_transform("rotation")
class Rotation(Transform):
    """Rotate each image about its centre by a random angle, in training. Corners fill with 0."""

    degrees: Annotated[float, pydantic.Field(gt=0, le=180)]
    """The largest angle of rotation, in either direction."""

    geometric: ClassVar = "random"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        height, width = image_size(x)
        if not context.training:
            return x
        angle = context.uniform((1, 1), -1, 1) * math.radians(self.degrees)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
        ys, xs = np.arange(height)[:, None] - middle_y, np.arange(width) - middle_x
        return _sampled(x, middle_y + cos * ys + sin * xs, middle_x + cos * xs - sin * ys, context)


@register_transform("elastic")
class Elastic(Transform):
    """The elastic distortion of Simard et al. (2003), in training.

    Each pixel moves by ``alpha`` times uniform noise in [-1, 1] that a Gaussian has smoothed.
    """

    alpha: Positive = 34.0
    """The strength of the distortion. The defaults suit MNIST."""
    sigma: Positive = 4.0
    """The standard deviation of the Gaussian, in pixels."""

    geometric: ClassVar = "random"

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        height, width = image_size(x)
        if not context.training:
            return x
        # Random bits are most of the cost, and eight a value are plenty once they are smoothed.
        words = jax.vmap(lambda key: jax.random.bits(key, (height, (width + 1) // 2), jnp.uint32))
        levels = jax.lax.bitcast_convert_type(words(context.keys), jnp.int8)
        levels = levels.reshape(len(x), height, 2, -1)[..., :width].swapaxes(1, 2)
        noise = (levels + 0.5) * (self.alpha / 128)
        moves = self._blur(height) @ noise @ self._blur(width).T
        ys, xs = np.arange(height)[:, None], np.arange(width)
        return _sampled(x, ys + moves[:, 0], xs + moves[:, 1], context)

    def _blur(self, size: int) -> np.ndarray:
        """The matrix of a Gaussian blur along an axis of ``size``, with zero padding."""
        kernel = np.exp(-0.5 * (np.arange(-size, size + 1) / self.sigma) ** 2)
        offsets = np.subtract.outer(np.arange(size), np.arange(size))
        return (kernel / kernel.sum())[size + offsets].astype(np.float32)
