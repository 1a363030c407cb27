"""Which device holds which part of each array. XLA derives the communication from that."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from singax.base.errors import Problems
from singax.graph.variables import Parameter


class Placement:
    """Batches are split by row over ``data``. The parameters of a layer with ``partition: model``,
    and their optimizer state, are split along their last axis over ``model``.
    """

    def __init__(self, mesh: Mesh, parameters: Mapping[str, Parameter]) -> None:
        self.mesh = mesh
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self._split = {
            name: parameter.shape
            for name, parameter in parameters.items()
            if parameter.owner and parameter.owner.partition == "model" and parameter.shape
        }
        problems, devices = Problems(), mesh.shape["model"]
        for name, shape in self._split.items():
            if shape[-1] % devices and (node := parameters[name].owner):
                cause = f"its {shape[-1]} features do not divide among {devices} model devices"
                problems.add(f"{node.subject}: {cause}", node.position)
        problems.check()

    def rows(self, axis: int = 0) -> NamedSharding:
        """For an array whose ``axis`` is the batch."""
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, "data"))

    def variables(self, tree: Any) -> Any:
        """Shardings for any tree whose innermost dictionaries are keyed by parameter name."""

        def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
            if not path or self._split.get(getattr(path[-1], "key", "")) != leaf.shape:
                return self.everywhere
            return NamedSharding(self.mesh, PartitionSpec(*[None] * (leaf.ndim - 1), "model"))

        return jax.tree.map_with_path(sharding, tree)
