"""Devices, meshes and shardings."""

from singax.partition.mesh import make_mesh
from singax.partition.placement import Placement
from singax.partition.section import ClusterSection, Device, MeshAxes

__all__ = ["ClusterSection", "Device", "MeshAxes", "Placement", "make_mesh"]
