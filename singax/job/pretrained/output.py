"""What a ``pretrained`` entry gives: by its ``output`` key, or by the layers that read it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from singax.base.errors import InputError
from singax.job.pretrained.use import Use
from singax.job.sections.net import entry_names
from singax.job.sections.pretrained import Output, entry_type
from singax.layers import LAYERS, Metric
from singax.pretrained.family import TextFamily
from singax.pretrained.model import Model

Target = Literal["next tokens", "labels"] | None
"""What the data has to predict, as far as its source tells."""

_CLASS_LOSSES = {"softmax_loss", "sigmoid_loss"}
_ADD_DENSE = "put {name: logits, type: dense, units: $data.classes} after it"


def readers(entries: Sequence[Any], index: int) -> list[int]:
    """The indices of the entries that read entry ``index``, directly or through dropout."""
    names, found, above = entry_names(list(entries)), [], None
    sources = {names[index]}
    for at, entry in enumerate(entries):
        read = (entry.get("from") if isinstance(entry, dict) else None) or [above]
        if at != index and sources & set(map(str, read if isinstance(read, list) else [read])):
            if entry_type(entry) == "dropout":
                sources.add(names[at])
            else:
                found.append(at)
        above = above if measures(entry) else names[at]
    return found


def measures(entry: Any) -> bool:
    """Whether an entry is a loss or a metric."""
    layer = LAYERS.find(entry_type(entry) or "")
    return layer is not None and issubclass(layer, Metric)


def with_output(use: Use, target: Target, read_by: Sequence[Any]) -> Model:
    """The entry's model, with the head that gives its output."""
    model, output = use.model, use.keys.output or _default_output(use, target, read_by)
    if output == "head":
        return model.with_head(_own_head(use))
    if output == "tokens":
        return model.with_head("hidden")
    if output not in model.heads:
        cause = f"output: {output} is for models of sentence-transformers, and {use.title} is none"
        raise InputError(cause, use.entry.at("output"), hint="write output: pooled")
    # A unit vector would keep a new classifier's scores near zero for many steps.
    return model.with_head(output).without_normalization()


def untrained_layers(model: Model) -> list[str]:
    """The layers of a ``pooled`` head that Transformers adds anew, such as DistilBERT's dense one."""
    if model.head != "pooled":
        return []
    heads = model.family.heads
    kinds = heads.keys() & {"base", _stated_head(model) or "base"}
    stored = {row.theirs for kind in kinds for row in heads[kind].names}
    new = (row for row in heads["classification"].names if row.theirs not in stored)
    return sorted({row.ours.rpartition(".")[0] for row in new} - {"logits"})


def _default_output(use: Use, target: Target, read_by: Sequence[Any]) -> Output:
    model, types = use.model, set(map(entry_type, read_by))
    causal, scored = "causal_lm" in model.heads, all(map(measures, read_by))
    if target == "next tokens":
        if not causal:
            raise InputError(
                f"{use.title} is not a causal language model, so it cannot predict the next token",
                hint="to classify, name the data's `label` column; "
                "to generate text, choose a model such as distilbert/distilgpt2",
            )
        return "tokens" if "dense" in types else "head"
    classifies = str(_stated_head(model)).endswith("classification")
    if scored and (classifies or (causal and target is None)):
        return "head"
    if types & _CLASS_LOSSES:
        cause = f"{use.title} has no classifier, so it gives no scores for the loss"
        raise InputError(cause, hint=_ADD_DENSE)
    if "sentence" in model.heads:
        return "head" if scored else "sentence"
    return "pooled"


def _stated_head(model: Model) -> str | None:
    """The head that the model's file has, or None if that is one which is not supported."""
    with suppress(InputError):
        return model.own_head()
    return None


def _own_head(use: Use) -> str:
    model = use.model
    if "sentence" in model.heads:
        return "sentence"
    head = model.own_head()
    # GPT-2's first files name no architecture, or the base model; their head is the tied table.
    tied = isinstance(model.family, TextFamily) and model.family.tie_word_embeddings
    if head == "base" and "causal_lm" in model.heads and tied:
        return "causal_lm"
    if head == "base":
        cause = f"{use.title} has no head of its own"
        raise InputError(cause, hint="write output: pooled or tokens, and add a dense layer")
    return head
