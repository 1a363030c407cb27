"""Tables of predictions for outputs that have values at each token, which could be far too wide."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from singax.base.errors import InputError
from singax.data import Dataset
from singax.data.encodings.base import PADDING
from singax.data.text.token_ids import TokenIds
from singax.graph.node import producer
from singax.inference.saved_model import SavedModel
from singax.prepare.heads import head_of

MAX_COLUMNS = 16_384
"""As many as a spreadsheet has."""
_SCORES_AT_ONCE = 1 << 25


def predicts_tokens(model: SavedModel, layers: Sequence[str]) -> bool:
    """Whether the outputs are the scores of a language model that has a tokenizer."""
    tokens = model.schema.vocabulary
    if not isinstance(tokens, TokenIds) or len(layers) != 1:
        return False
    shape = _token_shape(model, layers[0]) or ()
    return len(shape) == 1 and shape[0] >= tokens.size


def token_table(model: SavedModel, dataset: Dataset, layer: str) -> dict[str, np.ndarray]:
    """The likeliest tokens of a model that `predicts_tokens`.

    A causal model gives each text's next token with its probability. A masked one gives the text
    with its masks filled in.
    """
    tokens, shape = model.schema.vocabulary, _token_shape(model, layer)
    assert isinstance(tokens, TokenIds) and shape
    rows = _scored_rows(model, dataset, layer, shape[0])
    if tokens.form == "input" and (mask := tokens.tokenizer.mask_token) is not None:
        filled = (np.where(ids == mask, scores.argmax(-1), ids) for ids, scores in rows)
        return {"text": np.array([tokens.decode_text(ids) for ids in filled], object)}
    head, best, chances = head_of(model.net, layer), [], []
    for _, scores in rows:
        last = head.postprocess(scores[-1:])[0]
        last = last if head.kind == "probabilities" else np.exp(last - last.max())
        best.append(last.argmax())
        chances.append(last.max() / last.sum())
    return {"next_token": tokens.restore(np.array(best)), "p_next_token": np.array(chances)}


def _scored_rows(
    model: SavedModel, dataset: Dataset, layer: str, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each row's ids ``[tokens]`` and scores ``[tokens, width]``, holding few at a time."""
    main = model.schema.input_name
    step = max(_SCORES_AT_ONCE // (width * _length(dataset, main)), 1)
    for first in range(0, len(dataset), step):
        keep = np.zeros(len(dataset), bool)
        keep[first : first + step] = True
        some = Dataset(dataset.rows.where(keep), dataset.encodings)
        ids = some.take(np.arange(len(some)), [main])[main]
        for row, scores in zip(ids, model.outputs(some, (layer,))[layer], strict=True):
            real = np.flatnonzero(row != PADDING) if (row != PADDING).any() else [0]
            yield row[real], scores[real]


def without_sequences(model: SavedModel, layers: list[str]) -> list[str]:
    """Leave out the outputs that have values at each token, unless there are no others."""
    return [name for name in layers if _token_shape(model, name) is None] or layers


def check_width(model: SavedModel, dataset: Dataset, layers: Sequence[str]) -> None:
    """Refuse a table with more values for the tokens of a row than a spreadsheet has columns."""
    for name in layers:
        if (shape := _token_shape(model, name)) is not None:
            count = math.prod(shape) * _length(dataset, model.schema.input_name)
            if count > MAX_COLUMNS:
                raise InputError(
                    f'"{name}" has {math.prod(shape):,} values a token, or {count:,} columns',
                    hint="write an .npz, or in Python call predict, to get it as an array",
                )


def _length(dataset: Dataset, name: str) -> int:
    return (
        max(int(dataset.lengths.max()), 1) if dataset.padded else dataset.encodings[name].shape[0]
    )


def _token_shape(model: SavedModel, name: str) -> tuple[int, ...] | None:
    """The shape of an output at each token, or None if it has no axis of a tokenizer's tokens."""
    tokens, net = model.schema.vocabulary, model.net
    edge = net.phases["test"].resolve(name)
    signature = net.signatures["test"].get(layer := producer(edge))
    if not isinstance(tokens, TokenIds) or signature is None:
        return None
    shape = signature.outputs[int(edge[len(layer) + 1 :] or 0)].shape
    return tuple(shape[2:]) if len(shape) > 2 and shape[1] == tokens.shape[0] else None
