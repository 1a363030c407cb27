"""Copying the fields of a protobuf message to the keys of a job, each with its source line."""

from collections.abc import Iterable

from singax.base.options import MAX_INT
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.job.document import Table


def copy_fields(message: Message, /, **fields: str) -> Table:
    """A job mapping of a message's fields: ``copy_fields(conf, units="num_output")``."""
    result = Table(message.position)
    for key, name in fields.items():
        result.put(key, message[name], message.at(name))
    return result


def note_ignored(
    message: Message, names: Iterable[str], request: ImportRequest, cause: str
) -> None:
    """Accept those of the named fields that are set, with a note of why they have no effect."""
    if given := [name for name in names if message.has(name)]:
        message.skip(*given)
        request.note(f"{', '.join(given)}: {cause}", message.at(given[0]))


def training_length(message: Message, name: str, request: ImportRequest) -> Table:
    """A ``train`` section whose ``steps`` come from the field ``name``, or are 1 without it."""
    train = copy_fields(message, steps=name)
    if not train["steps"]:
        request.note(f"the job has no {name}, so it gets one step; --set train.steps=N gives more")
        train["steps"] = 1
    return train


def keep_every_checkpoint(train: Table) -> None:
    """Set ``keep_checkpoints`` so that none is deleted, as in Caffe and SINGA."""
    if (every := train.get("checkpoint_every", 0)) > 0 and (count := train["steps"] // every) > 2:
        train.put("keep_checkpoints", min(count + 1, MAX_INT), train.at("checkpoint_every"))
