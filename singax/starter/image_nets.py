"""The nets that `singax init` writes for images."""

import math

from singax.starter.config import InferredConfig
from singax.starter.recipe import RELU, UPDATER, Entry, Recipe, dense, output_layers, train_section


def reads_images(config: InferredConfig) -> bool:
    """Whether the input is an image, to be labelled as a whole or pixel by pixel."""
    shape = config.input_shape
    image = len(shape) == 3 and min(shape[:2]) >= 4 and shape[2] <= 4
    return config.task == "segmentation" or (image and config.task != "reconstruction")


def image_recipe(config: InferredConfig) -> Recipe:
    """The net and the training settings for images."""
    hidden = _dilated_convolutions if config.task == "segmentation" else _convolutions
    layers = hidden(min(config.input_shape[:2]))
    return Recipe([*layers, *output_layers(config)], UPDATER, train_section(config))


def _convolutions(side: int) -> list[Entry]:
    """Make a CNN with a pooling stage for each halving of the image, down to a side of about 4."""
    layers: list[Entry] = []
    for stage in range(max(int(math.log2(side / 3.5)), 1)):
        conv = {"type": "conv", "filters": min(32 << stage, 128), "kernel": 3, "padding": 1}
        layers += [{"name": f"conv{stage + 1}", **conv}, {"type": "batch_norm"}, RELU]
        layers += [{"type": "max_pool", "kernel": 2}]
    return [
        *layers,
        {"type": "flatten"},
        dense("fc1", 128),
        RELU,
        {"type": "dropout", "rate": 0.3},
    ]


def _dilated_convolutions(side: int) -> list[Entry]:
    """Make a CNN that keeps the image's size, and whose view doubles with each layer."""
    layers: list[Entry] = []
    for stage in range(max(int(math.log2(side / 4)), 2)):
        conv = {"filters": 32, "kernel": 3, "dilation": 1 << stage, "padding": 1 << stage}
        layers += [
            {"name": f"conv{stage + 1}", "type": "conv", **conv},
            {"type": "batch_norm"},
            RELU,
        ]
    return layers
