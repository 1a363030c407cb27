"""Compiling an eager operation for given operand shapes: its forward pass and its `jax.vjp`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from singax.base.errors import InputError, Problem
from singax.eager.dtypes import FLOATS
from singax.eager.ops.operations import Operation
from singax.eager.values import Value

Pullback = Callable[[Sequence[Array | None]], Sequence[Array]]
"""Maps the gradient of each output, or None for zeros, to those of the differentiated operands."""


class CompiledOperation:
    """An operation compiled for fixed shapes. A call returns its outputs and a pullback.

    Most of what a backward pass needs is the operands themselves. XLA would copy an array that a
    program merely returns, so those bypass the compiled function.

    Args:
        tree: The pytree structure of the operands.
        specs: The shape and type of each leaf of the operands.
        wanted: The indices of the operands to differentiate with respect to.
        platform: The JAX platform, by which layers choose their kernels.
    """

    def __init__(
        self,
        operation: Operation,
        tree: Any,
        specs: Sequence[Any],
        wanted: Sequence[int],
        platform: str,
    ) -> None:
        run = functools.partial(_with_pullback, operation, tree, wanted, platform)
        jaxpr, results = jax.make_jaxpr(run, return_shape=True)(*specs)
        self.outputs: tuple[Value, ...] = results[0]
        self._outputs_tree: Any = jax.tree.structure(results[0])
        self._saved_tree: Any = jax.tree.structure(results[1])
        forwarded = _operands_among_results(jaxpr.jaxpr)
        computed = [i for i, operand in enumerate(forwarded) if operand is None]
        places = iter(range(len(specs), len(specs) + len(computed)))
        self._places = [next(places) if operand is None else operand for operand in forwarded]

        def forward(*leaves: Any) -> list[Array]:
            results = core.jaxpr_as_fun(jaxpr)(*leaves)
            return [jnp.asarray(results[i], results[i].dtype) for i in computed]

        self._forward: Any = jax.jit(forward) if computed else lambda *_: []
        self._backward = jax.jit(self._gradients)

    def __call__(self, leaves: list[Any]) -> tuple[tuple[Value, ...], Pullback]:
        arrays = leaves + self._forward(*leaves)
        results, count = [arrays[place] for place in self._places], self._outputs_tree.num_leaves
        outputs = self._outputs_tree.unflatten(results[:count])
        return outputs, functools.partial(self._backward, results[count:])

    def _gradients(self, saved: list[Array], given: Sequence[Array | None]) -> Sequence[Array]:
        cotangents = [
            jnp.zeros(y.array.shape, y.array.dtype) if dy is None else dy
            for y, dy in zip(self.outputs, given, strict=True)
            if y.array.dtype in FLOATS
        ]
        return self._saved_tree.unflatten(saved)(cotangents)


def _with_pullback(
    operation: Operation, tree: Any, wanted: Sequence[int], platform: str, *leaves: Any
) -> tuple[tuple[Value, ...], Any]:
    operands = tree.unflatten(leaves)

    def function(*arrays: Array) -> tuple[list[Array], tuple[Value, ...]]:
        given = list(operands)
        for index, array in zip(wanted, arrays, strict=True):
            given[index] = replace(given[index], array=array)
        outputs = operation(given, platform)
        return [y.array for y in outputs if y.array.dtype in FLOATS], outputs

    if not wanted:
        return function()[1], None
    _, pullback, outputs = jax.vjp(function, *(operands[i].array for i in wanted), has_aux=True)
    return outputs, pullback


def _operands_among_results(jaxpr: core.Jaxpr) -> list[int | None]:
    """For each result of a jaxpr, the index of the input that it merely returns, or None."""
    same = {id(variable): index for index, variable in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("jit", "custom_jvp_call"):
            inner = _operands_among_results(*core.jaxprs_in_params(equation.params))
            for result, index in zip(equation.outvars, inner, strict=True):
                if index is not None and id(equation.invars[index]) in same:
                    same[id(result)] = same[id(equation.invars[index])]
    return [same.get(id(variable)) for variable in jaxpr.outvars]


def compile_operation(
    operation: Operation, operands: Sequence[Value], wanted: tuple[int, ...], platform: str
) -> tuple[CompiledOperation, list[Any]]:
    """Compile an operation for these operands, with a cache. Also returns their flat leaves.

    Raises:
        InputError: The operation does not accept the operands' shapes or types.
    """
    leaves, tree = jax.tree.flatten(tuple(operands))
    kinds: Any = tuple(
        type(x) if isinstance(x, int | float) else (x.shape, x.dtype) for x in leaves
    )
    try:
        return _compile_cached(operation, tree, kinds, wanted, platform), leaves
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise operation_error(operation.name, error, operation.user_inputs(operands)) from None


@functools.lru_cache(maxsize=4096)
def _compile_cached(
    operation: Operation, tree: Any, kinds: tuple[Any, ...], wanted: tuple[int, ...], platform: str
) -> CompiledOperation:
    specs = [kind() if isinstance(kind, type) else jax.ShapeDtypeStruct(*kind) for kind in kinds]
    return CompiledOperation(operation, tree, specs, wanted, platform)


def operation_error(name: str, error: Exception, inputs: Sequence[Value]) -> InputError:
    """Reword an error about an operation's inputs, singax's or JAX's, and list the inputs."""
    if isinstance(error, InputError):
        cause = error.problems[0]
    else:
        cause = Problem(str(error).partition("\n")[0])
    message = cause.message.removeprefix(f'layer "{name}" ({name}): ')
    shown = " and ".join(str(x) for x in inputs if not x.is_number)
    return InputError(f"{name}: {message}", detail=f"it was given {shown}", hint=cause.hint)
