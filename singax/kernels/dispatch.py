"""The operations that layers call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import jax
from jax import Array

from singax.kernels import reference
from singax.kernels.choice import Choice
from singax.kernels.reference import Carry, Padding, Sizes


class Kernels:
    """Runs each hot operation with the kernel that suits its shapes and the platform."""

    def __init__(
        self,
        mode: Literal["auto", "timed", "reference"] = "auto",
        *,
        workspace: int | None = None,
        pinned: Mapping[str, str] | None = None,
        mesh: jax.sharding.Mesh | None = None,
        platform: str | None = None,
    ) -> None:
        self.mode = mode

    @contextmanager
    def recording(self) -> Iterator[list[Choice]]:
        yield []

    def conv(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        groups: int,
        residual: Array | None = None,
        relu: bool = False,
    ) -> Array:
        return reference.conv(
            x,
            weight,
            bias,
            residual,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            relu=relu,
        )

    def max_pool(self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
        return reference.max_pool(x, kernel=kernel, stride=stride, padding=padding)

    def avg_pool(
        self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
    ) -> Array:
        return reference.avg_pool(x, kernel=kernel, stride=stride, padding=padding, counted=counted)

    def batch_norm(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        *,
        eps: float,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Array, Array]:
        return reference.batch_norm(x, scale, bias, residual, eps=eps, relu=relu)

    def dense(self, x: Array, weight: Array, bias: Array | None, *, relu: bool = False) -> Array:
        return reference.dense(x, weight, bias, relu=relu)

    def lstm(
        self,
        x: Array,
        weight_in: Array,
        weight_hidden: Array,
        bias: Array,
        carry: Carry,
        *,
        mask: Array | None = None,
    ) -> tuple[Array, Carry]:
        return reference.lstm(x, weight_in, weight_hidden, bias, carry, mask)
