"""Predicting from any input to a file, a part at a time, so that memory does not grow with it."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.notices import adding_up
from singax.compiler.runtime import managed_runtime
from singax.data import Dataset
from singax.data.writers import Write
from singax.data.writers.binary import npz_writer, parquet_writer
from singax.data.writers.delimited import csv_writer
from singax.inference import prediction
from singax.inference.inputs.chunked import ChunkedInput, RawChunk, open_input
from singax.inference.inputs.rejects import BadRow, rejects_table
from singax.inference.output.masks import mask_output, takes_masks, write_masks
from singax.inference.output.parts import Part, SetAside, read_parts, rows_per_part
from singax.inference.saved_model import OutputSet, SavedModel
from singax.inference.token_table import predicts_tokens

log = logging.getLogger("singax")


class Written(NamedTuple):
    """The numbers of the rows that were predicted, and of those that were set aside."""

    rows: int
    rejected: int


class _Format(NamedTuple):
    """How predictions get into one kind of output.

    Attributes:
        wanted: The net's outputs.
        held: Those of them that are kept in memory for all the rows of a part.
        columns: Runs the net on a part, and gives what the writer takes.
        ids: Whether that starts with the rows' IDs, if they have any.
    """

    wanted: OutputSet
    held: Sequence[str]
    columns: Callable[[Part], dict[str, Any]]
    writer: Callable[[Path], AbstractContextManager[Write]]
    ids: bool = True


@managed_runtime()
def predict_to_file(
    model: SavedModel,
    data: Any,
    output: Path,
    layers: Sequence[str] | None = None,
    encoding: str | None = None,
    rejects: Path | None = None,
) -> Written:
    """Write predictions in the format that the suffix names, as `Run.predict_to_file` describes."""
    form = None if not layers and takes_masks(model, output) else _format(model, output, layers)
    if rejects:
        _check_rejects(rejects, output)
        model.prepare_output(rejects, data)
    if form:
        model.prepare_output(output, data)
    model.check_keys(data)

    def opened(fields: Sequence[str]) -> ChunkedInput:
        return open_input(data, model.schema, fields, encoding, model.job.data.train)

    counts: list[int] = []
    with _rejects_writer(rejects, counts) if rejects else nullcontext() as set_aside:
        if form:
            rows = _write_parts(model, opened(form.wanted.fields), form, output, set_aside)
        else:
            rows = write_masks(model, data, output, lambda n: _images(model, opened(n), set_aside))
    if rejects and (rejected := sum(counts)):
        are = "is bad, and is" if rejected == 1 else "are bad, and are"
        message = f"{rejected:,} of {rows + rejected:,} rows {are} set aside in %s"
        log.warning(message, display_path(rejects))
    return Written(rows, sum(counts))


def _write_parts(
    model: SavedModel, source: ChunkedInput, form: _Format, output: Path, set_aside: SetAside | None
) -> int:
    size, rows = rows_per_part(model, source, form.held), 0
    with adding_up(lambda: rows), form.writer(output) as write:
        for part in read_parts(model, source, size, set_aside):
            columns = form.columns(part)
            rows += len(next(iter(columns.values())))
            if (set_aside or part.chunk.fed_back) and not (form.ids and part.dataset.rows.ids):
                columns = _with_places(columns, part)
            write(columns)
    return rows


def _images(model: SavedModel, source: ChunkedInput, set_aside: SetAside | None) -> Dataset:
    """All the good rows of an input, which stay on disk. Those of an array keep their numbers."""
    (part,) = read_parts(model, source, source.rows, set_aside)
    if not part.dataset.rows.ids:
        numbers = np.char.zfill(part.kept.astype(str), len(str(source.rows - 1)))
        part.dataset.rows = replace(part.dataset.rows, ids=("row", numbers))
    return part.dataset


def _format(model: SavedModel, output: Path, layers: Sequence[str] | None) -> _Format:
    suffix = output.suffix.lower()
    if suffix == ".npz":
        wanted = model.output_set(layers)

        def arrays(part: Part) -> dict[str, Any]:
            outputs = model.outputs(part.dataset, wanted.names, part.window)
            return prediction.in_target_units(model, wanted, outputs)

        return _Format(wanted, wanted.names, arrays, npz_writer, ids=False)
    if suffix not in (".csv", ".parquet"):
        cause = f"cannot write {output}: its suffix should be .csv, .parquet or .npz"
        hint = "for PNG masks, name no layer, and give a folder or, for one image, a .png file"
        raise InputError(cause, hint=hint if mask_output(model) else None)
    wanted = prediction.table_outputs(model, layers)

    def table(part: Part) -> dict[str, Any]:
        columns = prediction.table_of(model, part.dataset, wanted, part.window, plain=bool(layers))
        return columns | _typed_ids(part) if suffix == ".parquet" else columns

    held = () if not layers and predicts_tokens(model, wanted.names) else wanted.names
    return _Format(wanted, held, table, csv_writer if suffix == ".csv" else parquet_writer)


def _typed_ids(part: Part) -> dict[str, Any]:
    """The rows' IDs in the input's own type, and not as text."""
    ids, stored = part.dataset.rows.ids, part.chunk.stored_ids
    return {ids[0]: stored.take(part.kept)} if ids and stored is not None else {}


def _with_places(columns: dict[str, Any], part: Part) -> dict[str, Any]:
    """Start the columns with each row's line in the input, or its index."""
    heading = part.chunk.counted_by
    while heading in columns:
        heading += "_"
    return {heading: part.chunk.places(part.kept).astype(np.int64)} | columns


def _check_rejects(rejects: Path, output: Path) -> None:
    cannot = f"cannot write the rejects to {display_path(rejects)}"
    if rejects.suffix.lower() != ".csv":
        raise InputError(f"{cannot}: its suffix should be .csv")
    if os.path.realpath(rejects) == os.path.realpath(output):
        raise InputError(f"{cannot}: it is also the output", hint="give another file")


@contextmanager
def _rejects_writer(path: Path, counts: list[int]) -> Iterator[SetAside]:
    """Write bad rows, and add their number to ``counts``. Without any, the file is a header."""
    with ExitStack() as stack:
        write = None

        def set_aside(chunk: RawChunk, rows: Sequence[BadRow]) -> None:
            nonlocal write
            columns = chunk.cells(np.arange(0))
            write = write or stack.enter_context(csv_writer(path, columns.decimal))
            write(rejects_table(rows, chunk.counted_by, list(columns.cells)))
            counts.append(len(rows))

        yield set_aside
