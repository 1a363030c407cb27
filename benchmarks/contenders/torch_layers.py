"""PyTorch's usual module for each of singax's layer types, holding singax's weights.

A builder's keyword arguments are the options that it follows. A layer that sets any other option is
refused, since its peer would compute something else.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.description import Component, Layer

Order = Literal["first", "last", "either"]
"""The place of the channel axis in the images that a module takes and gives."""


class Unsupported(Exception):
    """The job has something that no PyTorch peer is written for."""


class Weights:
    """One layer's arrays. ``tied`` holds the net's parameters so far, by stored name."""

    def __init__(
        self, layer: Layer, arrays: Mapping[str, np.ndarray], tied: dict[str, nn.Parameter]
    ) -> None:
        self.layer, self._arrays, self._tied = layer, arrays, tied

    def array(self, name: str) -> Tensor:
        return torch.from_numpy(np.array(self._arrays[self.layer.weights[name]]))

    def parameter(self, name: str, *axes: int) -> nn.Parameter | None:
        """The parameter ``name`` with its axes permuted, or None if the layer has none."""
        if (stored := self.layer.weights.get(name)) is None:
            return None
        key = f"{stored}{axes}"
        if key not in self._tied:
            self._claim(stored)
            array = self.array(name)
            self._tied[key] = nn.Parameter((array.permute(axes) if axes else array).contiguous())
        return self._tied[key]

    def joined(self, *names: str) -> nn.Parameter | None:
        """Several weights or biases as those of one wider ``nn.Linear``."""
        if names[0] not in self.layer.weights:
            return None
        for name in names:
            self._claim(self.layer.weights[name])
        return nn.Parameter(torch.cat([self.array(name).t() for name in names]).contiguous())

    def _claim(self, stored: str) -> None:
        if stored in self._tied:
            raise Unsupported(f"the PyTorch peer cannot share {stored} in this way")
        self._tied[stored] = nn.Parameter()


@dataclass(frozen=True)
class Builder:
    """A function from a layer's `Weights` and options to a module, with that module's `Order`."""

    function: Callable[..., Callable[..., Tensor]]
    order: Order


BUILDERS: dict[str, Builder] = {}


def with_options(function: Callable[..., Any], component: Component, *arguments: Any) -> Any:
    """Call ``function`` with the options that it names, and refuse a component that sets others."""
    named = inspect.signature(function).parameters
    if others := component.changed - named.keys():
        raise Unsupported(f"the PyTorch peer's {component.type} has no option {min(others)}")
    return function(*arguments, **{k: v for k, v in component.options.items() if k in named})


def _builds(layer_type: str, order: Order) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        BUILDERS[layer_type] = Builder(function, order)
        return function

    return register


def _require(condition: object, weights: Weights, what: str) -> None:
    if not condition:
        raise Unsupported(f"the PyTorch peer's {weights.layer.component.type} needs {what}")


def _channels(weights: Weights) -> int:
    return weights.layer.shapes[0][-1]


def _pair(weights: Weights, sizes: int | Sequence[int]) -> Any:
    """A size for each axis of an image."""
    _require(len(weights.layer.shapes[0]) == 3, weights, "images")
    if isinstance(sizes, int):
        return sizes, sizes
    _require(all(isinstance(size, int) for size in sizes), weights, "equal padding on both sides")
    return tuple(sizes)


def _linear(weight: nn.Parameter | None, bias: nn.Parameter | None) -> nn.Linear:
    assert weight is not None
    module = nn.Linear(*weight.shape[::-1], device="meta")
    module.weight, module.bias = weight, bias
    return module


@_builds("dense", "last")
def _dense(weights: Weights, *, units: int, bias: bool) -> nn.Module:
    axes = () if weights.layer.transposed else (1, 0)
    return _linear(weights.parameter("weight", *axes), weights.parameter("bias"))


@_builds("conv", "first")
def _conv(
    weights: Weights,
    *,
    filters: int,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    bias: bool,
) -> nn.Module:
    _require(not weights.layer.transposed, weights, "a weight that is not transposed")
    kernel, stride, dilation = (_pair(weights, sizes) for sizes in (kernel, stride, dilation))
    if padding == "same":
        # With a stride, singax may pad only the far side. PyTorch's users pad both, for equal work.
        _require(all(size % 2 for size in kernel), weights, "an odd kernel for padding: same")
        padding = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
    padding = _pair(weights, 0 if padding == "valid" else padding)
    window = kernel, stride, padding, dilation
    module = nn.Conv2d(_channels(weights), filters, *window, groups, device="meta")
    module.weight, module.bias = weights.parameter("weight", 3, 2, 0, 1), weights.parameter("bias")
    return module


@_builds("conv_transpose", "first")
def _conv_transpose(
    weights: Weights,
    *,
    filters: int,
    kernel: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    bias: bool,
) -> nn.Module:
    _require(not weights.layer.transposed, weights, "a weight that is not transposed")
    _require(not isinstance(padding, str), weights, "a number for its padding")
    window = (_pair(weights, sizes) for sizes in (kernel, stride, padding, output_padding))
    module = nn.ConvTranspose2d(_channels(weights), filters, *window, device="meta")
    module.weight, module.bias = weights.parameter("weight", 2, 3, 0, 1), weights.parameter("bias")
    return module


@_builds("max_pool", "first")
def _max_pool(weights: Weights, *, kernel: Any, stride: Any, padding: Any, ceil: bool) -> nn.Module:
    window = (_pair(weights, sizes) for sizes in (kernel, stride or kernel, padding))
    return nn.MaxPool2d(*window, ceil_mode=ceil)


@_builds("avg_pool", "first")
def _avg_pool(weights: Weights, *, kernel: Any, stride: Any, padding: Any, ceil: bool) -> nn.Module:
    window = (_pair(weights, sizes) for sizes in (kernel, stride or kernel, padding))
    return nn.AvgPool2d(*window, ceil_mode=ceil)


@_builds("global_avg_pool", "first")
def _global_avg_pool(weights: Weights) -> Callable[..., Tensor]:
    if len(weights.layer.shapes[0]) == 2:
        return lambda x: x.mean(1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(_pair(weights, 1)), nn.Flatten())


def _affine(module: nn.Module, weights: Weights) -> nn.Module:
    module.weight, module.bias = weights.parameter("scale"), weights.parameter("bias")
    return module


@_builds("batch_norm", "first")
def _batch_norm(weights: Weights, *, momentum: float, eps: float) -> nn.Module:
    axes = len(weights.layer.shapes[0])
    _require(axes in (1, 3), weights, "vectors or images")
    module = (nn.BatchNorm1d if axes == 1 else nn.BatchNorm2d)(
        _channels(weights), eps, 1 - momentum
    )
    module.running_mean, module.running_var = weights.array("mean"), weights.array("var")
    return _affine(module, weights)


@_builds("group_norm", "first")
def _group_norm(weights: Weights, *, groups: int, eps: float) -> nn.Module:
    _require(len(weights.layer.shapes[0]) in (1, 3), weights, "vectors or images")
    return _affine(nn.GroupNorm(groups, _channels(weights), eps), weights)


@_builds("layer_norm", "last")
def _layer_norm(weights: Weights, *, eps: float, bias: bool) -> nn.Module:
    return _affine(nn.LayerNorm(_channels(weights), eps), weights)


@_builds("rms_norm", "last")
class _RmsNorm(nn.RMSNorm):
    def __init__(self, weights: Weights, *, eps: float) -> None:
        super().__init__(_channels(weights), eps)
        self.weight = weights.parameter("scale")

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():  # The exporter has no rule for the fused operator.
            return x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight
        return super().forward(x)


@_builds("embed", "last")
def _embed(weights: Weights, *, vocab: int, units: int, padding: int | None) -> nn.Module:
    module = nn.Embedding(vocab, units, padding, device="meta")
    module.weight = weights.parameter("weight")
    return module


@_builds("position_embed", "last")
class _PositionEmbed(nn.Module):
    def __init__(self, weights: Weights, *, max_length: int | None) -> None:
        super().__init__()
        self.weight, self.length = weights.parameter("weight"), weights.layer.shapes[0][0]

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight[: self.length]


@_builds("parameter", "last")
class _Learned(nn.Module):
    def __init__(self, weights: Weights, *, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight, self.shape = weights.parameter("weight"), tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.expand(x.shape[0], *self.shape)


@_builds("attention", "last")
class _Attention(nn.Module):
    """Self-attention, with one product for the queries, keys and values."""

    def __init__(
        self,
        weights: Weights,
        *,
        heads: int,
        causal: bool,
        units: int | None,
        head_units: int | None,
        bias: bool,
        kv_heads: int | None,
        rotary: bool | float,
        dropout: float,
    ) -> None:
        super().__init__()
        _require(len(weights.layer.inputs) == 1, weights, "one input")
        self.qkv = _linear(
            weights.joined("query_weight", "key_weight", "value_weight"),
            weights.joined("query_bias", "key_bias", "value_bias"),
        )
        self.output = _linear(weights.joined("output_weight"), weights.joined("output_bias"))
        self.heads = heads, kv_heads or heads, kv_heads or heads
        self.length, self.size = weights.layer.shapes[0][0], self.output.in_features // heads
        self.causal, self.rotary, self.dropout = causal, bool(rotary), dropout
        if rotary:
            base = 10000.0 if rotary is True else rotary
            frequencies = base ** (-np.arange(0, self.size, 2) / self.size)
            angles = torch.from_numpy(np.outer(np.arange(self.length), frequencies))[:, None]
            self.cos, self.sin = nn.Buffer(angles.cos().float()), nn.Buffer(angles.sin().float())

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        by_head = self.qkv(x).view(-1, self.length, sum(self.heads), self.size)
        query, key, value = by_head.split(self.heads, 2)
        if self.rotary:
            query, key = self._rotated(query), self._rotated(key)
        if torch.onnx.is_in_onnx_export() and self.heads[0] != self.heads[1]:
            # The exporter has no rule for enable_gqa.
            key, value = (
                x.repeat_interleave(self.heads[0] // self.heads[1], 2) for x in (key, value)
            )
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            # A causal mask already hides the padding, which is at the end.
            attn_mask=None if mask is None or self.causal else mask[:, None, None],
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal,
            enable_gqa=self.heads[0] != self.heads[1] and not torch.onnx.is_in_onnx_export(),
        )
        joined = attended.transpose(1, 2).reshape(-1, self.length, self.output.in_features)
        return self.output(joined)

    def _rotated(self, x: Tensor) -> Tensor:
        a, b = x.split(self.size // 2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)


class _Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], weights: Weights, units: int) -> None:
        super().__init__()
        self.cells = cells = kind(_channels(weights), units, batch_first=True)
        cells.weight_ih_l0 = weights.joined("weight")
        cells.weight_hh_l0 = weights.joined("hidden_weight")
        cells.bias_ih_l0 = weights.joined("bias")
        # Only in a GRU's candidate gate does PyTorch's second bias do what the first cannot.
        cells.bias_hh_l0.data.zero_()
        if "hidden_bias" in weights.layer.weights:
            cells.bias_hh_l0.data[-units:] = weights.array("hidden_bias")

    def forward(self, x: Tensor) -> Tensor:
        return self.cells(x)[0]


@_builds("lstm", "last")
def _lstm(weights: Weights, *, units: int) -> nn.Module:
    return _Recurrent(nn.LSTM, weights, units)


@_builds("gru", "last")
def _gru(weights: Weights, *, units: int) -> nn.Module:
    return _Recurrent(nn.GRU, weights, units)


@_builds("scale", "last")
class _Scale(nn.Module):
    """A learned factor for each channel, or a second input with each example's factors."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight = weights.parameter("scale")
        self.shape = -1, *[1] * (len(weights.layer.shapes[0]) - 1), _channels(weights)

    def forward(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        return x * (self.weight if factors is None else factors.view(self.shape))


@_builds("dropout", "either")
def _dropout(weights: Weights, *, rate: float) -> nn.Module:
    return nn.Dropout(rate)


@_builds("gelu", "either")
def _gelu(weights: Weights, *, approximate: bool) -> nn.Module:
    return nn.GELU("tanh" if approximate else "none")


@_builds("eltwise", "either")
def _eltwise(weights: Weights, *, operation: str) -> Callable[..., Tensor]:
    _require(len(weights.layer.inputs) == 2, weights, "two inputs")
    return {"sum": torch.add, "product": torch.mul, "max": torch.maximum}[operation]


@_builds("add", "either")
def _add(weights: Weights) -> Callable[..., Tensor]:
    return _eltwise(weights, operation="sum")


@_builds("concat", "first")
def _concat(weights: Weights, *, axis: int) -> Callable[..., Tensor]:
    if len(weights.layer.shapes[0]) == 3:
        axis = (0, 2, 3, 1)[axis]
    return lambda *inputs: torch.cat(inputs, axis)


@_builds("slice", "last")
def _slice(weights: Weights, *, axis: int, start: int, stop: int | None) -> Callable[..., Tensor]:
    kept = range(weights.layer.shapes[0][axis - 1 if axis > 0 else axis])[start:stop]
    return lambda x: x.narrow(axis, kept.start, len(kept))


@_builds("reshape", "last")
def _reshape(weights: Weights, *, shape: Sequence[int]) -> Callable[..., Tensor]:
    given = weights.layer.shapes[0]
    sizes = np.empty(given).reshape([size or given[axis] for axis, size in enumerate(shape)]).shape
    return lambda x: x.reshape(-1, *sizes)


@_builds("softmax_loss", "last")
class _SoftmaxLoss(nn.Module):
    def __init__(self, weights: Weights, *, label_smoothing: float) -> None:
        super().__init__()
        self.loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)

    def forward(self, logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            labels = labels.where(mask, self.loss.ignore_index)
        return self.loss(logits.flatten(0, -2), labels.flatten())


BUILDERS |= {
    "relu": Builder(lambda _: nn.ReLU(), "either"),
    "silu": Builder(lambda _: nn.SiLU(), "either"),
    "sigmoid": Builder(lambda _: nn.Sigmoid(), "either"),
    "tanh": Builder(lambda _: nn.Tanh(), "either"),
    "flatten": Builder(lambda _: nn.Flatten(), "last"),
    "mse_loss": Builder(lambda _: nn.MSELoss(), "either"),
}
