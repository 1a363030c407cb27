"""The keys of a ``{type: pretrained}`` entry of ``net``, which `singax.job.pretrained` expands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal

from singax.base.options import Name, NonNegative, Options
from singax.job.document import Table
from singax.job.sections.origin import ModelOrigin
from singax.layers import LAYERS
from singax.pretrained.hub import ModelName

TYPE = "pretrained"

Output = Literal["sentence", "pooled", "tokens", "head"]
StoredModels = Callable[[], Iterable[ModelOrigin]]


class Pretrained(Options):
    """A pretrained model, as a block of ordinary layers that start from its weights."""

    model: ModelName
    """The model's name on huggingface.co, or its folder."""
    revision: Name | None = None
    """A branch, tag or commit on huggingface.co. The run records the commit in any case."""
    output: Output | None = None
    """What the entry gives: the ``sentence`` pooling of sentence-transformers; the ``pooled`` vector
    that Transformers' classifier reads; the hidden states of all ``tokens``; or the output of the
    model's own ``head``. By default what the next layer needs.
    """
    lr_mult: NonNegative | None = None
    """A multiplier on the learning rate of the model's layers."""


def entry_type(entry: Any) -> str | None:
    """The type of an entry of ``net`` or of a block, if it has one."""
    kind = entry.get("type") if isinstance(entry, dict) else entry
    return kind if isinstance(kind, str) else None


def has_pretrained(document: Table) -> bool:
    """Whether a job uses the entry. A block or a plug-in layer of the same name hides it."""
    net, blocks = document.get("net"), document.get("blocks") or {}
    if not isinstance(net, list) or not isinstance(blocks, dict) or TYPE in blocks:
        return False
    entries = [*net, *(entry for block in blocks.values() for entry in block_entries(block))]
    return TYPE in map(entry_type, entries) and LAYERS.find(TYPE) is None


def block_entries(block: Any) -> list[Any]:
    """The entries of a block that has not been validated yet."""
    layers = block.get("layers") if isinstance(block, dict) else block
    return layers if isinstance(layers, list) else []


class KnownModels:
    """The models that need not be looked up again, by `ModelOrigin.given`."""

    def __init__(self, stored: StoredModels | None = None) -> None:
        self._stored = stored or tuple
        self.found: dict[str, ModelOrigin] = {}

    @cached_property
    def stored(self) -> dict[str | None, ModelOrigin]:
        """Those that a run has recorded. It is only read if a job names a model."""
        return {origin.given: origin for origin in self._stored()}


_KNOWN: ContextVar[KnownModels | None] = ContextVar("known_models", default=None)


def known_models() -> KnownModels:
    """The models that are known to the job that is being loaded."""
    return _KNOWN.get() or KnownModels()


@contextmanager
def pinning_models(stored: StoredModels | None = None) -> Iterator[None]:
    """Make a model's name mean one commit for all the jobs that are loaded in the block.

    Inside another such block it changes nothing.

    Args:
        stored: Gives the models of the run that the jobs resume, for which no hub is needed.
    """
    token = _KNOWN.set(_KNOWN.get() or KnownModels(stored))
    try:
        yield
    finally:
        _KNOWN.reset(token)
