"""The translation rules of `singax.trace`: the graph layers that match each eager operation."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.eager.dtypes import float32
from singax.eager.layers.layer_calls import LayerCall, to_layer_layout
from singax.eager.ops.operations import ArrayOperation, Concatenation, Elementwise
from singax.eager.tensor import Tensor
from singax.eager.trace.builder import MIXES_ROWS, GraphBuilder, TensorView, as_tensor_view
from singax.eager.trace.capture import Step, Symbol
from singax.graph.node import edge
from singax.layers import (
    Abs,
    Add,
    Clamp,
    Concat,
    Dense,
    Dropout,
    Eltwise,
    Exp,
    Flatten,
    Layer,
    Learned,
    Log,
    Math,
    Matmul,
    Permute,
    Power,
    Reduction,
    Relu,
    Reshape,
    Sigmoid,
    Slice,
    Softmax,
    StopGradient,
    Tanh,
    Tile,
)

_NO_LAYER = "no layer does this"
_UNARY_LAYERS: dict[str, Layer] = {
    "abs": Abs(),
    "exp": Exp(),
    "log": Log(),
    "relu": Relu(),
    "sigmoid": Sigmoid(),
    "sqrt": Power(power=0.5),
    "stop_gradient": StopGradient(),
    "tanh": Tanh(),
}
_SAME_SHAPE_LAYERS: dict[str, Layer] = {
    "add": Add(),
    "subtract": Eltwise(coefficients=(1, -1)),
    "multiply": Eltwise(operation="product"),
}
# Keyed by the operation, and by which of its operands is the number.
_SCALAR_LAYERS: dict[tuple[str, int], Callable[[float], Layer]] = {
    ("add", 0): lambda n: Power(shift=n),
    ("add", 1): lambda n: Power(shift=n),
    ("subtract", 0): lambda n: Power(scale=-1, shift=n),
    ("subtract", 1): lambda n: Power(shift=-n),
    ("multiply", 0): lambda n: Power(scale=n),
    ("multiply", 1): lambda n: Power(scale=n),
    ("divide", 1): lambda n: Power(scale=1 / n),
    ("power", 1): lambda n: Power(power=n),
    ("maximum", 1): lambda n: Clamp(min=n),
    ("minimum", 1): lambda n: Clamp(max=n),
}


class Translator:
    """Translates the captured steps of one phase into graph nodes.

    ``edges`` maps each batched symbol that is translated so far to its edge in the graph.

    Args:
        fields: The name of the data field of each input symbol.
        results: The output symbols of each step.
        readers: How often each symbol is used.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        fields: Mapping[Symbol, str],
        results: Mapping[Step, Sequence[Symbol]],
        readers: Counter[Symbol],
    ) -> None:
        self.builder, self.add = builder, builder.add
        self.edges, self._results, self._readers = dict(fields), results, readers
        first, self._any_field = next(iter(fields.items()))
        self.rows = first.shape[0]

    def translate(self, step: Step) -> None:
        """Add the nodes for one step, or raise `InputError` if no layer can do it."""
        results = self._results[step]
        operation, shape = step.operation, results[0].shape
        if isinstance(operation, LayerCall):
            name = self.layer_node(step, operation)
            self.edges.update((y, edge(name, y.output)) for y in results)
            return
        if shape[:1] != (self.rows,):
            raise InputError(MIXES_ROWS)
        if isinstance(operation, Elementwise):
            name = self._elementwise(step, len(shape))
        elif isinstance(operation, Concatenation):
            inputs = [self.edge(x, len(shape)) for x in step.operands]
            name = self.add(Concat(axis=operation.axis), inputs) if inputs[1:] else inputs[0]
        elif isinstance(operation, ArrayOperation) and operation.name in _ARRAY_RULES:
            name = _ARRAY_RULES[operation.name](self, shape, *step.operands, *operation.options)
        else:
            raise InputError(_NO_LAYER)
        self.edges[results[0]] = name

    def edge(self, x: Any, axes: int | None = None) -> str:
        """The graph edge of an operand. An unbatched one is broadcast to every row."""
        if not isinstance(x, Symbol):
            x = Symbol((number := Tensor(data=x, dtype=float32))._value, "unbatched", tensor=number)
        axes = len(x.shape) if axes is None else axes
        if x.kind == "reduced" or (x.kind == "batched" and len(x.shape) != axes):
            raise InputError(MIXES_ROWS)
        if x.kind == "batched":
            return self.edges[x]
        if (view := as_tensor_view(x)) is not None:
            return self._broadcast_to_rows(view, axes)
        assert x.step
        if isinstance(x.step.operation, Elementwise):
            return self._elementwise(x.step, axes)
        first = x.step.operands[0]
        if len(x.shape) != axes or first.shape[:1] != (self.rows,):
            raise InputError(f"it takes {x.step.operation.name} of parameters, and {_NO_LAYER}")
        if x not in self.edges:  # such as a layer on the zeros that a recurrent state starts from
            self.translate(x.step)
        return self.edges[x]

    def _broadcast_to_rows(self, view: TensorView, axes: int) -> str:
        order = view.order.reshape((1,) * (axes - view.order.ndim) + view.order.shape)
        values = view._replace(order=order).values()
        if len(order) > 1 and (view.tensor.stores_grad or (values != values[0]).any()):
            raise InputError(MIXES_ROWS)
        row = view._replace(order=np.asarray(order[0]))
        return self.add(Learned(shape=row.order.shape), [self._any_field], {"weight": row})

    def layer_node(self, step: Step, call: LayerCall, layer: Any = None, **keys: Any) -> str:
        """Add the node for a call of a layer object, and return its name.

        Args:
            layer: A layer to use in place of the call's own, such as a loss with another weight.
        """
        inputs = call.user_inputs(step.operands)
        views = {}
        for name, x in zip(call.params + call.state, step.operands[len(inputs) :], strict=False):
            if (found := as_tensor_view(x)) is None:
                raise InputError(f"its {name} is computed, and a layer's is stored")
            views[name] = found._replace(order=to_layer_layout(call.layer, name, found.order))
        elementwise = isinstance(call.layer, Relu | Dropout)
        if call.takes_images([x.value for x in inputs]) and not elementwise:
            keys["channels"] = "first"
        params, state = (
            {name: views[name] for name in names} for names in (call.params, call.state)
        )
        name = self.add(layer or call.layer, map(self.edge, inputs), params, state, **keys)
        if type(call.layer) is Flatten and inputs[0].value.channels_last:
            self.builder.shared.images[name] = inputs[0].shape
        return name

    def _elementwise(self, step: Step, axes: int) -> str:
        name, operands = step.operation.name, step.operands
        if name == "clone":
            return self.edge(operands[0], axes)
        if name == "add" and (biased := self._as_bias(*operands)):
            return biased
        for place, x in enumerate(operands):
            make = _SCALAR_LAYERS.get((name, place))
            if make and not isinstance(x, Symbol) and math.isfinite(x) and (x or name != "divide"):
                return self.add(make(x), [self.edge(operands[1 - place], axes)])
        inputs = [self.edge(x, axes) for x in operands]
        alike = all(isinstance(x, Symbol) and x.shape == operands[0].shape for x in operands)
        known = _UNARY_LAYERS | (_SAME_SHAPE_LAYERS if alike else {})
        return self.add(known.get(name) or Math(function=name), inputs)

    def _as_bias(self, x: Any, b: Any) -> str | None:
        """Fold the ``+ b`` of ``x @ W + b`` into the dense node; None if this sum is not that."""
        bias, node = as_tensor_view(b), self.builder.nodes.get(self.edges.get(x, ""))
        if not (bias and node and x.step and x.step.operation.name == "matmul"):
            return None
        vector = bias.order.size == x.shape[-1] and bias.order.shape[-1:] == x.shape[-1:]
        if type(node.layer) is not Dense or self._readers[x] > 1 or not vector:
            return None
        biased = replace(node, layer=Dense(units=x.shape[-1]))
        flat = {"bias": bias._replace(order=bias.order.ravel())}
        self.builder.nodes[node.name] = self.builder.with_params(biased, flat)
        return node.name

    def _matmul(self, shape: tuple[int, ...], a: Symbol, b: Symbol) -> str:
        if a.kind == b.kind == "batched" and len(a.shape) == len(b.shape) > 2:
            return self.add(Matmul(), [self.edge(a), self.edge(b)])
        if b.kind != "unbatched" or len(a.shape) < 2:
            raise InputError(MIXES_ROWS)
        if (weight := as_tensor_view(b)) is None or weight.order.ndim > 2:
            raise InputError("its second factor should be a stored matrix, or its transpose")
        matrix = weight._replace(order=weight.order.reshape(a.shape[-1], -1))
        dense = Dense(units=matrix.order.shape[1], bias=False)
        name = self.add(dense, [self.edge(a)], {"weight": matrix})
        return name if weight.order.ndim == 2 else self._add_reshape(name, shape)

    def _add_reshape(self, name: str, shape: tuple[int, ...]) -> str:
        flat = len(shape) == 2
        return self.add(Flatten() if flat else Reshape(shape=shape[1:]), [name])

    def _reshape(self, shape: tuple[int, ...], x: Symbol, _: Any) -> str:
        if shape == x.shape:
            return self.edge(x)
        name = self._add_reshape(self.edge(x), shape)
        if len(shape) == 2 and x.value.channels_last:
            self.builder.shared.images[name] = x.shape
        return name

    def _transpose(self, shape: tuple[int, ...], x: Symbol, order: tuple[int, ...]) -> str:
        if order[0] % len(shape):
            raise InputError(MIXES_ROWS)
        return self.add(Permute(order=(0, *order[1:])), [self.edge(x)])

    def _as_type(self, shape: tuple[int, ...], x: Symbol, dtype: Any) -> str:
        if dtype not in (float32, x.value.array.dtype):
            raise InputError("a graph computes in one type", hint="set train.precision instead")
        return self.edge(x)

    def _repeat(self, shape: tuple[int, ...], x: Symbol, repeats: Any, axis: int | None) -> str:
        if axis is None or not isinstance(repeats, int):
            raise InputError(f"without one axis and one count, {_NO_LAYER}")
        after = _non_batch_axis(axis, x) + 1
        spread = self._add_reshape(self.edge(x), (*x.shape[:after], 1, *x.shape[after:]))
        return self._add_reshape(self.add(Tile(repeats=repeats, axis=after), [spread]), shape)

    def _softmax(self, shape: tuple[int, ...], x: Symbol, axis: int) -> str:
        if (axis := _non_batch_axis(axis, x)) == len(shape) - 1:
            return self.add(Softmax(axis=axis), [self.edge(x)])
        rows = self._add_reshape(self.edge(x), (*shape[:axis], -1))
        return self._add_reshape(self.add(Softmax(), [rows]), shape)

    def _reduced(self, operation: Any, x: Symbol, axes: tuple[int, ...]) -> str:
        along = tuple(_non_batch_axis(axis, x) for axis in axes)
        return self.add(Reduction(operation=operation, axis=along), [self.edge(x)])

    def _sum(self, shape: tuple[int, ...], x: Symbol, axes: tuple[int, ...]) -> str:
        return self._reduced("sum", x, axes)

    def _average(self, shape: tuple[int, ...], x: Symbol, axes: tuple[int, ...]) -> str:
        return self._reduced("mean", x, axes)

    def _max(self, shape: tuple[int, ...], x: Symbol, axes: tuple[int, ...]) -> str:
        return self._reduced("max", x, axes)

    def _index(self, shape: tuple[int, ...], x: Symbol, *given: Any) -> str:
        *starts, cuts = given
        if cuts[0] != (self.rows, 1):
            raise InputError(MIXES_ROWS)
        name = self.edge(x)
        for axis, (start, (span, step)) in enumerate(zip(starts, cuts, strict=True)):
            if step < 0:
                raise InputError(f"with a negative step, {_NO_LAYER}")
            if span < x.shape[axis] or step > 1:
                cut = Slice(axis=axis, start=start, stop=start + span, step=step or 1)
                name = self.add(cut, [name])
        return name if len(shape) == len(x.shape) else self._add_reshape(name, shape)


# Each rule takes the result's shape, the operands and the operation's options, and returns an edge.
_ARRAY_RULES: dict[str, Callable[..., str]] = {
    "as_type": Translator._as_type,
    "average": Translator._average,
    "index": Translator._index,
    "matmul": Translator._matmul,
    "max": Translator._max,
    "repeat": Translator._repeat,
    "reshape": Translator._reshape,
    "softmax": Translator._softmax,
    "sum": Translator._sum,
    "transpose": Translator._transpose,
}


def _non_batch_axis(axis: int, x: Symbol) -> int:
    """Make an axis of ``x`` non-negative, and refuse the batch axis."""
    if axis % len(x.shape) == 0:
        raise InputError(MIXES_ROWS)
    return axis % len(x.shape)
