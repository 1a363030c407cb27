"""``singax export --format transformers``: a folder that Transformers' ``from_pretrained`` loads."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path, write_file, writing
from singax.base.notices import note
from singax.compiler.net import merge_adapters
from singax.data.encodings.features import Features, Quantity
from singax.data.text import formats
from singax.data.text.token_ids import TokenIds
from singax.exporters.transformers import Recognised, recognise
from singax.inference.export.image_steps import used_preprocessing
from singax.inference.saved_model import SavedModel
from singax.job.sections.origin import block_prefix
from singax.layers import Sigmoid, Softmax
from singax.prepare.heads import Head, class_names, head_of, label_names
from singax.pretrained import sentence
from singax.pretrained.family import TextFamily
from singax.pretrained.model import CONFIG, Model
from singax.pretrained.preprocessing import ImageFamily
from singax.pretrained.weights import WEIGHTS
from singax.runs.weights import write_safetensors

log = logging.getLogger("singax")

Arrays = dict[str, np.ndarray]
Files = dict[str, str | Arrays]
"""The text of each file, or the arrays of a safetensors file, by its path in the folder."""

_GENERATION, _TOKENIZER = "generation_config.json", "tokenizer_config.json"
_READ_BY_TRANSFORMERS = (
    *(name for names in formats.VOCABULARY_FILES for name in names),
    *formats.SETTINGS_FILES,
    *(_GENERATION, "preprocessor_config.json", "adapter_config.json", f"{WEIGHTS}.index.json"),
    *(sentence.MODULES, sentence.TRANSFORMER),
)


def export_folder(saved: SavedModel, folder: Path, layers: Sequence[str] | None) -> list[Path]:
    """Write a model that started from a pretrained one in that one's format; return the files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write {display_path(folder)}: it is a file, and not a folder")
    block, model = _only_model(saved)
    outputs = _outputs(saved, layers)
    net, params = merge_adapters(saved.net, saved.params)
    arrays = jax.device_get({**params, **saved.state})
    found = recognise(net, arrays, outputs, model, block_prefix(block))
    files = _files(saved, found, head_of(saved.net, outputs[0]))
    _check_folder(saved, folder, files)
    # config.json comes last, so that a new folder which is cut short is no model.
    for name in sorted(files, key=lambda name: name == CONFIG):
        _write(folder / name, files[name])
    _say_how_to_load(found, folder)
    return [folder / name for name in files]


def _only_model(saved: SavedModel) -> tuple[str, Model]:
    origins = saved.job.origin.models if saved.job.origin else {}
    if len(origins) != 1:
        count = f"{len(origins)} pretrained models" if origins else "no pretrained model"
        raise InputError(
            f"the net has {count}, and Transformers' format holds one",
            detail=None if origins else "it is for {type: pretrained}, and for converted models",
            hint="export it as .onnx or .safetensors",
        )
    ((block, origin),) = origins.items()
    return block, Model.from_texts(origin.files, origin.head)


def _outputs(saved: SavedModel, layers: Sequence[str] | None) -> list[str]:
    """The layers to export, without the probabilities of logits that are among them."""
    graph = saved.net.phases["test"]
    names = [graph.resolve(name) for name in saved.output_names(layers or None)]
    squashed = (node for node in graph if isinstance(node.layer, Softmax | Sigmoid))
    derived = {node.name for node in squashed if node.inputs[0] in names}
    return [name for name in names if name not in derived]


def _files(saved: SavedModel, found: Recognised, head: Head) -> Files:
    if found.dense or found.model.head.endswith("classification"):
        found = _in_target_units(saved, _with_labels(saved, found, head), head)
    model, arrays = found.model, found.arrays | _absent_pooler(found)
    config = model.files[CONFIG].mapping | {"architectures": [model.architecture]}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    kept = [name for name in model.family.files if name in model.files]
    settings = {name: model.files[name].content for name in kept}
    if model.head != "causal_lm":
        settings.pop(_GENERATION, None)
    stored = model.stored(arrays)
    if isinstance(model.family, ImageFamily):
        used = used_preprocessing(saved, model)
        is_own = used == model.preprocessing and len(kept) == len(model.family.files)
        folder = {CONFIG: config, **settings}, stored
        settings, stored = model.family.exported(folder, None if is_own else used)
    files = _weight_files(stored)
    if isinstance(model.family, TextFamily):
        files |= _tokenizer_files(saved, model, config)
    if model.head in ("base", "sentence") and sentence.MODULES in model.files:
        settings |= _sentence_settings(saved, model)
    if found.dense:
        files |= _dense_module(found.dense, settings)
    return files | {name: _json(each) for name, each in {CONFIG: config, **settings}.items()}


