"""Fusing small ONNX nodes into larger operators such as Softmax, and folding constants into weights."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from singax.exporters.onnx.tensors import (
    Tensor,
    constant,
    node,
    reshape,
    topological_order,
    with_rank,
)

Pattern: TypeAlias = str | tuple[Any, ...]
"""A subgraph to match: a name that binds any tensor, or an operator and a pattern for each input.

A name that starts with # stands for a constant, and is bound to its value. ``Op=name`` names an
operator's output, and ``Op!`` must have no other reader. ``A|B`` is either.
"""
Fuser: TypeAlias = Callable[..., Tensor | None]

_FUSERS: list[tuple[Pattern, Fuser]] = []


def fuse_operators(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Apply every fusion pattern to a graph, and return its new outputs. It changes the graph."""
    tensors = list(topological_order(outputs))
    readers = Counter([*outputs, *(read for tensor in tensors for read in tensor.reads)])
    new: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        tensor.inputs = tuple(new[x] for x in tensor.inputs)
        if tensor.body:
            tensor.body.outputs = tuple(new[y] for y in tensor.body.outputs)
        result = tensor
        while (simpler := _simplified(result, readers)) not in (None, result):
            readers[simpler] = max(readers[simpler] - 1, 0) + readers[result]
            simpler.scope, result = simpler.scope or tensor.scope, simpler
        new[tensor] = result
    return [new[tensor] for tensor in outputs]


def _simplified(tensor: Tensor, readers: Counter[Tensor]) -> Any:
    """The replacement for a tensor from the first fusion that applies to it, or None."""
    for pattern, fuse in _FUSERS:
        found: dict[str, Any] = {}
        if _matches(tensor, pattern, readers, found) and (result := fuse(**found)):
            return result
    return None


def _matches(x: Tensor, pattern: Pattern, readers: Counter[Tensor], found: dict[str, Any]) -> bool:
    """Whether the subgraph that ends in ``x`` matches a `Pattern`. Its names are bound in ``found``."""
    if isinstance(pattern, str):
        if not pattern.startswith("#"):
            return found.setdefault(pattern, x) is x
        return x.value is not None and np.array_equal(
            found.setdefault(pattern[1:], x.value), x.value
        )
    ops, _, name = pattern[0].partition("=")
    if x.op not in ops.rstrip("!").split("|") or (ops.endswith("!") and readers[x] > 1):
        return False
    if len(x.inputs) < len(pattern) - 1 or (name and found.setdefault(name, x) is not x):
        return False
    return all(_matches(*pair, readers, found) for pair in zip(x.inputs, pattern[1:], strict=False))


def _fuses(*patterns: Pattern) -> Callable[[Fuser], Fuser]:
    """Register a fusion: it takes a pattern's bound names, and returns a tensor or None to decline."""

    def register(function: Fuser) -> Fuser:
        _FUSERS.extend((pattern, function) for pattern in patterns)
        return function

    return register


@_fuses(("Reshape=y", ("Reshape", "x")))
def _merge_reshapes(y: Tensor, x: Tensor) -> Tensor:
    return reshape(x, y.shape)


@_fuses(("Mul|Div=y", ("Mul!", "x", "#first"), "#second"))
def _merge_pool_factors(
    y: Tensor, x: Tensor, first: np.ndarray, second: np.ndarray
) -> Tensor | None:
    """Merge the factors after an AveragePool, which was written as a sum and a division."""
    if x.op != "AveragePool":
        return None
    factor = constant(first * second if y.op == "Mul" else first / second)
    return x if factor.equals(1) and x.shape == y.shape else node("Mul", x, factor)


@_fuses(("Div=y", ("ReduceSum!=total", "x", "#axes"), "#count"))
@_fuses(("Div=y", ("Reshape!", ("ReduceSum!=total", "x", "#axes")), "#count"))
def _mean(
    y: Tensor, total: Tensor, x: Tensor, axes: np.ndarray, count: np.ndarray
) -> Tensor | None:
    if x.dtype.kind != "f" or count.ndim or math.prod(x.shape[a] for a in axes) != count.item():
        return None
    if len(x.shape) == 4 and axes.tolist() == [2, 3]:
        return reshape(node("GlobalAveragePool", x, shape=total.shape), y.shape)
    return reshape(replace(total, op="ReduceMean"), y.shape)


_SHIFTED = ("Exp=powers", ("Sub", "x", ("ReduceMax", "x", "#axes")))


@_fuses(("Div", _SHIFTED, ("ReduceSum", "powers", "#axes")))
def _softmax(x: Tensor, axes: np.ndarray, powers: Tensor) -> Tensor | None:
    return node("Softmax", x, axis=int(axes[0])) if len(axes) == 1 else None


_CENTRED = ("Sub=centred", "x", ("ReduceMean", "x", "#axes"))
_VARIANCE = ("ReduceMean", ("Mul", "centred", "centred"), "#axes")


@_fuses(("Mul", _CENTRED, ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "#eps")))))
def _layer_norm(x: Tensor, axes: np.ndarray, eps: np.ndarray, centred: Tensor) -> Tensor | None:
    if eps.ndim or axes.tolist() != [len(x.shape) - 1] or not isinstance(x.shape[-1], int):
        return None
    return node(
        "LayerNormalization", x, constant(np.ones(x.shape[-1], x.dtype)), epsilon=float(eps)
    )


