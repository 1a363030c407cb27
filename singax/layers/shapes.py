"""Option types and shape checks that several families of layers share."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from jax import Array
from pydantic import Field

from singax.base.errors import InputError
from singax.base.options import Count, Integer, Natural
from singax.layers.layer import Spec

Sizes: TypeAlias = Count | Annotated[tuple[Count, ...], Field(min_length=1)]
"""A positive size for all spatial axes, or a tuple with one for each."""
Offsets: TypeAlias = Natural | tuple[Natural, ...]
"""A non-negative offset for all spatial axes, or a tuple with one for each."""
Margins: TypeAlias = Natural | tuple[Natural | tuple[Natural, Natural], ...]
"""A padding for all spatial axes, or for each axis a number or ``[before, after]``."""
Axes: TypeAlias = Integer | tuple[Integer, ...]
Pairs: TypeAlias = tuple[tuple[int, int], ...]
"""The padding ``(before, after)`` of each spatial axis."""


def show(shape: Sequence[int]) -> str:
    """Format a shape for a message, as in ``[64, 28, 28, 1]``."""
    return str(list(shape))


def per_axis(value: int | tuple[int, ...], axes: int, key: str) -> tuple[int, ...]:
    """Expand an option to one value for each spatial axis. ``key`` names it in the error."""
    if not isinstance(value, tuple):
        return (value,) * axes
    _check_count(len(value), axes, key)
    return value


def margins(value: Margins, axes: int, key: str = "padding") -> Pairs:
    """Expand a padding option to ``(before, after)`` for each spatial axis."""
    sides = value if isinstance(value, tuple) else (value,) * axes
    _check_count(len(sides), axes, key)
    return tuple(side if isinstance(side, tuple) else (side, side) for side in sides)


def _check_count(count: int, axes: int, key: str) -> None:
    if count != axes:
        raise InputError(
            f"{key} has {count} values, and the input has {axes} spatial axes",
            hint="give one number, or one for each axis between the batch and the channels",
        )


def spatial(x: Spec) -> tuple[int, ...]:
    """The spatial sizes of ``[batch, *sizes, channels]``; an `InputError` if there are none."""
    if x.ndim < 3:
        raise InputError(
            "it needs an input of [batch, height, width, channels] or [batch, time, features]",
            hint="it cannot follow flatten; grey images need a last axis of size 1",
        )
    return tuple(x.shape[1:-1])


def check_features(x: Spec) -> None:
    """Raise an `InputError` unless ``x`` has an axis after the batch."""
    if x.ndim < 2:
        raise InputError("its input has no feature axis", hint="put a flatten layer before it")


def check_vectors(x: Spec) -> None:
    """Raise an `InputError` unless ``x`` is ``[batch, features]``."""
    if x.ndim != 2:
        raise InputError("it needs [batch, features]", hint="put a flatten layer before it")


def check_sequence(x: Spec) -> None:
    """Raise an `InputError` unless ``x`` is ``[batch, time, features]``."""
    if x.ndim != 3:
        raise InputError(
            "it needs an input of [batch, time, features]",
            hint="tokens go through an embed layer first"
            if x.ndim < 3
            else "a reshape to [-1, channels] makes a sequence of an image",
        )


def check_window(sizes: Sequence[int], window: Sequence[int], padding: Pairs) -> None:
    """Raise an `InputError` if a sliding window is larger than its padded input."""
    padded = [size + lo + hi for size, (lo, hi) in zip(sizes, padding, strict=True)]
    if any(span > size for span, size in zip(window, padded, strict=True)):
        raise InputError(
            f"its window of {show(window)} is larger than its padded input of {show(padded)}",
            hint="use a smaller kernel, more padding, or fewer strides and pools above it",
        )


def feature_axis(axis: int, x: Spec | Array) -> int:
    """Make ``axis`` non-negative; an `InputError` if it is the batch axis or out of range."""
    if not -x.ndim <= axis < x.ndim or axis % x.ndim == 0:
        raise InputError(
            f"axis {axis} is not one of its input's axes after the batch",
            hint="axis 0 is the batch and -1 is the last axis",
        )
    return axis % x.ndim


def feature_axes(axes: Axes, x: Spec | Array) -> tuple[int, ...]:
    """Make one or several axes non-negative and sort them, refusing the batch axis and repeats."""
    found = [feature_axis(axis, x) for axis in (axes if isinstance(axes, tuple) else (axes,))]
    if len(set(found)) < len(found):
        raise InputError("it names an axis twice", hint=f"axis -1 is axis {x.ndim - 1} here")
    return tuple(sorted(found))
