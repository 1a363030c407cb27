"""A job for a user's data, with its guesses as comments."""

import math
import os
import textwrap
from pathlib import Path
from typing import Any

import yaml

from singax.starter.infer_config import Survey, survey

Entry = dict[str, Any]

_RELU = {"type": "relu"}
_ENOUGH_STEPS = 3000


def fitted_job(data: Path, label: str | None, folder: Path) -> tuple[str, list[str]]:
    """The job's text, and the guesses that head it."""
    found = survey(data, label)
    guesses = [_printable(guess) for guess in found.guesses]
    lines = [
        "# singax init made these guesses; check them, then run: singax train job.yaml",
        *(
            textwrap.fill(g, 96, initial_indent="#   - ", subsequent_indent="#     ")
            for g in guesses
        ),
    ]
    lines += [f"name: {_flow(data.resolve().stem or 'job')}", "", "data:"]
    lines += [f"  {key}: {_flow(_relative(value, folder))}" for key, value in found.data.items()]
    lines += ["", "net:  # a layer reads the one above, unless it has `from`"]
    lines += [f"  - {_flow(entry)}" for entry in [*_body(found), *_head(found)]]
    updater = {"type": "adamw", "lr": 0.003, "weight_decay": 0.05, "schedule": "cosine"}
    lines += [
        "",
        f"updater: {_flow(updater)}",
        "",
        "# The best checkpoint on the validation rows is the one that is used.",
    ]
    return "\n".join([*lines, f"train: {_flow(_train(found))}", ""]), guesses


def _body(found: Survey) -> list[Entry]:
    shape = found.input_shape
    if found.task == "language_model":
        embed = {"name": "embed", "type": "embed", "vocab": found.outputs, "units": 64}
        return [embed, {"name": "lstm", "type": "lstm", "units": 256}]
    if found.task == "reconstruction":
        code = _dense("code", max(min(found.outputs // 4, 32), 1))
        return [
            {"name": "flat", "type": "flatten"},
            _dense("fc1", 128),
            _RELU,
            code,
            _dense("fc2", 128),
            _RELU,
        ]
    if len(shape) == 3 and min(shape[:2]) >= 4 and shape[2] <= 4:
        return _convolutions(min(shape[:2]))
    units = 64 if found.rows < 5000 else 256
    flatten = [{"type": "flatten"}] * (len(shape) != 1)
    return [*flatten, _dense("fc1", units), _RELU, _dense("fc2", units), _RELU]


def _convolutions(side: int) -> list[Entry]:
    """A stage for each halving, down to a side of about 4."""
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


def _head(found: Survey) -> list[Entry]:
    output, target, judges = {
        "classification": ("logits", "y", ["softmax_loss", "accuracy"]),
        "language_model": ("logits", "y", ["softmax_loss", "accuracy", "perplexity"]),
        "regression": ("value", "y", ["mse_loss", "mae", "r2"]),
        "reconstruction": ("rebuilt", "flat", ["mse_loss"]),
    }[found.task]
    names = ["loss", *judges[1:]]
    return [_dense(output, found.outputs)] + [
        {"name": name, "type": kind, "from": [output, target]}
        for name, kind in zip(names, judges, strict=True)
    ]


def _train(found: Survey) -> Entry:
    batch_size = max(min(32 if found.rows < 10_000 else 64, found.rows // 2), 1)
    steps_per_epoch = found.rows // batch_size
    epochs = min(max(_ENOUGH_STEPS // steps_per_epoch, 5), 100)
    # A small set has very short epochs, and each new best is a checkpoint.
    validate = (
        {"validate_every": 50} if steps_per_epoch < 50 <= epochs * steps_per_epoch // 2 else {}
    )
    return {"epochs": epochs, "batch_size": batch_size, **validate, "early_stopping": 10}


def _dense(name: str, units: int) -> Entry:
    return {"name": name, "type": "dense", "units": units}


def _relative(value: Any, folder: Path) -> Any:
    """Paths as the job's folder sees them, so that the two can move together."""
    if isinstance(value, dict):
        return {key: _relative(item, folder) for key, item in value.items()}
    if not isinstance(value, Path):
        return value
    relative = os.path.relpath(value.resolve(), folder.resolve())
    return str(value) if Path(relative).parts.count("..") > 2 else relative


def _flow(value: Any) -> str:
    """One line of YAML."""
    return yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1e6
    ).strip()[1:-1]


def _printable(text: str) -> str:
    """A line break in a column's name must not end the comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
