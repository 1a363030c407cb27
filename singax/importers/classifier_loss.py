"""What a translated job needs beside the translation, once its data is known."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.files import display_path
from singax.data import SOURCES, Source
from singax.data.sources.adapters import Joined
from singax.data.sources.synthetic import Declared
from singax.graph import select_phase
from singax.importers.request import ImportedData, ImportRequest, Shape, table
from singax.job import Job, build_net
from singax.job.document import Table
from singax.job.load import build_job, read_job
from singax.job.validation import validate
from singax.layers import Softmax

log = logging.getLogger("singax")

_INTERVALS = {"test": "test", "validation": "validate"}


def fit_to_data(document: Table, request: ImportRequest) -> Table:
    """The document with a ``train`` section that suits the data that it has in the end."""
    data, train = document.get("data"), document.get("train")
    if not isinstance(data, Mapping) or not isinstance(train, Table):
        return document
    train = document["train"] = train.pick(train)
    for name, verb in _INTERVALS.items():
        if name not in data and (keys := train.keys() & {f"{verb}_every", f"{verb}_first"}):
            request.note(
                f"there is no {name} data, so nothing is evaluated on it", train.at(min(keys))
            )
            for key in keys:
                del train[key]
    source = _inner(data.get("train"))
    if source.get("type") in ("images", "tar") and train.get("shuffle") is False:
        request.note("the rows are shuffled, since a folder of images is sorted by class")
        del train["shuffle"]
    rows = None if train.get("wrap_around") else train.get("batch_size")
    if source.get("type") == "declared" and isinstance(rows, int):
        source.setdefault("rows", max(rows, Declared.model_fields["rows"].default))
    return document


def _inner(source: Any) -> Any:
    if not isinstance(source, Mapping):
        return {"type": source}
    return _inner(source.get("source")) if source.get("type") == "adapted" else source


def inputs_of(document: Table) -> ImportedData | None:
    """What the net of a converted job reads; None for a job whose net is our own."""
    section = document.get("data")
    if "origin" not in document or not isinstance(section, Table):
        return None
    source = validate(SOURCES.parse, section.get("train"), "data.train", None, Problems())
    if source is None:
        return None
    stored: Any = "bgr" if source.type_name == "datums" else "rgb"
    return ImportedData(section, _fields(source), pixels=getattr(source, "pixels", stored))


def _fields(source: Source) -> dict[str, Shape | None]:
    if isinstance(source, Joined):
        return {name: shape for part in source.sources for name, shape in _fields(part).items()}
    if isinstance(source, Declared):
        return dict(source.fields)
    return dict.fromkeys(getattr(source, "fields", None) or ("x", "y"))


def without_missing_weights(job: Job) -> Job:
    """An imported job without the weights that its file names, if they are gone."""
    paths = job.train.init_from.paths if job.origin and job.train.init_from else ()
    if not (missing := [path for path in paths if not os.path.exists(path)]):  # noqa: PTH110
        return job
    absent = ", ".join(map(display_path, missing))
    log.info("note: %s cannot be found; training will need --weights in its place", absent)
    return read_job(job, {"train.init_from": None})


def with_classifier_loss(job: Job) -> Job:
    """A deploy net that ends in a softmax, with the loss and the accuracy that it left behind."""
    if not job.origin or job.has_loss or job.net.by_name.keys() & {"loss", "accuracy", "label"}:
        return job
    last = select_phase(job.net, "test", Problems()).by_name.get(job.net.nodes[-1].name)
    if last is None or not isinstance(last.layer, Softmax):
        return job
    # Without a loss in the test phase, the net's outputs there stay what they were.
    loss = {"name": "loss", "type": "softmax_loss", "from": [last.inputs[0], "label"]}
    accuracy = {"name": "accuracy", "type": "accuracy", "from": [last.name, "label"]}
    added = [table(last.position, **loss, phases=["train", "validation"])]
    document = job.document.pick(job.document)
    document["net"] = [*document["net"], *added, table(last.position, **accuracy)]
    if isinstance(job.data.train, Declared):
        data = document["data"] = document["data"].pick(document["data"])
        fields = {**job.data.train.fields, "label": ()}
        data["train"] = table(data.at("train"), **data["train"] | {"fields": fields})
    try:
        completed = build_job(lambda _: document)
        build_net(completed, {})
    except InputError:  # it scores pixels, say, or the data has no labels
        return job
    log.info('note: the net has no loss, so one is added to "%s", with an accuracy', last.inputs[0])
    return completed
