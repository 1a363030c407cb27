"""Writing the YAML of a starter job: a small net and training settings that suit the data."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from singax.starter.augmentation import augmented
from singax.starter.config import InferredConfig, Task
from singax.starter.image_nets import image_recipe, reads_images
from singax.starter.infer_config import infer_config
from singax.starter.recipe import RELU, UPDATER, Entry, Recipe, dense, output_layers, train_section
from singax.starter.table_net import table_recipe


def job_text(
    data: Path,
    labels: Sequence[str],
    folder: Path,
    encoding: str | None = None,
    task: Task | None = None,
) -> tuple[str, list[str]]:
    """Make the text of a job file for ``data``, to be saved in ``folder``.

    Returns:
        The text, and the guesses that are listed in the comment at its top.
    """
    config = augmented(infer_config(data, labels, encoding, task=task))
    lines, guesses = opening_lines(config, data, folder)
    return "\n".join([*lines, *_recipe_lines(_recipe(config)), ""]), guesses


def _recipe(config: InferredConfig) -> Recipe:
    if "columns" in config.data["train"]:
        return table_recipe(config)
    if reads_images(config):
        return image_recipe(config)
    return Recipe([*_hidden_layers(config), *output_layers(config)], UPDATER, train_section(config))


def _recipe_lines(recipe: Recipe) -> list[str]:
    lines = ["", "net:  # a layer reads the one above, unless it has `from`"]
    lines += [f"  # {e}" if isinstance(e, str) else f"  - {yaml_line(e)}" for e in recipe.net]
    lines += ["", f"updater: {yaml_line(recipe.updater)}", ""]
    lines += ["# The best checkpoint on the validation rows is the one that is used."]
    lines += [f"train: {yaml_line(recipe.train)}"]
    for key, value in recipe.others.items():
        lines += ["", f"{key}: {yaml_line(value)}"]
    return lines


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


def yaml_line(value: Any) -> str:
    """Format a value as one line of flow-style YAML."""
    return yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1e6
    ).strip()[1:-1]


def _printable(text: str) -> str:
    """Replace unprintable characters, so that a line break in a name cannot end a YAML comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
