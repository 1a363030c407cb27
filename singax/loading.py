"""Loading a job from a file of any format: detect the format, then call its reader.

singax's own YAML and JSON go to `singax.job.load`, and other frameworks' files to `singax.importers`.
The importers are imported only when they are needed, so that an ordinary job starts without them.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from singax.base.errors import InputError, Problem, Problems
from singax.base.files import display_path, reading, shell_word
from singax.base.notices import note
from singax.base.position import Position
from singax.data.readers.tables.by_suffix import table_format
from singax.data.readers.tables.frames import is_frame, is_records
from singax.data.sources.base import SOURCES, Source
from singax.data.sources.tables import Frame, TableSource
from singax.data.sources.tables.frame import as_table
from singax.job import Job, read_job
from singax.job.document import Table, from_python
from singax.job.fragment import fit_to_data, override_data, read_fragment
from singax.job.job import locate
from singax.job.load import JobLike, Overrides, build_job, job_document, listed_overrides
from singax.job.overlay import overlaid, with_override
from singax.job.sections.origin import is_imported
from singax.job.sections.vars import allowing_unused
from singax.pretrained.hub import is_model
from singax.runs.folder import RunFolder, loading_for

PathLike = str | os.PathLike[str]
Override = str | tuple[str, Any]
Format = Literal["singax", "caffe net", "caffe solver", "singa"]

_NATIVE_SUFFIXES = (".yaml", ".yml", ".json")
_PROTOBUF_SUFFIXES: dict[str, Format] = {".prototxt": "caffe net", ".conf": "singa"}
_TOP_LEVEL_FIELDS: dict[Format, tuple[str, ...]] = {
    "singa": ("neuralnet", "model", "cluster", "updater", "train_steps", "nworker_groups"),
    "caffe solver": ("net", "net_param", "train_net", "train_net_param", "base_lr", "max_iter"),
    "caffe net": ("layer", "layers", "input"),
}
"""The fields by which a protobuf text file is recognized. The first format that matches wins."""
_FORMAT_OPTIONS: dict[Format, tuple[str, ...]] = {
    "singax": (),
    "singa": ("root", "input_shape", "until", "layers", "cluster"),
    "caffe net": ("root", "input_shape", "until", "layers", "stages", "level"),
    "caffe solver": ("root", "input_shape", "until", "layers", "stages", "level"),
}
"""The options that each format takes, beside ``data`` and ``weights``."""
_NO_TABLE = "a frame takes the place of a job's training table, and this job has none"
_NO_TABLE_HINT = "singax.fit(frame, label) makes a job for it; arrays go in singax.data.Arrays"
_FLAGS = {"layers": "--map-layer", "stages": "--stage", "input_shape": "--input-shape"}


class JobOptions(TypedDict, total=False):
    """The keyword options of `singax.load_job`, which describes each of them."""

    data: Any
    weights: PathLike | Sequence[PathLike]
    root: PathLike | None
    input_shape: Sequence[int] | None
    until: str | None
    layers: Mapping[str, str]
    cluster: PathLike | None
    stages: Sequence[str]
    level: int | None


def load_job(source: JobLike, overrides: Overrides = (), **options: Unpack[JobOptions]) -> Job:
    """Read and validate a singax job, a Caffe net or solver, or a SINGA job.

    Args:
        source: A file, a folder with a ``job.yaml``, or a dictionary of the same form. In a
            dictionary, ``net`` may be a `Graph`, and sources and updaters may be objects.
        overrides: ``{"updater.lr": 0.1}``, or ``["updater.lr=0.1"]`` as on the command line.
        options: As on the command line: ``data`` (a fragment's file) and ``weights`` (a file, or
            several). ``data`` may also be a data frame, records or a dict of columns, which takes
            the place of the job's training table. Caffe's and SINGA's files also take ``root``,
            ``input_shape``, ``until`` and ``layers`` (as ``--map-layer``: from a layer's name or
            type to a singax type). Caffe's take ``stages`` and ``level``, and SINGA's ``cluster``.

    Raises:
        InputError: With every independent mistake.
    """
    return _load(source, overrides, options, training=False)


def load_for_training(
    source: JobLike, overrides: Overrides = (), **options: Unpack[JobOptions]
) -> Job:
    """Load a job as `load_job` does, but refuse it if its training data does not exist."""
    job = _load(source, overrides, options, training=True)
    if job.lacks_data:
        hint = "--data names a file of it, such as: data: {train: {type: npz, path: a.npz}}"
        raise InputError("there is no data to train on", job.at("data", "train"), hint=hint)
    return job


def without_missing_weights(job: Job) -> Job:
    """Drop an imported job's ``init_from`` if its weight files are missing, and log a note.

    A Caffe solver or SINGA job often names weights that are long gone. Commands that only inspect
    the job should still work.
    """
    start = job.train.init_from
    paths = start.paths if start and is_imported(job.origin) else ()
    if not (missing := [path for path in paths if not os.path.exists(path)]):  # noqa: PTH110
        return job
    absent = ", ".join(map(display_path, missing))
    note(f"{absent} cannot be found; training will need --weights in its place")
    return read_job(job, {"train.init_from": None})


def load_for_inspection(
    source: PathLike, overrides: Overrides = (), **options: Unpack[JobOptions]
) -> Job:
    """Load a job as `load_job` does. A run's stored schema stands in for its model or its frames."""
    run = None
    with suppress(InputError):  # Its job file may still be whole.
        if (folder := RunFolder(source)).started:
            splits = folder.trained_job().data.splits.values()
            if folder.stored_models() or any(isinstance(split, Frame) for split in splits):
                run = folder
    with loading_for(run, inspecting=True) if run else nullcontext():
        return load_job(source, overrides, **options)


