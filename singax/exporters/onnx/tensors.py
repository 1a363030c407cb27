"""An ONNX graph as `Tensor` expressions, with constant folding. Unread tensors are never written."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Shape: TypeAlias = tuple[Any, ...]
"""A shape of integers and of JAX's symbolic expressions of the open sizes, which cannot be ordered."""


class Unsupported(Exception):
    """A JAX operation has no ONNX form. The argument describes it for the error message."""


@dataclass(eq=False)
class Tensor:
    """The output of an ONNX operator, which is also a node of the graph being built.

    Beside ONNX's own operators there are ``Input``, ``Symbol`` (the batch size or the length),
    ``Part`` (one output of an operator that has several) and ``Unsupported``.

    Attributes:
        value: The array, if it is a constant.
        parts: The outputs, if the operator has several.
        scope: The layer that it comes from.
    """

    op: str
    inputs: tuple["Tensor", ...]
    shape: Shape
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    value: np.ndarray | None = None
    parts: tuple["Tensor", ...] = ()
    scope: str | None = None

    @property
    def body(self) -> "Body | None":
        return self.attributes.get("body")

    @property
    def reads(self) -> tuple["Tensor", ...]:
        """The tensors that this one depends on directly: its inputs, and a loop body's outputs."""
        return self.inputs + (self.body.outputs if self.body else ())

    def equals(self, number: float) -> bool:
        """Whether the tensor is a constant that holds only this number."""
        return self.value is not None and bool((self.value == number).all())


@dataclass(eq=False)
class Body:
    """The subgraph for one iteration of an ONNX ``Scan`` or ``Loop``. It may read any outer tensor."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor("Constant", (), array.shape, array.dtype, value=array)


def placeholder(shape: Shape, dtype: DTypeLike) -> Tensor:
    return Tensor("Input", (), tuple(shape), np.dtype(dtype))


def node(
    op: str, *inputs: Tensor, shape: Shape | None = None, dtype: Any = None, **attributes: Any
) -> Tensor:
    """Make an ONNX node, by default with its inputs' broadcast shape and the first one's dtype."""
    shape = broadcast_shapes(x.shape for x in inputs) if shape is None else tuple(shape)
    return Tensor(op, inputs, shape, np.dtype(dtype or inputs[0].dtype), attributes)


def multi_output_node(
    op: str, inputs: Sequence[Tensor], results: Iterable[tuple[Shape, Any]], **attributes: Any
) -> tuple[Tensor, ...]:
    """Make an ONNX node with several outputs, given the shape and dtype of each."""
    whole = node(op, *inputs, shape=(), **attributes)
    whole.parts = tuple(node("Part", whole, shape=shape, dtype=dtype) for shape, dtype in results)
    return whole.parts


def topological_order(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield every tensor that the outputs depend on, each after those that it reads.

    It keeps its own stack, since a deep net would exceed Python's recursion limit.
    """
    seen, stack = set(), [(tensor, False) for tensor in outputs][::-1]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            yield tensor
        elif tensor not in seen:
            seen.add(tensor)
            stack += [(tensor, True), *((read, False) for read in reversed(tensor.reads))]


def is_static(shape: Iterable[Any]) -> bool:
    """Whether no size in a shape is symbolic."""
    return all(isinstance(size, int | np.integer) for size in shape)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    columns = zip(*(with_rank(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def with_rank(shape: Shape, rank: int) -> Shape:
    """Pad a shape with leading 1s to ``rank`` axes."""
    return (1,) * (rank - len(shape)) + shape


def integers(values: Iterable[Any]) -> Tensor:
    """An int64 vector of sizes or axes. Those that are symbolic are computed at run time."""
    values = list(values)
    if is_static(values):
        return constant(values, np.int64)
    each = [_size_tensor(ast.parse(str(v).replace("^", "**"), mode="eval").body) for v in values]
    return node("Concat", *each, shape=(len(each),), axis=0) if len(each) > 1 else each[0]


_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


def _size_tensor(size: ast.expr) -> Tensor:
    """The nodes that compute a symbolic size such as ``4*batch + 1``, from its parsed text.

    The text is the only form of such a size that JAX makes public.
    """
    match size:
        case ast.Constant(value=int(number)):
            return integers([number])
        case ast.Name(id=name):
            return node("Symbol", shape=(1,), dtype=np.int64, name=name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return node("Neg", _size_tensor(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return node(_ARITHMETIC[type(op)], _size_tensor(left), _size_tensor(right))
        case ast.Call(func=ast.Name(id="floordiv"), args=[left, right]):
            above, below = _size_tensor(left), _size_tensor(right)
            return node("Div", node("Sub", above, node("Mod", above, below)), below)
        case ast.Call(func=ast.Name(id=name), args=arguments) if name in _FUNCTIONS:
            return node(_FUNCTIONS[name], *map(_size_tensor, arguments))
    raise Unsupported(f"a size of {ast.unparse(size)}")


def cast(x: Tensor, dtype: Any) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.value is not None:
        return constant(x.value.astype(dtype))
    return node("Cast", x, dtype=dtype, to=np.dtype(dtype))


def reshape(x: Tensor, shape: Iterable[Any]) -> Tensor:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "Reshape" else x
    if x.shape == shape:
        return x
    if x.value is not None:
        return constant(x.value.reshape(shape))
    sizes = [size if is_static([size]) else -1 for size in shape]
    return node("Reshape", x, integers(sizes if sizes.count(-1) < 2 else shape), shape=shape)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    shape = tuple(x.shape[axis] for axis in perm)
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.value is not None:
        return constant(x.value.transpose(perm))
    if x.op == "Transpose":
        return transpose(x.inputs[0], [x.attributes["perm"][axis] for axis in perm])
    return node("Transpose", x, shape=shape, perm=tuple(perm))


def expand(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if x.value is not None and is_static(shape):
        return constant(np.broadcast_to(x.value, shape))
    sizes = [1 if had == size else size for had, size in zip(x.shape, shape, strict=True)]
    return node("Expand", x, integers(sizes), shape=shape)


def strided_slice(x: Tensor, ranges: Sequence[tuple[Any, Any, int]]) -> Tensor:
    """Take ``x[start:stop:step]`` on each axis, where none of the three is negative."""
    axes = [axis for axis, kept in enumerate(ranges) if kept != (0, x.shape[axis], 1)]
    if not axes:
        return x
    shape = tuple((stop - start + step - 1) // step for start, stop, step in ranges)
    starts, stops, steps = zip(*(ranges[axis] for axis in axes), strict=True)
    return node("Slice", x, *map(integers, (starts, stops, axes, steps)), shape=shape)


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.value is not None:
        return constant(np.flip(x.value, tuple(axes)))
    back, first = integers([-1] * len(axes)), integers([-(2**63)] * len(axes))
    return node("Slice", x, back, first, integers(axes), back, shape=x.shape) if axes else x


def pad(x: Tensor, margins: Sequence[tuple[Any, Any]], value: Tensor) -> Tensor:
    """Pad each axis by its ``(before, after)`` margins. A negative margin crops."""
    if not is_static(size for pair in margins for size in pair):
        raise Unsupported("padding that depends on the batch size")
    before, after = ([max(pair[side], 0) for pair in margins] for side in (0, 1))
    if any(before + after):
        shape = tuple(map(sum, zip(x.shape, before, after, strict=True)))
        x = node("Pad", x, integers(before + after), value, shape=shape)
    pairs = zip(x.shape, margins, strict=True)
    return strided_slice(x, [(max(-low, 0), size + min(high, 0), 1) for size, (low, high) in pairs])
