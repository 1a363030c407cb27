"""What travels between a worker group and its server. Dask sends the arrays without copying."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from singax.layers.measure import Sums
from singax.training.state import LossScale

HostArrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Order:
    """A batch's number, and what to compute its gradients with. Frozen parameters stay behind."""

    batch: int
    params: HostArrays
    statistics: HostArrays
    loss_scale: LossScale | None


@dataclass(frozen=True)
class Delivery:
    """What came of an order; ``waited`` is the seconds that reading the batch took."""

    gradients: HostArrays
    sums: Mapping[str, Sums]
    statistics: HostArrays
    waited: float
