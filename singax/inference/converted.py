"""The folder of a model that was trained elsewhere, as ``singax convert`` writes it.

It holds ``job.yaml`` (for the user to edit), ``weights.safetensors`` and ``model.json``. The last
keeps the fitted schema, so that the model needs no training data.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path, writing
from singax.base.stored import read_stored, write_stored
from singax.compiler import Net
from singax.data import Schema
from singax.job import Job, job_data
from singax.job.job import as_yaml
from singax.job.load import read_job
from singax.job.sections.train import dump, without_defaults
from singax.layers.layer import Arrays
from singax.prepare.warm_start import initial_weights
from singax.runs.weights import MODEL_WEIGHTS, write_safetensors

log = logging.getLogger("singax")

FORMAT = 3

_MANIFEST_FILE = "model.json"


@dataclass(frozen=True)
class _Manifest:
    """The content of a converted folder's ``model.json``.

    Attributes:
        data: The job's data settings that the schema was fitted with.
        schema: The fitted schema, as `Schema.to_json` gives it.
    """

    data: str
    schema: dict[str, Any]


def is_converted(folder: Path) -> bool:
    """Whether a folder holds a converted model."""
    return (folder / _MANIFEST_FILE).is_file()


def read_schema(folder: Path, job: Job) -> Schema:
    """A converted model's stored schema, or a newly fitted one if the job's data was edited."""
    manifest = read_stored(folder / _MANIFEST_FILE, _Manifest, FORMAT)
    if _data_settings(job, folder) == manifest.data:
        return Schema.from_json(manifest.schema)
    return job_data(job).schema


def read_weights(folder: Path, job: Job, net: Net) -> tuple[Arrays, Arrays]:
    """A converted model's parameters and state. Missing ones are initialized, with a warning."""
    arrays: Mapping[str, Any] = initial_weights(job, net, quiet=True)
    state_names = [name for name, state in net.state.items() if not state.carry]
    if missing := [name for name in (*net.parameters, *state_names) if name not in arrays]:
        shown = ", ".join(missing if len(missing) <= 4 else [*missing[:4], "..."])
        log.warning("%s has no weights for %s: they are untrained", display_path(folder), shown)
        params, state = net.init(jax.random.key(job.train.seed))
        arrays = {**params, **state, **arrays}
    return {k: arrays[k] for k in net.parameters}, {k: arrays[k] for k in state_names}


def check_empty(folder: Path) -> None:
    """Refuse to write a model into a folder that holds anything but hidden files."""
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
    """Write a job and its weights as a converted folder, which opens wherever a run does.

    Args:
        weights: Parameters and state by name; empty for an untrained model.
        schema: By default it is fitted on the job's training data.
    """
    folder, job = Path(folder).absolute(), read_job(job)
    check_empty(folder)
    schema = schema or job_data(job).schema
    content = _compact_job(replace(job, train=job.train.model_copy(update={"init_from": None})))
    if weights:
        content["train"]["init_from"] = MODEL_WEIGHTS
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _copy_file_in(content["data"], "class_names", folder, "classes")
        for index, transform in enumerate(content["data"].get("transforms", ())):
            stem = f"{transform['type']}{index}" if index else transform["type"]
            _copy_file_in(transform, "path", folder, stem)
    save_job(folder, content, weights, {}, schema)


def save_job(
    folder: Path,
    content: Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
    texts: Mapping[str, str],
    schema: Schema | None = None,
) -> None:
    """Write a converted folder whose ``job.yaml`` is ``content``, with its blocks as they are.

    Args:
        texts: The files that the job names, by their paths in the folder.
        schema: By default it is fitted on the job's training data.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if weights:  # first, so that a full disk leaves the folder empty for another try
            write_safetensors(folder / MODEL_WEIGHTS, weights)
        for name, text in {**texts, "job.yaml": as_yaml(content, compact=True)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        job = read_job(folder)
        manifest = _Manifest(
            _data_settings(job, folder), (schema or job_data(job).schema).to_json()
        )
        write_stored(folder / _MANIFEST_FILE, asdict(manifest), FORMAT)


def _compact_job(job: Job) -> dict[str, Any]:
    """A job as a dictionary, without the keys that have their default values."""
    content = {
        key: without_defaults(section, getattr(job, key)) for key, section in job.to_dict().items()
    }
    for index, node in enumerate(job.net):
        entry = content["net"][index] = without_defaults(content["net"][index], node.layer)
        if "params" in entry:
            entry["params"] = without_defaults(entry["params"], node.params)
    return {key: section for key, section in content.items() if section}


def _copy_file_in(options: dict[str, Any], key: str, folder: Path, stem: str) -> None:
    """Copy the file that ``options[key]`` names into the folder, and point the option at the copy."""
    if key in options:
        name = stem + Path(options[key]).suffix
        shutil.copyfile(options[key], folder / name)
        options[key] = name


def _data_settings(job: Job, folder: Path) -> str:
    """The job's data settings that the schema depends on, as JSON with relative paths."""
    settings = without_defaults(dump(job.data), job.data)
    settings.pop("test", None)
    path_start = json.dumps(str(folder.absolute())).removesuffix('"')
    return json.dumps(settings).replace(path_start, '".')
