"""Reading a job, and reporting all of its independent mistakes at once."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from singax.base.errors import InputError, Problems, suggest
from singax.base.files import record_read, recording_reads
from singax.base.options import Name, Natural
from singax.compiler import Net
from singax.data import Data, DataSection
from singax.graph import Graph
from singax.graph.wiring import check_wiring
from singax.job.blocks import read_blocks
from singax.job.build import check_all_indices, data_positions, field_specs
from singax.job.document import Table, from_python, read_document
from singax.job.job import OWN_FILE, Job, locate
from singax.job.opened_data import OpenedData, opened_data
from singax.job.overlay import with_bases, with_override
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import RESERVED, read_net
from singax.job.sections.origin import Origin
from singax.job.sections.params import apply_rules, read_rules
from singax.job.sections.predict import PredictSection
from singax.job.sections.pretrained import has_pretrained
from singax.job.sections.train import TrainSection
from singax.job.sections.vars import allowing_unused, refuse_sizes, with_sizes, with_vars
from singax.job.trust import restore_positions, set_by_file
from singax.job.validation import parser, validate
from singax.job.variables.data_sizes import DataSizes
from singax.job.variables.scope import Scope
from singax.updaters import Updater

JobLike: TypeAlias = Job | Mapping[str, Any] | str | os.PathLike[str]
Overrides: TypeAlias = Mapping[str, Any] | Iterable[str | tuple[str, Any]]

_SECTIONS: dict[str, Callable[[Any], Any]] = {
    "name": parser(Name),
    "updater": parser(Updater),
    "train": TrainSection.model_validate,
    "cluster": ClusterSection.model_validate,
    "predict": PredictSection.model_validate,
    "origin": Origin.model_validate,
}
_DEFAULTS = {"updater": "adam", "cluster": Table(), "predict": Table()}
_REQUIRED = ("data", "net", "train")
_KEYS = (*_SECTIONS, "data", "net", "blocks", "params", "vars", "extends", "$schema")


def read_job(source: JobLike, overrides: Overrides = ()) -> Job:
    """Read and validate a singax job. `singax.load_job` takes other systems' files too."""
    if isinstance(source, Job) and not overrides:
        return source
    return build_job(lambda problems: job_document(source, problems), overrides)


def build_job(read: Callable[[Problems], Table], overrides: Overrides = ()) -> Job:
    """Apply overrides to the document that ``read`` returns, and validate it as a job.

    Raises:
        InputError: With every independent mistake, those that ``read`` has collected included.
    """
    problems, opened = Problems(), opened_data()
    with problems.gather(), recording_reads() as files:
        written = _overridden(read(problems), overrides, problems)
        document, scope = with_vars(written, problems)
        own_rules = _count_rules(document)
        if has_pretrained(document):
            from singax.job.pretrained.expansion import expand_pretrained

            document = expand_pretrained(document, problems)
        data = _data_section(document, problems)
        sizes = DataSizes(data, partial(_open, opened, data, document, problems))
        scope.read_sizes_from(sizes)
        document = with_sizes(document, scope)
        sections = {"data": data, **_other_sections(document, scope, own_rules, problems)}
        if sections["net"] is not None:
            check_wiring(sections["net"], problems)
        if problems.found:
            _add_data_and_shape_mistakes(document, sections, sizes, problems)
    problems.check()
    guarded = set_by_file(Job(**sections), document)
    job = Job(**sections, _set_by_file=guarded, _files=tuple(files.items()), _opened=opened)
    object.__setattr__(job, "document", written)  # so that its vars can still be overridden
    return job


def job_document(source: JobLike, problems: Problems) -> Table:
    """The document of a job given in any form, merged with the files that it ``extends``."""
    if isinstance(source, Job):
        for file in source._files:
            record_read(*file)
        if source.document:
            return source.document
        document = from_python(source.to_dict())
        restore_positions(source, document)
        return document
    if isinstance(source, Mapping):
        return with_bases(from_python(source), problems)
    path = Path(source)
    path = path / "job.yaml" if os.path.isdir(path) else path  # noqa: PTH112
    record_read(path, OWN_FILE)
    return with_bases(read_document(path, problems), problems, (os.path.realpath(path),))


