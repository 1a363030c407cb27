"""The selection of a kernel for each operation, and its sharding over a mesh."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from singax.kernels import native, timings
from singax.kernels.choice import BATCH_AXIS, REFERENCE, Candidate, Choice
from singax.kernels.native import Library
from singax.kernels.operation import BY_BATCH, Operation

DEFAULT_WORKSPACE = 512 << 20


class Selection:
    """The half of `Kernels` that knows no operation by name: it selects, records and shards."""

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

    def split(self, mesh: Mesh, axes: tuple[str, ...], *, by_feature: bool) -> Self:
        """A view of these kernels for a layer whose batch is sharded over ``axes`` of ``mesh``.

        ``by_feature`` means tensor parallelism, which only the reference forms support.
        """
        view = copy.copy(self)
        view.mesh, view._axes, view._by_feature = mesh, axes, by_feature
        return view

    def with_fixed_weights(self) -> Self:
        """A view of these kernels for a caller that does the work on the weights alone only once."""
        view = copy.copy(self)
        view._chosen = dict(self._chosen)
        view._library = self._library and replace(self._library, fixed_weights=True)
        return view

    def for_decoding(self) -> Self:
        """A view of these kernels for token-by-token generation, which cannot be differentiated."""
        view = copy.copy(self)
        view.mode, view._chosen = "reference" if self.mode == "reference" else "auto", {}
        view._library = self._library and replace(self._library, decoding=True)
        return view

    def single_device_library(self) -> Library | None:
        """The native kernels, if they are in use and the program runs on one CPU device."""
        alone = self.mesh is None or self.mesh.size == 1
        return self._library if self.on_cpu and alone and self.mode != "reference" else None

    @contextmanager
    def recording(self) -> Iterator[list[Choice]]:
        """Yield a list that receives a `Choice` for each operation traced inside the block."""
        made: list[Choice] = []
        self._recordings.append(made)
        try:
            yield made
        finally:
            self._recordings.pop()

    def _run(self, operation: Operation) -> Any:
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
        given, results = jax.tree.map(lambda spec: rows if spec == BY_BATCH else spec, specs)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=results, check_vma=False
        )

    def _choose(self, operation: Operation) -> Candidate:
        """Select an operation's kernel: the pinned one, or the cheapest that fits the workspace."""
        workspace = operation.reference_workspace // self._shards
        plain = Candidate(REFERENCE, operation.reference, workspace=workspace)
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
        if self.mode == "timed" and len(allowed) > 1 and self.on_cpu and jax.process_count() == 1:
            chosen = self._time(operation, allowed)
        self._chosen[key] = chosen.name
        return chosen

    def _optimized_candidates(self, operation: Operation) -> Iterable[Candidate]:
        """The optimized candidates for an operation. Most are only for float32 on a CPU."""
        x, arrays = operation.operands[0], jax.tree.leaves(operation.operands)
        if x.ndim < 2 or len(x) % self._shards:
            return ()
        shape = len(x) // self._shards, *x.shape[1:]
        floats = [each for each in arrays if not any(each is it for it in operation.integers)]
        if not self.on_cpu or any(array.dtype != np.float32 for array in floats):
            return operation.anywhere(shape)
        # The native kernels trust their shapes, so the reference form checks them first.
        results = jax.eval_shape(operation.reference, *operation.operands)
        if any(array.size == 0 for array in jax.tree.leaves((arrays, results))):
            return ()
        return *operation.candidates(self._library, shape), *operation.anywhere(shape)

    def _time(self, operation: Operation, candidates: Sequence[Candidate]) -> Candidate:
        """The fastest candidate, timed on operands of the size that one device gets."""

        def shard(spec: PartitionSpec, array: Array) -> jax.ShapeDtypeStruct:
            rows = len(array) // self._shards if spec == BY_BATCH else len(array)
            return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)

        pairs = zip(operation.specs, operation.operands, strict=True)
        operands = [jax.tree.map(partial(shard, spec), operand) for spec, operand in pairs]
        return timings.fastest(f"{operation} shards={self._shards}", candidates, operands)

    @cached_property
    def _library(self) -> Library | None:
        return native.library()

    @property
    def on_cpu(self) -> bool:
        """Whether the program will run on a CPU."""
        return (self._platform or jax.default_backend()) == "cpu"

    @property
    def _shards(self) -> int:
        sizes = {} if self.mesh is None else self.mesh.shape
        return math.prod(sizes.get(name, 1) for name in self._axes)
