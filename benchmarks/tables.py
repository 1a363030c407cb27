"""Tables of benchmark results, and their rendering as Markdown."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Spread:
    """A measurement's median, minimum and maximum over the rounds.

    In a row of `geometric_means`, they are the mean, minimum and maximum over the nets.
    """

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_ratios(cls, above: Sequence[float], below: Sequence[float]) -> Self:
        """The spread of the round-by-round ratios ``above / below``."""
        return cls.of([a / b for a, b in zip(above, below, strict=True)])


Cell = Spread | float | str
Row = dict[str, Cell]
Times = Mapping[str, Sequence[float]]
"""Each contender's seconds per step, with one value for each round."""


@dataclass(frozen=True)
class Table:
    """A table of results. Each row maps headings to cells, and omits a skipped framework's."""

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        widest_first = sorted(self.rows, key=len, reverse=True)
        headings = list(dict.fromkeys(heading for row in widest_first for heading in row))
        cells = [[_show(row.get(heading, "")) for heading in headings] for row in self.rows]
        lines = [f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *cells]]
        table = ["\n".join(lines)] if self.rows else []
        return "\n\n".join([f"### {self.title}", *table, *self.notes]) + "\n"


def compared(times: Times) -> Row:
    """A table row of the median step times, and of each contender's ratio to the first."""
    first, *others = times
    others.sort(key=lambda name: not name.startswith("PyTorch"))
    medians = {f"{name} ms": 1e3 * statistics.median(times[name]) for name in [first, *others]}
    ratios = {f"{name} / {first}": Spread.of_ratios(times[name], times[first]) for name in others}
    return {**medians, **ratios}


def geometric_means(label: str, rows: Sequence[Row]) -> Row:
    """A summary row with the geometric mean and range of each ratio column that every row has."""
    means: Row = {"net": label}
    for heading in rows[0]:
        medians = [cell.median for row in rows if isinstance(cell := row.get(heading), Spread)]
        if len(medians) == len(rows):
            means[heading] = Spread(statistics.geometric_mean(medians), min(medians), max(medians))
    return means


def one_line(row: Row) -> str:
    return "; ".join(f"{heading}: {_show(cell)}" for heading, cell in row.items())


def _show(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return f"**{cell.median:.2f}** ({cell.low:.2f} to {cell.high:.2f})"
    if isinstance(cell, float):
        decimals = max(2 - math.floor(math.log10(cell or 1)), 0)
        return f"{cell:,.{decimals}f}"
    return str(cell)
