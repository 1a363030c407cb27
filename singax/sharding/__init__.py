"""Device meshes, the placement of arrays on them, pipeline stages and the search for a plan."""

from singax.sharding.mesh import MeshAxes
from singax.sharding.placement import Placement

__all__ = ["MeshAxes", "Placement"]
