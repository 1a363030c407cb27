"""Walking a jaxpr. A primitive has a rule, or is worked out now if its operands are constants."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from singax.exporters.onnx.tensors import Tensor, Unsupported, constant, is_static, node
from singax.exporters.onnx.views import View, view
from singax.exporters.portable import scope_of

Rule: TypeAlias = Callable[..., View | Sequence[View]]
"""Takes the equation and a view of each operand."""
Equation: TypeAlias = Any
R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}
_FOLDING: set[str] = set()


def rule(*primitives: str, folds: bool = False) -> Callable[[R], R]:
    """Register a rule. One that ``folds`` is also given operands that are all constants."""

    def register(function: R) -> R:
        _RULES.update(dict.fromkeys(primitives, function))
        _FOLDING.update(primitives if folds else ())
        return function

    return register


def onnx_dtype(dtype: Any) -> np.dtype[Any]:
    """Runtimes have few operators for half precision on a CPU, so it is widened."""
    floating = jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32 if floating and dtype.itemsize < 4 else dtype)


def translate(program: Any, operands: Iterable[View], *, outermost: bool = False) -> list[View]:
    """The outputs of a jaxpr, closed or not. The scopes of the ``outermost`` are the layers."""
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
    """The outputs of a JAX function, for a rule that puts its primitive in terms of simpler ones."""
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    return translate(jax.make_jaxpr(function)(*specs), operands)


def fold_constants(equation: Equation, arrays: Iterable[Any]) -> list[Tensor]:
    typed = [np.asarray(a, v.aval.dtype) for a, v in zip(arrays, equation.invars, strict=True)]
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
    """To ONNX's Reshape a size of 0 means another thing, so no operator gets to see one."""
    nothing = constant(np.zeros((1,) * aval.ndim), onnx_dtype(aval.dtype))
    return replace(view(nothing), shape=aval.shape)


def _is_real(aval: Any) -> bool:
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _unsupported(what: str, aval: Any, operands: Iterable[View]) -> View:
    """It is a mistake only if an output turns out to need it, and then all are reported at once."""
    dtype = onnx_dtype(aval.dtype) if _is_real(aval) else np.float32
    inputs, shape = (x.tensor for x in operands), getattr(aval, "shape", ())
    return view(node("Unsupported", *inputs, shape=shape, dtype=dtype, what=what))


def _assign_scope(results: Iterable[View], scope: str) -> None:
    """Mark the tensors that no earlier layer made."""
    stack = [result.tensor for result in results]
    while stack:
        if (tensor := stack.pop()).scope is None:
            tensor.scope = scope
            stack += tensor.reads
