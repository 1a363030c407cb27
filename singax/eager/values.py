"""What a tensor holds at one moment. A value never changes, so the tape can keep it."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from singax.graph.views import channels_first, channels_last
from singax.layers.shapes import show


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array, or a Python number among an operation's operands.

    Attributes:
        mask: The sequence mask that the layers hand on.
        last: It is an image that is stored with its channels last, as the kernel that made it left
            it. Users see it channel-first, but it is transposed only where that order matters.
    """

    array: Any
    mask: Array | None = None
    last: bool = field(default=False, metadata={"static": True})

    @property
    def is_number(self) -> bool:
        return isinstance(self.array, int | float)

    @property
    def computed(self) -> bool:
        """False for what `trace` makes, which has only a shape and a type."""
        return not isinstance(self.array, jax.ShapeDtypeStruct)

    @property
    def shape(self) -> tuple[int, ...]:
        """As the user sees it."""
        shape: tuple[int, ...] = getattr(self.array, "shape", ())
        return (shape[0], shape[-1], *shape[1:-1]) if self.last else shape

    def laid(self, last: bool = False) -> Array:
        """The array with its channels first, or last."""
        if last == self.last:
            return self.array
        order = channels_last if last else channels_first
        return self.array.transpose(order(self.array.ndim))

    def __str__(self) -> str:
        return "a number" if self.is_number else f"{jnp.result_type(self.array)} {show(self.shape)}"
