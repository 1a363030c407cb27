"""The benchmark's workloads: the nets, batch sizes and data that all frameworks share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 0.01
MOMENTUM = 0.9

_BATCHES = 8


@dataclass(frozen=True)
class Workload:
    """A net to benchmark, with its batch size, input shape and number of classes.

    ``shape`` is one example's: a channels-last image, or a sequence of token ids below ``classes``.
    """

    name: str
    batch: int
    shape: tuple[int, ...]
    classes: int

    @property
    def job(self) -> Path:
        here = Path(__file__).parent
        folder = here.parent / "configs" if self.name in REFERENCE else here / "jobs"
        return folder / f"{self.name}.yaml"

    @property
    def tokens(self) -> bool:
        return len(self.shape) == 1

    @property
    def convolutional(self) -> bool:
        return self.name not in ("mlp", "lstm")

    @property
    def rows(self) -> int:
        return _BATCHES * self.batch

    @property
    def sections(self) -> dict[str, Any]:
        """Job overrides that give singax the same random data and SGD as the other frameworks."""
        data = {"type": "random", "shape": list(self.shape), "rows": self.rows}
        data |= dict.fromkeys(["classes", "vocab"] if self.tokens else ["classes"], self.classes)
        updater = {"type": "sgd", "lr": LEARNING_RATE, "momentum": MOMENTUM}
        return {"data": {"train": data}, "updater": updater}

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Random ``(inputs, labels)`` batches to cycle through."""
        random, shape = np.random.default_rng(0), (_BATCHES, self.batch, *self.shape)
        if self.tokens:
            x, y = random.integers(self.classes, size=(2, *shape), dtype=np.int32)
        else:
            x = random.random(shape, np.float32)
            y = random.integers(self.classes, size=shape[:2], dtype=np.int32)
        return list(zip(x, y, strict=True))


REFERENCE = ("mlp", "lenet", "cifar_quick", "resnet20", "lstm")
OTHERS = ("vgg", "separable", "odd")
ACCELERATOR_ONLY = ("resnet50",)

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", 64, (28, 28, 1), 10),
        Workload("lenet", 64, (28, 28, 1), 10),
        Workload("cifar_quick", 100, (32, 32, 3), 10),
        Workload("resnet20", 64, (32, 32, 3), 10),
        Workload("lstm", 32, (64,), 100),
        Workload("vgg", 32, (32, 32, 3), 10),
        Workload("separable", 32, (64, 64, 3), 10),
        Workload("odd", 47, (45, 37, 5), 7),
        Workload("resnet50", 64, (224, 224, 3), 1000),
    ]
}
