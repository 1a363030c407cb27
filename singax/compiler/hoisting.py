"""Hoisting the work on a trained model's weights out of its forward pass.

Folding batch norm, packing a matrix or casting to bfloat16 gives the same result on every call.
`Hoisted` finds all such work in the traced function, so no layer or pass needs to know of it.
"""

import operator
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax.sharding import make_single_device_sharding

from singax.compiler.cache import compilation_cache
from singax.compiler.partial_eval import PartialEvaluation
from singax.kernels.memory import MemoryKeepingJit
from singax.kernels.native import Library
from singax.layers.layer import Arrays

Weights: TypeAlias = tuple[Arrays, Arrays]
"""The pair ``(params, state)``."""


class _Program(NamedTuple):
    """A function compiled for one shape of its inputs, in two parts.

    Attributes:
        precompute: Maps the numbers of some stored values, and the weights, to those values.
        run: Maps all stored values and the inputs to the leaves of the result.
        result: The structure of the result.
    """

    parts: PartialEvaluation
    precompute: Callable[..., list[Array]]
    run: MemoryKeepingJit
    result: Any


@dataclass(frozen=True)
class _Precomputed:
    """What has been computed from one set of weights.

    Attributes:
        entries: The weights' names and arrays. None if the arrays can change in place.
        values: The stored values by number.
        ready: Each program that has run, with the values that it reads.
    """

    entries: tuple[Any, ...] | None
    values: dict[int, Array] = field(default_factory=dict)
    ready: dict[Hashable, tuple[_Program, list[Array]]] = field(default_factory=dict)

    def is_from(self, entries: tuple[Any, ...]) -> bool:
        own = self.entries
        return own is not None and len(own) == len(entries) and all(map(operator.is_, own, entries))


class Hoisted:
    """Like ``jax.jit(function)`` on one device, but whatever needs no input is computed only once.

    It is called as ``function(static, weights, inputs)`` is, and compiles a program for each value
    of ``static`` and shape of the inputs. The programs share equal precomputed values. Those are
    computed again when a weight is replaced, and on every call if a weight is a NumPy array, which
    may have changed in place.

    Args:
        library: The native kernels, with which the latest program keeps its scratch memory.
        donate_first: Donate the arrays of ``inputs[0]``, so that the result can reuse their memory.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: Any,
        library: Library | None = None,
        *,
        donate_first: bool = False,
    ) -> None:
        self._function, self._library, self._donate_first = function, library, donate_first
        self._sharding = make_single_device_sharding(device)
        self._lock = threading.Lock()
        self._numbers: dict[Hashable, int] = {}
        self._programs: dict[Hashable, _Program] = {}
        self._precomputed = _Precomputed(None)
        self._latest: _Program | None = None

    def __call__(self, static: Hashable, weights: Weights, inputs: Any) -> Any:
        leaves, tree = jax.tree_util.tree_flatten(inputs)
        key = static, _precision(), tree, *[(x.shape, x.dtype) for x in leaves]
        (params, state), done = weights, self._precomputed
        entries = *params, *params.values(), *state, *state.values()
        if ready := done.is_from(entries) and done.ready.get(key):
            program, stored = ready
            return program.result.unflatten(self._run(program, *stored, *leaves))
        with self._lock, compilation_cache():
            if not (done := self._precomputed).is_from(entries):
                immutable = all(isinstance(x, Array) for x in jax.tree.leaves(weights))
                done = self._precomputed = _Precomputed(entries if immutable else None)
            program, stored = self._prepare(done.values, static, weights, inputs)
            results = self._run(program, *stored, *leaves)  # the first call compiles
            done.ready[key] = program, stored
        return program.result.unflatten(results)

    def _run(self, program: _Program, *arguments: Any) -> Any:
        if (latest := self._latest) is not program:
            self._latest = program
            if latest:  # or each length and size of batch would hold memory of its own
                latest.run.release()
        return program.run(*arguments)

    def _prepare(
        self, values: dict[int, Array], static: Hashable, weights: Weights, inputs: Any
    ) -> tuple[_Program, list[Array]]:
        """Trace a program if it is new, and add what it reads to the stored ``values``."""
        specs, tree = jax.tree.flatten(jax.tree.map(_spec, (weights, inputs)))
        if (key := (static, _precision(), tree, *specs)) not in self._programs:
            self._programs[key] = self._trace(static, *jax.tree.unflatten(tree, specs))
        program = self._programs[key]
        parts = program.parts
        if not all(number in values for number in parts.weights):
            given = jax.device_put(jax.tree.leaves(weights), self._sharding)
            values.update(zip(parts.weights, given, strict=True))
        if missing := tuple(number for number in parts.stored if number not in values):
            found = program.precompute(missing, [values[number] for number in parts.weights])
            values.update(zip(missing, jax.block_until_ready(found), strict=True))
        return program, [values[number] for number in parts.stored]

    def _trace(self, static: Hashable, weights: Any, inputs: Any) -> _Program:
        trace = jax.make_jaxpr(lambda *given: self._function(static, *given), return_shape=True)
        traced, result = trace(weights, inputs)
        parts = PartialEvaluation(traced, len(jax.tree.leaves(weights)), self._numbers)
        arguments = [*parts.stored, *parts.inputs]
        count = len(jax.tree.leaves(inputs[0])) if self._donate_first else 0
        donated = range(len(parts.stored), len(parts.stored) + count)

        def precompute(wanted: tuple[int, ...], given: list[Array]) -> list[Array]:
            return parts.evaluate(wanted, dict(zip(parts.weights, given, strict=True)))

        def predict(*given: Array) -> list[Array]:
            return parts.evaluate(parts.outputs, dict(zip(arguments, given, strict=True)))

        return _Program(
            parts,
            jax.jit(precompute, static_argnums=0, out_shardings=self._sharding),
            MemoryKeepingJit(predict, self._library, tuple(donated), out_shardings=self._sharding),
            jax.tree.structure(result),
        )


def _precision() -> str | None:
    """JAX's precision for products, which a trace records and so cannot follow afterwards."""
    return jax.default_matmul_precision.value


def _spec(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
