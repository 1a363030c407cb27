"""Keeping the memory of a compiled function's intermediate arrays from one call to the next.

On the CPU, XLA maps that memory anew for each call, and the first write to every page is then a
page fault. But XLA also places intermediate arrays in a donated argument, for as long as nothing
else needs it. So the function gets spare buffers that it never reads, and returns them at its end.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from singax.kernels.native import Library
from singax.kernels.weak import weak

# The C library's allocator reuses smaller blocks by itself.
_SMALLEST_ARRAY = 64 << 10
_SMALLEST_TOTAL = 16 << 20

# XLA fuses most other primitives, and never stores the arrays between them.
_UNFUSED = {"ffi_call", "dot_general", "conv_general_dilated", "scatter-add", "scan"}

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""Primitives that only call a jaxpr when no derivative is taken, and the parameter that holds it."""


class MemoryKeepingJit:
    """``jax.jit(function)``, which reuses its scratch memory if that is large.

    One set of buffers serves all shapes of the arguments. It is sized for those of the first call,
    or of `size_for`. Threads may call it at once, and then each has buffers of its own.

    Args:
        library: The native kernels. With None this is plain ``jax.jit``.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        library: Library | None,
        donate_argnums: Sequence[int] = (),
        **options: Any,
    ) -> None:
        self.plain = jax.jit(function, donate_argnums=donate_argnums, **options)
        self._library = library
        self._sizes: list[int] | None = None if library else []
        self._spare: list[Sequence[Array]] = []
        self._allocate = jax.jit(weak(self._uninitialized))
        if "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None
        donated = 0, *(index + 1 for index in donate_argnums)
        self._keeping = jax.jit(
            weak(self._run), donate_argnums=donated, keep_unused=True, **options
        )

    @property
    def is_sized(self) -> bool:
        return self._sizes is not None

    def size_for(self, *arguments: Any) -> None:
        """Size the buffers, before the first call, for the largest arguments that will come."""
        self._sizes = buffer_sizes(self.plain.trace(*arguments).jaxpr.jaxpr)

    def __call__(self, *arguments: Any) -> Any:
        if self._sizes is None:
            self.size_for(*arguments)
        if not self._sizes:
            return self.plain(*arguments)
        try:
            kept = self._spare.pop()
        except IndexError:
            kept = None
        # From an argument new buffers take its placement, as those that a call returns do.
        given = kept or self._allocate(jax.tree.leaves(arguments)[:1])
        results, buffers = self._keeping(given, *arguments)
        self._spare.append(buffers)
        if not kept:
            return_freed_memory()
        return results

    def release(self) -> None:
        """Free the buffers until the next call."""
        self._spare.clear()

    def _run(self, buffers: Sequence[Array], *arguments: Any) -> tuple[Any, Sequence[Array]]:
        results = self.plain(*arguments)
        return results, self._uninitialized(after=results)

    def _uninitialized(self, after: Any) -> Sequence[Array]:
        assert self._library and self._sizes
        types = [jax.ShapeDtypeStruct((size,), np.uint8) for size in self._sizes]
        return list(self._library.call("nothing", jax.tree.leaves(after), types))


def return_freed_memory() -> None:
    """Give the system what has been freed. glibc holds on to it, and it would add to the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@dataclass(eq=False)
class _Intermediate:
    """An array's size in bytes, and the equations at which it is made and last read."""

    size: int
    made: int = -1
    last_read: int = -1
    stored: bool = False

    def overlaps(self, other: "_Intermediate") -> bool:
        return self.made <= other.last_read and other.made <= self.last_read


def buffer_sizes(jaxpr: Jaxpr) -> list[int]:
    """Estimate the buffers, in bytes, that hold a function's large intermediate arrays.

    It shares them out as XLA does: the largest array first, and one array at a time in a buffer. A
    wrong estimate costs only speed or memory, since XLA allocates whatever does not fit.
    """
    buffers: list[list[_Intermediate]] = []
    for array in sorted(_intermediates(jaxpr), key=lambda array: -array.size):
        free = (held for held in reversed(buffers) if not any(map(array.overlaps, held)))
        if held := next(free, None):
            held.append(array)
        else:
            buffers.append([array])
    sizes = [held[0].size for held in buffers]
    return sizes if sum(sizes) >= _SMALLEST_TOTAL else []


def _intermediates(jaxpr: Jaxpr) -> list[_Intermediate]:
    """The large arrays that XLA is likely to store, other than the arguments and results."""
    values: dict[Var, _Intermediate | None] = {}
    steps = list(_inlined(jaxpr, values))
    results = {values.get(v) for v in jaxpr.outvars if isinstance(v, Var)}
    needed = set(results)
    for index, (equation, inputs, outputs) in reversed(list(enumerate(steps))):
        if needed.isdisjoint(outputs):
            continue
        for array in filter(None, inputs + outputs):
            needed.add(array)
            array.made, array.last_read = index, max(array.last_read, index)
            array.stored |= equation.primitive.name in _UNFUSED
    arrays = [a for a in needed - results if a and a.stored and a.size >= _SMALLEST_ARRAY]
    return sorted(arrays, key=lambda array: (array.made, array.last_read))


def _inlined(
    jaxpr: Jaxpr, values: dict[Var, _Intermediate | None]
) -> Iterator[tuple[JaxprEqn, list[Any], list[Any]]]:
    """Yield each equation with the arrays that it reads and writes, looking into nested calls."""
    for equation in jaxpr.eqns:
        inputs = [values.get(v) if isinstance(v, Var) else None for v in equation.invars]
        if equation.primitive.name in CALLS:
            inner = next(iter(jaxprs_in_params(equation.params)))
            known = dict(zip(inner.invars, inputs, strict=True))
            yield from _inlined(inner, known)
            outputs = [known.get(v) if isinstance(v, Var) else None for v in inner.outvars]
        elif equation.primitive.name in ("reshape", "squeeze", "stop_gradient"):
            outputs = inputs[:1]
        else:
            outputs = [_Intermediate(_bytes(v.aval)) for v in equation.outvars]
            for operand, result in equation.params.get("input_output_aliases", ()):
                outputs[result] = inputs[operand] or _Intermediate(0)
            yield equation, inputs, outputs
        values.update(zip(equation.outvars, outputs, strict=True))


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
