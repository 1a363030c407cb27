"""Writing the YAML of a starter job: a small net and training settings that suit the data."""

import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from singax.starter.infer_config import InferredConfig, infer_config

Entry = dict[str, Any]

_RELU = {"type": "relu"}
_ENOUGH_STEPS = 3000


def job_text(
    data: Path, labels: Sequence[str], folder: Path, encoding: str | None = None
) -> tuple[str, list[str]]:
    """Make the text of a job file for ``data``, to be saved in ``folder``.

    Returns:
        The text, and the guesses that are listed in the comment at its top.
    """
    config = infer_config(data, labels, encoding)
    lines, guesses = opening_lines(config, data, folder)
    lines += ["", "net:  # a layer reads the one above, unless it has `from`"]
    lines += [
        f"  - {yaml_line(entry)}" for entry in [*_hidden_layers(config), *output_layers(config)]
    ]
    updater = {"type": "adamw", "lr": 0.003, "weight_decay": 0.05, "schedule": "cosine"}
    lines += [
        "",
        f"updater: {yaml_line(updater)}",
        "",
        "# The best checkpoint on the validation rows is the one that is used.",
    ]
    return "\n".join([*lines, f"train: {yaml_line(_train_section(config))}", ""]), guesses


def opening_lines(config: InferredConfig, data: Path, folder: Path) -> tuple[list[str], list[str]]:
    """The first lines of a job: the guesses, its name and its data. Also returns the guesses."""
    guesses = [_printable(guess) for guess in config.guesses]
    lines = [
        "# singax init made these guesses; check them, then run: singax train job.yaml",
        *(
            textwrap.fill(g, 96, initial_indent="#   - ", subsequent_indent="#     ")
            for g in guesses
        ),
    ]
    lines += [f"name: {yaml_line(_printable(data.resolve().stem) or 'job')}", "", "data:"]
    lines += [
        f"  {key}: {yaml_line(relative_paths(value, folder))}" for key, value in config.data.items()
    ]
    return lines, guesses


def _hidden_layers(config: InferredConfig) -> list[Entry]:
    """Choose the layers before the output: an LSTM, an autoencoder, a CNN or an MLP."""
    shape = config.input_shape
    if config.task == "language_model":
        embed = {"name": "embed", "type": "embed", "vocab": config.outputs, "units": 64}
        return [embed, {"name": "lstm", "type": "lstm", "units": 256}]
    if config.task == "reconstruction":
        code = _dense("code", max(min(config.outputs // 4, 32), 1))
        return [
            {"name": "flat", "type": "flatten"},
            _dense("fc1", 128),
            _RELU,
            code,
            _dense("fc2", 128),
            _RELU,
        ]
    if config.task == "segmentation":
        return _dilated_convolutions(min(shape[:2]))
    if len(shape) == 3 and min(shape[:2]) >= 4 and shape[2] <= 4:
        return _convolutions(min(shape[:2]))
    units = 64 if config.rows < 5000 else 256
    layers = [_dense("fc1", units), _RELU, _dense("fc2", units), _RELU]
    return layers if len(shape) == 1 else [{"type": "flatten"}, *layers]


def _convolutions(side: int) -> list[Entry]:
    """Make a CNN with a pooling stage for each halving of the image, down to a side of about 4."""
    layers: list[Entry] = []
    for stage in range(max(int(math.log2(side / 3.5)), 1)):
        conv = {"type": "conv", "filters": min(32 << stage, 128), "kernel": 3, "padding": 1}
        layers += [{"name": f"conv{stage + 1}", **conv}, {"type": "batch_norm"}, _RELU]
        layers += [{"type": "max_pool", "kernel": 2}]
    return [
        *layers,
        {"type": "flatten"},
        _dense("fc1", 128),
        _RELU,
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
            _RELU,
        ]
    return layers


def output_layers(config: InferredConfig) -> list[Entry]:
    """Make the output layer, the loss and the metrics for the task."""
    output, target, metrics = {
        "classification": ("logits", "y", ["softmax_loss", "accuracy"]),
        "multi_label": ("logits", "y", ["sigmoid_loss", "accuracy", "f1"]),
        "segmentation": ("logits", "y", ["softmax_loss", "accuracy", "f1"]),
        "language_model": ("logits", "y", ["softmax_loss", "accuracy", "perplexity"]),
        "regression": ("value", "y", ["mse_loss", "mae", "r2"]),
        "reconstruction": ("rebuilt", "flat", ["mse_loss"]),
    }[config.task]
    names = ["loss", *metrics[1:]]
    last = _dense(output, config.outputs)
    if config.task == "segmentation":
        last = {"name": output, "type": "conv", "filters": config.outputs, "kernel": 1}
    ignore = {} if config.ignore is None else {"ignore": config.ignore}
    return [last] + [
        {"name": name, "type": kind, "from": [output, target], **ignore}
        for name, kind in zip(names, metrics, strict=True)
    ]


def _train_section(config: InferredConfig) -> Entry:
    batch_size = max(min(32 if config.rows < 10_000 else 64, config.rows // 2), 1)
    steps_per_epoch = config.rows // batch_size
    epochs = min(max(_ENOUGH_STEPS // steps_per_epoch, 5), 100)
    section = {"epochs": epochs, "batch_size": batch_size}
    # A small set has very short epochs, and each new best writes a checkpoint.
    if steps_per_epoch < 50 <= epochs * steps_per_epoch // 2:
        section["validate_every"] = 50
    return section | {"early_stopping": 10}


def _dense(name: str, units: int) -> Entry:
    return {"name": name, "type": "dense", "units": units}


def relative_paths(value: Any, folder: Path) -> Any:
    """Make nearby paths relative to the job's folder, so that job and data can move together."""
    if isinstance(value, dict):
        return {key: relative_paths(item, folder) for key, item in value.items()}
    if not isinstance(value, Path):
        return value
    relative = os.path.relpath(value.resolve(), folder.resolve())
    return str(value) if Path(relative).parts.count("..") > 2 else relative


def yaml_line(value: Any) -> str:
    """Format a value as one line of flow-style YAML."""
    return yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1e6
    ).strip()[1:-1]


def _printable(text: str) -> str:
    """Replace unprintable characters, so that a line break in a name cannot end a YAML comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
