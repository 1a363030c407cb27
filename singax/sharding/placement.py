"""Which device holds which part of each stored array and of each batch."""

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
    """The parameters of a layer with ``partition: model`` are split along their last axis.

    Args:
        shard_state: Also spread each parameter over the devices that would hold copies of it.
        homes: The stage of each parameter and statistic. All else lives on the last stage.
    """

    def __init__(
        self,
        mesh: Mesh,
        parameters: Mapping[str, Parameter],
        *,
        shard_state: bool = False,
        homes: Mapping[str, int] | None = None,
    ) -> None:
        self.mesh, self.stages, self.homes = mesh, stage_meshes(mesh), dict(homes or {})
        self.everywhere = self.whole(-1)
        self._parameters, self._shard_state = parameters, shard_state
        problems, devices = Problems(), mesh.shape["model"]
        for parameter in parameters.values():
            if _by_feature(parameter) and parameter.shape[-1] % devices and parameter.owner:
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

    def whole(self, stage: int) -> NamedSharding:
        """For an array of which each of a stage's devices has a copy."""
        return NamedSharding(self.stages[stage], PartitionSpec())

    def rows(self, count: int, *, axis: int = 0, stage: int = 0) -> NamedSharding:
        """For an array whose ``axis`` is a batch of ``count`` rows."""
        mesh = self.stages[stage]
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, row_axes(mesh, count) or None))

    def by_rows(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Inside a compiled function: the batch, held to its `rows` on the first stage."""
        shardings = {name: self.rows(len(array)) for name, array in batch.items()}
        return jax.lax.with_sharding_constraint(dict(batch), shardings)

    def own_rows(self, count: int) -> np.ndarray:
        """The places in a batch of ``count`` rows that this process's devices hold."""
        held = self.rows(count).addressable_devices_indices_map((count,)).values()
        return np.unique(np.concatenate([np.arange(count)[index or ()] for index in held]))

    def put_rows(self, own: Any, count: int, *, axis: int = 0) -> Any:
        """A tree of whole batches on the devices, from this process's `own_rows` of each."""
        sharding = self.rows(count, axis=axis)
        if sharding.is_fully_addressable:
            return jax.device_put(own, sharding)

        def joined(array: np.ndarray) -> jax.Array:
            shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, array, shape)

        return jax.tree.map(joined, own)

    def variables(self, tree: Any, stage: int | None = None) -> Any:
        """Shardings for any tree whose innermost dictionaries are keyed by parameter name.

        The updater's state thus lies as its parameter does. ``stage`` overrides the homes.
        """

        def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
            name = getattr(path[-1], "key", "") if path else ""
            mesh = self.stages[self.homes.get(name, -1) if stage is None else stage]
            parameter = self._parameters.get(name)
            alike = parameter and parameter.shape == leaf.shape
            return NamedSharding(
                mesh, self._spec(parameter) if parameter and alike else PartitionSpec()
            )

        return jax.tree.map_with_path(sharding, tree)

    def put(self, tree: Any, stage: int | None = None) -> Any:
        """The tree on the devices, as `variables` says. Every process passes the same values."""
        shardings = self.variables(tree, stage)
        if self.everywhere.is_fully_addressable:
            return jax.device_put(tree, shardings)
        # jax.device_put would compare the processes' values, with a collective for each array.
        return jax.tree.map(
            lambda x, to: jax.make_array_from_callback(x.shape, to, x.__getitem__), tree, shardings
        )

    def _spec(self, parameter: Parameter) -> PartitionSpec:
        shape, sizes = parameter.shape, self.mesh.shape
        axes: list[tuple[str, ...]] = [()] * len(shape)
        free = [name for name in ("data", "model") if sizes[name] > 1]
        if _by_feature(parameter) and "model" in free:
            axes[-1] = (free.pop(),)
        for name in free if self._shard_state else ():
            left = [
                n // math.prod(map(sizes.__getitem__, on))
                for n, on in zip(shape, axes, strict=True)
            ]
            if divisible := [axis for axis, n in enumerate(left) if n % sizes[name] == 0]:
                axes[max(divisible, key=left.__getitem__)] += (name,)
        return PartitionSpec(*(on or None for on in axes)) if any(axes) else PartitionSpec()


def _by_feature(parameter: Parameter) -> bool:
    return bool(parameter.shape and parameter.owner and parameter.owner.partition == "model")
