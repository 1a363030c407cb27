"""The encoding for nets imported from Caffe or SINGA, whose images are channels-first (NCHW)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.data.columns import Column, LazyColumn, digest, in_memory, whole_column
from singax.data.encodings.base import Encoding, Field, Numbers, Role, Shape
from singax.data.encodings.pixels import Pixels
from singax.data.readers.images import ImageFiles

ChannelOrder: TypeAlias = Literal["bgr", "rgb"]


@dataclass(frozen=True, eq=False)
class ChannelsLast(LazyColumn):
    """Marks a column as channels-last images, which `ChannelsFirst` must transpose."""

    column: Column

    @property
    def in_memory(self) -> bool:
        return in_memory(self.column)

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, rows: np.ndarray, /) -> Any:
        return self.column[rows]

    def digest(self) -> bytes:
        return digest(self.column)


class ChannelsFirst(Encoding):
    """The encoding of an imported net's input: float32, with images as ``[C, H, W]``.

    Plain arrays pass unchanged. Image files and `ChannelsLast` columns are encoded by ``images``,
    transposed, centre-cropped if they are too large, multiplied by ``factor`` and standardised.
    """

    kind: Literal["planes"] = "planes"
    images: Annotated[Pixels | Numbers, pydantic.Field(discriminator="kind")] | None = None
    """The encoding that reads images. None if the net's preprocessing is unknown."""
    factor: float = 1.0
    order: ChannelOrder = "rgb"
    normalise: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and the standard deviation of each channel, for a net that takes its arrays already
    normalised.
    """

    @property
    def field(self) -> Field:
        role: Role = "image" if len(self.shape) == 3 else "values"
        return Field(self.shape, np.dtype(np.float32), role=role)

    def bind(self, name: str, column: Column) -> Callable[[np.ndarray], np.ndarray]:
        files = isinstance(column[np.arange(1)], ImageFiles)
        if self.images and (files or isinstance(whole_column(column), ChannelsLast)):
            read = self.images.bind(name, column)
            return lambda rows: self._to_channels_first(read(rows))
        if files:
            raise InputError(
                f"nothing says how images become {name}: its mean, scale and channel order",
                hint="give them to `singax convert` (--channel-order, --mean, --scale), "
                f"or give prepared arrays whose rows are {list(self.shape)}",
            )
        return super().bind(name, column)

    def encode(self, name: str, values: Any) -> np.ndarray:
        found = np.shape(values)[1:] if isinstance(values, np.ndarray) else ()
        if len(found) == 3 and found != self.shape and found[2] > 1 and found[2] == self.shape[0]:
            raise InputError(
                f"a row of {name} has shape {list(found)}, but the net takes {list(self.shape)}",
                hint="this net's images are [channels, height, width]",
            )
        if self.normalise and len(found) == 3:
            self._check_normalised(name, values, *self.normalise)
        return Numbers(shape=self.shape, dtype="float32").encode(name, values)

    def _check_normalised(self, name: str, values: np.ndarray, mean: Any, std: Any) -> None:
        """Refuse images of another size, and raw levels where normalised ones are expected."""
        if (size := values.shape[2:]) != self.shape[1:] and values.shape[1] == self.shape[0]:
            raise InputError(
                f"{name} has images of {list(size)}, but the net takes {list(self.shape[1:])}",
                hint=f"give image files, or convert the model with --size {size[0]},{size[1]}",
            )
        white = np.max(np.subtract(1, mean) / std)
        if values.dtype.kind in "iu" and values.max(initial=0) > white + 1:
            raise InputError(
                f"{name} holds whole numbers up to {values.max()}, so it is not normalised",
                hint="give image files, or the floats that the model's image processor makes",
            )

    def _to_channels_first(self, images: np.ndarray) -> np.ndarray:
        images = images[..., None] if images.ndim == 3 else images
        if images.ndim == 4:
            reverse = self.order == "bgr" and images.shape[3] == 3
            images = (images[..., ::-1] if reverse else images).transpose(0, 3, 1, 2)
            if images[0].size != math.prod(self.shape):
                images = centre_crop(images, self.shape[1:])
        images = np.multiply(images, self.factor, dtype=np.float32, order="C")
        if self.normalise:
            mean, std = (np.array(values, np.float32)[:, None, None] for values in self.normalise)
            images = (images - mean) / std
        return images.reshape(-1, *self.shape)


def centre_crop(array: np.ndarray, size: Shape) -> np.ndarray:
    """Crop the last two axes of an array to ``size``, around their centre."""
    top, left = np.subtract(array.shape[-2:], size) // 2
    return array[..., top : top + size[0], left : left + size[1]]


def channels_first(
    shape: Shape, order: ChannelOrder | None, size: Shape | None = None, like: Pixels | None = None
) -> ChannelsFirst:
    """Make the encoding of an imported net's input, whose rows have ``shape``.

    Args:
        order: The net's channel order. With it, image files are accepted, as pixels of 0 to 255.
        size: What image files are resized to before the centre crop. By default the net's size.
        like: An encoding that was fitted on the net's image files, whose depth is kept.
    """
    if order is None or len(shape) != 3 or shape[0] not in (1, 3):
        return ChannelsFirst(shape=shape)
    images = Pixels(shape=(*(size or shape[1:]), shape[0]), resize="opencv")
    if like:
        images = images.model_copy(update={"depth": like.depth, "white": like.white})
    return ChannelsFirst(shape=shape, images=images, factor=255, order=order)
