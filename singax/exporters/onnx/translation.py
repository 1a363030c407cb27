"""Translating a jaxpr to ONNX tensors: each primitive by its rule, or by folding constant operands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from singax.exporters.onnx.tensors import Tensor, Unsupported, constant, is_static, node
from singax.exporters.onnx.views import View, view
from singax.exporters.portable import allowing_float64, scope_of

Rule: TypeAlias = Callable[..., View | Sequence[View]]
"""Translates one jaxpr equation: takes it and a `View` of each operand, and returns its results."""
Equation: TypeAlias = Any
R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}
_FOLDING: set[str] = set()


def rule(*primitives: str, folds: bool = False) -> Callable[[R], R]:
    """Register a function as the ONNX rule for some JAX primitives.

    Args:
        folds: Call the rule even when all operands are constants. Otherwise JAX computes that case.
    """

    def register(function: R) -> R:
        _RULES.update(dict.fromkeys(primitives, function))
        _FOLDING.update(primitives if folds else ())
        return function

    return register


def onnx_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype to export: half precision is widened, as runtimes have few CPU operators for it."""
    floating = jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32 if floating and dtype.itemsize < 4 else dtype)


def translate(program: Any, operands: Iterable[View], *, outermost: bool = False) -> list[View]:
    """Translate a jaxpr, closed or not, and return its outputs.

    Args:
        outermost: It is the whole model, so its named scopes are layers, and label the new tensors.
    """
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        known[variable] = _literal(value, variable.aval)

    def read(atom: Any) -> View:
        return _literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _translate_equation(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
        if outermost:
            _assign_scope(results, scope_of(equation))
    return list(map(read, jaxpr.outvars))


def translate_function(function: Callable[..., Any], *operands: View) -> list[View]:
    """Trace a JAX function and translate it, to write a rule in terms of simpler primitives."""
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    with allowing_float64(any(spec.dtype.itemsize == 8 for spec in specs)):
        jaxpr = jax.make_jaxpr(function)(*specs)
    return translate(jaxpr, operands)


def fold_constants(equation: Equation, arrays: Iterable[Any]) -> list[Tensor]:
    """Compute an equation on constant operands with JAX, and return constant tensors."""
    typed = [np.asarray(a, v.aval.dtype) for a, v in zip(arrays, equation.invars, strict=True)]
    with allowing_float64(any(array.dtype == np.float64 for array in typed)):
        results = equation.primitive.bind(*typed, **equation.params)
    results = results if equation.primitive.multiple_results else [results]
    return [constant(result, onnx_dtype(result.dtype)) for result in results]


def _translate_equation(equation: Equation, operands: list[View]) -> Sequence[View]:
    name = equation.primitive.name
    avals = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    try:
        if name.startswith("random_"):
            raise Unsupported("random numbers outside training")
        if odd := next((aval for aval in avals if not _is_real(aval)), None):
            raise Unsupported(f"the type {getattr(odd, 'dtype', odd)}")
        if all(0 in variable.aval.shape for variable in equation.outvars):
            return [_empty(variable.aval) for variable in equation.outvars]
        fixed = all(x.is_constant for x in operands) and all(is_static(a.shape) for a in avals)
        if fixed and name not in _FOLDING:
            return list(map(view, fold_constants(equation, (x.full().value for x in operands))))
        if name not in _RULES:
            raise Unsupported(f'the JAX operation "{name}"')
        results = _RULES[name](equation, *operands)
    except Unsupported as error:
        return [_unsupported(str(error), variable.aval, operands) for variable in equation.outvars]
    return [results] if isinstance(results, View) else results


def _literal(value: Any, aval: Any) -> View:
    if not _is_real(aval):
        return _unsupported(f"the type {aval.dtype}", aval, [])
    return view(constant(value, onnx_dtype(aval.dtype)))


def _empty(aval: Any) -> View:
    """A stand-in for an array of size 0, since to ONNX's Reshape a 0 means "copy this size"."""
    nothing = constant(np.zeros((1,) * aval.ndim), onnx_dtype(aval.dtype))
    return replace(view(nothing), shape=aval.shape)


def _is_real(aval: Any) -> bool:
    """Whether a value is an array of booleans, integers or real floats."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _unsupported(what: str, aval: Any, operands: Iterable[View]) -> View:
    """A marker for a result that ONNX cannot express. It is an error only if an output needs it."""
    dtype = onnx_dtype(aval.dtype) if _is_real(aval) else np.float32
    inputs, shape = (x.tensor for x in operands), getattr(aval, "shape", ())
    return view(node("Unsupported", *inputs, shape=shape, dtype=dtype, what=what))


def _assign_scope(results: Iterable[View], scope: str) -> None:
    """Record a layer's name on the tensors that ``results`` depend on, unless they have one already."""
    stack = [result.tensor for result in results]
    while stack:
        if (tensor := stack.pop()).scope is None:
            tensor.scope = scope
            stack += tensor.reads
