"""What a resume may change, and the refusal of everything else."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from singax.base.errors import InputError
from singax.base.position import Position
from singax.graph import Node
from singax.job import Job
from singax.runs.folder import AFRESH, RunFolder

_FREE = {
    *("epochs", "steps"),
    *(
        f"{what}_{when}"
        for what in ("display", "validate", "test", "checkpoint")
        for when in ("every", "first")
    ),
    *("checkpoint_minutes", "keep_checkpoints", "eval_batch_size", "debug"),
}
_RUNNING = ("batch_size", "eval_batch_size", "kernels", "workspace", "precision")
_PLACES = ("partition", "stage")
_MAX_SHOWN = 12

Key = tuple[str, ...]


def check_same_job(stored: Job, job: Job, folder: RunFolder) -> None:
    """The length, the intervals, the cluster, the layers' places and the data's may differ."""
    message = f"cannot resume {folder}: the job differs from the one it was started with"
    _refuse_changes(stored, job, lambda key: key[0] == "train" and key[1] in _FREE, message, AFRESH)


def check_same_model(stored: Job, job: Job, folder: RunFolder) -> None:
    """A trained model may be run on other test data and in other ways, and no more."""

    def free(key: Key) -> bool:
        return key[:2] == ("data", "test") or (key[0] == "train" and key[1] in (*_RUNNING, *_FREE))

    hint = f"only data.test, cluster and train's {', '.join(_RUNNING)} can be set"
    _refuse_changes(stored, job, free, f"{folder} was trained with other settings", hint)


def _refuse_changes(
    stored: Job, job: Job, free: Callable[[Key], bool], message: str, hint: str
) -> None:
    before, after = dict(_settings(stored)), dict(_settings(job))
    changed = [
        key
        for key in {**before, **after}
        if before.get(key) != after.get(key)
        and not free(key)
        and not _moved(key, before.get(key), after.get(key))
    ]
    if changed:
        raise InputError(
            message, _position(job, changed[0]), detail=_listed(changed, before, after), hint=hint
        )


def summarised(job: Job) -> dict[str, str]:
    """Every setting that processes must share, as text. Their files may lie at other paths."""
    places = ((("net", n.name, key), getattr(n, key)) for n in job.net for key in _PLACES)
    settings = [*_settings(job), *places, *_leaves(("cluster",), job.cluster)]
    return {".".join(k): _text(value) for k, value in settings if not isinstance(value, Path)}


def differences(first: Mapping[str, str], other: Mapping[str, str]) -> str:
    """What differs between two `summarised` jobs, a line for each setting."""
    before, after = ({(key,): value for key, value in one.items()} for one in (first, other))
    return _listed([k for k in before | after if before.get(k) != after.get(k)], before, after)


def _listed(keys: list[Key], before: Mapping[Any, Any], after: Mapping[Any, Any]) -> str:
    lines = [
        f"{'.'.join(k)}: {_text(before.get(k))[:80]} -> {_text(after.get(k))[:80]}" for k in keys
    ]
    more = [f"and {len(lines) - _MAX_SHOWN} more"] * (len(lines) > _MAX_SHOWN)
    return "\n".join(lines[:_MAX_SHOWN] + more)


def _moved(key: Key, before: Any, after: Any) -> bool:
    """Fingerprints vouch for data, and for the first weights, at a new path."""
    movable = key[0] == "data" or key[:2] == ("train", "init_from")
    return movable and (isinstance(before, Path) or isinstance(after, Path))


def check_same_data(
    stored: Mapping[str, str], found: Mapping[str, str], job: Job, folder: RunFolder
) -> None:
    if changed := [name for name in found if stored.get(name) != found[name]]:
        raise InputError(
            f"cannot resume {folder}: its {' and '.join(changed)} data has changed",
            job.at("data", changed[0]),
            hint=f"point the job at the same data; or, {AFRESH}",
        )


def _settings(job: Job) -> Iterator[tuple[Key, Any]]:
    yield ("name",), job.name
    yield from _leaves(("data",), job.data)
    for node in job.net:
        namesakes = job.net.by_name[node.name] is not node
        yield from _node_leaves(
            ("net", node.name, *(sorted(node.phases) if namesakes else ())), node
        )
    yield ("net", "order"), " ".join(node.name for node in job.net)
    yield from _leaves(("updater",), job.updater)
    train = job.train.model_copy(update={"shuffle": job.train.shuffles})
    yield from _leaves(("train",), train)


def _node_leaves(key: Key, node: Node) -> Iterator[tuple[Key, Any]]:
    yield from _leaves(key, node.layer)
    yield (*key, "from"), list(node.inputs)
    yield (*key, "phases"), sorted(node.phases)
    for field in dataclasses.fields(node):
        if field.compare and field.name not in ("name", "layer", "inputs", "phases", *_PLACES):
            yield from _leaves((*key, field.name), getattr(node, field.name))


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        own = {name: getattr(value, name) for name, field in fields.items() if not field.exclude}
        value = {"type": getattr(value, "type_name", None)} | own
    elif isinstance(value, tuple) and any(isinstance(item, BaseModel | Path) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves((*key, str(name)), item)
    else:
        yield key, value


def _position(job: Job, key: Key) -> Position | None:
    node = job.net.by_name.get(key[1]) if key[0] == "net" else None
    return node.position if node else job.at(*key)


def _text(value: Any) -> str:
    return "not set" if value is None else str(list(value) if isinstance(value, tuple) else value)
