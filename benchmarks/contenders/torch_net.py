"""Builds a job's net and optimizer in PyTorch.

The net is generated as straight-line code by ``torch.fx``. Like a hand-written ``forward``, it
interprets nothing at run time, and drops each tensor after its last use.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from benchmarks.contenders.torch_layers import BUILDERS, Order, Unsupported, Weights, with_options
from benchmarks.description import Description, Layer

# Their results are neither views nor needed for their own gradients, so they can be overwritten.
_OVERWRITABLE = {"conv", "conv_transpose", "batch_norm", "group_norm", "max_pool", "add"}
_TAKE_MASK = {"attention", "softmax_loss"}
# With the padding at the end of a row, these give the right values elsewhere without a mask.
_NEED_NO_MASK = {"dense", "layer_norm", "rms_norm", "position_embed", "scale", "lstm", "gru"}
_NEED_NO_MASK |= {"dropout", "add", "eltwise", "relu", "gelu", "silu", "sigmoid", "tanh"}


@dataclass(frozen=True)
class _Value:
    """A tensor in the generated code. Only an image can have its channels ``first``."""

    proxy: Any
    first: bool = False
    mask: Any = None
    overwritable: bool = False

    def ordered(self, *, first: bool) -> Any:
        """A view of an image with its channels first or last."""
        if first == self.first:
            return self.proxy
        return self.proxy.permute(0, 3, 1, 2) if first else self.proxy.permute(0, 2, 3, 1)


def build(net: Description, weights: Mapping[str, np.ndarray], *, loss: bool) -> nn.Module:
    """A module that gives the ``loss`` from ``x`` and ``y``, or else the prediction from ``x``.

    Images come in as ``[batch, channels, height, width]``.
    """
    if sum(layer.component.type.endswith("_loss") for layer in net.layers) != 1:
        raise Unsupported("the PyTorch peer needs one loss")
    layers = net.layers if loss else net.layers[:-1]
    result = net.layers[-1].name if loss else net.layers[-1].inputs[0]
    code = _Code(net, weights, "xy" if loss else "x")
    for layer in layers:
        code.add(layer)
    code.graph.output(code.values[result].proxy.node)
    return fx.GraphModule(code.modules, code.graph)


class _Code:
    """The code and the modules of the layers so far."""

    def __init__(self, net: Description, weights: Mapping[str, np.ndarray], fields: str) -> None:
        self.graph = fx.Graph()
        self.modules: dict[str, nn.Module] = {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._weights, self._tied = weights, dict[str, nn.Parameter]()
        self._uses = Counter(name for layer in net.layers for name in layer.inputs)
        example = net.batch(1)
        self.values = {
            name: _Value(
                fx.Proxy(self.graph.placeholder(name), self._tracer), example[name].ndim == 4
            )
            for name in fields
        }

    def add(self, layer: Layer) -> None:
        kind = layer.component.type
        if kind not in BUILDERS:
            raise Unsupported(f"the PyTorch peer has no {kind} layer")
        if missing := set(layer.inputs) - self.values.keys():
            raise Unsupported(f"the PyTorch peer cannot read {min(missing)}")
        weights = Weights(layer, self._weights, self._tied)
        function = with_options(BUILDERS[kind].function, layer.component, weights)
        inputs = [self.values[name] for name in layer.inputs]
        first = _channels_first(BUILDERS[kind].order, layer, inputs)
        arguments = [
            x.ordered(first=first and len(shape) == 3)
            for x, shape in zip(inputs, layer.shapes, strict=True)
        ]
        mask = next((x.mask for x in inputs if x.mask is not None), None)
        if mask is not None and kind in _TAKE_MASK:
            arguments.append(mask)
        elif mask is not None and kind not in _NEED_NO_MASK:
            raise Unsupported(f"the PyTorch peer's {kind} takes no padded sequences")
        if kind == "embed" and (padding := layer.component.options["padding"]) is not None:
            mask = arguments[0] != padding
        if inputs[0].overwritable and first == inputs[0].first:
            function = _in_place(kind, function)
        value = _Value(self._call(function, arguments), first and kind != "global_avg_pool", mask)
        fresh = kind in _OVERWRITABLE or (kind == "dense" and len(layer.shapes[0]) == 1)
        self.values[layer.name] = replace(value, overwritable=fresh and self._uses[layer.name] == 1)

    def _call(self, function: Callable[..., Tensor], arguments: list[Any]) -> Any:
        if not isinstance(function, nn.Module):
            return function(*arguments)
        name = f"layer{len(self.modules)}"
        self.modules[name] = function
        return self._tracer.create_proxy("call_module", name, tuple(arguments), {})


def _channels_first(order: Order, layer: Layer, inputs: list[_Value]) -> bool:
    if order == "either":
        return any(x.first for x in inputs)
    return order == "first" and len(layer.shapes[0]) == 3


def _in_place(kind: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of a layer that overwrites its first input, where torchvision's nets use one."""
    if kind == "add":
        return lambda x, y: x.add_(y)
    return nn.ReLU(inplace=True) if kind == "relu" else function


def updater(net: Description, model: nn.Module) -> Callable[[], None]:
    """A function that clips the gradients, applies them with a fused optimizer and drops them."""
    parameters = list(model.parameters())
    clip_norm = net.updater.options["clip_norm"]
    if net.updater.type not in _OPTIMIZERS:
        raise Unsupported(f"the PyTorch peer has no {net.updater.type} updater")
    # A schedule changes only a scalar, which costs nothing.
    component = replace(net.updater, changed=net.updater.changed - {"clip_norm", "schedule"})
    optimizer = with_options(_OPTIMIZERS[component.type], component, parameters)

    def update() -> None:
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def _sgd(
    parameters: list[Tensor], *, lr: float, weight_decay: float, momentum: float, nesterov: bool
) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, momentum, 0, weight_decay, nesterov, fused=True)


def _adam(kind: type[torch.optim.Adam]) -> Callable[..., torch.optim.Optimizer]:
    def optimizer(
        parameters: list[Tensor],
        *,
        lr: float,
        weight_decay: float,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> torch.optim.Optimizer:
        return kind(parameters, lr, (beta1, beta2), eps, weight_decay, fused=True)

    return optimizer


_OPTIMIZERS = {"sgd": _sgd, "adam": _adam(torch.optim.Adam), "adamw": _adam(torch.optim.AdamW)}
