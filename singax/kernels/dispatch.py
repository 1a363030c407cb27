"""The operations that layers call, and the choice of a kernel for each."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from singax.kernels import batch_norm, conv, dense, lstm, native, pool, reference, timings
from singax.kernels.choice import BATCH_AXIS, REFERENCE, Candidate, Choice
from singax.kernels.native import Library, Shape
from singax.kernels.reference import Carry, Padding, Sizes
from singax.kernels.window import Window

DEFAULT_WORKSPACE = 512 << 20

_ROWS, _WHOLE = PartitionSpec(BATCH_AXIS), PartitionSpec()


@dataclass(frozen=True)
class _Operation:
    """One call of an operation. Its first operand has the batch as its first axis."""

    name: str
    reference: partial[Any]
    operands: tuple[Any, ...]
    candidates: Callable[[Library | None, Shape], Iterable[Candidate]]
    """The faster forms, given the shape of the first operand on one device."""
    specs: tuple[PartitionSpec, ...]
    """How each operand lies on a mesh."""
    result_specs: Any = _ROWS
    mask: Array | None = None
    """The operand that is not floating-point, if there is one."""
    opaque: bool = False
    """XLA cannot split the reference form either: for a grouped conv's gradient it gathers the batch,
    and when that is split by feature, it aborts."""

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return str(np.asarray(value).tolist()).replace(" ", "")

        arrays = jax.tree.leaves(self.operands, is_leaf=lambda leaf: leaf is None)
        shapes = ["-" if array is None else show(array.shape) for array in arrays]
        options = [f"{name}={show(value)}" for name, value in self.reference.keywords.items()]
        return " ".join([self.name, str(arrays[0].dtype), *shapes, *options])


class Kernels:
    """Runs each hot operation with the kernel that suits its shapes and the platform.

    >>> kernels = Kernels("reference")
    >>> with kernels.recording() as made:
    ...     y = kernels.dense(np.ones((8, 3), "float32"), np.ones((3, 5), "float32"), None)
    >>> made
    [Choice(operation='dense float32 [8,3] [3,5] - relu=False', kernel='reference')]

    Args:
        mode: ``"auto"`` chooses by a cost rule, so that equal runs stay equal. ``"timed"`` runs
            the candidates and keeps their times on disk. ``"reference"`` uses ``jax.lax`` alone.
        workspace: the most bytes of scratch memory that a kernel may ask for.
        pinned: for an operation, the kernel to use: a resumed run repeats its recorded choices.
        mesh: the devices, with the batch split over the axis ``"data"``.
        platform: where the program will run; by default, JAX's default backend.
    """

    def __init__(
        self,
        mode: Literal["auto", "timed", "reference"] = "auto",
        *,
        workspace: int | None = None,
        pinned: Mapping[str, str] | None = None,
        mesh: Mesh | None = None,
        platform: str | None = None,
    ) -> None:
        self.mode = mode
        self.workspace = DEFAULT_WORKSPACE if workspace is None else workspace
        self.mesh = mesh
        self._axes: tuple[str, ...] = (BATCH_AXIS,)
        self._by_feature = False
        self._platform = platform
        self._settled = dict(pinned or {})
        self._recordings: list[list[Choice]] = []

    def split(self, mesh: Mesh, axes: tuple[str, ...], *, by_feature: bool) -> "Kernels":
        """The same kernels for a layer whose batch can be split over these axes of a mesh.

        Only XLA's own forms can follow a layer that is split ``by_feature``.
        """
        view = copy.copy(self)
        view.mesh, view._axes, view._by_feature = mesh, axes, by_feature
        return view

    @contextmanager
    def recording(self) -> Iterator[list[Choice]]:
        """Collect the choice made for each operation that is traced inside the block."""
        made: list[Choice] = []
        self._recordings.append(made)
        try:
            yield made
        finally:
            self._recordings.pop()

    def conv(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        groups: int,
        residual: Array | None = None,
        relu: bool = False,
    ) -> Array:
        """``relu(conv(x, weight) + bias + residual)``.

        ``x`` is ``[batch, *sizes, in]`` and ``weight`` is ``[*kernel, in / groups, out]``.
        """
        window = Window(x.shape[1:-1], weight.shape[:-2], stride, padding, dilation)
        y = window.output_shape(x.shape, weight.shape[-1])

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and _shaped((bias, y[-1:]), (residual, y)):
                yield from conv.candidates(library, shape, weight.shape, window, relu=relu)

        plain = partial(reference.conv, stride=stride, padding=padding, dilation=dilation)
        plain = partial(plain, groups=groups, relu=relu)
        operands, specs = (x, weight, bias, residual), (_ROWS, _WHOLE, _WHOLE, _ROWS)
        return self._run(_Operation("conv", plain, operands, candidates, specs, opaque=groups > 1))

    def max_pool(self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
        """Each window's maximum. The first of equal maxima gets the gradient, and NaN wins."""
        window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))
        plain = partial(reference.max_pool, kernel=kernel, stride=stride, padding=padding)
        candidates = partial(pool.max_candidates, window=window)
        return self._run(_Operation("max_pool", plain, (x,), candidates, (_ROWS,)))

    def avg_pool(
        self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
    ) -> Array:
        """Each window's mean. ``counted`` is the part of the padding that counts in the divisor."""
        window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library:
                yield from pool.avg_candidates(library, shape, window, counted)

        plain = partial(
            reference.avg_pool, kernel=kernel, stride=stride, padding=padding, counted=counted
        )
        return self._run(_Operation("avg_pool", plain, (x,), candidates, (_ROWS,)))

    def batch_norm(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        *,
        eps: float,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Array, Array]:
        """``relu(normalised x * scale + bias + residual)``, by the batch's own statistics.

        Returns that, the mean and the biased variance over all axes but the last. The statistics
        are at least float32, and carry no gradient.
        """

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and _shaped((scale, shape[-1:]), (bias, shape[-1:]), (residual, x.shape)):
                axis = self._axes if self._shards > 1 else None
                yield from batch_norm.candidates(library, shape, eps=eps, relu=relu, axis=axis)

        plain = partial(reference.batch_norm, eps=eps, relu=relu)
        operands, specs = (x, scale, bias, residual), (_ROWS, _WHOLE, _WHOLE, _ROWS)
        y, *statistics = self._run(
            _Operation("batch_norm", plain, operands, candidates, specs, (_ROWS, _WHOLE, _WHOLE))
        )
        return y, *jax.lax.stop_gradient(statistics)

    def dense(self, x: Array, weight: Array, bias: Array | None, *, relu: bool = False) -> Array:
        """``relu(x @ weight + bias)``, where ``weight`` is ``[in, out]``."""

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and weight.ndim == 2 and _shaped((bias, weight.shape[1:])):
                yield from dense.candidates(library, shape, weight.shape, relu=relu)

        plain, specs = partial(reference.dense, relu=relu), (_ROWS, _WHOLE, _WHOLE)
        return self._run(_Operation("dense", plain, (x, weight, bias), candidates, specs))

    def lstm(
        self,
        x: Array,
        weight_in: Array,
        weight_hidden: Array,
        bias: Array,
        carry: Carry,
        *,
        mask: Array | None = None,
    ) -> tuple[Array, Carry]:
        """An LSTM over ``x``, which is ``[batch, time, features]``: its outputs and last ``(h, c)``.

        The weights' columns are the gates i, f, g and o, as in PyTorch. Where ``mask``, which is
        ``[batch, time]``, is false, a step keeps the carry and outputs 0.
        """
        units = len(weight_hidden)
        state, gates = (x.shape[0], units), 4 * units
        weights = (
            (weight_in, (x.shape[-1], gates)),
            (weight_hidden, (units, gates)),
            (bias, (gates,)),
        )
        fits = _shaped(*weights, (carry[0], state), (carry[1], state), (mask, x.shape[:2]))

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and fits:
                yield from lstm.candidates(library, shape, units)

        operands = x, weight_in, weight_hidden, bias, tuple(carry), mask
        specs = _ROWS, _WHOLE, _WHOLE, _WHOLE, _ROWS, _ROWS
        plain = partial(reference.lstm)
        return self._run(_Operation("lstm", plain, operands, candidates, specs, mask=mask))

    def by_rows(self, function: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
        """``function(x, weight)``, which each device computes on its own rows of ``x``."""
        return self._by_share(function, (_ROWS, _WHOLE), _ROWS)(x, weight)

    def _run(self, operation: _Operation) -> Any:
        chosen = self._choose(operation)
        for made in self._recordings:
            made.append(Choice(str(operation), chosen.name))
        function = chosen.function
        opaque = (
            operation.opaque
            and self.mesh is not None
            and operation.operands[0].shape[0] % self._shards == 0
        )
        if chosen.name != REFERENCE or opaque:
            function = self._by_share(function, operation.specs, operation.result_specs)
        return function(*operation.operands)

    def _by_share(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """XLA cannot split a call that it cannot see into, and would gather the whole batch."""
        if self.mesh is None:
            return function
        rows = PartitionSpec(self._axes or None)
        given, results = jax.tree.map(lambda spec: rows if spec == _ROWS else spec, specs)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=results, check_vma=False
        )

    def _choose(self, operation: _Operation) -> Candidate:
        plain = Candidate(REFERENCE, operation.reference)
        if self.mode == "reference" or self._by_feature:
            return plain
        key = str(operation)
        candidates = [*self._faster_forms(operation), plain]
        if pinned := self._settled.get(key):
            if found := next((each for each in candidates if each.name == pinned), None):
                return found
            logging.getLogger("singax").warning(
                'The kernel "%s" is not available here for %s. Another takes its place, so the '
                "results will differ in rounding.",
                pinned,
                key,
            )
        allowed = [each for each in candidates if each.workspace <= self.workspace]
        chosen = min(allowed or [plain], key=lambda candidate: candidate.cost)
        # Processes that each timed the candidates could choose different programs.
        if self.mode == "timed" and len(allowed) > 1 and jax.process_count() == 1:
            chosen = self._time(operation, allowed)
        self._settled[key] = chosen.name
        return chosen

    def _faster_forms(self, operation: _Operation) -> Iterable[Candidate]:
        x, arrays = operation.operands[0], jax.tree.leaves(operation.operands)
        if (
            (self._platform or jax.default_backend()) != "cpu"
            or any(array.dtype != np.float32 for array in arrays if array is not operation.mask)
            or x.ndim < 2
            or len(x) % self._shards
        ):
            return ()
        # The native kernels trust their shapes, so the reference form checks them first.
        results = jax.eval_shape(operation.reference, *operation.operands)
        if any(array.size == 0 for array in jax.tree.leaves((arrays, results))):
            return ()
        return operation.candidates(self._library, (len(x) // self._shards, *x.shape[1:]))

    def _time(self, operation: _Operation, candidates: Sequence[Candidate]) -> Candidate:
        """Time one device's share of the work."""

        def share(spec: PartitionSpec, array: Array) -> jax.ShapeDtypeStruct:
            rows = len(array) // self._shards if spec == _ROWS else len(array)
            return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)

        pairs = zip(operation.specs, operation.operands, strict=True)
        operands = [jax.tree.map(partial(share, spec), operand) for spec, operand in pairs]
        return timings.fastest(f"{operation} shards={self._shards}", candidates, operands)

    @cached_property
    def _library(self) -> Library | None:
        return native.library()

    @property
    def _shards(self) -> int:
        sizes = {} if self.mesh is None else self.mesh.shape
        return math.prod(sizes.get(name, 1) for name in self._axes)


def _shaped(*expected: tuple[Array | None, Shape]) -> bool:
    """Whether each array that is given has just this shape: the native kernels do not broadcast."""
    return all(array is None or array.shape == shape for array, shape in expected)
