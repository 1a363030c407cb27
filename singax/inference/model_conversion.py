"""``singax convert hf:NAME``: writing a pretrained model as a short job with its weights."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.notices import note
from singax.compiler import Net
from singax.data.text import formats
from singax.data.text.choice import load_tokenizer
from singax.inference.conversion import check_class_count
from singax.inference.converted import check_empty, save_job
from singax.job import build_net, job_data, read_job
from singax.prepare.warm_start import initial_weights
from singax.pretrained.family import Entry, TextFamily
from singax.pretrained.hub import Repository, name_or_folder
from singax.pretrained.model import CONFIG, Model, with_inputs
from singax.pretrained.timm import TimmFamily
from singax.pretrained.weights import Weights
from singax.runs.weights import MODEL_WEIGHTS

log = logging.getLogger("singax")

MAX_LENGTH = 32_768
"""The most tokens that a job declares at first. A batch's logits for more would fit no device."""

_TOKENIZER, _CLASSES = "tokenizer", "classes.txt"
_NAMES_IMAGENET = "google/vit-base-patch16-224"
_UPDATER = {"type": "adamw", "lr": 5e-5, "weight_decay": 0.0, "clip_norm": 1.0}
_TRAIN = {"epochs": 3, "batch_size": 8}


def convert_model(
    name: str,
    folder: Path,
    revision: str | None = None,
    size: Sequence[int] | None = None,
    classes: Path | None = None,
) -> Net:
    """Write a model from huggingface.co, or from a folder, as a converted folder.

    Args:
        size: For a model of images, another side, or height and width, than its own.
        classes: A text file with the name of one class on each line.
    """
    check_empty(folder)
    repository = Repository(name_or_folder(name), revision)
    model = Model.read(repository)
    if model.pretraining_architecture:
        note(f"{repository} is a {model.pretraining_architecture}; its body alone is converted")
    content, files = _job_content(model, repository, size), _tokenizer_files(model, repository)
    source = content["data"]["train"]
    if files:
        source["tokenizer"] = repository.pinned
    if classes:
        content["data"]["class_names"] = classes
    problems = Problems()
    with problems.gather(model.files[CONFIG].at()):
        job = read_job(content)
        schema = job_data(job).schema
        net = build_net(job, schema)
    problems.check()
    check_class_count(net, len(schema.class_names))
    weights = initial_weights(job, net)
    if files:
        source["tokenizer"] = _TOKENIZER
    if names := schema.class_names or _class_names(model, repository):
        files[_CLASSES], content["data"]["class_names"] = "\n".join([*names, ""]), _CLASSES
    content["train"]["init_from"] = MODEL_WEIGHTS
    save_job(folder, content, weights, files)
    return net


def _job_content(
    model: Model, repository: Repository, size: Sequence[int] | None
) -> dict[str, Any]:
    """The job of a whole model, with a loss if it has a head, and weights from ``repository``."""
    if size and not model.preprocessing:
        raise InputError(f"--size is for a model of images, and {repository} reads text")
    pinned = str(repository.pinned)
    source, entries = _image_inputs(model, size) if model.preprocessing else _text_inputs(model)
    label, losses = _losses(model, source)
    if label is not None:
        source["fields"]["y"] = label
    origin = {"model": pinned, "head": model.head, "files": model.texts}
    return {
        "name": Path(repository.name).name or "model",
        "data": {"train": source},
        "blocks": model.blocks(),
        "net": _without_absent_pooler(entries, model, repository) + losses,
        "updater": dict(_UPDATER),
        "train": _TRAIN | {"init_from": {"models": {".": pinned}}},
        "origin": {"format": "transformers", "models": {".": origin}},
    }


def _image_inputs(model: Model, size: Sequence[int] | None) -> tuple[dict[str, Any], list[Entry]]:
    """The ``declared`` source of channels-first ``pixel_values``, and the layers that read it."""
    assert model.preprocessing
    if size and (len(size) > 2 or not all(1 <= side <= 8192 for side in size)):
        raise InputError("--size takes one number from 1 to 8192, or a height and a width")
    source = model.preprocessing.at((size[0], size[-1]) if size else None).declared()
    image = {"name": "image", "type": "permute", "from": "pixel_values", "order": [0, 2, 3, 1]}
    return source, [image, *with_inputs(model.entries(), {"pixel_values": "image"})]


