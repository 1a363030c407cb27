"""Translating a SINGA job's length, intervals, algorithm and checkpoints to a ``train`` section."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from singax.base.errors import InputError
from singax.importers.builder import table, with_type
from singax.importers.protobuf.fields import (
    copy_fields,
    keep_every_checkpoint,
    note_ignored,
    training_length,
)
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.importers.singa.data import DataFeed
from singax.importers.singa.layer_types import kind_of
from singax.importers.singa.schema import read_enum
from singax.job.document import Table
from singax.layers.layer import Phase

EVALUATIONS: dict[Phase, str] = {"validation": "validate", "test": "test"}
"""Each evaluation phase, and the prefix of its keys in both SINGA's files and singax's."""

_ALGORITHMS = {
    "kBP": "bp",
    "kBackPropagation": "bp",
    "kBPTT": "bptt",
    "kCD": "cd",
    "kContrastiveDivergence": "cd",
}
_IGNORED_FIELDS = {
    ("gpu",): "a hint only; cluster.device chooses the device",
    ("resume", "step", "reset_param_version"): "a run counts from step 0, and resumes by itself",
    ("warmup_steps", "num_openblas_threads", "prefetch", "id"): "no effect here",
}


def algorithm_of(job: Message) -> str:
    """The training algorithm that a SINGA job names: ``bp``, ``bptt`` or ``cd``."""
    given = job.train_one_batch
    if given.has("user_alg"):
        given.skip()
        hint = "choose a built-in alg, and then override it: see singax.register_algorithm"
        raise InputError(f'"{given.user_alg}" is C++ code', given.at("user_alg"), hint=hint)
    return read_enum(given, "alg", _ALGORITHMS)


def translate_train(
    job: Message,
    algorithm: str,
    feeds: Mapping[Phase, DataFeed],
    layers: Sequence[Message],
    request: ImportRequest,
) -> Table:
    """The ``train`` section for a SINGA job, given the feeds of the phases that it runs."""
    for fields, cause in _IGNORED_FIELDS.items():
        note_ignored(job, fields, request, cause)
    train = _intervals(job, feeds, request)
    for phase, feed in reversed([*feeds.items()]):
        key = "batch_size" if phase == "train" else "eval_batch_size"
        if feed.batch is not None and key not in train:
            train.put(key, feed.batch, feed.store.position)
    if job.debug:
        train.put("debug", True, job.at("debug"))
    given, at = job.train_one_batch, job.at("train_one_batch")
    if algorithm == "cd":
        train.put("algorithm", with_type("cd", copy_fields(given.cd_conf, k="cd_k")), at)
    else:
        note_ignored(given, ["cd_conf"], request, "no effect without kCD, as in SINGA")
    if feeds["train"].steps > 1 and any(kind_of(layer) == "gru" for layer in layers):
        train.put("algorithm", table(at, type="bptt", carry=False), at)
    else:
        train.update(shuffle=False, wrap_around=True)
    if paths := [str(_checkpoint(written, request)) for written in job.checkpoint_path]:
        at = job.at("checkpoint_path")
        train.put("init_from", table(at, path=paths if len(paths) > 1 else paths[0]), at)
    return train


def _intervals(job: Message, feeds: Mapping[Phase, DataFeed], request: ImportRequest) -> Table:
    """The number of steps and the display, checkpoint and evaluation intervals of a SINGA job.

    SINGA counts the steps of one worker group and singax those of all, so each is multiplied.
    """
    train, groups = training_length(job, "train_steps", request), max(job.cluster.nworker_groups, 1)

    def put(key: str, name: str) -> None:
        train.put(key, job[name] * groups, job.at(name))

    if job.train_steps:
        put("steps", "train_steps")
    evaluated = {verb: verb for phase, verb in EVALUATIONS.items() if phase in feeds}
    for ours, theirs in ({"display": "disp", "checkpoint": "checkpoint"} | evaluated).items():
        after = job[f"{theirs}_after"]
        if job[f"{theirs}_freq"]:
            put(f"{ours}_every", f"{theirs}_freq")
            if after or ours in evaluated:
                put(f"{ours}_first", f"{theirs}_after")
    for verb in EVALUATIONS.values():
        if verb not in evaluated:
            cause = f"no effect without {verb}_steps and data, as in SINGA"
            job.skip(f"{verb}_steps")
            note_ignored(job, (f"{verb}_freq", f"{verb}_after"), request, cause)
    if evaluated:
        train["eval_batches"] = max(job[f"{verb}_steps"] for verb in evaluated)
    keep_every_checkpoint(train)
    return train


def _checkpoint(written: str, request: ImportRequest) -> Path:
    """Resolve a ``checkpoint_path``. A missing file within a singax run stands for that run."""
    path = request.path(written)
    run = path.parent.parent
    if not os.path.exists(path) and os.path.exists(run / "run.json"):  # noqa: PTH110 (never raises)
        request.note(f"{written} does not exist; using the run in its workspace")
        return run
    return path
