"""Reading token ids that a user has tokenized: arrays of any length, padded on either side."""

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note, warn_of_rows
from singax.base.position import Position
from singax.data.columns import all_rows, refuse_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import PADDING
from singax.data.readers.numpy_files import read_npy, read_npz
from singax.data.rows import Rows, file_position
from singax.data.schema import Schema
from singax.inference.saved_model import SavedModel

log = logging.getLogger("singax")

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
"""The names that Transformers' tokenizers give their arrays."""


def read_token_arrays(given: Any, schema: Schema, names: Collection[str]) -> Dataset | None:
    """Open arrays of ids for a net that reads padded text; None for any other net or input.

    Padding is -1, or wherever an ``attention_mask`` is 0. Missing ``token_type_ids`` are zeros.

    Args:
        given: An array, lists of ids, a mapping of those by field, or a .npy or .npz file.
        names: The fields that the net needs.
    """
    main = schema.input_name
    if not schema.raw[main].padded:
        return None
    arrays, origin = _named_arrays(given, main)
    key = next((key for key in (main, IDS, "x") if key in arrays), None)
    if key is None or not _holds_numbers(arrays[key]):
        return None
    ids = _rectangle(key, arrays[key], origin)
    (limit,), length = schema.raw[main].shape, ids.shape[1]
    if length > limit:
        message = f"{key} has {length:,} tokens in a row, and the model takes at most {limit:,}"
        raise InputError(message, origin, hint="cut the rows, or give strings, which are cut")
    real = _real_positions(ids, key, arrays.get(MASK), origin)
    if main == IDS and (count := np.count_nonzero((real[:, 1:] > real[:, :-1]).any(1))):
        note(
            f"{count:,} of {len(ids):,} rows have padding before a token; it takes no position, "
            "so each gives the result of its tokens alone"
        )
    if main == IDS and (unread := arrays.keys() - {key, *schema.raw, "y", "labels"}):
        log.warning("the model does not read the given %s", ", ".join(sorted(map(str, unread))))
    columns, encodings = {}, {}
    arrays = {TYPES: np.zeros(ids.shape, np.int32), **arrays, MASK: real, main: ids}
    for name in filter(arrays.__contains__, names):
        columns[name], encodings[name] = arrays[name], schema.encodings[name]
        if schema.raw[name].padded:
            values = _like_ids(name, arrays[name], ids, origin)
            columns[name] = np.where(real, values, np.int32(PADDING))
            encodings[name] = encodings[name].model_copy(update={"shape": (length,)})
    rows = Rows({name: np.asarray(values) for name, values in columns.items()}, origin)
    dataset = Dataset(rows, {name: schema.encodings[name] for name in names} | encodings)
    dataset.verify()
    return dataset


def warn_of_unmasked_padding(model: SavedModel, dataset: Dataset) -> None:
    """Warn of rows in which Transformers would take a ``pad_token_id`` for padding, and we do not."""
    if IDS not in dataset.padded or not (source := model.pretrained):
        return
    from singax.pretrained.family import TextFamily

    if not isinstance(family := source.family, TextFamily):
        return
    marks = (family.takes_for_padding(source.head, ids) for _, ids in dataset.chunks(IDS))
    cause = (
        f"rows have an unmasked pad_token_id, {family.pad_token_id}, which is read as a token; "
        f"Transformers gives them other results\n  hint: mark padding with 0 in an {MASK}"
    )
    warn_of_rows(cause, sum(map(np.count_nonzero, marks)), len(dataset))


def warn_of_left_padding(model: SavedModel, dataset: Dataset) -> None:
    """Warn of rows that start with padding, if that changes what the net gives for them."""
    main = model.schema.input_name
    if main not in dataset.padded or not (node := model.net.lengths.counting_layer("test")):
        return
    count = sum(int((ids[:, 0] == PADDING).sum()) for _, ids in dataset.chunks(main))
    cause = f"rows start with padding, which changes the result of {node.subject}"
    warn_of_rows(f"{cause}\n  hint: pad on the right, as in training", count, len(dataset))


def _named_arrays(given: Any, main: str) -> tuple[Mapping[str, Any], Position]:
    if not isinstance(given, str | os.PathLike):
        return given if isinstance(given, Mapping) else {main: given}, Position("<input>")
    path = Path(given).absolute()
    if path.suffix.lower() not in (".npy", ".npz") or not path.is_file():
        return {}, Position("<input>")
    columns = read_npz(path) if path.suffix.lower() == ".npz" else {main: read_npy(path)}
    arrays = {name: all_rows(column) for name, column in columns.items()}
    return {main: arrays.popitem()[1]} if len(arrays) == 1 else arrays, file_position(path)


def _holds_numbers(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = max(values, key=len) if all(isinstance(v, list) for v in values) else values[0]
    if isinstance(values, int | float):
        return True
    return hasattr(values, "__array__") and np.asarray(values).dtype.kind in "biuf"


def _rectangle(name: str, values: Any, origin: Position) -> np.ndarray:
    """Values as ``[rows, length]``. Lists of different lengths are padded on the right."""
    try:
        if isinstance(values, list | tuple) and all(np.ndim(row) == 1 for row in values):
            longest = max(map(len, values), default=0)
            values = [[*row, *[PADDING] * (longest - len(row))] for row in values]
        array = np.asarray(values)
    except ValueError:
        array = np.zeros(0)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        message = f"{name} should be whole numbers of shape [rows, length]"
        raise InputError(message, origin, hint="for a single row, write [ids]")
    return array if array.dtype.kind == "f" else array.astype(np.int64)


def _like_ids(name: str, values: Any, ids: np.ndarray, origin: Position) -> np.ndarray:
    array = _rectangle(name, values, origin)
    if array.shape != ids.shape:
        raise InputError(
            f"{name} is {list(array.shape)}, and the ids are {list(ids.shape)}", origin
        )
    return array


def _real_positions(ids: np.ndarray, key: str, mask: Any, origin: Position) -> np.ndarray:
    """Where the ids are no padding."""
    real = np.asarray(ids != PADDING)
    if mask is not None:
        mask = _like_ids(MASK, mask, ids, origin)
        with Rows({key: ids}, origin).locating_errors(key):
            refuse_rows(mask, real & (mask != 0) & (mask != 1), f"{MASK} holds {{}}, not 0 or 1")
        real &= mask != 0
    return real
