"""Opening a job, whoever's format it is in."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.importers.classifier_loss import fit_to_data, inputs_of, with_classifier_loss
from singax.importers.inputs import overridden, read_fragment, resolve_data
from singax.importers.request import ImportRequest
from singax.job import Job
from singax.job.document import Table
from singax.job.load import JobLike, Overrides, build_job, job_document, listed_overrides
from singax.job.overlay import overlaid, with_override

log = logging.getLogger("singax")

PathLike = str | os.PathLike[str]
Kind = Literal["caffe net", "caffe solver", "singa"]

_OUR_SUFFIXES = (".yaml", ".yml", ".json")
_FOREIGN_SUFFIXES: dict[str, Kind] = {".prototxt": "caffe net", ".conf": "singa"}
_TELLING_FIELDS: dict[Kind, tuple[str, ...]] = {
    "singa": ("neuralnet", "model", "cluster", "updater", "train_steps", "nworker_groups"),
    "caffe solver": ("net", "net_param", "train_net", "train_net_param", "base_lr", "max_iter"),
    "caffe net": ("layer", "layers", "input"),
}
_FLAGS = {"layers": "--map-layer", "stages": "--stage", "input_shape": "--input-shape"}
_OPTIONS: dict[Kind | None, tuple[str, ...]] = {
    None: (),
    "singa": ("root", "input_shape", "until", "layers", "cluster"),
    "caffe net": ("root", "input_shape", "until", "layers", "stages", "level"),
    "caffe solver": ("root", "input_shape", "until", "layers", "stages", "level"),
}


class JobOptions(TypedDict, total=False):
    """What may be said beside a job's file. `singax.load_job` describes each."""

    data: PathLike | None
    weights: PathLike | Sequence[PathLike]
    root: PathLike | None
    input_shape: Sequence[int] | None
    until: str | None
    layers: Mapping[str, str]
    cluster: PathLike | None
    stages: Sequence[str]
    level: int | None


def load_job(source: JobLike, overrides: Overrides = (), **options: Unpack[JobOptions]) -> Job:
    """Read and validate a job, a Caffe net or solver, or a SINGA job.

    Args:
        source: A file, a folder with a ``job.yaml``, or a dictionary of the same form. In a
            dictionary, ``net`` may be a `Graph`, and sources and updaters may be objects.
        overrides: ``{"updater.lr": 0.1}``, or ``["updater.lr=0.1"]`` as on the command line.
        options: As on the command line: ``data`` (a fragment's file) and ``weights`` (a file, or
            several); for other systems' files also ``root``, ``input_shape``, ``until``, ``layers``
            (as ``--map-layer``: from theirs to ours), ``stages``, ``level`` and ``cluster``.

    Raises:
        InputError: With every independent mistake.
    """
    return _load(source, overrides, options, training=False)


def load_for_training(
    source: JobLike, overrides: Overrides = (), **options: Unpack[JobOptions]
) -> Job:
    """`load_job` for a job that is about to train, so its data must really be there."""
    job = _load(source, overrides, options, training=True)
    if job.lacks_data:
        hint = "--data names a file of it, such as: data: {train: {type: npz, path: a.npz}}"
        raise InputError("there is no data to train on", job.at("data", "train"), hint=hint)
    return job


def _load(source: JobLike, overrides: Overrides, options: JobOptions, *, training: bool) -> Job:
    given: dict[str, Any] = {k: v for k, v in options.items() if v not in (None, (), [], {})}
    weights = _paths(given.pop("weights", ()))
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    kind = _kind(path) if path else None
    if unfit := [key for key in given if key not in ("data", *_OPTIONS[kind])]:
        flags = ", ".join(_FLAGS.get(key, f"--{key}") for key in unfit)
        raise InputError(f"{flags} cannot be used with a {(kind or 'singax').split()[0]} job")
    changes = listed_overrides(overrides)
    if kind or given or weights:
        early = [change for change in changes if (kind or given) and _is_of_data(change)]
        how = _reading(path or Path("job"), given, training, early)
        late = [change for change in changes if not any(change is other for other in early)]
        job = build_job(lambda problems: _document(source, kind, how, weights, problems), late)
        for note in how.notes:
            log.info("note: %s%s", f"{note.position}: " if note.position else "", note.message)
        job = with_classifier_loss(job) if how.data else job
    elif isinstance(source, Job) and not changes:
        job = source
    else:
        job = build_job(lambda problems: job_document(source, problems), changes)
    return job


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [Path(path).absolute() for path in several]


