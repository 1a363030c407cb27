"""Comparing jobs setting by setting, to refuse changes that a stored run cannot take."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.position import Position
from singax.graph import Node
from singax.job import Job
from singax.runs.folder import START_AFRESH_HINT, RunFolder

# The keys of `train` that a resumed run may change.
_RESUMABLE_KEYS = {
    "epochs",
    "steps",
    "display_every",
    "display_first",
    "validate_every",
    "validate_first",
    "test_every",
    "test_first",
    "checkpoint_every",
    "checkpoint_first",
    "checkpoint_minutes",
    "keep_checkpoints",
    "eval_batch_size",
    "debug",
}
# Further keys of `train` that may change when a trained model is loaded.
_INFERENCE_KEYS = ("batch_size", "eval_batch_size", "kernels", "workspace", "precision")
_PLACEMENT_KEYS = ("partition", "stage")
_MAX_SHOWN = 12

Key = tuple[str, ...]
"""The path of a setting in a job, such as ``("train", "batch_size")``."""


def check_same_job(stored: Job, job: Job, folder: RunFolder) -> None:
    """Refuse to resume a run with a job that would train differently from the stored one.

    The length, the intervals, the cluster, the ``predict`` section, the layers' placement and the
    data's paths may change.
    """

    def may_change(key: Key) -> bool:
        return key[0] == "train" and key[1] in _RESUMABLE_KEYS

    message = f"cannot resume {folder}: the job differs from the one it was started with"
    _refuse_changes(stored, job, may_change, message, START_AFRESH_HINT)
    before, after = (getattr(each.data.train, "tokenizer", None) for each in (stored, job))
    if before != after:
        note(f"the run keeps the tokenizer that it has stored, and does not read {after}")


def check_same_model(stored: Job, job: Job, folder: RunFolder) -> None:
    """Refuse to load a run with a job that describes another model than the trained one.

    Beyond what a resume may change, the test data, batch size, kernels and precision may differ.
    """

    def may_change(key: Key) -> bool:
        if key[0] == "train":
            return key[1] in _INFERENCE_KEYS or key[1] in _RESUMABLE_KEYS
        return key[:2] == ("data", "test")

    hint = f"only data.test, predict, cluster and train's {', '.join(_INFERENCE_KEYS)} can be set"
    _refuse_changes(stored, job, may_change, f"{folder} was trained with other settings", hint)


def _refuse_changes(
    stored: Job, job: Job, may_change: Callable[[Key], bool], message: str, hint: str
) -> None:
    before, after = dict(_settings(stored)), dict(_settings(job))
    changed = [
        key
        for key in {**before, **after}
        if before.get(key) != after.get(key)
        and not may_change(key)
        and not (key == ("train", "monitor_mode") and before.get(key) is None)
        and not _is_moved_path(key, before.get(key), after.get(key))
    ]
    if changed:
        detail = _change_lines(changed, before, after)
        raise InputError(message, _position(job, changed[0]), detail=detail, hint=hint)


def flat_settings(job: Job) -> dict[str, str]:
    """A job's settings as text by dotted key, with its cluster and placement but without paths.

    Paths are left out since two machines may keep the same files in different places.
    """
    placements = (
        (("net", n.name, key), getattr(n, key)) for n in job.net for key in _PLACEMENT_KEYS
    )
    settings = [*_settings(job), *placements, *_flatten(("cluster",), job.cluster)]
    settings += _flatten(("predict",), job.predict)
    return {".".join(k): _as_text(value) for k, value in settings if not isinstance(value, Path)}


def describe_differences(first: Mapping[str, str], other: Mapping[str, str]) -> str:
    """A line of ``key: old -> new`` for each difference between two jobs' `flat_settings`."""
    before, after = ({(key,): value for key, value in one.items()} for one in (first, other))
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return _change_lines(changed, before, after)


def _change_lines(keys: Sequence[Key], before: Mapping[Any, Any], after: Mapping[Any, Any]) -> str:
    lines = [
        f"{'.'.join(k)}: {_as_text(before.get(k))[:80]} -> {_as_text(after.get(k))[:80]}"
        for k in keys
    ]
    if len(lines) > _MAX_SHOWN:
        lines[_MAX_SHOWN:] = [f"and {len(lines) - _MAX_SHOWN} more"]
    return "\n".join(lines)


def _is_moved_path(key: Key, before: Any, after: Any) -> bool:
    """Whether a change is only a new path to data or initial weights, which checksums verify."""
    movable = key[0] == "data" or key[:2] == ("train", "init_from")
    return movable and (isinstance(before, Path) or isinstance(after, Path))


def check_same_data(
    stored: Mapping[str, str], found: Mapping[str, str], job: Job, folder: RunFolder
) -> None:
    """Refuse to resume a run if a data set's fingerprint differs from the stored one."""
    if changed := [name for name in found if stored.get(name) != found[name]]:
        raise InputError(
            f"cannot resume {folder}: its {' and '.join(changed)} data has changed",
            job.at("data", changed[0]),
            hint=f"point the job at the same data; or, {START_AFRESH_HINT}",
        )


def _settings(job: Job) -> Iterator[tuple[Key, Any]]:
    """Every setting of a job but ``cluster``, ``predict`` and placement, as ``(key, value)``."""
    yield ("name",), job.name
    yield from _flatten(("data",), job.data)
    for node in job.net:
        shares_name = job.net.by_name[node.name] is not node
        phases = sorted(node.phases) if shares_name else []
        yield from _flatten_node(("net", node.name, *phases), node)
    yield ("net", "order"), " ".join(node.name for node in job.net)
    for index, rule in enumerate(job.params):
        yield from _flatten(("params", str(index)), rule.options.to_dict())
    yield from _flatten(("updater",), job.updater)
    train = job.train.model_copy(update={"shuffle": job.train.shuffles})
    yield from _flatten(("train",), train)


def _flatten_node(key: Key, node: Node) -> Iterator[tuple[Key, Any]]:
    yield from _flatten(key, node.layer)
    yield (*key, "from"), list(node.inputs)
    yield (*key, "phases"), sorted(node.phases)
    skipped = ("name", "layer", "inputs", "phases", *_PLACEMENT_KEYS)
    for field in dataclasses.fields(node):
        if field.compare and field.name not in skipped:
            yield from _flatten((*key, field.name), getattr(node, field.name))


def _flatten(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    """The leaves of nested options and mappings as ``(key, value)``, with ``key`` as the prefix."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        own = {name: getattr(value, name) for name, field in fields.items() if not field.exclude}
        value = {"type": getattr(value, "type_name", None)} | own
    elif isinstance(value, tuple) and any(isinstance(item, BaseModel | Path) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten((*key, str(name)), item)
    else:
        yield key, value


def _position(job: Job, key: Key) -> Position | None:
    node = job.net.by_name.get(key[1]) if key[0] == "net" else None
    return node.position if node else job.at(*key)


def _as_text(value: Any) -> str:
    return "not set" if value is None else str(list(value) if isinstance(value, tuple) else value)
