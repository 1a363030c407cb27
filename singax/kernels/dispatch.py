"""`Kernels`: the operations that layers call, and the selection of a kernel for each."""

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

_BY_BATCH, _REPLICATED = PartitionSpec(BATCH_AXIS), PartitionSpec()


@dataclass(frozen=True)
class _Operation:
    """One call of an operation, with all that is needed to select and shard its kernel.

    The first operand has the batch as its first axis.
    """

    name: str
    reference: partial[Any]
    operands: tuple[Any, ...]
    candidates: Callable[[Library | None, Shape], Iterable[Candidate]]
    """Lists the optimized implementations, given the first operand's shape on one device."""
    specs: tuple[PartitionSpec, ...]
    """How each operand is sharded over a mesh."""
    result_specs: Any = _BY_BATCH
    mask: Array | None = None
    """The operand that is not floating-point, if there is one."""
    needs_shard_map: bool = False
    """True if even the reference form needs ``shard_map``. For a grouped conv's gradient XLA would
    all-gather the batch, and it aborts when that is sharded by feature.
    """

    def __str__(self) -> str:
        """The operation's key in a `Choice`. Runs store it, so its format must not change."""

        def show(value: Any) -> str:
            return str(np.asarray(value).tolist()).replace(" ", "")

        arrays = jax.tree.leaves(self.operands, is_leaf=lambda leaf: leaf is None)
        shapes = ["-" if array is None else show(array.shape) for array in arrays]
        options = [f"{name}={show(value)}" for name, value in self.reference.keywords.items()]
        return " ".join([self.name, str(arrays[0].dtype), *shapes, *options])