def _text_inputs(model: Model) -> tuple[dict[str, Any], list[Entry]]:
    """The ``declared`` source of a text model's inputs, and the layers that read them."""
    entries, limit = model.entries(), model.family.max_length
    assert limit and model.max_length
    if limit > MAX_LENGTH:
        note(f"the job takes {MAX_LENGTH:,} of the model's {limit:,} tokens; see data.train.fields")
        limit = MAX_LENGTH
    names = ["input_ids", "attention_mask"]
    if any(entry.get("from") == "token_type_ids" for entry in entries):
        names.append("token_type_ids")
    source = {"type": "declared", "fields": {name: [limit] for name in names}}
    source["tokens"] = "documents" if model.head == "causal_lm" else "input"
    return source | ({"length": model.max_length} if model.max_length < limit else {}), entries


def _losses(model: Model, source: dict[str, Any]) -> tuple[list[int] | None, list[Entry]]:
    """The shape of a row of labels, and the loss and metric that train a model's head."""
    family, accuracy = model.family, {"name": "accuracy", "type": "accuracy"}
    loss = {"name": "loss", "type": "softmax_loss"}
    if model.head == "token_classification" and family.labels == 1:
        return None, []  # a score for each token, for which Transformers has no loss either
    if model.head in ("causal_lm", "masked_lm", "token_classification"):
        metric = {"type": "perplexity"} if model.head == "causal_lm" else accuracy
        return list(source["fields"]["input_ids"]), [loss, metric]
    if model.head != "classification":
        return None, []
    if family.problem_type == "multi_label_classification":
        return [family.labels], [loss | {"type": "sigmoid_loss"}]
    if family.problem_type == "regression" or family.labels == 1:
        return [family.labels], [loss | {"type": "mse_loss"}]
    return [], [loss, accuracy]


def _without_absent_pooler(
    entries: list[Entry], model: Model, repository: Repository
) -> list[Entry]:
    """Leave out the pooler of a base model that was saved without one."""
    found = model.row("pooler.weight") if model.head == "base" else None
    if not found:
        return entries
    stored = found[0].theirs
    if {stored, stored.removeprefix(model.family.prefix)} & Weights(repository).shapes.keys():
        return entries
    note(f"{repository} has no weights for a pooler, so there is no pooler_output")
    at = [entry.get("name") for entry in entries].index("pooler")
    return entries[: at - 1] + entries[at + 2 :]


def _tokenizer_files(model: Model, repository: Repository) -> dict[str, str]:
    """The text of the tokenizer's files, by their paths in the converted folder."""
    if not isinstance(model.family, TextFamily):
        return {}
    if not any(all(map(repository.find, names)) for names in formats.VOCABULARY_FILES):
        cause = repository.lacks("tokenizer.json").problems[0].message
        log.warning("%s, so the converted model takes token ids and no text", cause)
        return {}
    files = dict(load_tokenizer(repository.pinned).files)
    for name in model.files.keys() & {CONFIG, "generation_config.json"}:
        files[name] = json.dumps(model.files[name].content, indent=2)
    return {f"{_TOKENIZER}/{name}": text for name, text in files.items()}


def _class_names(model: Model, repository: Repository) -> list[str]:
    """The names of a classifier's classes, each on one line. A regression has none."""
    family = model.family
    if family.problem_type == "regression" or family.labels == 1:
        return []
    names = model.class_names or ()
    if not names and isinstance(family, TimmFamily) and family.is_for_imagenet:
        names = _imagenet_names(repository)
    return [" ".join(name.split()) or str(index) for index, name in enumerate(names)]


def _imagenet_names(repository: Repository) -> list[str]:
    """ImageNet's classes, from a model that lists them. Converting a folder stays off the network."""
    if not repository.folder:
        with suppress(InputError):
            names = Model.read(Repository(_NAMES_IMAGENET)).class_names or []
            note(f"{repository} does not name ImageNet's classes, so {_NAMES_IMAGENET} does")
            return names
    note(f"{repository} does not name its classes, so they are numbered; --classes names them")
    return []
