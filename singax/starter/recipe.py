"""A starter job's net and training settings, and the parts that all such nets share."""

from dataclasses import dataclass, field
from typing import Any

from singax.starter.config import InferredConfig

Entry = dict[str, Any]

RELU = {"type": "relu"}
UPDATER = {"type": "adamw", "lr": 0.003, "weight_decay": 0.05, "schedule": "cosine"}
_ENOUGH_STEPS = 3000


@dataclass(frozen=True)
class Recipe:
    """The sections of a job after its data."""

    net: list[Entry | str]
    """The layers. A string is a comment on the layers that follow it."""
    updater: Entry
    train: Entry
    others: Entry = field(default_factory=dict)
    """Any further top-level sections."""


def output_layers(config: InferredConfig) -> list[Entry]:
    """Make the output layer, the loss and the metrics, for any task but segmentation."""
    output, target, metrics = {
        "classification": ("logits", "y", ["softmax_loss", "accuracy"]),
        "multi_label": ("logits", "y", ["sigmoid_loss", "accuracy", "f1"]),
        "language_model": ("logits", "y", ["softmax_loss", "accuracy", "perplexity"]),
        "regression": ("value", "y", ["mse_loss", "mae", "r2"]),
        "reconstruction": ("rebuilt", "flat", ["mse_loss"]),
    }[config.task]
    names = ["loss", *metrics[1:]]
    ignore = {} if config.ignore is None else {"ignore": config.ignore}
    return [dense(output, config.outputs)] + [
        {"name": name, "type": kind, "from": [output, target], **ignore}
        for name, kind in zip(names, metrics, strict=True)
    ]


def train_section(config: InferredConfig) -> Entry:
    """A batch size, and enough epochs for a small net."""
    batch_size = max(min(32 if config.rows < 10_000 else 64, config.rows // 2), 1)
    steps_per_epoch = config.rows // batch_size
    epochs = min(max(_ENOUGH_STEPS // steps_per_epoch, 5), 100)
    section = {"epochs": epochs, "batch_size": batch_size}
    # A small set has very short epochs, and each new best writes a checkpoint.
    if steps_per_epoch < 50 <= epochs * steps_per_epoch // 2:
        section["validate_every"] = 50
    return section | {"early_stopping": 10}


def dense(name: str, units: int) -> Entry:
    return {"name": name, "type": "dense", "units": units}