def _is_of_data(override: str | tuple[str, Any]) -> bool:
    key = override.partition("=")[0] if isinstance(override, str) else override[0]
    return key.strip().partition(".")[0] == "data"


def _reading(
    file: Path, given: dict[str, Any], training: bool, overrides: list[Any]
) -> ImportRequest:
    fields: dict[str, Any] = given | {
        key: Path(given[key]) for key in given.keys() & {"data", "root", "cluster"}
    }
    if isinstance(fields.get("stages"), str):
        fields["stages"] = [fields["stages"]]
    fields |= {key: tuple(fields[key]) for key in given.keys() & {"input_shape", "stages"}}
    if "root" in fields and not os.path.isdir(fields["root"]):  # noqa: PTH112 (it never raises)
        raise InputError(f"--root {fields['root']}: there is no such folder")
    return ImportRequest(file, training=training, data_overrides=tuple(overrides), **fields)


def _kind(path: Path) -> Kind | None:
    """Whose file this is, by its content where the name does not say that it is ours."""
    suffix, at = path.suffix.lower(), Position(display_path(path))
    if suffix in _OUR_SUFFIXES or os.path.isdir(path):  # noqa: PTH112
        return None
    if {".caffemodel", ".solverstate"} & {part.lower() for part in path.suffixes}:
        hint = "give the net's or solver's .prototxt, and a .caffemodel with --weights"
        raise InputError("this holds a model's numbers, and is not its definition", at, hint=hint)
    with reading(path):
        path.stat()
    from singax.importers.protobuf.text_format import read_entries

    try:
        names = {entry.name for entry in read_entries(path)}
    except InputError:
        if any(part.lower() in _FOREIGN_SUFFIXES for part in path.suffixes):
            raise
        return None
    if not names and suffix in _FOREIGN_SUFFIXES:
        raise InputError("the file is empty", at)
    found = (kind for kind, fields in _TELLING_FIELDS.items() if names.intersection(fields))
    return next(found, _FOREIGN_SUFFIXES.get(suffix))


def _document(
    source: JobLike, kind: Kind | None, how: ImportRequest, weights: list[Path], problems: Problems
) -> Table:
    document = _translated(kind, how, problems) if kind else _ours(source, how, problems)
    problems.check()
    if unused := [key for key in how.layers if key not in how.mapped]:
        raise InputError(f'--map-layer: no layer of the net has the name or type "{unused[0]}"')
    if kind or how.data:
        document = fit_to_data(document, how)
    if how.data:
        fragment = read_fragment(how.data)
        document = overlaid(document, fragment.pick(key for key in fragment if key != "data"))
    if weights:
        path = weights[0] if len(weights) == 1 else weights
        document = with_override(document, ("train.init_from.path", path), problems, "--weights")
        document["train"]["init_from"].pop("hub", None)
    return document


def _translated(kind: Kind, how: ImportRequest, problems: Problems) -> Table:
    if kind == "singa":
        from singax.importers.singa.job import translate_job

        return translate_job(how, problems)
    from singax.importers.caffe.job import translate_net_file, translate_solver_file

    return (translate_net_file if kind == "caffe net" else translate_solver_file)(how, problems)


def _ours(source: JobLike, how: ImportRequest, problems: Problems) -> Table:
    """One of our own jobs, with the fragment's data in the place of its own."""
    document = job_document(source, problems)
    if not how.data:
        return document
    document = document.pick(document)
    if inputs := inputs_of(document):
        section, _ = resolve_data(inputs, replace(how, file=how.data), problems)
    else:
        section = overridden(read_fragment(how.data)["data"], how)
    document.put("data", section, section.position if section else None)
    return document
