"""Reading a job, and reporting all of its independent mistakes at once."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from singax.base.errors import Problems, suggest
from singax.base.options import Name
from singax.data import DataSection
from singax.graph import Graph
from singax.graph.wiring import check_wiring
from singax.job.blocks import read_blocks
from singax.job.document import Table, from_python, read_document
from singax.job.job import Job
from singax.job.net_section import ENTRY_KEYS, read_net
from singax.job.overlay import with_bases, with_override
from singax.job.prepare import check_data_and_net
from singax.job.sections import TrainSection
from singax.job.validation import parser, validate
from singax.partition import ClusterSection
from singax.updaters import Updater

JobLike: TypeAlias = Job | Mapping[str, Any] | str | os.PathLike[str]
Overrides: TypeAlias = Mapping[str, Any] | Iterable[str]

_SECTIONS: dict[str, Callable[[Any], Any]] = {
    "name": parser(Name),
    "data": DataSection.model_validate,
    "updater": parser(Updater),
    "train": TrainSection.model_validate,
    "cluster": ClusterSection.model_validate,
}
_DEFAULTS = {"updater": "adam", "cluster": Table()}
_REQUIRED = ("data", "net", "train")
_KEYS = (*_SECTIONS, "net", "blocks", "extends", "$schema")


def load_job(source: JobLike, overrides: Overrides = ()) -> Job:
    """Read and validate a job.

    Args:
        source: A YAML or JSON file, a folder with a ``job.yaml``, or a dictionary of the same form.
            In a dictionary, ``net`` may be a `Graph`, and sources and updaters may be objects.
        overrides: ``{"updater.lr": 0.1}``, or ``["updater.lr=0.1"]`` as on the command line.

    Raises:
        InputError: With every independent mistake.
    """
    if isinstance(source, Job) and not overrides:
        return source
    problems = Problems()
    with problems.gather():
        document = _document(source, overrides, problems)
        sections = _sections(document, problems)
        if sections["net"] is not None:
            check_wiring(sections["net"], problems)
        if problems.found:
            # A sound job meets its data later. One that fails anyway shows those mistakes too.
            seed = sections["train"].seed if sections["train"] else 0
            check_data_and_net(document, sections["data"], sections["net"], problems, seed=seed)
    problems.check()
    job = Job(**sections)
    object.__setattr__(job, "document", document)
    return job


def _document(source: JobLike, overrides: Overrides, problems: Problems) -> Table:
    if isinstance(source, Job):
        document = source.document or from_python(source.to_dict())
    elif isinstance(source, Mapping):
        document = with_bases(from_python(source), problems)
    else:
        path = Path(source)
        path = path / "job.yaml" if os.path.isdir(path) else path  # noqa: PTH112
        document = with_bases(read_document(path, problems), problems, (os.path.realpath(path),))
    if document.get("updater") is None:
        document.put("updater", _DEFAULTS["updater"], document.position)  # for overrides to change
    changes = [overrides] if isinstance(overrides, str) else overrides
    for override in changes.items() if isinstance(changes, Mapping) else changes:
        with problems.gather():
            document = with_override(document, override, problems)
    return document


def _sections(document: Table, problems: Problems) -> dict[str, Any]:
    """Each section, or None where it is absent or has a mistake."""
    hints = {key: suggest(str(key), _KEYS) for key in document if key not in _KEYS}
    for key, hint in hints.items():
        problems.add(f'unknown section "{key}"', document.at(key), hint=hint)
    for key in _REQUIRED:
        if document.get(key) is None and f'did you mean "{key}"?' not in hints.values():
            problems.add(f'the section "{key}" is missing or empty', document.at(key))
    sections: dict[str, Any] = {"net": _net(document, problems)}
    for key, parse in _SECTIONS.items():
        value = _DEFAULTS.get(key) if document.get(key) is None else document[key]
        given = value is not None
        sections[key] = validate(parse, value, key, document.at(key), problems) if given else None
    return sections


def _net(document: Table, problems: Problems) -> Graph | None:
    entries, blocks = document.get("net"), document.get("blocks") or Table()
    if entries is None or isinstance(entries, Graph):
        return entries
    if not isinstance(blocks, Table):
        problems.add("blocks should be a mapping from names to blocks", document.at("blocks"))
    elif not isinstance(entries, list) or not entries:
        hint = "write each layer on a line of its own, as in: - {type: dense, units: 10}"
        problems.add("net should be a list of layers", document.at("net"), hint=hint)
    else:
        defined = read_blocks(blocks, {*ENTRY_KEYS, "type"}, problems)
        return read_net(entries, defined, document.at("net"), problems)
    return None
