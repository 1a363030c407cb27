"""`singax init --model`: the YAML of a job that fine-tunes a pretrained model on the user's data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from singax.base.errors import InputError
from singax.data.sources.base import SOURCES, PixelSource
from singax.data.sources.image_files import ImageSource
from singax.pretrained.families.dinov2 import Dinov2
from singax.pretrained.families.resnet import ResNet
from singax.pretrained.families.vit import Vit
from singax.pretrained.family import TextFamily
from singax.pretrained.hub import Repository, name_or_folder
from singax.pretrained.model import Model
from singax.starter.infer_config import InferredConfig, data_section, infer_config, is_table
from singax.starter.job_file import (
    Entry,
    opening_lines,
    output_layers,
    relative_paths,
    yaml_line,
)
from singax.starter.texts import TextModel

_RATE = 0.001
"""The learning rate of a new layer or of LoRA's adapters."""
_IMAGE_RATES: dict[type, float] = {ResNet: 0.5, Vit: 0.05, Dinov2: 0.01}
"""The share of that rate at which each family of image models trains."""
_SMALL_WIDTH = 384
_ENOUGH_STEPS = 200
_SIDE_TO_CHECK = 32


def fine_tuning_text(
    data: Path, labels: Sequence[str], folder: Path, encoding: str | None, name: str
) -> tuple[str, list[str]]:
    """Make the text of a job that fine-tunes the model ``name`` on ``data``, as `job_text` does."""
    repository = Repository(location := name_or_folder(name))
    model = Model.read(repository, "hidden")
    infer = _text_config if isinstance(model.family, TextFamily) else _image_config
    config = infer(data, labels, encoding, model, repository)
    entry, comment = _model_entry(model, config, relative_paths(location, folder))
    layers = output_layers(config)
    if config.task == "language_model":
        layers = [
            {"name": "loss", "type": "softmax_loss"},
            {"name": "perplexity", "type": "perplexity"},
        ]
    schedule = {"type": "cosine", "warmup": "10%"}
    updater = {
        "type": "adamw",
        "lr": _RATE,
        "weight_decay": 0.01,
        "clip_norm": 1,
        "schedule": schedule,
    }
    lines, guesses = opening_lines(config, data, folder)
    lines += [
        "",
        "net:",
        f"  # {comment}",
        *(f"  - {yaml_line(each)}" for each in [entry, *layers]),
    ]
    lines += ["", f"updater: {yaml_line(updater)}", ""]
    lines += ["# The best checkpoint on the validation rows is the one that is used."]
    return "\n".join([*lines, f"train: {yaml_line(_train_section(config))}", ""]), guesses


def _text_config(
    data: Path, labels: Sequence[str], encoding: str | None, model: Model, repository: Repository
) -> InferredConfig:
    assert model.max_length
    text = TextModel(str(repository), repository.pinned, model.max_length, _is_causal(model))
    config = infer_config(data, labels, encoding, text.data_section)
    return _without(config, text.supplied(config.data["train"]))


def _image_config(
    data: Path, labels: Sequence[str], encoding: str | None, model: Model, repository: Repository
) -> InferredConfig:
    hint = "give a folder with a subfolder of images for each class"
    no_images = InputError(f"{repository} reads images, and this data has none", hint=hint)

    def choose(path: Path, labels: list[str], encoding: str | None, guesses: list[str]) -> Any:
        if is_table(path, labels):
            raise no_images
        section = data_section(path, labels, encoding, guesses, _SIDE_TO_CHECK)
        if not issubclass(SOURCES[section["train"]["type"]], ImageSource | PixelSource):
            raise no_images
        return section

    config = infer_config(data, labels, encoding, choose)
    if config.task in ("segmentation", "reconstruction"):
        found = "masks" if config.task == "segmentation" else "no labels"
        raise InputError(f"{repository} classifies whole images, and these have {found}", hint=hint)
    guess = "Images are mirrored at random; remove `mirror` if left and right matter."
    data_keys = config.data | {"transforms": ["mirror"]}
    return _without(replace(config, data=data_keys, guesses=(*config.guesses, guess)), ["size"])


def _without(config: InferredConfig, keys: Any) -> InferredConfig:
    """Leave out the keys of the training source that the model supplies when the job is loaded."""
    source = {key: value for key, value in config.data["train"].items() if key not in keys}
    return replace(config, data=config.data | {"train": source})


def _is_causal(model: Model) -> bool:
    return "causal_lm" in model.heads


def _model_entry(model: Model, config: InferredConfig, name: str) -> tuple[Entry, str]:
    """The ``pretrained`` entry, and a comment on how it trains."""
    entry = {"type": "pretrained", "model": name}
    if _is_causal(model):
        comment = "LoRA trains small adapters; for the whole model, remove lora and set lr: 5e-5."
        return entry | {"lora": 8}, comment
    comment = "For a quicker run that trains only the new layer, replace lr_mult with frozen: true."
    if model.preprocessing:
        return entry | {"lr_mult": _IMAGE_RATES[type(model.family)]}, comment
    # A wider model needs a lower rate.
    widths = (layer.get("units", 0) for layer in model.entries() if layer["type"] == "embed")
    small = 0 < max(widths, default=0) <= _SMALL_WIDTH
    return entry | {"lr_mult": 0.1 if small else 0.04}, comment


def _train_section(config: InferredConfig) -> Entry:
    writes = config.task == "language_model"
    batch_size = max(min(8 if writes else 16 if config.rows < 2000 else 32, config.rows // 2), 1)
    steps_per_epoch = config.rows // batch_size
    if config.data["train"]["type"] == "text":
        steps = min(max(steps_per_epoch, 30), 1000)
        every = max(steps // 4, 10)
        return {
            "steps": steps,
            "batch_size": batch_size,
            "validate_first": 0,
            "validate_every": every,
            "display_every": 10,
        }
    epochs = min(max(math.ceil(_ENOUGH_STEPS / steps_per_epoch), 3), 10 if writes else 20)
    return {"epochs": epochs, "batch_size": batch_size} | (
        {"validate_first": 0, "display_every": 10} if writes else {}
    )
