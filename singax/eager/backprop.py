"""`backward` and `gradients`: the gradients of an eager tensor with respect to its parameters."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.eager import mode, tape
from singax.eager.devices import Device
from singax.eager.tensor import Tensor, as_tensor
from singax.eager.tensor_base import check_one_device
from singax.eager.values import Value
from singax.layers.shapes import show


def gradients_of(
    outputs: Sequence[Tensor], given: Sequence[Tensor], *, keep: bool = False
) -> dict[Tensor, Tensor]:
    """Backpropagate the ``given`` gradients of ``outputs``; return each parameter's gradient."""
    if mode.capture:
        raise mode.capture.error("backward cannot be traced", "trace the forward pass alone")
    seeds = []
    for y, dy in zip(outputs, given, strict=True):
        check_one_device("backward", [y, as_tensor("backward", dy)])
        if (y.shape, y.dtype) != (dy.shape, dy.dtype):
            raise InputError(f"backward: the output is {y._value}, and its gradient {dy._value}")
        if target := y._gradient_target():
            seeds.append((target, dy._value.in_layout(target.channels_last)))
    return {
        param: Tensor._from_value(
            Value(tape.on_device(gradient, param.device._hardware)), param.device
        )
        for param, gradient in tape.gradients(seeds, keep=keep).items()
    }


def gradients(
    y: Tensor, dy: Tensor | float | None = None, *, keep: bool = False
) -> dict[Tensor, Tensor]:
    """Compute the gradients of ``y`` as `backward` does, in a dictionary by parameter."""
    if as_tensor("backward", y).size() != 1 and dy is None:
        raise InputError(
            f"backward: it starts from one number, not from {show(y.shape)}",
            hint="pass a loss, or the gradient of this tensor as dy",
        )
    if y._gradient_target() is None and not mode.capture:
        raise InputError(
            "backward: nothing was recorded that leads from a parameter to this tensor",
            hint="set autograd.training = True before the forward pass; "
            "a parameter is a tensor with stores_grad=True",
        )
    if dy is None or isinstance(dy, int | float | np.number):
        fill = _filled_cached if y.size() == 1 else _filled
        dy = fill(y.shape, y.device, y.dtype, 1 if dy is None else float(dy))
    return gradients_of([y], [dy], keep=keep)


def _filled(shape: tuple[int, ...], device: Device, dtype: Any, value: float) -> Tensor:
    return Tensor(shape, device, dtype).set_value(value)


_filled_cached = functools.lru_cache(maxsize=16)(_filled)


def backward(
    y: Tensor, dy: Tensor | float | None = None, *, keep: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Backpropagate from ``y``, and iterate over pairs of a parameter and its gradient.

    Each parameter that ``y`` depends on comes once, the last used first. All gradients are computed
    before the first is returned, so the loop may update the parameters.

    Args:
        dy: The gradient of the objective with respect to ``y``; by default 1.
        keep: Keep what the operations saved, so that `backward` can run through them again.
    """
    return iter(gradients(y, dy, keep=keep).items())