@_fuses(("Sub", "#one", ("Erf!", ("Mul!", ("Neg", "x"), "#factor"))))
def _gelu_gate(one: np.ndarray, x: Tensor, factor: np.ndarray) -> Tensor | None:
    """Rewrite ``1 - erf(-x * c)`` as ``erf(x / (1 / c)) + 1``, which runtimes recognize as GELU."""
    if not factor.all():
        return None
    return node("Add", node("Erf", node("Div", x, constant(1 / factor, x.dtype))), constant(one))


@_fuses(("Where=y", ("Greater|GreaterOrEqual", "x", "#zero"), "x", ("Mul", "x", "#slope")))
def _leaky_relu(y: Tensor, x: Tensor, zero: np.ndarray, slope: np.ndarray) -> Tensor | None:
    if zero.any() or x.shape != y.shape or x.dtype.kind != "f":
        return None
    if slope.ndim:
        return node("PRelu", x, constant(slope))
    return node("LeakyRelu", x, alpha=float(slope))


_WINDOW_SUM = ("Reshape", ("Mul", ("AveragePool=pool", ("Reshape", ("Mul", "x", "x"))), "#size"))


@_fuses(("Mul", "x", ("Pow", ("Add", ("Mul", _WINDOW_SUM, "#factor"), "#k"), "#power")))
def _lrn(x: Tensor, pool: Tensor, **numbers: np.ndarray) -> Tensor | None:
    if len(x.shape) != 4 or any(number.ndim for number in numbers.values()):
        return None
    size, factor, k, power = (float(numbers[key]) for key in ("size", "factor", "k", "power"))
    window = pool.attributes["kernel_shape"], pool.attributes["pads"], pool.attributes["strides"]
    centred = window == ((size, 1, 1), ((size - 1) / 2, 0, 0) * 2, (1, 1, 1))
    if not centred or pool.shape != (x.shape[0], 1, *x.shape[1:]) or min(factor, -power) <= 0:
        return None
    return node("LRN", x, size=int(size), alpha=factor * size, beta=-power, bias=k)


@_fuses(("Gemm=y", ("Reshape!", ("Transpose!=moved", "x")), "#weight"))
def _fold_transpose_into_gemm(
    y: Tensor, moved: Tensor, x: Tensor, weight: np.ndarray
) -> Tensor | None:
    """Drop the transpose before a flatten and Gemm, by reordering the weight's rows."""
    perm, flat = moved.attributes["perm"], y.inputs[0].shape
    if perm[0] != 0 or flat[0] != x.shape[0]:
        return None
    rows = weight.reshape(*moved.shape[1:], -1).transpose(*np.argsort(perm[1:]), len(perm) - 1)
    return replace(
        y, inputs=(reshape(x, flat), constant(rows.reshape(weight.shape)), *y.inputs[2:])
    )


@_fuses(("Add=y", "other", ("Gemm!=product", "x", "weight")))
def _fold_add_into_gemm(
    y: Tensor, other: Tensor, product: Tensor, x: Tensor, weight: Tensor
) -> Tensor | None:
    """Make a tensor that is added to a Gemm its third input, as in a recurrent step."""
    fits = len(product.inputs) == 2 and y.shape == product.shape
    return node("Gemm", x, weight, other, shape=y.shape) if fits else None


_WEIGHTED = "Conv|ConvTranspose|Gemm|LayerNormalization!=layer"


@_fuses(("Add|Sub|Mul|Div=y", (_WEIGHTED, "x", "#weight"), "#values"))
def _fold_into_weights(
    y: Tensor, layer: Tensor, x: Tensor, weight: np.ndarray, values: np.ndarray
) -> Tensor | None:
    """Fold a per-channel constant, such as a bias or batch norm, into the layer before it."""
    rank = len(layer.shape)
    axis = 1 if layer.op.startswith("Conv") else rank - 1
    channels = layer.shape[axis]
    if y.shape != layer.shape or values.size != with_rank(values.shape, rank)[axis]:
        return None
    if not np.isfinite(values).all() or (y.op == "Div" and not values.all()):
        return None
    values = np.broadcast_to(values.ravel(), channels)
    bias: Any = layer.inputs[2].value if len(layer.inputs) > 2 else np.zeros(channels, y.dtype)
    if bias is None:
        return None
    if y.op in ("Add", "Sub"):
        bias = bias + values if y.op == "Add" else bias - values
    else:
        gain = values if y.op == "Mul" else 1 / values
        weight, bias = _scaled(layer, weight, gain), bias * gain
    return replace(layer, inputs=(x, constant(weight), constant(bias)))


def _scaled(layer: Tensor, weight: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """A layer's weight with each output channel multiplied by its ``gain``."""
    if layer.op == "Conv":
        return (weight.T * gain).T
    if layer.op == "ConvTranspose":  # its weight is [groups * in, out / groups, *kernel]
        groups, width = layer.attributes["group"], weight.shape[1]
        grouped = weight.reshape(groups, len(weight) // groups, width, -1)
        return (grouped * gain.reshape(groups, 1, width, 1)).reshape(weight.shape)
    return weight * gain
