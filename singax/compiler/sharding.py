"""Data and tensor parallelism as sharding constraints, from which XLA derives the collectives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from singax.graph import Graph, Node
from singax.graph.node import Partition, producer
from singax.graph.shapes import Signature
from singax.kernels import Kernels


def spell_out_placement(graph: Graph, signatures: Mapping[str, Signature]) -> Graph:
    """Fill in every node's default partition and pipeline stage, if any node sets either."""
    if all(node.partition is None and node.stage is None for node in graph):
        return graph
    done: dict[str, Node] = {}
    for node in graph:
        above = [done[name] for name in map(producer, node.inputs) if name in done]
        follows = above and not (node.name in signatures and signatures[node.name].parameters)
        partition = node.partition or (above[0].partition if follows else "data")
        stage = max((n.stage or 0 for n in above), default=0) if node.stage is None else node.stage
        done[node.name] = replace(node, partition=partition, stage=stage)
    return replace(graph, nodes=tuple(done.values()))


def row_axes(mesh: Mesh, rows: int, partition: Partition | None = None) -> tuple[str, ...]:
    """The mesh axes that shard a batch of ``rows`` examples, in a layer with this partition.

    A data-parallel layer uses the ``model`` axis too, whose devices would otherwise repeat its
    work.
    """
    if partition == "none":
        return ()
    names = ["data"] if partition == "model" else ["data", "model"]
    axes = [name for name in names if mesh.shape.get(name, 1) > 1]
    while rows % math.prod(mesh.shape[name] for name in axes):
        axes.pop()
    return tuple(axes)


@dataclass(frozen=True)
class Split:
    """Applies one layer's sharding constraints on a mesh. Without a mesh it does nothing."""

    mesh: Mesh | None
    partition: Partition | None

    def kernels(self, kernels: Kernels, rows: int) -> Kernels:
        """The view of ``kernels`` that shards a batch of ``rows`` examples as this layer does."""
        if self.mesh is None:
            return kernels
        axes = row_axes(self.mesh, rows, "none" if self.partition == "none" else "data")
        return kernels.split(self.mesh, axes, by_feature=self._by_feature)

    def parameter(self, array: Array) -> Array:
        """Shard a parameter as the layer computes with it. Under FSDP this all-gathers it."""
        return self._constrained(array, by_row=False, by_feature=self._by_feature)

    def input(self, array: Array) -> Array:
        """Shard a layer's input along the batch axis."""
        return self._constrained(array, by_row=True, by_feature=False)

    def output(self, array: Array) -> Array:
        """Shard a layer's output along the batch axis, and by feature under tensor parallelism."""
        return self._constrained(array, by_row=True, by_feature=self._by_feature and array.ndim > 1)

    @property
    def _by_feature(self) -> bool:
        return self.partition == "model" and bool(self.mesh and self.mesh.shape.get("model", 1) > 1)

    def _constrained(self, array: Array, *, by_row: bool, by_feature: bool) -> Array:
        if self.mesh is None or array.ndim == 0:
            return array
        axes: list[tuple[str, ...] | None] = [None] * array.ndim
        if by_row:
            axes[0] = row_axes(self.mesh, len(array), self.partition) or None
        if by_feature and array.shape[-1] % self.mesh.shape["model"] == 0:
            axes[-1] = ("model",)
        return jax.lax.with_sharding_constraint(
            array, NamedSharding(self.mesh, PartitionSpec(*axes))
        )
