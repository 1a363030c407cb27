"""Partial evaluation: telling the values of a jaxpr that are fixed from those that need an input."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from singax.kernels.memory import CALLS

# These cost nothing inside a program, whereas storing their results would take memory.
_VIEWS = {"broadcast_in_dim", "copy", "iota", "reshape", "squeeze", "stop_gradient"}
# A value is stored only if it has at most _GROWTH elements for each element of the weights that it
# is made from, plus _ALLOWANCE. A large weight that is repeated for each row of a batch has more.
_GROWTH, _ALLOWANCE = 16, 1 << 18


class _Step(NamedTuple):
    """One equation, with the numbers of the values that it reads and writes."""

    equation: JaxprEqn
    operands: list[int]
    results: list[int]


class PartialEvaluation:
    """A traced function of weights and inputs, as a list of equations on numbered values.

    A value is *fixed* if it depends on weights and constants alone. Its number stands for the
    expression that computes it (value numbering), and so is the same in every trace that shares
    ``numbers``.

    Args:
        traced: A closed jaxpr, whose first ``weights`` arguments are the weights.
        numbers: The number of each expression so far. New ones are added.

    Attributes:
        weights, inputs, outputs: The numbers of the function's arguments and results.
        stored: The fixed values that are worth computing once, and that the rest reads.
        types: The shape and dtype of each value.
    """

    def __init__(self, traced: Any, weights: int, numbers: dict[Hashable, int]) -> None:
        self._numbers = numbers
        self._steps: list[_Step] = []
        self._constants: dict[int, Any] = {}
        self._sources: dict[int, frozenset[int]] = {}  # the weights behind each fixed value
        self.types: dict[int, Any] = {}
        given = traced.jaxpr.invars
        self.weights = [self._value(v.aval, ("weight", i)) for i, v in enumerate(given[:weights])]
        self.inputs = [self._value(v.aval) for v in given[weights:]]
        self._sources |= {number: frozenset([number]) for number in self.weights}
        self.outputs = self._inline(traced, [*self.weights, *self.inputs])
        storable = {*self.weights, *self._worth_storing()}
        read = (n for step in self._needed(self.outputs, storable) for n in step.operands)
        self.stored = [n for n in dict.fromkeys([*read, *self.outputs]) if n in storable]

    def evaluate(self, wanted: Sequence[int], given: Mapping[int, Any]) -> list[Any]:
        """Compute some values from the ``given`` ones, running only the equations between them."""
        values = self._constants | dict(given)
        for equation, operands, results in self._needed(wanted, given):
            primitive = equation.primitive
            with equation.ctx.manager, jax.named_scope(str(equation.source_info.name_stack)):
                found = primitive.bind(
                    *(values[n] for n in operands), **primitive.get_bind_params(equation.params)
                )
            values.update(
                zip(results, found if primitive.multiple_results else [found], strict=True)
            )
        return [values[number] for number in wanted]

    def _needed(self, wanted: Sequence[int], given: Collection[int]) -> list[_Step]:
        """The steps that compute ``wanted``. Those with side effects go with the outputs."""
        live, needed = set(wanted), []
        for step in reversed(self._steps):
            effect = step.equation.effects and wanted is self.outputs
            if effect or any(n in live and n not in given for n in step.results):
                live.update(step.operands)
                needed.append(step)
        return needed[::-1]

    def _worth_storing(self) -> Iterable[int]:
        for equation, _, results in self._steps:
            for number in results:
                if number in self._sources and equation.primitive.name not in _VIEWS:
                    sources = sum(self.types[weight].size for weight in self._sources[number])
                    # XLA does better with a scalar constant than with an argument.
                    least = 0 if sources else 2
                    if least <= self.types[number].size <= _GROWTH * sources + _ALLOWANCE:
                        yield number

    def _inline(self, called: Any, arguments: Sequence[int]) -> list[int]:
        """Append the equations of a jaxpr, closed or not, and return its results."""
        jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
        pairs = zip(jaxpr.constvars, constants, strict=True)
        known = {variable: self._constant(value, variable.aval) for variable, value in pairs}
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            operands, call = list(map(read, equation.invars)), CALLS.get(equation.primitive.name)
            if call and any(map(self._sources.get, operands)):
                results = self._inline(equation.params[call], operands)
            else:
                results = self._append(equation, operands)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _append(self, equation: JaxprEqn, operands: list[int]) -> list[int]:
        """Number an equation's results, and append it unless an equal one has computed them."""
        if equation.effects or not all(number in self._sources for number in operands):
            results = [self._value(variable.aval) for variable in equation.outvars]
        else:
            key = equation.primitive, tuple(sorted(equation.params.items())), tuple(operands)
            results = [self._value(v.aval, (key, i)) for i, v in enumerate(equation.outvars)]
            if all(number in self._sources for number in results):
                return results
            sources = frozenset[int]().union(*(self._sources[number] for number in operands))
            self._sources |= dict.fromkeys(results, sources)
        self._steps.append(_Step(equation, operands, results))
        return results

    def _constant(self, value: Any, aval: Any) -> int:
        is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
        content = np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
        number = self._value(aval, (aval, hashlib.sha256(content).digest()))
        self._constants[number], self._sources[number] = value, frozenset()
        return number

    def _value(self, aval: Any, expression: Hashable | None = None) -> int:
        """The number of a fixed value's expression, or else a new number."""
        key = object() if expression is None else expression
        number = self._numbers.setdefault(key, len(self._numbers))
        self.types[number] = aval
        return number