def listed_overrides(overrides: Overrides) -> list[str | tuple[str, Any]]:
    """Overrides in any accepted form as a list of ``"key=value"`` strings and (key, value) pairs."""
    if isinstance(overrides, str):
        return [overrides]
    return list(overrides.items() if isinstance(overrides, Mapping) else overrides)


def _add_data_and_shape_mistakes(
    document: Table, sections: Mapping[str, Any], sizes: DataSizes, problems: Problems
) -> None:
    """Check the valid sections of an invalid job against its data, so one error lists everything."""
    data = None
    if sections["data"] is not None:
        with problems.gather():
            data = sizes.data()
    if data is not None and sections["net"] is not None:
        net = Net(sections["net"], field_specs(data.schema, 64), problems=problems)
        apply_rules(net, sections["params"], problems)
        check_all_indices(net, data, document, problems)


def _data_section(document: Table, problems: Problems) -> DataSection | None:
    refuse_sizes(document.get("data"), "the data")
    if (section := document.get("data")) is None:
        return None
    return validate(DataSection.model_validate, section, "data", document.at("data"), problems)


def _open(
    opened: OpenedData, section: DataSection | None, document: Table, found: Problems
) -> Data:
    """Open a job's data before the rest of the job is validated.

    Raises:
        InputError: With the data's mistakes, or those ``found`` so far if its section has any.
    """
    if section is None:
        found.check()
        raise InputError('the section "data" is missing or empty', document.at("data"))
    train, problems = document.get("train"), Problems()
    given = train.get("seed", 0) if isinstance(train, Table) else getattr(train, "seed", 0)
    refuse_sizes(given, "the seed")
    seed = validate(parser(Natural), given, "train.seed", None, Problems())  # reported with train
    with problems.gather(locate(document, "data")):
        data = opened.open(section, seed or 0, data_positions(document))
    problems.check()
    return data


def _overridden(document: Table, overrides: Overrides, problems: Problems) -> Table:
    document = allowing_unused(document)
    if document.get("updater") is None:
        document.put("updater", _DEFAULTS["updater"], document.position)  # for overrides to change
    for override in listed_overrides(overrides):
        with problems.gather():
            document = with_override(document, override, problems)
    return document


def _count_rules(document: Table) -> int:
    return len(rules) if isinstance(rules := document.get("params"), list) else 0


def _other_sections(
    document: Table, scope: Scope, own_rules: int, problems: Problems
) -> dict[str, Any]:
    """Validate each section but ``data``; one that is absent or has a mistake is None."""
    hints = {key: suggest(str(key), _KEYS) for key in document if key not in _KEYS}
    hints |= {key: f'did you mean "vars.{key}"?' for key in hints if scope.declares(key)}
    for key, hint in hints.items():
        problems.add(f'unknown section "{key}"', document.at(key), hint=hint)
    for key in _REQUIRED:
        if document.get(key) is None and f'did you mean "{key}"?' not in hints.values():
            problems.add(f'the section "{key}" is missing or empty', document.at(key))
    implied = _count_rules(document) - own_rules
    sections: dict[str, Any] = {
        "net": _net(document, scope, problems),
        "params": read_rules(document.get("params"), document.at("params"), problems, implied),
    }
    for key, parse in _SECTIONS.items():
        value = _DEFAULTS.get(key) if document.get(key) is None else document[key]
        given = value is not None
        sections[key] = validate(parse, value, key, document.at(key), problems) if given else None
    return sections


def _net(document: Table, scope: Scope, problems: Problems) -> Graph | None:
    entries, blocks = document.get("net"), document.get("blocks") or Table()
    if entries is None or isinstance(entries, Graph):
        return entries
    if not isinstance(blocks, Table):
        problems.add("blocks should be a mapping from names to blocks", document.at("blocks"))
    elif not isinstance(entries, list) or not entries:
        hint = "write each layer on a line of its own, as in: - {type: dense, units: 10}"
        problems.add("net should be a list of layers", document.at("net"), hint=hint)
    else:
        defined = read_blocks(blocks, RESERVED, scope, problems)
        return read_net(entries, defined, document.at("net"), problems)
    return None
