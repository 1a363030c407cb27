"""``--data FRAGMENT``: a small YAML file whose ``data`` section replaces that of a job."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problem, Problems
from singax.data.sources.synthetic import Declared
from singax.job.document import Table, read_document
from singax.job.overlay import with_bases, with_override
from singax.job.sections.vars import refuse_sizes, with_vars

_WHOLE_JOB_KEYS = ("net", "blocks")
_INTERVAL_PREFIXES = {"test": "test", "validation": "validate"}


def read_fragment(path: Path) -> Table:
    """Read the file that ``--data`` names, as a document that has a ``data`` section.

    The file may hold some sections of a job, only the inside of ``data``, or a whole job, of which
    only ``data`` is taken.
    """
    problems = Problems()
    fragment = with_bases(read_document(path, problems), problems, (os.path.realpath(path),))
    problems.check()
    if "data" not in fragment and "train" in fragment:
        return _as_document(fragment)
    if not isinstance(fragment.get("data"), Table):
        hint = "write, for example, data: {train: {type: npz, path: train.npz}}"
        raise InputError("this fragment has no data section", fragment.position, hint=hint)
    if not fragment.keys() & _WHOLE_JOB_KEYS:
        return fragment
    filled = with_vars(fragment, Problems())[0].pick(["data"])  # by that job's own variables
    refuse_sizes(filled, "the data")
    return filled


def override_data(section: Table, overrides: Iterable[str | tuple[str, Any]]) -> Table:
    """Apply ``--set data...`` overrides to a ``data`` section that is not yet part of a job."""
    problems, document = Problems(), _as_document(section)
    for override in overrides:
        document = with_override(document, override, problems)
    problems.check()
    if not isinstance(document.get("data"), Table):
        raise InputError("data should be a mapping of keys", document.at("data"))
    return document["data"]


def fit_to_data(document: Table) -> list[Problem]:
    """Adjust a job's document, in place, to data other than what it was written for.

    Evaluation intervals go if their data set is absent, a folder of images is shuffled, and
    placeholder data gets enough rows for a batch.

    Returns:
        A note for the user on each change that affects training.
    """
    data, train = document.get("data"), document.get("train")
    if not isinstance(data, Mapping) or not isinstance(train, Table):
        return []
    notes = []
    train = document["train"] = train.pick(train)
    for name, prefix in _INTERVAL_PREFIXES.items():
        if name not in data and (keys := train.keys() & {f"{prefix}_every", f"{prefix}_first"}):
            message = f"there is no {name} data, so nothing is evaluated on it"
            notes.append(Problem(message, train.at(min(keys))))
            for key in keys:
                del train[key]
    source = _unwrapped(data.get("train"))
    if source.get("type") in ("images", "tar") and train.get("shuffle") is False:
        notes.append(Problem("the rows are shuffled, since a folder of images is sorted by class"))
        del train["shuffle"]
    rows = None if train.get("wrap_around") else train.get("batch_size")
    if source.get("type") == "declared" and isinstance(rows, int):
        source.setdefault("rows", max(rows, Declared.model_fields["rows"].default))
    return notes


def _as_document(data: Table) -> Table:
    document = Table(data.position)
    document["data"] = data
    return document


def _unwrapped(source: Any) -> Any:
    """The mapping of a data source, from inside any ``adapted`` sources around it."""
    if not isinstance(source, Mapping):
        return {"type": source}
    return _unwrapped(source.get("source")) if source.get("type") == "adapted" else source
