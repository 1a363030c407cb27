"""The inputs and outputs of an exported model: their encoding in JAX, and their metadata.

An exported program can neither read text nor raise an error. So it takes numbers, and a value that
`Run.predict` would refuse becomes NaN.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.data import Schema
from singax.data.encodings.base import Encoding, Pixels
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import Category, Features, Quantity
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.table import parse_number
from singax.inference.heads import Head
from singax.layers.layer import Spec


def row_spec(encoding: Encoding) -> Spec:
    """The shape and type of one row of an exported input. A table has one number for each column."""
    shape = (len(encoding.columns),) if isinstance(encoding, Features) else encoding.shape
    return Spec(shape, encoding.field.dtype)


def encode_input(encoding: Encoding, x: Array) -> Array:
    """Standardise and one-hot encode a table ``[batch, columns]``, as `Features.encode` does.

    An input that is not a table is returned as it is.
    """
    if not isinstance(encoding, Features):
        return x
    # Category columns pass through an identity `Quantity`, and are replaced below.
    quantities = [c if isinstance(c, Quantity) else Quantity(name="") for c in encoding.columns]
    mean, std, fill = np.array([(q.mean, q.std, q.fill) for q in quantities], np.float64).T
    filled = x if np.isnan(fill).all() else jnp.where(jnp.isnan(x), np.float32(fill), x)
    # Subtract the mean in two parts: its float32 rounding error can exceed a small std.
    mean32 = mean.astype(np.float32)
    y = (filled - mean32 - np.float32(mean - mean32)) / np.float32(std)
    pieces, start = [], 0
    for index, column in enumerate(encoding.columns):
        if isinstance(column, Category):
            pieces += [y[:, start:index], _one_hot(column, x[:, index : index + 1])]
            start = index + 1
    pieces = [piece for piece in [*pieces, y[:, start:]] if piece.shape[1]]
    return jnp.concatenate(pieces, 1).reshape(x.shape[0], *encoding.shape)


def _one_hot(column: Category, x: Array) -> Array:
    """One-hot encode category codes ``[batch, 1]``, with NaN for a code that is not allowed."""
    found = x == np.array(list(_category_codes(column).values()), np.float32)
    allowed = jnp.where(jnp.isnan(x), column.missing_ok, column.unseen_ok)
    return jnp.where(found.any(1, keepdims=True) | allowed, found, np.nan)


def _category_codes(column: Category) -> dict[str, float]:
    """The number that stands for each category in an exported model's input.

    Categories that are all distinct numbers stand for themselves. Others are numbered from 0.
    """
    numbers = [parse_number(name, ".") for name in column.categories]
    with np.errstate(over="ignore"):
        rounded = np.array(numbers, np.float32)
    usable = np.isfinite(rounded).all() and len(set(rounded)) == len(numbers)
    codes: Any = numbers if usable else range(len(numbers))
    return dict(zip(column.categories, codes, strict=True))


def restore_output(schema: Schema, head: Head, output: Array) -> Array:
    """Undo the standardisation of a regression target in JAX, as `Features.restore` does in NumPy."""
    encoding = schema.encoding(head.target) if head.target else None
    if head.kind != "values" or not isinstance(encoding, Features):
        return output
    quantities = [column for column in encoding.columns if isinstance(column, Quantity)]
    if len(quantities) < len(encoding.columns):
        return output
    mean, std = np.array([(q.mean, q.std) for q in quantities], np.float32).T
    return (output.reshape(output.shape[0], -1) * std + mean).reshape(output.shape)


def describe_input(encoding: Encoding) -> dict[str, Any]:
    """The metadata that tells an exported model's user how to prepare one input."""
    if isinstance(encoding, Features):
        codes = {c.name: _category_codes(c) for c in encoding.columns if isinstance(c, Category)}
        return {"kind": "table", "columns": encoding.headings, "categories": codes}
    if isinstance(encoding, Vocabulary):
        return {"kind": "tokens", "unit": encoding.unit, "tokens": encoding.tokens}
    if isinstance(encoding, Pixels):
        return {"kind": "image", "channels": "last", "order": "rgb", "white": 1}
    if isinstance(encoding, ChannelsFirst) and isinstance(encoding.images, Pixels):
        return {
            "kind": "image",
            "channels": "first",
            "order": encoding.order,
            "white": encoding.factor,
        }
    classes = encoding.field.classes
    return {"kind": "classes", "classes": classes} if classes else {"kind": "numbers"}


def describe_output(schema: Schema, head: Head) -> dict[str, Any]:
    """The metadata that tells an exported model's user what one output means."""
    encoding = schema.encoding(head.target) if head.target else None
    if head.kind == "values":
        if isinstance(encoding, Features) and encoding.headings:
            return {"kind": "values", "columns": encoding.headings}
        return {"kind": "values"}
    classes = (encoding and encoding.field.classes) or schema.class_names
    kind = "scores" if head.criterion else "probabilities"
    return {"kind": kind, "classes": classes} if classes else {"kind": kind}
