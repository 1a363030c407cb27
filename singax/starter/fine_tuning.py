"""`singax init --model`: the YAML of a job that fine-tunes a pretrained model on the user's data."""

import math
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
from singax.starter.augmentation import mirroring, with_transforms
from singax.starter.config import Choices, InferredConfig
from singax.starter.image_nets import other_columns
from singax.starter.images import RESIZED
from singax.starter.infer_config import data_section, infer_config
from singax.starter.job_file import opening_lines, predict_lines, relative_paths, yaml_line
from singax.starter.recipe import Entry, output_layers
from singax.starter.tables.source import is_table
from singax.starter.texts import TextModel

_RATE = 0.001
"""The learning rate of a new layer or of LoRA's adapters."""
_IMAGE_RATES: dict[type, float] = {ResNet: 0.5, Vit: 0.05, Dinov2: 0.01}
"""The share of that rate at which each family of image models trains."""
_SMALL_WIDTH, _SMALL_RATE, _WIDE_RATE = 384, 1e-4, 4e-5
"""The rates of a text encoder's own weights, up to that width and above it."""
_SMALL_CAUSAL_WIDTH = 768
_ENOUGH_STEPS = 200
_SIDE_TO_CHECK = 32


def fine_tuning_text(
    data: Path, choices: Choices, folder: Path, name: str
) -> tuple[str, InferredConfig]:
    """Make the text of a job that fine-tunes the model ``name`` on ``data``, as `job_text` does."""
    repository = Repository(location := name_or_folder(name))
    model = Model.read(repository, "hidden")
    infer = _text_config if isinstance(model.family, TextFamily) else _image_config
    config = infer(data, choices, model, repository)
    rate, schedule = _rate(model, config), {"type": "cosine", "warmup": "10%"}
    entry, comment = _model_entry(model, rate, relative_paths(location, folder))
    layers = [entry]
    if config.schema.input_name == "image":
        layers = [{"name": "image_features", **entry, "from": "image"}, *other_columns(config)]
    updater = {"type": "adamw", "lr": rate, "weight_decay": 0.01, "clip_norm": 1}
    lines = opening_lines(config, data, folder)
    lines += ["", "net:", f"  # {comment}"]
    lines += [f"  - {yaml_line(each)}" for each in [*layers, *_after_model(config)]]
    lines += ["", f"updater: {yaml_line(updater | {'schedule': schedule})}", ""]
    lines += ["# The best checkpoint on the validation rows is the one that is used."]
    lines += [f"train: {yaml_line(_train_section(config))}", *predict_lines(config)]
    return "\n".join([*lines, ""]), config


def _text_config(
    data: Path, choices: Choices, model: Model, repository: Repository
) -> InferredConfig:
    assert model.max_length
    text = TextModel(str(repository), repository.pinned, model.max_length, _is_causal(model))
    config = infer_config(data, choices, text.data_section)
    return _without(config, text.supplied(config.data["train"]))


def _image_config(
    data: Path, choices: Choices, model: Model, repository: Repository
) -> InferredConfig:
    hint = "give a folder with a subfolder of images for each class, or a table of their paths"
    no_images = InputError(f"{repository} reads images, and this data has none", hint=hint)

    if is_table(data, choices.labels):
        if (config := infer_config(data, choices)).schema.input_name != "image":
            raise no_images
        return _without_image_size(with_transforms(config, *mirroring(config, "image")))

    def choose(path: Path, choices: Choices, guesses: list[str]) -> Any:
        section = data_section(path, choices, guesses, _SIDE_TO_CHECK)
        if not issubclass(SOURCES[section["train"]["type"]], ImageSource | PixelSource):
            raise no_images
        return section

    config = infer_config(data, choices, choose)
    if config.task in ("segmentation", "reconstruction"):
        found = "masks" if config.task == "segmentation" else "no labels"
        raise InputError(f"{repository} classifies whole images, and these have {found}", hint=hint)
    return _without(with_transforms(config, *mirroring(config, "x")), ["size"])


def _without(config: InferredConfig, keys: Any) -> InferredConfig:
    """Leave out the keys of the training source that the model supplies when the job is loaded."""
    source = {key: value for key, value in config.data["train"].items() if key not in keys}
    return replace(config, data=config.data | {"train": source})


def _without_image_size(config: InferredConfig) -> InferredConfig:
    """Leave the size of a table's images to the model."""
    (image,) = (column for column in config.columns if column.kind == "image")
    entry = replace(image, options={k: v for k, v in image.options.items() if k != "size"}).entry
    source = config.data["train"]
    source = source | {"columns": source["columns"] | {image.name: entry}}
    guesses = tuple(guess for guess in config.guesses if not guess.startswith(RESIZED))
    return replace(config, data=config.data | {"train": source}, guesses=guesses)


def _is_causal(model: Model) -> bool:
    return "causal_lm" in model.heads


def _model_entry(model: Model, rate: float, name: str) -> tuple[Entry, str]:
    """The ``pretrained`` entry, and a comment on how it trains."""
    entry = {"type": "pretrained", "model": name}
    if _is_causal(model):
        comment = "LoRA trains small adapters; for the whole model, remove lora and set lr: 5e-5."
        return entry | {"lora": 8}, comment
    comment = "For a quicker run that trains only the new layer, replace lr_mult with frozen: true."
    if model.preprocessing:
        return entry | {"lr_mult": _IMAGE_RATES[type(model.family)]}, comment
    if "sentence" in model.heads:
        comment += "\n  # To export it as a classifier of Transformers, add output: pooled."
    small = model.entries()[0]["units"] <= _SMALL_WIDTH
    return entry | {"lr_mult": round((_SMALL_RATE if small else _WIDE_RATE) / rate, 4)}, comment


def _rate(model: Model, config: InferredConfig) -> float:
    """The learning rate of the new layer, or of LoRA's adapters."""
    if config.task == "language_model":
        return 3 * _RATE if model.entries()[0]["units"] <= _SMALL_CAUSAL_WIDTH else _RATE
    # The mean of the tokens is a short vector, from which a classifier needs large weights.
    averages = "sentence" in model.heads and not _is_causal(model)
    return 5 * _RATE if averages and config.task != "regression" else _RATE


def _after_model(config: InferredConfig) -> list[Entry]:
    if config.task == "language_model":
        return [{"name": "loss", "type": "softmax_loss"}, {"type": "perplexity"}]
    last, *measures = output_layers(config)
    return [last if config.task == "regression" else last | {"units": "$data.classes"}, *measures]


def _train_section(config: InferredConfig) -> Entry:
    generates, running = config.task == "language_model", config.data["train"]["type"] == "text"
    usual = 4 if running else 8 if generates else 16 if config.rows < 2000 else 32
    batch_size = max(min(usual, config.rows // 2), 1)
    per_epoch = config.rows // batch_size
    epochs = min(max(math.ceil(_ENOUGH_STEPS / per_epoch), 3), 10 if generates else 20)
    steps = min(max(per_epoch, 30), 1000) if running else epochs * per_epoch
    section = ({"steps": steps} if running else {"epochs": epochs}) | {"batch_size": batch_size}
    if running or epochs > 4:  # each new best writes a checkpoint of the whole model
        section["validate_every"] = math.ceil(steps / 4)
    return section | {"display_every": 20} | ({"validate_first": 0} if generates else {})