def _weight_files(stored: Arrays) -> Files:
    """The weights by file. A name that starts with a folder is that of a module with its own."""
    files: dict[str, Arrays] = {}
    for name, array in stored.items():
        folder, slash, key = name.rpartition("/")
        files.setdefault(folder + slash + WEIGHTS, {})[key] = array
    return dict(files)


def _with_labels(saved: SavedModel, found: Recognised, head: Head) -> Recognised:
    """The model with the names of the run's classes, and with the kind of its task."""
    count = (found.dense["weight"] if found.dense else found.arrays["logits.weight"]).shape[1]
    converted = saved.training_data is None and not found.dense
    stated = found.model.class_names
    if (
        converted
        and count == found.model.family.labels
        and stated == (list(saved.schema.class_names) or stated)
    ):
        return found
    if head.kind == "values":
        names = saved.schema.encoding(head.target).headings if head.target else ()
        problem = "regression"
    elif head.task == "multilabel":
        names, problem = label_names(saved.schema, head.target, count), "multi_label_classification"
    else:
        names, problem = class_names(saved.schema, head.target), "single_label_classification"
        if count == 1:  # one score, for the second of two classes
            names, problem = names[1:], "multi_label_classification"
    if names in ((), tuple(map(str, range(count)))) and _has_own_classifier(saved):
        names = tuple(stated or names)
    if len(names) != count:
        names = tuple(f"LABEL_{index}" for index in range(count))
    has_task = head.criterion and found.model.head != "token_classification"
    return replace(found, model=found.model.with_labels(names, problem if has_task else None))


def _has_own_classifier(saved: SavedModel) -> bool:
    """Whether the classifier came with the model, so that its outputs keep their names."""
    (block, model), start = _only_model(saved), saved.job.train.init_from
    if start and f"{block_prefix(block)}logits" in start.fresh:
        return False
    return model.head.endswith("classification")


def _in_target_units(saved: SavedModel, found: Recognised, head: Head) -> Recognised:
    """Fold a standardised label's mean and deviation into the last layer, as `predict` applies them."""
    encoding = saved.schema.encoding(head.target) if head.target else None
    columns = encoding.columns if head.kind == "values" and isinstance(encoding, Features) else ()
    if not (quantities := [column for column in columns if isinstance(column, Quantity)]):
        return found
    mean, std = np.array([(each.mean, each.std) for each in quantities]).T
    last, prefix = (dict(found.dense), "") if found.dense else (dict(found.arrays), "logits.")
    last[f"{prefix}weight"] = (last[f"{prefix}weight"] * std).astype(np.float32)
    if found.dense or f"{prefix}bias" in last:
        last[f"{prefix}bias"] = (last.get(f"{prefix}bias", 0) * std + mean).astype(np.float32)
    elif mean.any():
        message = "%s has no bias to hold the label's mean: add %s to its outputs"
        log.warning(message, found.model.architecture, mean.squeeze().tolist())
    return replace(found, dense=last) if found.dense else replace(found, arrays=last)


def _absent_pooler(found: Recognised) -> Arrays:
    """Zeros for a base model's pooler that the net lacks, since Transformers would miss them."""
    model = found.model
    if "pooler.weight" in found.arrays or not model.row("pooler.weight"):
        return {}
    base = model.family.entries(model.family.heads["base"].layers)
    (units,) = (entry["units"] for entry in base if entry.get("name") == "pooler")
    note(f"the net has no pooler, so the pooler_output of the {model.architecture} is 0")
    weight = np.zeros((len(found.arrays["norm.scale"]), units), np.float32)
    return {"pooler.weight": weight, "pooler.bias": np.zeros(units, np.float32)}


