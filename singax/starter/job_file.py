"""Writing the YAML of a starter job: a small net and training settings that suit the data."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from singax.starter.augmentation import augmented
from singax.starter.config import Choices, ColumnGuess, InferredConfig, printable
from singax.starter.image_nets import image_recipe, reads_images
from singax.starter.infer_config import infer_config
from singax.starter.recipe import RELU, UPDATER, Entry, Recipe, dense, output_layers, train_section
from singax.starter.table_net import table_recipe

_RARE = 0.2
"""A class or label that has less than this share of the rows is rare."""
_MAX_ALIGNED = 44
_MAX_SIMPLE_KEY = 1000


def job_text(data: Path, choices: Choices, folder: Path) -> tuple[str, InferredConfig]:
    """Make the text of a job file for ``data``, to be saved in ``folder``, and return its guesses."""
    config = augmented(infer_config(data, choices))
    return "\n".join(job_lines(config, data, folder)), config


def job_lines(config: InferredConfig, data: Path, folder: Path) -> list[str]:
    """The lines of a job that is named after ``data``."""
    lines = [*opening_lines(config, data, folder), *_recipe_lines(_recipe(config))]
    return [*lines, *predict_lines(config), ""]


def _recipe(config: InferredConfig) -> Recipe:
    if reads_images(config):
        return image_recipe(config)
    if "columns" in config.data["train"]:
        return table_recipe(config)
    return Recipe([*_hidden_layers(config), *output_layers(config)], UPDATER, train_section(config))


def _recipe_lines(recipe: Recipe) -> list[str]:
    lines = ["", "net:  # a layer reads the one above, unless it has `from`"]
    lines += [f"  # {e}" if isinstance(e, str) else f"  - {yaml_line(e)}" for e in recipe.net]
    lines += ["", f"updater: {yaml_line(recipe.updater)}", ""]
    lines += ["# The best checkpoint on the validation rows is the one that is used."]
    lines += [f"train: {yaml_line(recipe.train)}"]
    for key, value in recipe.others.items():
        if isinstance(value, list):
            lines += ["", f"{key}:", *(f"  - {yaml_line(each)}" for each in value)]
        else:
            lines += ["", f"{key}: {yaml_line(value)}"]
    return lines


def predict_lines(config: InferredConfig) -> list[str]:
    """The ``predict`` section of a classifier."""
    if config.task not in ("classification", "multi_label"):
        return []
    keys: Entry = {"calibrate": True}
    comment = "# The probabilities are calibrated on the validation rows"
    shares = config.schema.summaries["y"].mean
    if config.task == "multi_label":
        keys["threshold"] = "f1" if min(shares) < _RARE else "accuracy"
    elif config.outputs == 2 and min(share := shares[-1], 1 - share) < _RARE:
        classes = config.schema.fields["y"].classes or (0, 1)
        keys |= {"threshold": "f1", "positive": classes[share < _RARE]}
    elif config.outputs == 2:
        keys["threshold"] = "accuracy"
    if "threshold" in keys:
        comment += f", and the threshold is chosen\n# for the best {keys['threshold']} on them"
    return ["", f"{comment}.", f"predict: {yaml_line(keys)}"]


def opening_lines(config: InferredConfig, data: Path, folder: Path) -> list[str]:
    """The first lines of a job: the guesses, its name and its data."""
    lines = ["# singax init made these guesses; check them, then run: singax train job.yaml"]
    for guess in [*config.guesses, *(f"WARNING: {each}" for each in config.warnings)]:
        lines += textwrap.wrap(
            printable(guess),
            96,
            initial_indent="#   - ",
            subsequent_indent="#     ",
            break_on_hyphens=False,
        )
    name = Path(data.resolve().name.removesuffix(".gz")).stem
    lines += [f"name: {yaml_line(printable(name) or 'job')}", "", "data:"]
    for key, value in config.data.items():
        if key == "train" and config.columns:
            lines += ["  train:", *_table_lines(relative_paths(value, folder), config.columns)]
        else:
            lines.append(f"  {key}: {yaml_line(relative_paths(value, folder))}")
        if key == next(reversed([*config.split_by_time]), None):
            lines += ["  # To hold out the latest rows, use these lines in place of those above:"]
            lines += [f"  # {k}: {yaml_line(v)}" for k, v in config.split_by_time.items()]
    return lines


def _table_lines(source: Entry, columns: Sequence[ColumnGuess]) -> list[str]:
    """A table's source in block style, with a line for each column and its reason as a comment."""
    reasons = {guess.name: guess.reason for guess in columns}
    lines = []
    for key, value in source.items():
        if key == "columns":
            entries = {name: f"{_key(name)}: {yaml_line(kind)}" for name, kind in value.items()}
        elif key == "drop":
            entries = {name: f"- {yaml_line(name)}" for name in value}
        else:
            comment = f"  # {printable(reasons[value])}" if key == "id" else ""
            lines.append(f"    {key}: {yaml_line(value)}{comment}")
            continue
        width = max((n for n in map(len, entries.values()) if n <= _MAX_ALIGNED), default=0)
        lines.append(f"    {key}:")
        lines += [f"      {e:{width}}  # {printable(reasons[n])}" for n, e in entries.items()]
    return lines


def _key(name: str) -> str:
    text = yaml_line(name)
    return text if len(text.encode()) < _MAX_SIMPLE_KEY else f"? {text}\n      "


def _hidden_layers(config: InferredConfig) -> list[Entry]:
    """Choose the layers before the output: an LSTM, an autoencoder or an MLP."""
    shape = config.input_shape
    if config.task == "language_model":
        embed = {"name": "embed", "type": "embed", "vocab": config.outputs, "units": 64}
        return [embed, {"name": "lstm", "type": "lstm", "units": 256}]
    if config.task == "reconstruction":
        code = dense("code", max(min(config.outputs // 4, 32), 1))
        return [
            {"name": "flat", "type": "flatten"},
            dense("fc1", 128),
            RELU,
            code,
            dense("fc2", 128),
            RELU,
        ]
    units = 64 if config.rows < 5000 else 256
    layers = [dense("fc1", units), RELU, dense("fc2", units), RELU]
    return layers if len(shape) == 1 else [{"type": "flatten"}, *layers]


def relative_paths(value: Any, folder: Path) -> Any:
    """Make nearby paths relative to the job's folder, so that job and data can move together."""
    if isinstance(value, dict):
        return {key: relative_paths(item, folder) for key, item in value.items()}
    if not isinstance(value, Path):
        return value
    relative = os.path.relpath(value.resolve(), folder.resolve())
    return str(value) if Path(relative).parts.count("..") > 2 else relative


class _OneLine(yaml.SafeDumper):
    """Writes a line break in a string as an escape."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def yaml_line(value: Any) -> str:
    """Format a value as one line of flow-style YAML."""
    options: Entry = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True}
    return str(yaml.dump([value], Dumper=_OneLine, width=1e6, **options)).strip()[1:-1]
