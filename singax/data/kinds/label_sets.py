"""The column kind ``labels``: any number of labels in one cell, as in ``red;large``."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.options import Count
from singax.data.columns import all_rows
from singax.data.encodings.base import natural_order
from singax.data.encodings.labels import Labels
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import KINDS, Kind
from singax.data.kinds.category import category_key, codes_with_zeros
from singax.data.table import Table, is_text, trim_cell

log = logging.getLogger("singax")

Separator = Annotated[str, pydantic.Field(min_length=1)]
SEPARATORS = (";", "|", ",")
MAX_LABELS = 10_000
_STRATUM = 10
"""The fewest rows that a label needs for a split to be stratified by it."""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED}|None)[\s,]*)*[\])}}]")
_PLAIN_LIST = re.compile(r"\[([^\[\]]*)\]")


def list_items(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy write it, or None for any other cell.

    >>> [list_items(cell) for cell in ('["a", 1]', "['a b' 'c']", "[a, b]", "[1 2]", "a")]
    [['a', '1'], ['a b', 'c'], ['a', 'b'], ['1', '2'], None]
    """
    if _QUOTED_LIST.fullmatch(cell) or (plain := _PLAIN_LIST.fullmatch(cell)):
        with suppress(ValueError):
            return [str(item) for item in json.loads(cell)]
        if _QUOTED_LIST.fullmatch(cell):
            return [re.sub(r"\\(['\"\\])", r"\1", item[1:-1]) for item in re.findall(_QUOTED, cell)]
        assert plain
        return [item.strip() for item in plain[1].split("," if "," in cell else None)]
    return None


def _items(cell: str, separator: str) -> list[str]:
    items = list_items(cell)
    return cell.split(None if separator == " " else separator) if items is None else items


def split_labels(cell: str, separator: str, apart: Container[str] = ()) -> dict[str, str]:
    """The labels in a cell by their `category_key`. Missing ones, such as ``NA``, are left out."""
    found = {category_key(item, apart=apart): trim_cell(item) for item in _items(cell, separator)}
    found.pop("", None)
    return found


def usual_separator(cells: Sequence[str] | np.ndarray) -> str | None:
    """The first of `SEPARATORS` that any cell holds, apart from lists."""
    text = "".join(cell for cell in cells if list_items(cell) is None)
    return next((mark for mark in SEPARATORS if mark in text), None)


def _distinct(name: str, values: Any) -> tuple[str, np.ndarray, np.ndarray]:
    """The heading, the different cells and the rows' codes of a table's column or of an array."""
    if not isinstance(values, Table):
        values = Table({name: np.asarray(values).reshape(len(values))}, len(values))
    (heading,) = values.cells
    return heading, *values.distinct(heading)


