"""Convolutions."""

from typing import Literal

from jax import Array, lax

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Fusable, Param, Spec, register_layer
from singax.layers.shapes import Margins, Pairs, Sizes, check_window, margins, per_axis, spatial


@register_layer("conv")
class Conv(Fusable):
    """Cross-correlation over every axis between the batch and the channels.

    ``[batch, *sizes, in]`` becomes ``[batch, *sizes', filters]``, where each size becomes
    ``(size + padding - dilation * (kernel - 1) - 1) // stride + 1``. ``weight`` is
    ``[*kernel, in / groups, filters]``.
    """

    filters: Count
    kernel: Sizes
    stride: Sizes = 1
    padding: Margins | Literal["same", "valid"] = 0
    """Zeros on each side; ``same`` gives ``ceil(size / stride)`` outputs."""
    groups: Count = 1
    """Channels connect only within their group; as many groups as channels is depthwise."""
    dilation: Sizes = 1
    bias: bool = True

    def _window(self, axes: int) -> list[int]:
        kernel = per_axis(self.kernel, axes, "kernel")
        dilation = per_axis(self.dilation, axes, "dilation")
        return [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]

    def _padding(self, sizes: tuple[int, ...]) -> Pairs:
        if not isinstance(self.padding, str):
            return margins(self.padding, len(sizes))
        stride = per_axis(self.stride, len(sizes), "stride")
        pairs = lax.padtype_to_pads(sizes, self._window(len(sizes)), stride, self.padding.upper())
        return tuple((int(lo), int(hi)) for lo, hi in pairs)

    def check(self, *inputs: Spec) -> None:
        sizes, channels = spatial(inputs[0]), inputs[0].shape[-1]
        check_window(sizes, self._window(len(sizes)), self._padding(sizes))
        if channels % self.groups or self.filters % self.groups:
            raise InputError(
                f"its {self.groups} groups must divide both its {channels} input channels "
                f"and its {self.filters} filters"
            )

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        (x,) = inputs
        kernel = per_axis(self.kernel, x.ndim - 2, "kernel")
        weight = {"weight": Param((*kernel, x.shape[-1] // self.groups, self.filters), Xavier())}
        return weight | ({"bias": Param((self.filters,), Constant())} if self.bias else {})

    def forward(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        context: Context,
        *,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Arrays]:
        y = context.kernels.conv(
            x,
            params["weight"],
            params.get("bias"),
            stride=per_axis(self.stride, x.ndim - 2, "stride"),
            padding=self._padding(x.shape[1:-1]),
            dilation=per_axis(self.dilation, x.ndim - 2, "dilation"),
            groups=self.groups,
            residual=residual,
            relu=relu,
        )
        return y, state
