"""Eager layers with the class names and arguments that SINGA's scripts use."""

from collections.abc import Sequence
from typing import Any, ClassVar

from singax.base.errors import InputError
from singax.eager.dtypes import float32
from singax.eager.layers.modules import Layer
from singax.eager.layers.registered import RegisteredLayer, parse_layer
from singax.eager.tensor import Tensor
from singax.eager.tensor_base import as_shape
from singax.layers.layer import Spec

Sizes = int | Sequence[int]


class _Sized(RegisteredLayer):
    """A layer that creates its parameters at once if it is given its number of input channels."""

    _attributes: ClassVar = {"weight": "W", "bias": "b"}
    _axes: ClassVar = 4

    def _build_for_channels(self, channels: int | None) -> None:
        if channels is None:
            return
        if as_shape(channels)[0] < 1:
            raise InputError(f"{self._call.name}: its input cannot have a size of {channels}")
        self._build([Spec((*[1] * (self._axes - 1), int(channels)), float32)])


class _OnImages(RegisteredLayer):
    """A layer whose input must be ``[batch, channels, height, width]``."""

    def __call__(self, *inputs: Any) -> Any:
        # With three axes it would pass for a sequence, whose channels are last.
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim() != 4:
            wanted = "[batch, channels, height, width]"
            raise InputError(f"{type(self).__name__}: it takes {wanted}, not {inputs[0]._value}")
        return super().__call__(*inputs)


class Linear(_Sized):
    """A dense layer, ``x @ W + b``, on the last axis. ``W`` is ``(in_features, out_features)``.

    ``Linear(10)`` has 10 outputs, and infers the number of inputs from its first call.
    """

    _axes: ClassVar = 2

    def __init__(
        self, in_features: int | None = None, out_features: int | None = None, *, bias: bool = True
    ) -> None:
        if out_features is None:
            in_features, out_features = None, in_features
        super().__init__(parse_layer("dense", units=out_features, bias=bias), channels=False)
        self._build_for_channels(in_features)


class Conv2d(_OnImages, _Sized):
    """A 2D convolution, whose ``W`` is ``(out_channels, in_channels / group, height, width)``.

    It is the layer ``conv``. With ``in_channels=None``, it infers their number from its first call.
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        *,
        dilation: Sizes = 1,
        group: int = 1,
        bias: bool = True,
    ) -> None:
        window = {"kernel": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(
            parse_layer("conv", filters=out_channels, groups=group, bias=bias, **window)
        )
        self._build_for_channels(in_channels)


class SeparableConv2d(Layer):
    """A depthwise separable convolution: ``depthwise_conv``, and then the 1x1 ``point_conv``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        *,
        bias: bool = False,
    ) -> None:
        self.depthwise_conv = Conv2d(
            in_channels, in_channels, kernel_size, stride, padding, group=in_channels, bias=bias
        )
        self.point_conv = Conv2d(in_channels, out_channels, 1, bias=bias)

    def __call__(self, *inputs: Any) -> Any:
        return self.point_conv(self.depthwise_conv(*inputs))


class BatchNorm2d(_OnImages, _Sized):
    """Batch normalisation of images: the layer ``batch_norm``.

    It holds ``scale``, ``bias``, ``running_mean`` and ``running_var``. ``momentum`` is the fraction
    of the old running averages that is kept.
    """

    _attributes: ClassVar = {"mean": "running_mean", "var": "running_var"}

    def __init__(self, num_features: int | None = None, *, momentum: float = 0.9) -> None:
        super().__init__(parse_layer("batch_norm", momentum=momentum))
        self._build_for_channels(num_features)


class ReLU(RegisteredLayer):
    """The rectifier, ``max(x, 0)``, as a layer object."""

    def __init__(self) -> None:
        super().__init__(parse_layer("relu"))


class _Pool(_OnImages):
    """Base class of the pooling layers. ``_kind`` is the registered layer's type."""

    _kind: ClassVar[str]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(
            parse_layer(self._kind, kernel=kernel_size, stride=stride, padding=padding)
        )


class MaxPool2d(_Pool):
    """Max pooling of images: the layer ``max_pool``. The stride defaults to the kernel size."""

    _kind: ClassVar = "max_pool"


class AvgPool2d(_Pool):
    """Average pooling of images: the layer ``avg_pool``. Padding counts as zeros."""

    _kind: ClassVar = "avg_pool"
