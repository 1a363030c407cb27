"""The nets that `singax init` writes for images: a plain CNN, and a U-Net for segmentation."""

import math
from collections.abc import Sequence

import numpy as np

from singax.starter.config import InferredConfig
from singax.starter.recipe import RELU, UPDATER, Entry, Recipe, dense, output_layers, train_section

_UNET_BATCH_SIZE = 8
_UNET_STEPS = 1000
_CNN_STEPS = 2000
_COMMON = 0.8


def reads_images(config: InferredConfig) -> bool:
    """Whether the input is an image, to be labelled as a whole or pixel by pixel."""
    shape = config.input_shape
    image = len(shape) == 3 and min(shape[:2]) >= 4 and shape[2] <= 4
    image = image or config.schema.input_name == "image"
    return config.task == "segmentation" or (image and config.task != "reconstruction")


def image_recipe(config: InferredConfig) -> Recipe:
    """The net and the training settings for images."""
    if config.task == "segmentation":
        updater = UPDATER | {"lr": 0.005, "schedule": {"type": "cosine", "warmup": "5%"}}
        return Recipe(
            [*_unet(config.input_shape), *_per_pixel(config)], updater, _unet_steps(config)
        )
    if config.schema.input_name == "image":
        layers = [*image_layers(config.input_shape, "image"), *other_columns(config)]
    else:
        layers = image_layers(config.input_shape)
    return Recipe([*layers, *output_layers(config)], UPDATER, _cnn_steps(config))


def other_columns(config: InferredConfig) -> list[Entry]:
    """The layers that join a table's other fields, if it has any, to the layer ``image_features``."""
    fields, layers = config.schema.fields, list[Entry]()
    vectors = [name for name in ("x", "flags") if name in fields]
    if "categories" in fields:
        embed = {"type": "embed", "from": "categories", "vocab": "$data.categories", "units": 8}
        layers += [embed, {"name": "embedded", "type": "flatten"}]
        vectors.append("embedded")
    if "words" in fields:
        embed = {"type": "embed", "from": "words", "vocab": "$data.words", "units": 32}
        layers += [embed | {"padding": -1}, {"name": "text", "type": "global_avg_pool"}]
        vectors.append("text")
    if not vectors:
        return []
    if len(vectors) > 1:
        layers.append({"name": "columns", "type": "concat", "from": vectors})
    layers.append(dense("fc1", 64) | {"from": "columns" if len(vectors) > 1 else vectors[0]})
    joined = {"type": "concat", "from": ["image_features", "column_features"]}
    return [*layers, {"name": "column_features", **RELU}, joined, dense("fc2", 128), RELU]


def image_layers(shape: Sequence[int], field: str | None = None) -> list[Entry]:
    """A CNN that turns an image into a vector, with a stage for each halving down to about 4 pixels.

    Args:
        field: The image's field, if it is a table's. The layers' names then start with
            it, and the last is called ``<field>_features``.
    """
    side, prefix = min(shape[:2]), f"{field}_" if field else ""
    layers: list[Entry] = []
    for stage in range(max(int(math.log2(side / 3.5)), 1)):
        conv = {"type": "conv", "filters": min(32 << stage, 128), "kernel": 3, "padding": 1}
        layers += [{"name": f"{prefix}conv{stage + 1}", **conv}, {"type": "batch_norm"}, RELU]
        layers += [{"type": "max_pool", "kernel": min(side, 2)}]
    layers += [{"type": "flatten"}, dense(f"{prefix}fc1", 128), RELU]
    if field is None:
        return [*layers, {"type": "dropout", "rate": 0.3}]
    last = {"name": f"{field}_features", "type": "dropout", "rate": 0.3}
    return [layers[0] | {"from": field}, *layers[1:], last]


def _unet(shape: Sequence[int]) -> list[Entry | str]:
    """A U-Net (Ronneberger et al., 2015) for any size, which halves the image down to about 8."""
    depth = min(max(round(math.log2(min(shape[:2]) / 8)), 1), 4)
    filters = [min(16 << level, 64) for level in range(depth + 1)]
    layers: list[Entry | str] = ["A U-Net. The encoder halves the size at each level, rounding up."]
    for level in range(depth + 1):
        if level:
            layers.append({"type": "max_pool", "kernel": 2, "ceil": True})
        layers += [*_convolution(filters[level]), *_convolution(filters[level], f"down{level}")]
    layers.append("The decoder doubles it again, and joins the encoder's features of that size.")
    for level in reversed(range(depth)):
        up, cut, skip = f"up{level}", f"cut{level}", f"down{level}"
        layers += [
            {"type": "conv", "filters": filters[level], "kernel": 1},
            {"name": up, "type": "upsample"},
            {"name": cut, "type": "crop", "from": [up, skip], "offset": 0},
            {"type": "concat", "from": [cut, skip]},
            *_convolution(filters[level]),
        ]
    return layers


def _convolution(filters: int, name: str | None = None) -> list[Entry]:
    """A 3x3 convolution with batch norm and ReLU, whose result has this ``name``."""
    conv = {"type": "conv", "filters": filters, "kernel": 3, "padding": 1, "bias": False}
    return [conv, {"type": "batch_norm"}, {"name": name, **RELU} if name else RELU]


def _per_pixel(config: InferredConfig) -> list[Entry | str]:
    """The logits of each pixel, with their losses and metrics."""
    ignore = {} if config.ignore is None else {"ignore": config.ignore}
    measures = {"loss": "softmax_loss", "dice_loss": "dice_loss", "iou": "iou", "dice": "f1"}
    return [
        {"name": "logits", "type": "conv", "filters": config.outputs, "kernel": 1},
        "The two losses are added. Under the Dice loss, a small class counts as much as a large one.",
        *({"name": n, "type": t, "from": ["logits", "y"], **ignore} for n, t in measures.items()),
    ]


def _unet_steps(config: InferredConfig) -> Entry:
    """The U-Net's ``train`` section. Every pixel is an example, so small batches are enough."""
    return _whole_schedule(config.rows, _UNET_BATCH_SIZE, _UNET_STEPS, 150)


def _cnn_steps(config: InferredConfig) -> Entry:
    """The CNN's ``train`` section.

    A classifier gains accuracy long after its validation loss is lowest, so that is what it
    monitors, unless one class is so common that accuracy says little.
    """
    section = train_section(config)
    if config.task != "classification":
        return section
    labels = config.train.take(np.arange(config.rows), ["y"])["y"]
    if np.unique(labels, return_counts=True, axis=0)[1].max() > _COMMON * config.rows:
        return section
    return _whole_schedule(config.rows, section["batch_size"], _CNN_STEPS, 100) | {
        "monitor": "accuracy"
    }


def _whole_schedule(rows: int, batch_size: int, steps: int, most_epochs: int) -> Entry:
    """About ``steps`` with ten validations, and no early stop before the rate has decayed."""
    batch_size = max(min(batch_size, rows // 2), 1)
    per_epoch = rows // batch_size
    epochs = min(max(round(steps / per_epoch), 5), most_epochs)
    every = max(epochs * per_epoch // 10, 1)
    return {"epochs": epochs, "batch_size": batch_size, "validate_every": every}
