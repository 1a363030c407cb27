"""Padding masks of sequences: ``[batch, time]`` booleans that are false in the padding.

None stands for a batch without padding. A padded sequence must give the same result as it does
unpadded. A masked position may hold any finite value, so a layer that reads across time first fills
those positions with a value that does not affect its result.
"""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError

PADDING = -1
"""In a padded data field, the value at the positions that hold no token or label."""


def against(mask: Array, x: Array) -> Array:
    """Append axes of size 1 to ``mask``, so that it broadcasts against ``x``."""
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


def fill(x: Array, mask: Array | None, value: float = 0) -> Array:
    """Replace the masked positions of ``x`` with ``value``."""
    return x if mask is None else jnp.where(against(mask, x), x, jnp.asarray(value, x.dtype))


def intersection(masks: Iterable[Array | None]) -> Array | None:
    """The logical AND of the masks that are not None, or None if all are."""
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


def ends(mask: Array) -> Array:
    """The index one past each sequence's last valid position, as a ``[batch]`` array."""
    return (mask * jnp.arange(1, mask.shape[1] + 1)).max(1)


def at(mask: Array | None, positions: np.ndarray) -> Array | None:
    """An output's mask, where output ``i`` is valid if input ``positions[i]`` is valid.

    Positions outside the sequence are clipped to its ends.
    """
    return None if mask is None else mask[:, np.clip(positions, 0, mask.shape[1] - 1)]


def of_windows(mask: Array | None, count: int, stride: int, reach: int) -> Array | None:
    """The mask of ``count`` sliding windows, where window ``i`` needs input ``i * stride + reach``."""
    if mask is None:
        return None
    starts = np.arange(count) * stride
    return intersection([at(mask, starts + min(reach, 0)), at(mask, starts + reach)])


def refuse(mask: Array | None, cause: str, hint: str) -> None:
    """Raise an `InputError` if there is a mask, for a layer whose result padding would change."""
    if mask is not None:
        raise InputError(f"its input is a padded sequence, and {cause}", hint=hint)
