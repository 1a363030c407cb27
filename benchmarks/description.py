"""A job's net as plain data, so that another framework's process can build it without JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import BATCHES

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Component:
    """A layer's or an updater's type and all its options. ``changed`` are not at their defaults."""

    type: str
    options: Mapping[str, Any]
    changed: frozenset[str]


@dataclass(frozen=True)
class Layer:
    """One layer of the training graph.

    Attributes:
        shapes: The shape of one example of each input, with the channels last.
        weights: The stored name of each parameter and running statistic, by short name.
        transposed: Whether its ``weight`` is another layer's, transposed.
    """

    name: str
    component: Component
    inputs: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    weights: Mapping[str, str]
    transposed: bool


@dataclass(frozen=True)
class Description:
    """A job's layers, its updater, and a ``folder`` with singax's initial weights and some data.

    Attributes:
        layers: In the order of computing. The last is the loss.
        flops: The FLOPs of a training step on one example.
    """

    layers: tuple[Layer, ...]
    updater: Component
    flops: float
    folder: Path

    def has(self, layer_type: str) -> bool:
        return any(layer.component.type == layer_type for layer in self.layers)

    def weights(self) -> Any:
        """An open ``.npz`` file of the parameters and running statistics, by stored name."""
        return np.load(self.folder / "weights.npz")

    def batch(self, size: int, index: int = 0) -> Batch:
        """The fields ``x`` and ``y`` of one batch."""
        fields = {name: np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in "xy"}
        rows = np.arange(index * size, (index + 1) * size)
        return {name: np.asarray(field[rows % len(field)]) for name, field in fields.items()}

    def batches(self, size: int) -> list[Batch]:
        return [self.batch(size, index) for index in range(BATCHES)]
