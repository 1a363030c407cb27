"""ONNX rules for JAX's elementwise primitives, which work in any order of the axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from jax import lax

from singax.exporters.onnx.tensors import Tensor, cast, constant, node, reshape, with_rank
from singax.exporters.onnx.translation import Equation, fold_constants, onnx_dtype, rule
from singax.exporters.onnx.views import View, common_order

Formula: TypeAlias = Callable[..., Tensor]
"""An elementwise operation on tensors that broadcast together, with `_SETTINGS` as keywords."""

_SETTINGS = ("y", "rounding_method")  # the others are hints, such as the accuracy to aim at
_SAME_NAME = """abs acos acosh asin asinh atan atanh ceil cosh div erf exp floor log min neg
    sign sin sinh sqrt sub tan tanh"""
_RENAMED = {"logistic": "Sigmoid", "pow": "Pow"}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def formula(*primitives: str) -> Callable[[Formula], Formula]:
    """Register a `Formula` on tensors as the rule for some elementwise primitives."""

    def register(function: Formula) -> Formula:
        rule(*primitives, folds=True)(functools.partial(_apply_formula, function))
        return function

    return register


def _apply_formula(function: Formula, equation: Equation, *operands: View) -> View:
    """Bring the operands to one order of axes and apply a formula, or fold it if all are constant."""
    order = common_order(operands)
    tensors = [_smallest_constant(x.compact(order if x.ndim else ())) for x in operands]
    if all(x.is_constant for x in operands):
        arrays: list[Any] = [x.value for x in tensors]
        (result,) = fold_constants(equation, np.broadcast_arrays(*arrays))
    else:
        result = function(*tensors, **{k: v for k, v in equation.params.items() if k in _SETTINGS})
    result = reshape(result, with_rank(result.shape, len(order)))
    return View(result, order, equation.outvars[0].aval.shape)


def _smallest_constant(x: Tensor) -> Tensor:
    """Shrink a constant to the smallest array that broadcasts to the same values."""
    if (value := x.value) is None or not value.size:
        return x
    for axis in range(value.ndim):
        if (value == (first := value.take([0], axis))).all():
            value = first
    while value.shape[:1] == (1,):
        value = value[0, ...]
    return constant(value)


def _op(op: str, *operands: Tensor | float, **attributes: Any) -> Tensor:
    """Make an ONNX node whose operands may include plain Python numbers."""
    dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
    tensors = (x if isinstance(x, Tensor) else constant(x, dtype) for x in operands)
    return node(op, *tensors, **attributes)


def _direct(op: str, *operands: Tensor) -> Tensor:
    return node(op, *operands)


def _commutative(op: str, a: Tensor, b: Tensor) -> Tensor:
    """Make an Add, Mul or Max with any constant second, where `fusion` and runtimes expect it."""
    a, b = (b, a) if a.value is not None else (a, b)
    if b.equals({"Add": 0, "Mul": 1, "Max": -math.inf}[op]):
        return a
    if op == "Max" and b.equals(0) and a.dtype.kind == "f":
        return node("Relu", a)
    return node(op, a, b)


def _compare(op: str, a: Tensor | float, b: Tensor | float) -> Tensor:
    return _op(op, a, b, dtype=bool)


def _logical(op: str, *operands: Tensor) -> Tensor:
    return node(op if operands[0].dtype == bool else f"Bitwise{op}", *operands)


def _where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    if condition.equals(True) or condition.equals(False):
        return yes if condition.equals(True) else no
    if yes.dtype == bool:  # ONNX Runtime has no Where for booleans
        return node("Or", node("And", condition, yes), node("And", node("Not", condition), no))
    return node("Where", condition, yes, no, dtype=yes.dtype)


_FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(_direct, name.title()) for name in _SAME_NAME.split()},
    **{name: functools.partial(_direct, op) for name, op in _RENAMED.items()},
    **{name: functools.partial(_commutative, name.title()) for name in ("add", "mul", "max")},
    **{name: functools.partial(_compare, op) for name, op in _COMPARISONS.items()},
    **{name: functools.partial(_logical, name.title()) for name in ("and", "or", "xor", "not")},
    "add_any": functools.partial(_commutative, "Add"),
    "ne": lambda a, b: node("Not", _compare("Equal", a, b)),
    "rem": lambda a, b: node("Mod", a, b, fmod=1),
    "clamp": lambda low, x, high: node("Min", node("Max", x, low), high),
    "is_finite": lambda x: _compare("Less", node("Abs", x), math.inf),
    "square": lambda x: node("Mul", x, x),
    "rsqrt": lambda x: node("Reciprocal", node("Sqrt", x)),
    "cbrt": lambda x: node("Mul", node("Sign", x), _op("Pow", node("Abs", x), 1 / 3)),
    "exp2": lambda x: _op("Pow", 2, x),
    "expm1": lambda x: _op("Sub", node("Exp", x), 1),
    "log1p": lambda x: node("Log", _op("Add", x, 1)),
    "erfc": lambda x: _op("Sub", 1, node("Erf", x)),
}
for _name, _function in _FORMULAS.items():
    formula(_name)(_function)


@formula("integer_pow")
def _integer_pow(x: Tensor, *, y: int) -> Tensor:
    if 0 < y < 4:
        return functools.reduce(functools.partial(node, "Mul"), [x] * y)
    return _op("Pow", x, y)


@formula("cos")
def _cos(x: Tensor) -> Tensor:
    if x.dtype == np.float64:  # most releases of ONNX Runtime have only the sine for doubles
        return node("Sin", _op("Add", x, math.pi / 2))
    return node("Cos", x)


@formula("round")
def _round(x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return node("Round", x)
    return node("Mul", node("Sign", x), node("Floor", _op("Add", node("Abs", x), 0.5)))


@formula("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    zero, half_turn = constant(0, y.dtype), constant(math.pi, y.dtype)
    angle = _where(_compare("Equal", y, 0), zero, node("Atan", node("Div", y, x)))
    turn = _where(_compare("Less", y, 0), constant(-math.pi, y.dtype), half_turn)
    return node("Add", angle, _where(_compare("Less", x, 0), turn, zero))


@formula("select_n")
def _select(which: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    result = first
    for number, case in enumerate(others, 1):
        chosen = which if which.dtype == bool else _compare("Equal", which, number)
        result = _where(chosen, case, result)
    return result


@rule("convert_element_type", folds=True)
def _convert(equation: Equation, x: View) -> View:
    return replace(x, tensor=cast(x.tensor, onnx_dtype(equation.params["new_dtype"])))


@rule("stop_gradient", "copy", "name", "device_put", "optimization_barrier", folds=True)
@rule("sharding_constraint", "reshard", folds=True)
def _unchanged(equation: Equation, *operands: View) -> tuple[View, ...]:
    return operands
