"""The messages between a worker group and its parameter server, whose arrays Dask does not copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from singax.layers.measure import Sums
from singax.training.state import LossScale

HostArrays: TypeAlias = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class BatchTask:
    """A parameter server's request for the gradients of one batch.

    Attributes:
        batch: The batch's index in the run.
        params: The trainable parameters. Workers get the frozen ones once, at the start.
        statistics: The net's state, such as batch norm's running statistics.
    """

    batch: int
    params: HostArrays
    statistics: HostArrays
    loss_scale: LossScale | None


@dataclass(frozen=True)
class BatchResult:
    """A worker group's answer to a `BatchTask`.

    Attributes:
        sums: The batch's sums for each loss and metric.
        statistics: The net's state after the batch.
        waited: The seconds that reading the batch took.
    """

    gradients: HostArrays
    sums: Mapping[str, Sums]
    statistics: HostArrays
    waited: float
