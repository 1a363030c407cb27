"""For each operation on tensors, the layers that do the same in a graph."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from singax import layers
from singax.base.errors import InputError
from singax.eager.dtypes import float32
from singax.eager.layers.layer_calls import LayerCall, as_stored
from singax.eager.ops.operations import Concatenation, Elementwise
from singax.eager.tensor import Tensor
from singax.eager.trace.builder import MIXES_ROWS, Builder, Held, held
from singax.eager.trace.capture import Step, Symbol
from singax.graph.node import edge

_NO_LAYER = "no layer does this"
_OF_ONE: dict[str, layers.Layer] = {
    "abs": layers.Abs(),
    "exp": layers.Exp(),
    "log": layers.Log(),
    "relu": layers.Relu(),
    "sigmoid": layers.Sigmoid(),
    "sqrt": layers.Power(power=0.5),
    "stop_gradient": layers.StopGradient(),
    "tanh": layers.Tanh(),
}
_OF_TWO_ALIKE: dict[str, layers.Layer] = {
    "add": layers.Add(),
    "subtract": layers.Eltwise(coefficients=(1, -1)),
    "multiply": layers.Eltwise(operation="product"),
}
# By the operation and the place of the number among its operands.
_WITH_A_NUMBER: dict[tuple[str, int], Callable[[float], layers.Layer]] = {
    ("add", 0): lambda n: layers.Power(shift=n),
    ("add", 1): lambda n: layers.Power(shift=n),
    ("subtract", 0): lambda n: layers.Power(scale=-1, shift=n),
    ("subtract", 1): lambda n: layers.Power(shift=-n),
    ("multiply", 0): lambda n: layers.Power(scale=n),
    ("multiply", 1): lambda n: layers.Power(scale=n),
    ("divide", 1): lambda n: layers.Power(scale=1 / n),
    ("power", 1): lambda n: layers.Power(power=n),
    ("maximum", 1): lambda n: layers.Clamp(min=n),
    ("minimum", 1): lambda n: layers.Clamp(max=n),
}


class Rules:
    """Turns steps into nodes. ``edges`` has the edge of each symbol with rows that is done.

    Args:
        results: Those of each step.
        readers: How often each symbol is used.
    """

    def __init__(
        self,
        builder: Builder,
        fields: Mapping[Symbol, str],
        results: Mapping[Step, Sequence[Symbol]],
        readers: Counter[Symbol],
    ) -> None:
        self.builder, self.add = builder, builder.add
        self.edges, self._results, self._readers = dict(fields), results, readers
        first, self._any_field = next(iter(fields.items()))
        self.rows = first.shape[0]

    def translate(self, step: Step) -> None:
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
            name = self.add(layers.Concat(axis=operation.axis), inputs) if inputs[1:] else inputs[0]
        elif rule := getattr(self, f"_{operation.name}", None):
            name = rule(shape, *step.operands, *operation.options)  # type: ignore[attr-defined]
        else:
            raise InputError(_NO_LAYER)
        self.edges[results[0]] = name

    def edge(self, x: Any, axes: int | None = None) -> str:
        """The edge of an operand. What does not depend on the data is given to every row."""
        if not isinstance(x, Symbol):
            x = Symbol((number := Tensor(data=x, dtype=float32))._value, "fixed", tensor=number)
        axes = len(x.shape) if axes is None else axes
        if x.kind == "total" or (x.kind == "rows" and len(x.shape) != axes):
            raise InputError(MIXES_ROWS)
        if x.kind == "rows":
            return self.edges[x]
        if (kept := held(x)) is not None:
            return self._for_each_row(kept, axes)
        assert x.step
        if isinstance(x.step.operation, Elementwise):
            return self._elementwise(x.step, axes)
        first = x.step.operands[0]
        if len(x.shape) != axes or first.shape[:1] != (self.rows,):
            raise InputError(f"it takes {x.step.operation.name} of parameters, and {_NO_LAYER}")
        if x not in self.edges:  # such as a layer on the zeros that a recurrent state starts from
            self.translate(x.step)
        return self.edges[x]

    def _for_each_row(self, kept: Held, axes: int) -> str:
        order = kept.order.reshape((1,) * (axes - kept.order.ndim) + kept.order.shape)
        values = kept._replace(order=order).values()
        if len(order) > 1 and (kept.tensor.stores_grad or (values != values[0]).any()):
            raise InputError(MIXES_ROWS)
        row = kept._replace(order=np.asarray(order[0]))
        return self.add(layers.Learned(shape=row.order.shape), [self._any_field], {"weight": row})

    def layer_node(self, step: Step, call: LayerCall, layer: Any = None, **keys: Any) -> str:
        inputs = call.shown(step.operands)
        kept = {}
        for name, x in zip(call.params + call.state, step.operands[len(inputs) :], strict=False):
            if (found := held(x)) is None:
                raise InputError(f"its {name} is computed, and a layer's is stored")
            kept[name] = found._replace(order=as_stored(call.layer, name, found.order))
        by_value = isinstance(call.layer, layers.Relu | layers.Dropout)
        if call.takes_images([x.value for x in inputs]) and not by_value:
            keys["channels"] = "first"
        params, state = (
            {name: kept[name] for name in names} for names in (call.params, call.state)
        )
        name = self.add(layer or call.layer, map(self.edge, inputs), params, state, **keys)
        if type(call.layer) is layers.Flatten and inputs[0].value.last:
            self.builder.shared.images[name] = inputs[0].shape
        return name

    def _elementwise(self, step: Step, axes: int) -> str:
        name, operands = step.operation.name, step.operands
        if name == "clone":
            return self.edge(operands[0], axes)
        if name == "add" and (biased := self._as_bias(*operands)):
            return biased
        for place, x in enumerate(operands):
            make = _WITH_A_NUMBER.get((name, place))
            if make and not isinstance(x, Symbol) and math.isfinite(x) and (x or name != "divide"):
                return self.add(make(x), [self.edge(operands[1 - place], axes)])
        inputs = [self.edge(x, axes) for x in operands]
        alike = all(isinstance(x, Symbol) and x.shape == operands[0].shape for x in operands)
        known = _OF_ONE | (_OF_TWO_ALIKE if alike else {})
        return self.add(known.get(name) or layers.Math(function=name), inputs)

    def _as_bias(self, x: Any, b: Any) -> str | None:
        """``x @ W + b`` is one dense layer."""
        bias, node = held(b), self.builder.nodes.get(self.edges.get(x, ""))
        if not (bias and node and x.step and x.step.operation.name == "matmul"):
            return None
        vector = bias.order.size == x.shape[-1] and bias.order.shape[-1:] == x.shape[-1:]
        if type(node.layer) is not layers.Dense or self._readers[x] > 1 or not vector:
            return None
        biased = replace(node, layer=layers.Dense(units=x.shape[-1]))
        flat = {"bias": bias._replace(order=bias.order.ravel())}
        self.builder.nodes[node.name] = self.builder.with_params(biased, flat)
        return node.name

    def _matmul(self, shape: tuple[int, ...], a: Symbol, b: Symbol) -> str:
        if a.kind == b.kind == "rows" and len(a.shape) == len(b.shape) > 2:
            return self.add(layers.Matmul(), [self.edge(a), self.edge(b)])
        if b.kind != "fixed" or len(a.shape) < 2:
            raise InputError(MIXES_ROWS)
        if (weight := held(b)) is None or weight.order.ndim > 2:
            raise InputError("its second factor should be a stored matrix, or its transpose")
        matrix = weight._replace(order=weight.order.reshape(a.shape[-1], -1))
        dense = layers.Dense(units=matrix.order.shape[1], bias=False)
        name = self.add(dense, [self.edge(a)], {"weight": matrix})
        return name if weight.order.ndim == 2 else self._shaped(name, shape)

    def _shaped(self, name: str, shape: tuple[int, ...]) -> str:
        flat = len(shape) == 2
        return self.add(layers.Flatten() if flat else layers.Reshape(shape=shape[1:]), [name])

    def _reshape(self, shape: tuple[int, ...], x: Symbol, _: Any) -> str:
        if shape == x.shape:
            return self.edge(x)
        name = self._shaped(self.edge(x), shape)
        if len(shape) == 2 and x.value.last:
            self.builder.shared.images[name] = x.shape
        return name

    def _transpose(self, shape: tuple[int, ...], x: Symbol, order: tuple[int, ...]) -> str:
        if order[0] % len(shape):
            raise InputError(MIXES_ROWS)
        return self.add(layers.Permute(order=(0, *order[1:])), [self.edge(x)])

    def _as_type(self, shape: tuple[int, ...], x: Symbol, dtype: Any) -> str:
        if dtype not in (float32, x.value.array.dtype):
            raise InputError("a graph computes in one type", hint="set train.precision instead")
        return self.edge(x)

    def _repeat(self, shape: tuple[int, ...], x: Symbol, repeats: Any, axis: int | None) -> str:
        if axis is None or not isinstance(repeats, int):
            raise InputError(f"without one axis and one count, {_NO_LAYER}")
        after = _after_batch(axis, x) + 1
        spread = self._shaped(self.edge(x), (*x.shape[:after], 1, *x.shape[after:]))
        return self._shaped(self.add(layers.Tile(repeats=repeats, axis=after), [spread]), shape)

    def _softmax(self, shape: tuple[int, ...], x: Symbol, axis: int) -> str:
        if (axis := _after_batch(axis, x)) == len(shape) - 1:
            return self.add(layers.Softmax(axis=axis), [self.edge(x)])
        rows = self._shaped(self.edge(x), (*shape[:axis], -1))
        return self._shaped(self.add(layers.Softmax(), [rows]), shape)

    def _reduced(self, operation: Any, x: Symbol, axes: tuple[int, ...]) -> str:
        along = tuple(_after_batch(axis, x) for axis in axes)
        return self.add(layers.Reduction(operation=operation, axis=along), [self.edge(x)])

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
                cut = layers.Slice(axis=axis, start=start, stop=start + span, step=step or 1)
                name = self.add(cut, [name])
        return name if len(shape) == len(x.shape) else self._shaped(name, shape)


def _after_batch(axis: int, x: Symbol) -> int:
    if axis % len(x.shape) == 0:
        raise InputError(MIXES_ROWS)
    return axis % len(x.shape)