def _tokenizer_files(saved: SavedModel, model: Model, config: dict[str, Any]) -> Files:
    """The tokenizer's files. A padding token that a classifier needs is added to ``config`` too."""
    text = saved.schema.vocabulary
    if not isinstance(text, TokenIds):
        log.warning("the model was given token ids and no text, so the folder has no tokenizer")
        return {}
    tokenizer, changes = text.tokenizer, dict[str, Any]()
    if saved.training_data and text.form == "input" and text.shape[0] != tokenizer.max_length:
        changes["model_max_length"] = text.shape[0]
    # A causal model's classifier finds a row's last token by its padding.
    if model.head == "classification" and "causal_lm" in model.heads:
        own = tokenizer.ids.get(tokenizer.special_tokens.get("pad_token", ""))
        tokens = {number: token for token, number in tokenizer.ids.items()}
        for number in (own, config.get("pad_token_id"), *tokenizer.end_tokens):
            if number in tokens:
                config["pad_token_id"], changes["pad_token"] = number, tokens[number]
                break
    files: Files = dict(tokenizer.files)
    if changes:
        files[_TOKENIZER] = _json(formats.json_object(tokenizer.files, _TOKENIZER) | changes)
    return files


def _sentence_settings(saved: SavedModel, model: Model) -> dict[str, Any]:
    """The files of sentence-transformers, with the length at which the run cut its texts."""
    names = [sentence.MODULES, *sentence.module_files(model.files[sentence.MODULES])]
    settings = {name: model.files[name].content for name in names if name in model.files}
    if saved.training_data and (text := saved.schema.vocabulary):
        length = {"max_seq_length": text.shape[0]}
        settings[sentence.TRANSFORMER] = settings.get(sentence.TRANSFORMER, {}) | length
    return settings


def _dense_module(dense: Arrays, settings: dict[str, Any]) -> Files:
    """The weights of a Dense module of sentence-transformers, which is added to ``settings``."""
    modules, (inputs, outputs) = settings[sentence.MODULES], dense["weight"].shape
    index, kind = len(modules), "sentence_transformers.models.Dense"
    path = f"{index}_Dense"
    settings[sentence.MODULES] = [
        *modules,
        {"idx": index, "name": str(index), "path": path, "type": kind},
    ]
    settings[f"{path}/{CONFIG}"] = {
        "in_features": inputs,
        "out_features": outputs,
        "bias": "bias" in dense,
        "activation_function": "torch.nn.modules.linear.Identity",
    }
    return {f"{path}/{WEIGHTS}": {f"linear.{name}": array.T for name, array in dense.items()}}


def _check_folder(saved: SavedModel, folder: Path, files: Mapping[str, Any]) -> None:
    """Refuse to write over the run's inputs, or beside another model's files."""
    shown = display_path(folder)
    sources = (
        [origin.model for origin in saved.job.origin.models.values()] if saved.job.origin else []
    )
    with writing(folder):
        if any(isinstance(each, Path) and each.resolve() == folder.resolve() for each in sources):
            cause = "it is the folder of the model that the run started from"
            raise InputError(f"cannot write {shown}: {cause}", hint="give another output")
        if stale := [n for n in _READ_BY_TRANSFORMERS if n not in files and (folder / n).exists()]:
            cause = f"it has another model's {stale[0]}, which Transformers would read too"
            raise InputError(f"cannot write {shown}: {cause}", hint="give a new or empty folder")
    for name in files:
        saved.prepare_output(folder / name)


def _write(path: Path, content: str | Arrays) -> None:
    if isinstance(content, str):
        write_file(path, content)
    else:
        write_safetensors(path, content, format="pt")


def _say_how_to_load(found: Recognised, folder: Path) -> None:
    name, architecture = json.dumps(display_path(folder)), found.model.architecture
    if found.dense:
        log.warning(
            "no classifier of Transformers pools as this model does, so from_pretrained gives the "
            "%s without your last layer\n"
            "  hint: SentenceTransformer(%s).encode(texts) gives that layer's outputs; for "
            "AutoModelForSequenceClassification, train with output: pooled in the pretrained entry",
            *(architecture, name),
        )
    else:
        log.info("load it with transformers.%s.from_pretrained(%s)", architecture, name)


def _json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"
