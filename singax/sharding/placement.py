"""The sharding of parameters, optimizer state and batches over a device mesh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from singax.base.errors import Problems
from singax.compiler.sharding import row_axes
from singax.graph.variables import Parameter
from singax.sharding.mesh import stage_meshes


class Placement:
    """The shardings of a net's parameters, optimizer state and batches on a device mesh.

    Batches are split along their first axis (data parallelism). Parameters are replicated, except
    that a layer with ``partition: model`` has them split along their last axis (tensor parallelism).

    Args:
        shard_state: FSDP: shard each parameter over the devices that would otherwise hold copies.
        stage_of: The pipeline stage of each parameter and batch statistic. Every other array lives
            on the last stage.

    Raises:
        InputError: A tensor-parallel layer's features do not divide among the model axis.
    """

    def __init__(
        self,
        mesh: Mesh,
        parameters: Mapping[str, Parameter],
        *,
        shard_state: bool = False,
        stage_of: Mapping[str, int] | None = None,
    ) -> None:
        self.mesh, self.stages, self.stage_of = mesh, stage_meshes(mesh), dict(stage_of or {})
        self.replicated = self.replicated_on(-1)
        self._parameters, self._shard_state = parameters, shard_state
        problems, devices = Problems(), mesh.shape["model"]
        for parameter in parameters.values():
            if _is_tensor_parallel(parameter) and parameter.shape[-1] % devices and parameter.owner:
                problems.add(
                    f"{parameter.owner.subject}: its {parameter.shape[-1]} features do not divide "
                    f"among {devices} model devices",
                    parameter.owner.position,
                    hint="change its size or its partition, or cluster.mesh.model",
                )
        problems.check()

    def __str__(self) -> str:
        specs = {name: self._spec(parameter) for name, parameter in self._parameters.items()}
        return f"{dict(self.mesh.shape)} {specs}"

    def replicated_on(self, stage: int) -> NamedSharding:
        """The sharding that replicates an array on every device of one pipeline stage."""
        return NamedSharding(self.stages[stage], PartitionSpec())

    def batch_sharding(self, count: int, *, axis: int = 0, stage: int = 0) -> NamedSharding:
        """The data-parallel sharding of an array whose ``axis`` is a batch of ``count`` rows."""
        mesh = self.stages[stage]
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, row_axes(mesh, count) or None))

    def constrain_batch(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Constrain a batch to its data-parallel sharding on the first stage, inside ``jax.jit``."""
        shardings = {name: self.batch_sharding(len(array)) for name, array in batch.items()}
        return jax.lax.with_sharding_constraint(dict(batch), shardings)

    def local_rows(self, count: int) -> np.ndarray:
        """The indices of the rows that this process's devices hold, in a global batch of ``count``."""
        held = self.batch_sharding(count).addressable_devices_indices_map((count,)).values()
        return np.unique(np.concatenate([np.arange(count)[index or ()] for index in held]))

    def put_rows(self, own: Any, count: int, *, axis: int = 0) -> Any:
        """Assemble global batches of ``count`` rows on the devices from this process's `local_rows`."""
        sharding = self.batch_sharding(count, axis=axis)
        if sharding.is_fully_addressable:
            return jax.device_put(own, sharding)

        def to_global(array: np.ndarray) -> jax.Array:
            shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, array, shape)

        return jax.tree.map(to_global, own)

    def shardings(self, tree: Any, stage: int | None = None) -> Any:
        """The shardings of a pytree whose innermost dictionaries are keyed by parameter name.

        Optimizer state is thus sharded like its parameter, and any other leaf is replicated.

        Args:
            stage: Place every leaf on this pipeline stage, instead of its own.
        """

        def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
            name = getattr(path[-1], "key", "") if path else ""
            mesh = self.stages[self.stage_of.get(name, -1) if stage is None else stage]
            parameter = self._parameters.get(name)
            same_shape = parameter and parameter.shape == leaf.shape
            return NamedSharding(
                mesh, self._spec(parameter) if parameter and same_shape else PartitionSpec()
            )

        return jax.tree.map_with_path(sharding, tree)

    def put(self, tree: Any, stage: int | None = None) -> Any:
        """Move a pytree to the devices, sharded by `shardings`. All processes pass the same values."""
        return self.put_as(tree, self.shardings(tree, stage))

    def put_as(self, tree: Any, shardings: Any) -> Any:
        """Like `put`, with each array's sharding given."""
        if self.replicated.is_fully_addressable:
            return jax.device_put(tree, shardings)
        # jax.device_put would compare the processes' values, with a collective for each array.
        return jax.tree.map(
            lambda x, to: jax.make_array_from_callback(x.shape, to, x.__getitem__), tree, shardings
        )

    def _spec(self, parameter: Parameter) -> PartitionSpec:
        """A parameter's `PartitionSpec`: tensor parallelism first, and FSDP over the other axes."""
        shape, sizes = parameter.shape, self.mesh.shape
        axes: list[tuple[str, ...]] = [()] * len(shape)
        unused = [name for name in ("data", "model") if sizes[name] > 1]
        if _is_tensor_parallel(parameter) and "model" in unused:
            axes[-1] = ("model",)
            unused.remove("model")
        if self._shard_state:
            for name in unused:  # each shards the longest dimension that it divides
                shard = [n // math.prod(sizes[a] for a in axes[i]) for i, n in enumerate(shape)]
                if divisible := [i for i, n in enumerate(shard) if n % sizes[name] == 0]:
                    axes[max(divisible, key=shard.__getitem__)] += (name,)
        return PartitionSpec(*(on or None for on in axes)) if any(axes) else PartitionSpec()


def _is_tensor_parallel(parameter: Parameter) -> bool:
    owner = None if parameter.adapter else parameter.owner  # adapters are small, and stay whole
    return bool(parameter.shape and owner and owner.partition == "model")
