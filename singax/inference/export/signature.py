"""The inputs and outputs of an exported model: their encoding in JAX, and their metadata.

An exported program can neither read text nor raise an error. So it takes numbers, and a value that
`Run.predict` would refuse becomes NaN.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.data import Schema
from singax.data.encodings.base import PADDING, Encoding, Numbers
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import Category, Features, Quantity
from singax.data.encodings.labels import Labels
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.readers.image_levels import WHITE, Depth
from singax.data.table import parse_number
from singax.data.text import formats
from singax.data.text.token_ids import TokenIds
from singax.layers.layer import Spec
from singax.prepare.heads import Head, class_names

FloatType = type[np.floating[Any]]
"""``np.float32`` or ``np.float64``."""


def row_spec(encoding: Encoding, dtype: FloatType) -> Spec:
    """The shape and type of one row of an exported input. A table has one number for each column.

    Args:
        dtype: The float type of the inputs that are encoded inside the model.
    """
    if isinstance(encoding, Features):
        return Spec((len(encoding.columns),), np.dtype(dtype))
    return Spec(encoding.shape, np.dtype(dtype) if _offset(encoding) else encoding.field.dtype)


def _offset(encoding: Encoding) -> tuple[float, ...]:
    return encoding.offset if isinstance(encoding, Numbers) else ()


def encode_input(encoding: Encoding, x: Array) -> Array:
    """Standardise and one-hot encode a table ``[batch, columns]``, as `Features.encode` does.

    Any other input only has its offset subtracted, if it has one.
    """
    if offset := _offset(encoding):
        return _subtract(x, np.array(offset))
    if not isinstance(encoding, Features):
        return x
    # Category columns pass through an identity `Quantity`, and are replaced below.
    quantities = [c if isinstance(c, Quantity) else Quantity(name="") for c in encoding.columns]
    mean, std, fill = np.array([(q.mean, q.std, q.fill) for q in quantities], np.float64).T
    y = _subtract(x, mean) / np.float32(std)
    if not np.isnan(fill).all():
        y = jnp.where(jnp.isnan(y), np.float32((fill - mean) / std), y)
    pieces, start = [], 0
    for index, column in enumerate(encoding.columns):
        if isinstance(column, Category):
            pieces += [y[:, start:index], _one_hot(column, x[:, index : index + 1])]
            start = index + 1
    pieces = [piece for piece in [*pieces, y[:, start:]] if piece.shape[1]]
    return jnp.concatenate(pieces, 1).reshape(x.shape[0], *encoding.shape)


def _subtract(x: Array, mean: np.ndarray) -> Array:
    """``x - mean`` as float32, without rounding the float64 mean first."""
    if x.dtype == np.float64:
        return (x - mean).astype(np.float32)
    rounded = mean.astype(np.float32)
    return x - rounded - np.float32(mean - rounded)


def _one_hot(column: Category, x: Array) -> Array:
    """One-hot encode category codes ``[batch, 1]``, with NaN for a code that is not allowed."""
    found = x == np.array(list(_category_codes(column, x.dtype.type).values()), x.dtype)
    allowed = jnp.where(jnp.isnan(x), column.missing_ok, column.unseen_ok)
    return jnp.where(found.any(1, keepdims=True) | allowed, found, np.float32(np.nan))


def _category_codes(column: Category, dtype: FloatType) -> dict[str, float]:
    """The number that stands for each category in an exported model's input.

    Categories that are all distinct numbers in ``dtype`` stand for themselves. Others are numbered
    from 0.
    """
    numbers = [parse_number(name, ".") for name in column.categories]
    codes: Any = numbers if _are_distinct(numbers, dtype) else range(len(numbers))
    return dict(zip(column.categories, codes, strict=True))


def _are_distinct(numbers: list[float | None], dtype: FloatType) -> bool:
    with np.errstate(over="ignore"):
        rounded = np.array(numbers, dtype)
    return bool(np.isfinite(rounded).all()) and len(set(rounded)) == len(numbers)


def _target_columns(schema: Schema, head: Head) -> list[Quantity]:
    """The numeric columns of a table that an output estimates. Empty for any other output."""
    encoding = schema.encoding(head.target) if head.target else None
    if head.kind != "values" or not isinstance(encoding, Features):
        return []
    quantities = [column for column in encoding.columns if isinstance(column, Quantity)]
    return quantities if len(quantities) == len(encoding.columns) else []


def restore_output(schema: Schema, head: Head, output: Array, dtype: FloatType) -> Array:
    """Undo the standardisation of a regression target in JAX, as `Features.restore` does in NumPy."""
    if not (quantities := _target_columns(schema, head)):
        return output
    mean, std = np.array([(q.mean, q.std) for q in quantities], dtype).T
    return (output.astype(dtype).reshape(output.shape[0], -1) * std + mean).reshape(output.shape)


def precision_losses(
    schema: Schema, fields: Iterable[str], heads: Iterable[Head], dtype: FloatType
) -> list[str]:
    """Describe each input and output that ``dtype`` cannot hold as exactly as `predict` does."""
    encodings = {name: schema.encoding(name) for name in fields}
    columns = [c for e in encodings.values() if isinstance(e, Features) for c in e.columns]
    columns += [column for head in heads for column in _target_columns(schema, head)]
    losses = [_category_loss(c, dtype) for c in columns if isinstance(c, Category)]
    if dtype == np.float32:
        coarse = [c for c in columns if isinstance(c, Quantity) and _too_large_for_float32(c)]
        sizes = {f'column "{column.name}"': abs(column.mean) for column in coarse}
        sizes |= {name: max(map(abs, _offset(e))) for name, e in encodings.items() if _offset(e)}
        for name, size in sizes.items():
            step = np.spacing(np.float32(size))
            losses.append(f"{name}: values near {size:.3g} are rounded to steps of {step:,.6g}")
    return list(dict.fromkeys(filter(None, losses)))


def _too_large_for_float32(column: Quantity) -> bool:
    # Smaller values are often whole numbers, such as years, which float32 holds exactly.
    return column.float32_step > (1e-5 if abs(column.mean) > 2**24 else 1e-3)


def _category_loss(column: Category, dtype: FloatType) -> str | None:
    numbers = [parse_number(name, ".") for name in column.categories]
    if None in numbers or not numbers:
        return None
    if not _are_distinct(numbers, dtype):
        return (
            f'column "{column.name}": some codes are the same number, so pass each category\'s '
            "index, which the metadata lists, and not its code"
        )
    if np.abs(np.array(numbers)).max() >= 2.0 ** (np.finfo(dtype).nmant + 1):
        return (
            f'column "{column.name}": the codes are rounded, so a new one may pass for a known one'
        )
    return None


def describe_input(encoding: Encoding, dtype: FloatType) -> dict[str, Any]:
    """The metadata that tells an exported model's user how to prepare one input."""
    if isinstance(encoding, Features):
        categorical = [column for column in encoding.columns if isinstance(column, Category)]
        codes = {column.name: _category_codes(column, dtype) for column in categorical}
        return {"kind": "table", "columns": encoding.headings, "categories": codes}
    if isinstance(encoding, TokenIds) or encoding.field.padded:
        padding = {"padding": PADDING} if encoding.field.padded else {}
        holds = getattr(encoding, "part", "ids")
        return {"kind": "token_ids", "holds": holds, "max_length": encoding.shape[0], **padding}
    if isinstance(encoding, Vocabulary):
        rule = {"split_marks": encoding.split_marks} if encoding.unit == "word" else {}
        return {"kind": "tokens", "unit": encoding.unit, **rule, "tokens": encoding.tokens}
    if isinstance(encoding, Pixels):
        files = _describe_files(encoding)
        column = {"column": encoding.headings[0], "missing": 0} if encoding.headings else {}
        return {"kind": "image", "channels": "last", "order": "rgb", "white": 1, **files, **column}
    if isinstance(encoding, ChannelsFirst) and isinstance(encoding.images, Pixels):
        return {
            "kind": "image",
            "channels": "first",
            "order": encoding.order,
            "white": encoding.factor,
            **dict(zip(("mean", "std"), encoding.normalise or (), strict=False)),
            **_describe_files(encoding.images),
        }
    classes = encoding.field.classes
    return {"kind": "classes", "classes": classes} if classes else {"kind": "numbers"}


