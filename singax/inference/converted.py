"""The folder of a model that was trained elsewhere: a job to edit, and its weights.

``model.json`` has the format's version and what was fitted on the data, which may then go.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path, reading, writing
from singax.base.position import Position
from singax.compiler import Net
from singax.data import Schema
from singax.job import Job, job_data
from singax.job.job import as_yaml
from singax.job.load import read_job
from singax.job.sections.train import dump, without_defaults
from singax.prepare.warm_start import initial_weights
from singax.runs.weights import MODEL_WEIGHTS, safetensors_bytes

log = logging.getLogger("singax")

FORMAT = 1

_MANIFEST = "model.json"


@dataclass(frozen=True)
class Converted:
    folder: Path
    job: Job
    schema: Schema

    def weights(self, net: Net) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the statistics. What the file lacks is as training would begin it."""
        stored = initial_weights(self.job, net, quiet=True)
        names = list(net.parameters), [name for name, s in net.state.items() if not s.carry]
        if untrained := [name for group in names for name in group if name not in stored]:
            shown = ", ".join(untrained[:4]) + ", ..." * (len(untrained) > 4)
            log.warning(
                "%s has no weights for %s: they are untrained", display_path(self.folder), shown
            )
            params, state = net.init(jax.random.key(self.job.train.seed))
            stored = params | state | stored  # type: ignore[assignment]
        return {name: stored[name] for name in names[0]}, {name: stored[name] for name in names[1]}


def is_converted(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def open_converted(folder: Path, job: Job) -> Converted:
    at = Position(display_path(folder / _MANIFEST))
    with reading(folder / _MANIFEST):
        text = (folder / _MANIFEST).read_bytes()
    try:
        stored = json.loads(text)
        newer, fitted_on, schema = stored["format"] > FORMAT, stored["data"], dict(stored["schema"])
    except (ValueError, KeyError, TypeError):
        raise InputError("the file is damaged, or it is not singax's", at) from None
    if newer:
        message = f"the model has format {stored['format']}, and this singax reads up to {FORMAT}"
        raise InputError(message, at, hint="upgrade singax")
    unchanged = _preparation(job, folder) == fitted_on
    return Converted(folder, job, Schema.from_json(schema) if unchanged else fitted_schema(job))


def fitted_schema(job: Job) -> Schema:
    return job_data(job).schema


def check_free(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(
                f"{display_path(folder)} is not empty", hint="give a new or empty folder"
            )


def save_model(
    folder: Path,
    job: Job | Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
    schema: Schema | None = None,
) -> None:
    """Write a folder that ``train``, ``eval``, ``predict`` and ``export`` take."""
    folder, job = Path(folder).absolute(), read_job(job)
    check_free(folder)
    schema = schema or fitted_schema(job)
    content = _short(replace(job, train=job.train.model_copy(update={"init_from": None})))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if weights:
            (folder / MODEL_WEIGHTS).write_bytes(safetensors_bytes(weights, {}))
            content["train"]["init_from"] = MODEL_WEIGHTS
        _take_in(content["data"], "class_names", folder, "classes")
        for number, transform in enumerate(content["data"].get("transforms", ())):
            _take_in(transform, "path", folder, transform["type"] + (f"{number}" if number else ""))
        (folder / "job.yaml").write_text(as_yaml(content, compact=True), "utf-8")
        fitted_on = _preparation(read_job(folder), folder)
        stored = {"format": FORMAT, "data": fitted_on, "schema": schema.to_json()}
        (folder / _MANIFEST).write_text(json.dumps(stored), "utf-8")


def _short(job: Job) -> dict[str, Any]:
    """The job without what holds anyway."""
    content = {
        key: without_defaults(section, getattr(job, key)) for key, section in job.to_dict().items()
    }
    for index, node in enumerate(job.net):
        entry = content["net"][index] = without_defaults(content["net"][index], node.layer)
        if "params" in entry:
            entry["params"] = without_defaults(entry["params"], node.params)
    return {key: section for key, section in content.items() if section}


def _take_in(options: dict[str, Any], key: str, folder: Path, stem: str) -> None:
    """Copy the small file that an option names, so that the folder stands alone."""
    if key in options:
        name = stem + Path(options[key]).suffix
        shutil.copyfile(options[key], folder / name)
        options[key] = name


def _preparation(job: Job, folder: Path) -> str:
    """All that the schema depends on, in words that moving the folder does not change."""
    settings = without_defaults(dump(job.data), job.data)
    settings.pop("test", None)
    return json.dumps(settings).replace(json.dumps(str(folder.absolute()))[:-1], '".')
