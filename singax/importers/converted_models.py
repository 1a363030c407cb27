"""``--data`` for a model that ``singax convert hf:NAME`` wrote: fitting the two to each other."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problem, Problems
from singax.base.options import guess_type
from singax.data import Schema
from singax.data.columns import all_rows
from singax.data.rows import Rows
from singax.importers.inputs import preview_section
from singax.job.document import Table, from_python
from singax.job.overlay import with_override
from singax.job.pretrained.data import ModelData
from singax.job.pretrained.use import Use
from singax.job.sections.net import entry_names
from singax.job.sections.origin import Origin
from singax.job.sections.pretrained import Pretrained, entry_type
from singax.job.validation import validate
from singax.pretrained.hub import name_or_folder
from singax.pretrained.model import Model, with_inputs

_INPUTS = ("input_ids", "pixel_values")


def with_new_data(document: Table, section: Table, notes: list[Problem]) -> Table:
    """A converted model's job with another ``data`` section, which its net reads and predicts."""
    use, data = _use(document), ModelData(section)
    problems = Problems()
    with problems.gather(section.at("train")):
        data.check_kind(use)
    problems.check()
    data.fill_in(_with_own_tokenizer(use, document), new_tokens=False, size=_image_size(document))
    if data.target == "next tokens" and use.model.head != "causal_lm":
        cause = "the model is not a causal language model, so it cannot predict the next token"
        raise InputError(cause, section.at("train"), hint="to classify, name a `label` column")
    rows, schema = preview_section(data.section.pick(["train"]))
    old, document = document.get("data"), document.pick(document)
    document.put("data", data.section, section.position)
    loss = _row_loss(rows, schema)
    if loss and not _has_classifier(document, use.model, loss, rows, schema):
        notes.append(Problem("the model has no classifier for these labels, so it gets a new one"))
        document = _with_classifier(document, use.model, loss)
    elif isinstance(old, Table) and "class_names" in old:
        data.section.setdefault("class_names", old["class_names"])
    document["net"] = _reading(document["net"], schema)
    return document


def _use(document: Table) -> Use:
    """The converted model, as if a ``pretrained`` entry named it."""
    problems, at = Problems(), document.at("origin")
    origin = validate(Origin.model_validate, document["origin"], "origin", at, problems)
    problems.check()
    assert origin is not None
    stored = origin.models["."]
    keys = Pretrained.model_validate({"model": stored.model})
    model = Model.from_texts(stored.files, stored.head)
    return Use(".", Table(at), keys, stored, model, resumed=False)


def _with_own_tokenizer(use: Use, document: Table) -> Use:
    """The model, located at the job's copy of its tokenizer, which needs no hub."""
    data = document.get("data")
    source = data.get("train") if isinstance(data, Table) else None
    tokenizer = source.get("tokenizer") if isinstance(source, Table) else None
    if not isinstance(tokenizer, str):
        return use
    return replace(use, origin=use.origin.model_copy(update={"model": name_or_folder(tokenizer)}))


def _image_size(document: Table) -> tuple[int, int] | None:
    """The height and width of the converted model's ``pixel_values``, if it takes images."""
    shape: Any = document
    for key in ("data", "train", "fields", "pixel_values"):
        shape = shape.get(key) if isinstance(shape, Table) else None
    match guess_type(shape):
        case [_, int(height), int(width)]:
            return height, width
    return None


def _row_loss(rows: Rows, schema: Schema) -> str | None:
    """The type of loss for data with labels for whole rows, or None for other data."""
    labels, inputs = schema.fields.get("y"), schema.fields[schema.input_name]
    if labels is None or (labels.dtype.kind in "iu" and labels.shape[-1:] == inputs.shape):
        return None
    if labels.role == "labels":
        return "sigmoid_loss"
    values = _labels(rows, schema)
    numbers_classes = not labels.shape and (values == np.rint(np.abs(values))).all()
    return "softmax_loss" if numbers_classes else "mse_loss"


def _labels(rows: Rows, schema: Schema) -> np.ndarray:
    with rows.locating_errors("y"):
        return schema.encodings["y"].encode("y", all_rows(rows.columns["y"]))


def _has_classifier(document: Table, model: Model, loss: str, rows: Rows, schema: Schema) -> bool:
    """Whether the model's own classifier scores the data's labels, in their order."""
    labels, count = schema.fields["y"], model.family.labels
    losses = set(map(entry_type, document["net"]))
    if model.head != "classification":
        return False
    if labels.classes:
        known = [name.lower() for name in model.class_names or ()], list(map(str, range(count)))
        return loss in losses and [name.lower() for name in labels.classes] in known
    if math.prod(labels.shape) == count:  # a value, or a label, for each of its outputs
        return loss != "sigmoid_loss" or loss in losses
    return loss == "softmax_loss" and loss in losses and _labels(rows, schema).max() < count


def _with_classifier(document: Table, model: Model, loss: str) -> Table:
    """The job with an untrained classifier, and its loss, in place of the model's head."""
    names, body = entry_names(document["net"]), model.with_head("hidden").entries()
    if (last := entry_names(from_python(body))[-1]) not in names:
        raise InputError(f'the net has no layer "{last}" to classify from', document.at("net"))
    *pooling, logits = model.with_head("classification").entries()[len(body) :]
    units = "$data.outputs" if loss == "mse_loss" else "$data.classes"
    head: list[Any] = [*pooling, logits | {"units": units}, {"name": "loss", "type": loss}]
    head += [{"name": "accuracy", "type": "accuracy"}] if loss == "softmax_loss" else []
    document["net"] = [*document["net"][: names.index(last) + 1], *from_python(head)]
    problems, origins = Problems(), document["origin"]["models"]
    changes = {
        "origin.models": {".": {**origins["."], "head": "classification"}},
        "train.init_from.fresh": [logits["name"]],
    }
    for change in changes.items():
        document = with_override(document, change, problems, "--data")
    problems.check()
    return document


def _reading(entries: list[Any], schema: Schema) -> list[Any]:
    """The net's entries, reading the fields that the data has."""
    fields = schema.fields
    inputs = {name: name if name in fields else "x" for name in _INPUTS}
    inputs |= {"token_type_ids": "token_type_ids"} if "token_type_ids" in fields else {}
    if "pixel_values" not in fields and entry_names(entries)[0] == "image":
        entries, inputs["image"] = entries[1:], "x"  # x has its channels last already
    entries = from_python(with_inputs(entries, inputs))
    names = entry_names(entries)
    if "attention_mask" in fields and "mask" not in map(entry_type, entries):
        at = next((i for i, name in enumerate(names) if name in ("positions", "layers")), 1)
        entries.insert(at, from_python({"type": "mask", "from": [names[at - 1], "attention_mask"]}))
    return list(entries)
