"""Warning of data whose differences are lost in the float type that the net receives or computes in."""

import logging
from collections.abc import Iterator

import jax
import numpy as np

from singax.base.errors import Problem
from singax.base.position import Position
from singax.compiler.net import DTYPES, Net
from singax.data import Data, Dataset, augment
from singax.data.columns import sample_rows
from singax.data.encodings.base import Numbers
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import Features, Quantity
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.fields import TableField, table_fields
from singax.data.kinds.number import NumberEncoder
from singax.data.kinds.scaling import Scaling
from singax.data.precision import by_channel, is_wide, rounding_error
from singax.data.table import Table
from singax.job import Job

log = logging.getLogger("singax")

# The rounding errors that are tolerated, in standard deviations. Half precision always has some.
_FULL_PRECISION, _HALF_PRECISION = 1e-3, 0.1
_MAX_NAMES_SHOWN = 5


def warn_of_rounding(job: Job, data: Data, net: Net) -> None:
    """Warn of the fields that the net reads whose values are too large for their spread.

    A sample of the training rows is enough to show that.
    """
    rows = sample_rows(len(data.train))
    indices = {name for name, _ in net.index_fields("train")}
    fields = [
        n for n in net.phases["train"].fields if n in data.train.encodings and n not in indices
    ]
    if not fields:
        return
    if merged := [each for name in fields for each in _merged_in_float32(data.train, name, rows)]:
        hint = (
            "start a new run with the field under `standardise` (a table) or with `normalise` as "
            "its first transform (an array); if it has that, look for outliers; for IDs, use "
            "`categorical` or `id`"
        )
        if table_fields(data.train.encodings):
            hint = "list the column under `columns` as a number, without `scale: none`"
        _warn("float32", merged, data.train.rows.origin, hint)
    elif net.precision != "f32" and (merged := _merged_in_half(job, data, net, fields, rows)):
        hint = "standardise the data, as the `normalise` transform does, or train in f32"
        _warn(net.precision, merged, job.at("train", "precision"), hint)


def _warn(dtype: str, names: list[str], position: Position | None, hint: str) -> None:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
    cause = f"{dtype} merges different values, which are too large for their spread, in {shown}"
    log.warning("%s", Problem(cause, position, hint=hint))


def _merged_in_float32(train: Dataset, name: str, rows: np.ndarray) -> Iterator[str]:
    encoding = train.encodings[name]
    if isinstance(encoding, TableField) and encoding.part == "x":
        for each in encoding.columns:
            if isinstance(each, NumberEncoder) and each.scaling == Scaling():
                values = each.read(train.rows.columns[name][rows], Substitutions())
                values = values[np.isfinite(values)]
                if len(values) and rounding_error(values, np.float32)[0] > _FULL_PRECISION:
                    yield f'column "{each.name}"'
    if not isinstance(encoding, Features | Numbers | ChannelsFirst):
        return
    raw = train.rows.columns[name][rows]
    if isinstance(encoding, Features) and isinstance(raw, Table):
        for column in encoding.columns:
            if isinstance(column, Quantity) and _merges(column, raw):
                yield f'column "{column.name}"'
    elif isinstance(raw, np.ndarray) and raw.shape[1:] == encoding.shape and is_wide(raw):
        offset = encoding.offset if isinstance(encoding, Numbers) and encoding.offset else 0
        errors = rounding_error(by_channel(raw) - offset, np.float32)
        yield from _channel_names(train, name, errors > _FULL_PRECISION)


def _merges(column: Quantity, table: Table) -> bool:
    values = table.parse(column.name)[0]
    known = ~np.isnan(values)
    if not known.any():
        return False
    values, exact = values[known], table.sort_keys(column.name)[known]
    if len(np.unique(exact)) > len(np.unique(values)):  # Parsing to float64 has merged some.
        return bool(np.spacing(np.abs(values).max()) > _FULL_PRECISION * values.std())
    return bool(rounding_error(values - column.mean, np.float32)[0] > _FULL_PRECISION)


def _merged_in_half(
    job: Job, data: Data, net: Net, fields: list[str], rows: np.ndarray
) -> list[str]:
    """Name the channels that mixed precision merges. Losses and metrics read theirs in float32."""
    read = {name for node in net.phases["train"] if not node.measures for name in node.inputs}
    batch = data.train.take(rows)
    if job.data.transforms:
        batch = jax.jit(lambda b: augment(job.data, data.schema, b, training=False))(batch)
    names = []
    for name in filter(read.__contains__, fields):
        errors = rounding_error(np.asarray(batch[name]), DTYPES[net.precision])
        names += _channel_names(data.train, name, errors > _HALF_PRECISION)
    return names


def _channel_names(train: Dataset, name: str, chosen: np.ndarray) -> list[str]:
    """Words for the channels of a field that a mask picks: a table's columns, or their indices."""
    encoding, channels = train.encodings[name], np.flatnonzero(chosen)
    if isinstance(encoding, Features):
        headings = [column.name for column in encoding.columns for _ in range(column.width)]
        if len(headings) == len(chosen):
            return [f'column "{headings[channel]}"' for channel in channels]
    if chosen.all():
        return [name]
    return [f"{name}[..., {channel}]" for channel in channels]
