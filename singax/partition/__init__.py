"""Devices, meshes and shardings."""

from singax.partition.mesh import ClusterSection, Device, make_mesh
from singax.partition.placement import Placement

__all__ = ["ClusterSection", "Device", "Placement", "make_mesh"]