class Kernels:
    """Runs convolution, pooling, dense, batch norm and LSTM with the best kernel for each shape.

    >>> kernels = Kernels("reference")
    >>> with kernels.recording() as made:
    ...     y = kernels.dense(np.ones((8, 3), "float32"), np.ones((3, 5), "float32"), None)
    >>> made
    [Choice(operation='dense float32 [8,3] [3,5] - relu=False', kernel='reference')]

    Args:
        mode: ``"auto"`` selects by a cost model, so that identical runs give identical results.
            ``"timed"`` benchmarks the candidates and caches their times on disk. ``"reference"``
            uses only plain JAX.
        workspace: The most scratch memory, in bytes, that a kernel may use.
        pinned: Kernel names by operation string, so that a resumed run repeats its recorded
            choices.
        mesh: The device mesh, with the batch sharded over its ``"data"`` axis.
        platform: The platform that the program will run on. By default JAX's default backend.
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
        self._chosen = dict(pinned or {})
        self._recordings: list[list[Choice]] = []

    def split(self, mesh: Mesh, axes: tuple[str, ...], *, by_feature: bool) -> "Kernels":
        """A view of these kernels for a layer whose batch is sharded over ``axes`` of ``mesh``.

        ``by_feature`` means tensor parallelism, which only the reference forms support.
        """
        view = copy.copy(self)
        view.mesh, view._axes, view._by_feature = mesh, axes, by_feature
        return view

    @contextmanager
    def recording(self) -> Iterator[list[Choice]]:
        """Yield a list that receives a `Choice` for each operation traced inside the block."""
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
        """Convolution with an optional fused epilogue: ``relu(conv(x, weight) + bias + residual)``.

        ``x`` is ``[batch, *sizes, in]`` and ``weight`` is ``[*kernel, in / groups, out]``.
        """
        window = Window(x.shape[1:-1], weight.shape[:-2], stride, padding, dilation)
        y = window.output_shape(x.shape, weight.shape[-1])

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and _shapes_match((bias, y[-1:]), (residual, y)):
                yield from conv.candidates(library, shape, weight.shape, window, relu=relu)

        plain = partial(reference.conv, stride=stride, padding=padding, dilation=dilation)
        plain = partial(plain, groups=groups, relu=relu)
        operands = x, weight, bias, residual
        specs = _BY_BATCH, _REPLICATED, _REPLICATED, _BY_BATCH
        return self._run(
            _Operation("conv", plain, operands, candidates, specs, needs_shard_map=groups > 1)
        )

    def max_pool(self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
        """Max pooling of ``[batch, *sizes, channels]``.

        The first of equal maxima gets the gradient, and a NaN propagates.
        """
        window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))
        plain = partial(reference.max_pool, kernel=kernel, stride=stride, padding=padding)
        candidates = partial(pool.max_candidates, window=window)
        return self._run(_Operation("max_pool", plain, (x,), candidates, (_BY_BATCH,)))

    def avg_pool(
        self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
    ) -> Array:
        """Average pooling of ``[batch, *sizes, channels]``.

        ``counted`` is the part of the padding that counts in the divisor.
        """
        window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library:
                yield from pool.avg_candidates(library, shape, window, counted)

        plain = partial(
            reference.avg_pool, kernel=kernel, stride=stride, padding=padding, counted=counted
        )
        return self._run(_Operation("avg_pool", plain, (x,), candidates, (_BY_BATCH,)))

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
        """Training-mode batch norm, fused: ``relu(normalised x * scale + bias + residual)``.

        Returns:
            The output, and the batch's mean and biased variance over all axes but the last. The
            statistics are at least float32, and carry no gradient.
        """

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            channels = shape[-1:]
            if library and _shapes_match((scale, channels), (bias, channels), (residual, x.shape)):
                axis = self._axes if self._shards > 1 else None
                yield from batch_norm.candidates(library, shape, eps=eps, relu=relu, axis=axis)

        plain = partial(reference.batch_norm, eps=eps, relu=relu)
        operands = x, scale, bias, residual
        specs = _BY_BATCH, _REPLICATED, _REPLICATED, _BY_BATCH
        result_specs = _BY_BATCH, _REPLICATED, _REPLICATED
        y, *statistics = self._run(
            _Operation("batch_norm", plain, operands, candidates, specs, result_specs)
        )
        return y, *jax.lax.stop_gradient(statistics)

    def dense(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        residual: Array | None = None,
        relu: bool = False,
    ) -> Array:
        """A dense layer with an optional residual and ReLU: ``relu(x @ weight + bias + residual)``.

        ``x`` is ``[batch, ..., in]`` and ``weight`` is ``[in, out]``.
        """
        if residual is not None:  # no dense kernel takes one
            y = self.dense(x, weight, bias) + residual
            return jax.nn.relu(y) if relu else y

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and weight.ndim == 2 and _shapes_match((bias, weight.shape[1:])):
                yield from dense.candidates(library, shape, weight.shape, relu=relu)

        plain, specs = partial(reference.dense, relu=relu), (_BY_BATCH, _REPLICATED, _REPLICATED)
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
        """Run an LSTM over ``[batch, time, features]``, and return its outputs and final ``(h, c)``.

        The weights' columns are the gates i, f, g and o, as in PyTorch. Where ``mask``
        (``[batch, time]``) is false, a step keeps the state and outputs 0.
        """
        units = len(weight_hidden)
        state, gates = (x.shape[0], units), 4 * units
        weights = (
            (weight_in, (x.shape[-1], gates)),
            (weight_hidden, (units, gates)),
            (bias, (gates,)),
        )
        fits = _shapes_match(*weights, (carry[0], state), (carry[1], state), (mask, x.shape[:2]))

        def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
            if library and fits:
                yield from lstm.candidates(library, shape, units)

        operands = x, weight_in, weight_hidden, bias, tuple(carry), mask
        specs = _BY_BATCH, _REPLICATED, _REPLICATED, _REPLICATED, _BY_BATCH, _BY_BATCH
        plain = partial(reference.lstm)
        return self._run(_Operation("lstm", plain, operands, candidates, specs, mask=mask))

    def by_rows(self, function: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
        """Compute ``function(x, weight)`` on each device's shard of the batch, with ``shard_map``."""
        return self._per_shard(function, (_BY_BATCH, _REPLICATED), _BY_BATCH)(x, weight)

    def _run(self, operation: _Operation) -> Any:
        chosen = self._choose(operation)
        for made in self._recordings:
            made.append(Choice(str(operation), chosen.name))
        function = chosen.function
        shard_reference = (
            operation.needs_shard_map
            and self.mesh is not None
            and operation.operands[0].shape[0] % self._shards == 0
        )
        if chosen.name != REFERENCE or shard_reference:
            function = self._per_shard(function, operation.specs, operation.result_specs)
        return function(*operation.operands)

    def _per_shard(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """Wrap ``function`` in ``shard_map``: XLA would all-gather the batch for a custom call."""
        if self.mesh is None:
            return function
        rows = PartitionSpec(self._axes or None)
        given, results = jax.tree.map(lambda spec: rows if spec == _BY_BATCH else spec, specs)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=results, check_vma=False
        )

    def _choose(self, operation: _Operation) -> Candidate:
        """Select an operation's kernel: the pinned one, or the cheapest that fits the workspace."""
        plain = Candidate(REFERENCE, operation.reference)
        if self.mode == "reference" or self._by_feature:
            return plain
        key = str(operation)
        candidates = [*self._optimized_candidates(operation), plain]
        if pinned := self._chosen.get(key):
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
        self._chosen[key] = chosen.name
        return chosen

    def _optimized_candidates(self, operation: _Operation) -> Iterable[Candidate]:
        """The optimized candidates for an operation. There are none unless it is float32 on a CPU."""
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
        """The fastest candidate, timed on operands of the size that one device gets."""

        def shard(spec: PartitionSpec, array: Array) -> jax.ShapeDtypeStruct:
            rows = len(array) // self._shards if spec == _BY_BATCH else len(array)
            return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)

        pairs = zip(operation.specs, operation.operands, strict=True)
        operands = [jax.tree.map(partial(shard, spec), operand) for spec, operand in pairs]
        return timings.fastest(f"{operation} shards={self._shards}", candidates, operands)

    @cached_property
    def _library(self) -> Library | None:
        return native.library()

    @property
    def _shards(self) -> int:
        sizes = {} if self.mesh is None else self.mesh.shape
        return math.prod(sizes.get(name, 1) for name in self._axes)


def _shapes_match(*expected: tuple[Array | None, Shape]) -> bool:
    """Whether each array is None or has exactly its expected shape; native kernels cannot broadcast."""
    return all(array is None or array.shape == shape for array, shape in expected)
