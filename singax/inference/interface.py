"""What an exported model takes and gives, and how its metadata describes that.

A file has no place for text or for refusals. So it takes numbers, and a value that `predict` would
refuse becomes NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.data import Schema
from singax.data.encodings.base import Encoding, Pixels
from singax.data.encodings.channels_first import ChannelsFirst as Planes
from singax.data.encodings.features import Category, Features, Quantity
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.table import parse_number
from singax.inference.readout import Readout
from singax.layers.layer import Spec


def row_spec(encoding: Encoding) -> Spec:
    """One row of an input. A table's has a number for each of its columns."""
    shape = (len(encoding.columns),) if isinstance(encoding, Features) else encoding.shape
    return Spec(shape, encoding.field.dtype)


def encoded(encoding: Encoding, x: Array) -> Array:
    """As `Encoding.encode`, with all of a table's columns at once."""
    if not isinstance(encoding, Features):
        return x
    pairs = list(enumerate(encoding.columns))
    quantities = [
        column if isinstance(column, Quantity) else Quantity(name="") for _, column in pairs
    ]
    mean, std, fill = np.array([(q.mean, q.std, q.fill) for q in quantities], np.float64).T
    filled = x if np.isnan(fill).all() else jnp.where(jnp.isnan(x), np.float32(fill), x)
    # The mean comes off in two parts, since float32 alone would round it by more than a small spread.
    rough = mean.astype(np.float32)
    y = (filled - rough - np.float32(mean - rough)) / np.float32(std)
    pieces, start = [], 0
    for index, column in pairs:
        if isinstance(column, Category):
            pieces += [y[:, start:index], _one_hot(column, x[:, index : index + 1])]
            start = index + 1
    pieces = [piece for piece in [*pieces, y[:, start:]] if piece.shape[1]]
    return jnp.concatenate(pieces, 1).reshape(x.shape[0], *encoding.shape)


def _one_hot(column: Category, x: Array) -> Array:
    found = x == np.array(list(_codes(column).values()), np.float32)
    allowed = jnp.where(jnp.isnan(x), column.missing_ok, column.unseen_ok)
    return jnp.where(found.any(1, keepdims=True) | allowed, found, np.nan)


def _codes(column: Category) -> dict[str, float]:
    """The number that stands for each category: itself if all are numbers, else its place."""
    numbers = [parse_number(name, ".") for name in column.categories]
    with np.errstate(over="ignore"):
        rounded = np.array(numbers, np.float32)
    own = np.isfinite(rounded).all() and len(set(rounded)) == len(numbers)
    codes: Any = numbers if own else range(len(numbers))
    return dict(zip(column.categories, codes, strict=True))


def restored(schema: Schema, meaning: Readout, output: Array) -> Array:
    """An estimate of a standardised target in the original units, as `Features.restore` gives it."""
    encoding = schema.encoding(meaning.target) if meaning.target else None
    if meaning.kind != "values" or not isinstance(encoding, Features):
        return output
    quantities = [column for column in encoding.columns if isinstance(column, Quantity)]
    if len(quantities) < len(encoding.columns):
        return output
    mean, std = np.array([(q.mean, q.std) for q in quantities], np.float32).T
    return (output.reshape(output.shape[0], -1) * std + mean).reshape(output.shape)


def describe_input(encoding: Encoding) -> dict[str, Any]:
    if isinstance(encoding, Features):
        codes = {c.name: _codes(c) for c in encoding.columns if isinstance(c, Category)}
        return {"kind": "table", "columns": encoding.headings, "categories": codes}
    if isinstance(encoding, Vocabulary):
        return {"kind": "tokens", "unit": encoding.unit, "tokens": encoding.tokens}
    if isinstance(encoding, Pixels):
        return {"kind": "image", "channels": "last", "order": "rgb", "white": 1}
    if isinstance(encoding, Planes) and isinstance(encoding.images, Pixels):
        return {
            "kind": "image",
            "channels": "first",
            "order": encoding.order,
            "white": encoding.factor,
        }
    classes = encoding.field.classes
    return {"kind": "classes", "classes": classes} if classes else {"kind": "numbers"}


def describe_output(schema: Schema, meaning: Readout) -> dict[str, Any]:
    encoding = schema.encoding(meaning.target) if meaning.target else None
    if meaning.kind == "values":
        columns = encoding.headings if isinstance(encoding, Features) else ()
        return {"kind": "values"} | ({"columns": columns} if columns else {})
    classes = (encoding and encoding.field.classes) or schema.class_names
    kind: dict[str, Any] = {"kind": "scores" if meaning.judge else "probabilities"}
    return kind | ({"classes": classes} if classes else {})