def _load(source: JobLike, overrides: Overrides, options: JobOptions, *, training: bool) -> Job:
    if is_frame(source) or is_records(source):
        raise InputError("this is a table, and not a job", hint=_NO_TABLE_HINT)
    given: dict[str, Any] = dict(options)
    if not isinstance(given.get("data"), str | os.PathLike | None):
        given["frame"] = as_table(given.pop("data"))
    elif (data := Path(given.get("data") or "")).suffix != ".json" and table_format(data):
        hint = "for the job to read another file, override its data.train.path"
        raise InputError(f"{display_path(data)} is a table, and not a data section", hint=hint)
    given = {k: v for k, v in given.items() if v not in (None, (), [], {})}
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    file_format = _detect_format(path) if path else "singax"
    _check_options(given, file_format)
    if file_format == "singax" and not given:
        return read_job(source, listed_overrides(overrides))
    reader = _DocumentReader(source, file_format, given, listed_overrides(overrides), training)
    job = build_job(reader.read, reader.remaining_overrides)
    for found in reader.notes:
        note(f"{found.position}: {found.message}" if found.position else found.message)
    if is_imported(job.origin) and "data" in given:
        from singax.importers.classifier_loss import with_classifier_loss

        return with_classifier_loss(job)
    return job


def _detect_format(path: Path) -> Format:
    """The format of a job file: by its suffix if that is YAML's or JSON's, otherwise by content."""
    suffix, at = path.suffix.lower(), Position(display_path(path))
    if is_model(path):
        hint = f"make a job of it with: singax convert {shell_word(path)} --out DIR"
        raise InputError(f"{display_path(path)} is a pretrained model, and not a job", hint=hint)
    if suffix in _NATIVE_SUFFIXES or os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return "singax"
    if {".caffemodel", ".solverstate"} & {part.lower() for part in path.suffixes}:
        hint = "give the net's or solver's .prototxt, and a .caffemodel with --weights"
        raise InputError("this holds a model's numbers, and is not its definition", at, hint=hint)
    with reading(path):
        path.stat()
    from singax.importers.protobuf.text_format import read_entries

    try:
        names = {entry.name for entry in read_entries(path)}
    except InputError:
        if any(part.lower() in _PROTOBUF_SUFFIXES for part in path.suffixes):
            raise
        return "singax"
    if not names and suffix in _PROTOBUF_SUFFIXES:
        raise InputError("the file is empty", at)
    for file_format, fields in _TOP_LEVEL_FIELDS.items():
        if names.intersection(fields):
            return file_format
    return _PROTOBUF_SUFFIXES.get(suffix, "singax")


def _check_options(given: Mapping[str, Any], file_format: Format) -> None:
    if "frame" in given and file_format != "singax":
        raise InputError(_NO_TABLE, hint=_NO_TABLE_HINT)
    allowed = ("data", "frame", "weights", *_FORMAT_OPTIONS[file_format])
    if refused := [key for key in given if key not in allowed]:
        flags = ", ".join(_FLAGS.get(key, f"--{key}") for key in refused)
        raise InputError(f"{flags} cannot be used with a {file_format.split()[0]} job")