class LabelSets(Labels):
    """The encoding of cells that each list some of ``names``, as a 0 or 1 for each name."""

    kind: Literal["label_sets"] = "label_sets"  # type: ignore[assignment]
    separator: str
    column: str | None = None
    """The heading of the label column, if the labels came from a table."""

    @property
    def headings(self) -> tuple[str, ...]:
        return () if self.column is None else (self.column,)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        apart = codes_with_zeros(self.names)
        return {category_key(name, apart=apart): number for number, name in enumerate(self.names)}

    def _labels(self, cell: str) -> dict[str, str]:
        """A cell's labels. If some are unknown, another separator may give known ones.

        A space is not tried, since "red wine" is not "red".
        """
        found = split_labels(cell, self.separator, self._numbers)
        if found.keys() <= self._numbers.keys():
            return found
        others = (split_labels(cell, mark, self._numbers) for mark in SEPARATORS)
        return max([found, *others], key=lambda labels: len(labels.keys() & self._numbers.keys()))

    def encode(self, name: str, values: Any) -> np.ndarray:
        return self.encode_all(name, values, Substitutions())(np.arange(len(values)))

    def encode_all(
        self, name: str, values: Any, replaced: Substitutions
    ) -> Callable[[np.ndarray], np.ndarray]:
        if not isinstance(values, Table) and np.ndim(values) == 2 and not is_text(values):
            return super().encode(name, values).__getitem__
        heading, cells, codes = _distinct(name, values)
        # A bit for each label of each different cell, since there may be thousands of both.
        bits = np.zeros((len(cells), -(-len(self.names) // 8)), np.uint8)
        unseen = np.full(len(cells), "", object)
        for row, cell in enumerate(cells):
            for key, label in self._labels(cell).items():
                if (number := self._numbers.get(key)) is None:
                    unseen[row] = label
                else:
                    bits[row, number // 8] |= 128 >> number % 8
        replaced.add("new label", heading, (unseen != "")[codes], unseen[codes])
        return lambda rows: np.unpackbits(bits[codes[rows]], 1, len(self.names)).astype(np.float32)

    def cells(self, chosen: np.ndarray) -> np.ndarray:
        """Booleans ``[rows, labels]`` as cells that name the true labels."""
        names, mark = np.array(self.names, object), self.separator
        return np.array([mark.join(names[row]) for row in chosen], object)


def fit_label_sets(name: str, column: Any, separator: str | None, min_count: int = 1) -> LabelSets:
    """Find the labels in a table's one column, or in an array. Each has its most frequent spelling."""
    heading, cells, codes = _distinct(name, all_rows(column))
    separator = separator or usual_separator(cells) or SEPARATORS[0]
    apart = codes_with_zeros(item.strip() for cell in cells for item in _items(cell, separator))
    spellings, counts, most = Counter[tuple[str, str]](), Counter[str](), 0
    for cell, count in zip(cells, np.bincount(codes).tolist(), strict=True):
        labels = split_labels(cell, separator, apart)
        spellings.update(dict.fromkeys(labels.items(), count))
        counts.update(dict.fromkeys(labels, count))
        most = max(most, len(labels))
    names = dict(sorted(spellings, key=lambda pair: (spellings[pair], pair)))
    kept = natural_order(key for key, count in counts.items() if count >= min_count)
    if not 2 <= len(kept) <= MAX_LABELS:
        raise InputError(
            f'"{heading}" needs 2 to {MAX_LABELS:,} different labels, and has {len(kept):,}',
            hint="check its `separator` and `min_count`; one label alone is a `boolean`",
        )
    if most < 2:
        log.warning('no cell of "%s" has several labels with "%s" between them', heading, separator)
    if merged := len(spellings) - len(counts):
        note(f'"{heading}": spellings of labels taken for another: {merged:,}')
    return LabelSets(
        shape=(len(kept),),
        names=tuple(names[key] for key in kept),
        separator=separator,
        column=heading if isinstance(column, Table) else None,
    )


@KINDS.register("labels")
class LabelList(Kind):
    """A label column whose cells each name any number of labels, or are lists of them.

    Their order, letter case and the spaces around them make no difference. An empty cell has none.
    """

    separator: Separator | None = None
    """What stands between two labels. By default a semicolon, bar or comma, whichever is there."""
    min_count: Count = 1
    """Labels that fewer rows have are left out."""

    def fit_label(self, table: Table, name: str, whole: Table) -> LabelSets:
        # All rows count, so that the number of outputs does not depend on the split.
        return fit_label_sets(name, whole.select([name]), self.separator, self.min_count)

    def missing(self, table: Table, name: str) -> np.ndarray:
        cells, codes = table.distinct(name)
        return np.array([not split_labels(cell, self.separator or ";") for cell in cells])[codes]

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        """Each row's rarest label. As strata, whole cells could each have one row, which stays."""
        cells, codes = table.distinct(name)
        separator = self.separator or usual_separator(cells) or SEPARATORS[0]
        found, counts = [split_labels(cell, separator).keys() for cell in cells], Counter[str]()
        for labels, rows in zip(found, np.bincount(codes).tolist(), strict=True):
            counts.update(dict.fromkeys(labels, rows))
        usable = ((each for each in labels if counts[each] >= _STRATUM) for labels in found)
        rarest = [
            min(labels, key=lambda each: (counts[each], each), default="") for labels in usable
        ]
        return np.array(rarest, object)[codes]