def describe_tokenizer(encodings: Iterable[Encoding]) -> dict[str, str]:
    """The inputs' tokenizer as the text of a tokenizer.json, which cuts text as `predict` does."""
    encoding = next((each for each in encodings if isinstance(each, TokenIds)), None)
    if encoding is None:
        return {}
    tokenizer = encoding.tokenizer
    built = formats.build(tokenizer.files, tokenizer.family)
    side = tokenizer.settings.get("truncation_side") or "right"
    built.enable_truncation(getattr(encoding, "cut_at", None) or encoding.shape[0], direction=side)
    return {"tokenizer": built.to_str()}


def _describe_files(pixels: Pixels) -> dict[str, Any]:
    """How `predict` decodes image files, if the input has a shape that they can fill."""
    if len(pixels.shape) != 3 or pixels.shape[2] not in (1, 3):
        return {}
    decoding = pixels.decoding
    depths: list[Depth] = list(WHITE) if pixels.depth else ["byte"]
    files = {
        "size": pixels.shape[:2],
        "mode": "L" if pixels.shape[2] == 1 else "RGB",
        "resize": pixels.model_dump(mode="json")["resize"],
        "draft": decoding.draft,
        "divisors": {depth: decoding.white_of(depth) for depth in depths},
    }
    return {"files": files}


def describe_output(schema: Schema, head: Head) -> dict[str, Any]:
    """The metadata that tells an exported model's user what one output means."""
    encoding = schema.encoding(head.target) if head.target else None
    if head.kind == "values":
        if isinstance(encoding, Features | Labels) and encoding.headings:
            return {"kind": "values", "columns": encoding.headings}
        return {"kind": "values"}
    kind = "scores" if head.criterion else "probabilities"
    if head.task == "multilabel":
        headings = encoding and encoding.headings
        names = encoding.names if isinstance(encoding, Labels) else headings or schema.class_names
        return {"kind": kind, "task": head.task} | ({"labels": names} if names else {})
    classes = class_names(schema, head.target)
    task = {"task": head.task} if head.task == "binary" else {}
    return {"kind": kind, **task} | ({"classes": classes} if classes else {})
