"""`Value`: the immutable content of an eager tensor, which the tape can safely keep."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from singax.graph import views
from singax.layers.shapes import show


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor's array with its layout and mask, or a Python number that is an operand.

    Attributes:
        mask: The padding mask of a sequence, which layers pass on.
        channels_last: The array is an image that is stored channels-last, as the kernel that made
            it left it. Users see it channels-first, but it is transposed only where that matters.
    """

    array: Any
    mask: Array | None = None
    channels_last: bool = field(default=False, metadata={"static": True})

    @property
    def is_number(self) -> bool:
        return isinstance(self.array, int | float)

    @property
    def is_concrete(self) -> bool:
        """Whether the array has values. In a trace it has only a shape and a type."""
        return not isinstance(self.array, jax.ShapeDtypeStruct)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape as the user sees it, with an image's channels first."""
        shape: tuple[int, ...] = getattr(self.array, "shape", ())
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape

    def in_layout(self, channels_last: bool = False) -> Array:
        """The array with its channels first, or last, transposed if it is stored the other way."""
        if channels_last == self.channels_last:
            return self.array
        order = views.channels_last if channels_last else views.channels_first
        return self.array.transpose(order(self.array.ndim))

    def __str__(self) -> str:
        return "a number" if self.is_number else f"{jnp.result_type(self.array)} {show(self.shape)}"
