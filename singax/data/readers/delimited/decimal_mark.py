"""Detecting a table's decimal mark: the one with which more cells parse as numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.data.table import Decimal

_DECISIVE_LEAD = 1000
_CELLS_AT_ONCE = 1 << 15


@dataclass
class DecimalVotes:
    """A count of the cells that only one mark makes a number, which ends at a clear lead."""

    points_may_group: bool = False
    """Whether ``1.234`` is in doubt too, as in a file with semicolons, and not only ``1,234``."""
    _comma_lead: int = 0
    _doubtful: tuple[str, Position] | None = None

    def add(
        self, columns: Sequence[Any], lines: np.ndarray, position: Callable[[int], Position]
    ) -> None:
        """Count further rows, given as Arrow arrays of trimmed strings, with their lines."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from singax.data.table import strings

        if abs(self._comma_lead) > _DECISIVE_LEAD:
            return
        if not (columns := [column for column in columns if strings.has_any(column, b".,")]):
            return
        step = max(_CELLS_AT_ONCE // len(columns), 1)
        for first in range(0, len(columns[0]), step):
            cells = pa.concat_arrays([column.slice(first, step) for column in columns])
            point, comma = strings.are_numbers(cells, "."), strings.are_numbers(cells, ",")
            votes = (comma.astype(np.int64) - point).reshape(len(columns), -1).sum(0)
            leads = self._comma_lead + np.cumsum(votes)
            decisive = leads[np.abs(leads) > _DECISIVE_LEAD]
            self._comma_lead = int(decisive[0] if len(decisive) else leads[-1])
            if len(decisive):
                return
            if not self._doubtful:
                marked = pc.match_substring_regex(cells, "[.,]" if self.points_may_group else ",")
                both = (point & comma & strings.to_numpy(marked)).reshape(len(columns), -1)
                for row, column in np.argwhere(both.T)[:1].tolist():
                    cell = columns[column][first + row].as_py()
                    self._doubtful = cell, position(int(lines[first + row]))

    def mark(self, usual: Decimal | None = None) -> Decimal:
        """The mark that leads.

        Raises:
            InputError: It is a tie, with no ``usual`` mark to settle a cell such as ``1,234``.
        """
        if usual and not self._comma_lead:
            return usual
        if self._doubtful and not self._comma_lead:
            cell, position = self._doubtful
            raise InputError(
                f'"{cell}" is ambiguous: its mark may set off decimals or thousands',
                position,
                hint='say which mark is the decimal one, with `decimal: ","` or `decimal: "."`',
            )
        return "," if self._comma_lead > 0 else "."
