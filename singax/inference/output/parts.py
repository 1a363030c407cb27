"""Encoding an input part by part, and parting its good rows from its bad ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problem
from singax.base.notices import unless_it_fails
from singax.data import Dataset
from singax.data.columns import listing_every_row
from singax.data.encodings.base import Encoding
from singax.data.encodings.substitutions import Substitutions, warn_of_substitutions
from singax.graph.node import producer
from singax.inference.inputs.chunked import ChunkedInput, RawChunk
from singax.inference.inputs.rejects import BadRow
from singax.inference.prediction import check_input
from singax.inference.saved_model import SavedModel
from singax.training.evaluation import Window

MAX_ROWS = 1 << 14
_MAX_VALUES = 1 << 23
_OUTPUT_WEIGHT = 8
"""An output value takes this many times the memory of an input, as it becomes text."""
_HINT = "--rejects FILE.csv (in Python, `rejects=`) sets bad rows aside and predicts the others"

SetAside = Callable[[RawChunk, Sequence[BadRow]], None]


class Part(NamedTuple):
    """The good rows of a chunk, encoded.

    Attributes:
        window: Where they lie among the good rows of the whole input.
        kept: Their indices in ``chunk``.
    """

    dataset: Dataset
    window: Window
    chunk: RawChunk
    kept: np.ndarray


def rows_per_part(model: SavedModel, source: ChunkedInput, layers: Sequence[str]) -> int:
    """How many rows to take at a time, if the outputs of ``layers`` are held for all of them.

    It is a multiple of the batch size, so that the batches are those of the whole input.
    """
    net = model.net
    if any(net.lengths.is_sequence("test", name) for name in layers):
        return source.rows  # The longest row of all decides their shape.
    signatures = (
        net.signatures["test"].get(producer(net.phases["test"].resolve(n))) for n in layers
    )
    outputs = sum(math.prod(y.shape[1:]) for each in signatures if each for y in each.outputs)
    inputs = sum(math.prod(e.shape) for e in source.encodings.values() if not e.field.padded)
    most = min(_MAX_VALUES // max(inputs + _OUTPUT_WEIGHT * outputs, 1), MAX_ROWS)
    batch = model.evaluator.batch_size_for(source.rows)
    return source.rows if source.rows <= most else max(most // batch, 1) * batch


def read_parts(
    model: SavedModel, source: ChunkedInput, size: int, set_aside: SetAside | None
) -> Iterator[Part]:
    """Yield an input's good rows, up to ``size`` at a time, and give ``set_aside`` the others.

    Raises:
        InputError: The input as a whole is at fault, or all its rows are. Without ``set_aside``,
            any row is; the rest is then only checked, until there are enough mistakes to show.
    """
    # A row that is set aside may be the one that shows how the others are written.
    encodings = source.settled(size) if set_aside or source.rows > size else source.encodings
    replaced = Substitutions()
    problems: list[Problem] = []
    done = 0
    for chunk in source.chunks(size):
        with listing_every_row() if set_aside else nullcontext():
            dataset, kept, found = _good_rows(model, chunk, encodings, again=bool(set_aside))
        bad = _bad_rows(chunk, found)
        if len(problems) <= MAX_PROBLEMS_SHOWN:
            problems += (problem for row in bad for problem in row.problems)
        if set_aside:
            set_aside(chunk, bad)
        elif len(problems) > MAX_PROBLEMS_SHOWN:
            break
        if dataset and (set_aside or not problems):
            total = source.rows if source.rows > size else len(dataset)
            yield Part(dataset, Window(done, total), chunk, kept)
            done += len(dataset)
            replaced.update(dataset.substitutions)
    if problems and not (set_aside and done):
        last = "every row is bad, so nothing was written" if set_aside else _HINT
        raise InputError.of(_with_hint(problems, last))
    warn_of_substitutions({"input": replaced})


def _good_rows(
    model: SavedModel, chunk: RawChunk, encodings: Mapping[str, Encoding], *, again: bool
) -> tuple[Dataset | None, np.ndarray, dict[int, list[Problem]]]:
    """Encode a chunk. Returns the result, its rows' indices, and the other rows' mistakes by index.

    Args:
        again: Try again without the bad rows. A check names all the rows that fail it, so the
            number of tries does not grow with theirs.
    """
    found: dict[int, list[Problem]] = defaultdict(list)
    kept = np.arange(len(chunk.rows) if chunk.rows else 0)
    while chunk.rows and len(kept) and (again or not found):
        try:
            with unless_it_fails():
                dataset = Dataset(chunk.rows.take(kept) if found else chunk.rows, encodings)
                dataset.verify()
                check_input(model, dataset)
            return dataset, kept, found
        except InputError as error:
            rows = [problem.row for problem in error.problems if problem.row is not None]
            if len(rows) < len(error.problems) or chunk.rows.consecutive:
                raise
            for row, problem in zip(kept[rows].tolist(), error.problems, strict=True):
                found[row].append(problem)
            kept = np.delete(kept, rows)
    return None, kept, found


def _bad_rows(chunk: RawChunk, found: Mapping[int, list[Problem]]) -> list[BadRow]:
    """A chunk's malformed rows and those with the mistakes ``found``, in the input's order."""
    bad = list(chunk.malformed)
    if found:
        indices = np.array(sorted(found))
        table = chunk.cells(indices)
        columns = [table.cells[name] for name in table.cells]
        for at, (row, place) in enumerate(zip(indices, chunk.places(indices), strict=True)):
            bad.append(BadRow(int(place), found[row], [column[at] for column in columns]))
    return sorted(bad, key=lambda row: row.place)


def _with_hint(problems: list[Problem], hint: str) -> list[Problem]:
    """Add a hint to the last of the problems that an error shows."""
    at = min(len(problems), MAX_PROBLEMS_SHOWN) - 1
    both = "\n  hint: ".join(filter(None, [problems[at].hint, hint]))
    return [*problems[:at], replace(problems[at], hint=both), *problems[at + 1 :]]