class _DocumentReader:
    """Reads a job's document from a source of any format, and applies ``--data`` and ``--weights``.

    Attributes:
        remaining_overrides: The overrides that `read` does not apply. It takes those of new data,
            since that data is opened, to learn its shapes, before the document is complete.
        notes: What the user should know of the translation, although it is no error.
    """

    def __init__(
        self,
        source: JobLike,
        file_format: Format,
        options: Mapping[str, Any],
        overrides: Sequence[Override],
        training: bool,
    ) -> None:
        self._source, self._format, self._options = source, file_format, options
        self._training = training
        self._fragment = Path(options["data"]) if "data" in options else None
        self._new_data = file_format != "singax" or self._fragment is not None
        self._data_overrides: list[Override] = []
        self.remaining_overrides: list[Override] = []
        for override in overrides:
            if self._new_data and _changes_data(override):
                self._data_overrides.append(override)
            else:
                self.remaining_overrides.append(override)
        self.notes: list[Problem] = []

    def read(self, problems: Problems) -> Table:
        is_native = self._format == "singax"
        document = self._read_native(problems) if is_native else self._import(problems)
        if self._new_data:
            self.notes.extend(fit_to_data(document))
        if self._fragment:
            fragment = read_fragment(self._fragment)
            document = overlaid(document, fragment.pick(key for key in fragment if key != "data"))
        if "frame" in self._options:
            document = _with_frame(document, self._options["frame"])
        if "weights" in self._options:
            document = _with_weights(document, self._options["weights"], problems)
        return document

    def _import(self, problems: Problems) -> Table:
        """Translate another framework's file, with the importer for its format."""
        from singax.importers.request import ImportRequest

        if self._format == "singa":
            from singax.importers.singa.job import translate_job as translate
        elif self._format == "caffe solver":
            from singax.importers.caffe.job import translate_solver_file as translate
        else:
            from singax.importers.caffe.job import translate_net_file as translate

        assert isinstance(self._source, str | os.PathLike)
        request = ImportRequest.from_options(
            Path(self._source),
            self._options,
            training=self._training,
            data_overrides=self._data_overrides,
            notes=self.notes,
        )
        document = translate(request, problems)
        problems.check()
        request.layer_map.check_all_used()
        return document

    def _read_native(self, problems: Problems) -> Table:
        """Read a singax job, with the ``--data`` fragment's data in the place of its own."""
        document = allowing_unused(job_document(self._source, problems))
        if self._fragment and _is_whole_model(document):
            from singax.importers.converted_models import with_new_data

            given = override_data(read_fragment(self._fragment)["data"], self._data_overrides)
            document = with_new_data(document, given, self.notes)
        elif self._fragment:
            document = document.pick(document)
            section = self._fragment_data(self._fragment, document, problems)
            document.put("data", section, section.position if section else None)
        problems.check()
        return document

    def _fragment_data(self, fragment: Path, document: Table, problems: Problems) -> Table | None:
        """The fragment's ``data`` section. For a converted net it is adapted to the net's inputs."""
        origin = document.get("origin")
        pretrained = isinstance(origin, Table) and origin.get("format") == "transformers"
        if "origin" in document and not pretrained:
            from singax.importers.inputs import converted_job_data, resolve_data
            from singax.importers.request import ImportRequest

            if imported := converted_job_data(document):
                request = ImportRequest(
                    fragment, data=fragment, data_overrides=self._data_overrides, notes=self.notes
                )
                return resolve_data(imported, request, problems)[0]
        section = override_data(read_fragment(fragment)["data"], self._data_overrides)
        if pretrained:
            from singax.job.pretrained.data import for_stored_models

            return for_stored_models(section, document)
        return section


def _is_whole_model(document: Table) -> bool:
    """Whether a job's net is one converted pretrained model."""
    origin = document.get("origin")
    models = origin.get("models") if isinstance(origin, Table) else None
    return isinstance(models, Table) and "." in models and isinstance(document.get("net"), list)


def _changes_data(override: Override) -> bool:
    key = override.partition("=")[0] if isinstance(override, str) else override[0]
    return key.strip().partition(".")[0] == "data"


def _with_frame(document: Table, rows: Any) -> Table:
    """A copy of a job's document that trains on a table in memory, with its file's column keys."""
    data = document.get("data")
    train = data.get("train") if isinstance(data, Table) else None
    train = from_python(train.to_dict()) if isinstance(train, Source) else train
    kind = SOURCES.find(str(train.get("type"))) if isinstance(train, Table) else None
    if not (isinstance(train, Table) and kind and issubclass(kind, TableSource)):
        raise InputError(_NO_TABLE, locate(document, "data", "train"), hint=_NO_TABLE_HINT)
    file_keys = kind.model_fields.keys() - Frame.model_fields.keys()
    source = train.pick(key for key in train if key not in file_keys)
    source.update(type="frame", rows=rows)
    document = document.pick(document)
    document["data"] = document["data"].pick(document["data"])
    document["data"]["train"] = source
    return document


def _with_weights(
    document: Table, weights: PathLike | Sequence[PathLike], problems: Problems
) -> Table:
    """A copy of a job's document whose ``train.init_from`` names the ``--weights`` files."""
    several = [weights] if isinstance(weights, str | os.PathLike) else weights
    paths = [Path(path).absolute() for path in several]
    override = ("train.init_from.path", paths[0] if len(paths) == 1 else paths)
    document = with_override(document, override, problems, "--weights")
    document["train"]["init_from"].pop("hub", None)
    return document
