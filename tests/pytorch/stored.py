"""PyTorch's results as record.py stored them, so that comparing with it needs no PyTorch.

Small inputs are stored with the results. Large ones are drawn here, from NumPy's RandomState,
whose stream never changes between releases.
"""

import math
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("results.npz")


def stored(case):
    """The arrays of one of record.py's cases, by name."""
    with np.load(FILE) as file:
        return {k.removeprefix(f"{case}/"): file[k] for k in file if k.startswith(f"{case}/")}


def resnet18_images():
    return np.random.RandomState(0).normal(size=(2, 64, 64, 3)).astype(np.float32)


def resnet18_weights():
    """Random weights of a ResNet-18 with ten classes, in torchvision's names and layout."""
    random, weights = np.random.RandomState(0), {}

    def add_unit(conv, norm, filters, channels, kernel):
        bound = math.sqrt(3 / (channels * kernel**2))
        shape = (filters, channels, kernel, kernel)
        weights[f"{conv}.weight"] = random.uniform(-bound, bound, shape)
        for name, mean in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = mean + random.uniform(-0.5, 0.5, filters)

    add_unit("conv1", "bn1", 64, 3, 7)
    channels = 64
    for stage, filters in enumerate([64, 128, 256, 512], 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add_unit(f"{block}.conv1", f"{block}.bn1", filters, channels, 3)
            add_unit(f"{block}.conv2", f"{block}.bn2", filters, filters, 3)
            if channels != filters:
                add_unit(f"{block}.downsample.0", f"{block}.downsample.1", filters, channels, 1)
            channels = filters
    weights["fc.weight"] = random.uniform(-0.1, 0.1, (10, 512))
    weights["fc.bias"] = random.uniform(-0.5, 0.5, 10)
    return {name: array.astype(np.float32) for name, array in weights.items()}
