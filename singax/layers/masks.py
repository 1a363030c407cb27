"""Sequence masks: ``[batch, time]`` booleans that are false in the padding, or None for none.

A padded sequence must give what it gives alone. So a masked position may hold any finite value, and
a layer that reads across time first fills those positions with whatever has no effect on it.
"""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError


def against(mask: Array, x: Array) -> Array:
    """``mask`` with as many axes as ``x``, to broadcast against it."""
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


def fill(x: Array, mask: Array | None, value: float = 0) -> Array:
    return x if mask is None else jnp.where(against(mask, x), x, jnp.asarray(value, x.dtype))


def intersection(masks: Iterable[Array | None]) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


def ends(mask: Array) -> Array:
    """``[batch]``, one past each row's last real position."""
    return (mask * jnp.arange(1, mask.shape[1] + 1)).max(1)


def at(mask: Array | None, positions: np.ndarray) -> Array | None:
    """The mask of outputs that each exist if the sequence reaches one of ``positions``."""
    return None if mask is None else mask[:, np.clip(positions, 0, mask.shape[1] - 1)]


def of_windows(mask: Array | None, count: int, stride: int, reach: int) -> Array | None:
    """The mask of ``count`` windows, where window ``i`` needs position ``i * stride + reach``."""
    starts = np.arange(count) * stride
    return intersection([at(mask, starts + min(reach, 0)), at(mask, starts + reach)])


def refuse(mask: Array | None, cause: str, hint: str) -> None:
    """For a layer whose result would depend on how far a sequence happens to be padded."""
    if mask is not None:
        raise InputError(f"its input is a padded sequence, and {cause}", hint=hint)
