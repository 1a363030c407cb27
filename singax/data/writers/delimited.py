"""Writing CSV for spreadsheets and scripts: the text of Python's `csv` module, made by pyarrow."""

import codecs
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from singax.base.files import replacing, writing
from singax.data.table import Decimal, as_text, is_text, parse_number
from singax.data.writers import Write

FORMULA = r"[=+\-@\t\r]"
"""The first character of text that a spreadsheet would run as a formula."""
_CELLS_AT_ONCE = 1 << 20


def write_csv(path: Path, table: Mapping[str, np.ndarray]) -> None:
    """Write columns, given by heading, to a UTF-8 CSV file. The file is replaced atomically."""
    with csv_writer(path) as write:
        write(table)


@contextmanager
def csv_writer(path: Path, decimal: Decimal = ".") -> Iterator[Write]:
    """Write a UTF-8 CSV file, with a byte order mark if any of it is not ASCII.

    Without the mark a spreadsheet misreads accents; with it, scripts misread the first heading.

    Args:
        decimal: The decimal mark of numbers that are given as text. With a comma, semicolons part
            the cells.
    """
    with writing(path), replacing(path) as scratch, scratch.open("w+b") as file:
        is_ascii = True

        def write(columns: Mapping[str, np.ndarray]) -> None:
            nonlocal is_ascii
            for text in _pieces(columns, decimal, header=not file.tell()):
                with writing(path):
                    if is_ascii and not (is_ascii := text.isascii()):
                        _prepend(file, codecs.BOM_UTF8, scratch.parent)
                    file.write(text)

        yield write


def _prepend(file: BinaryIO, start: bytes, folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy)
        file.seek(0)
        copy.seek(0)
        file.write(start)
        shutil.copyfileobj(copy, file)


def _pieces(
    columns: Mapping[str, np.ndarray], decimal: Decimal, *, header: bool
) -> Iterator[bytes]:
    if header:
        yield _lines([np.array([heading], object) for heading in columns], decimal)
    (rows,), step = set(map(len, columns.values())), max(_CELLS_AT_ONCE // len(columns), 1)
    for first in range(0, rows, step):
        yield _lines([column[first : first + step] for column in columns.values()], decimal)


def _lines(columns: list[np.ndarray], decimal: Decimal) -> bytes:
    """The text of some rows. Neighbouring columns of one type are converted as one array."""
    import pyarrow.compute as pc

    delimiter, parts = ";" if decimal == "," else ",", []
    for _, group in itertools.groupby(columns, lambda column: column.dtype):
        block = np.stack(list(group), axis=1)
        if is_text(block):
            cells = _quoted(_without_formulas(block.ravel(), decimal), delimiter, len(columns))
        else:
            cells = _numbers(block.ravel())
        parts.append(_joined(cells, block.shape[1], delimiter))
    lines = pc.binary_join_element_wise(*parts, delimiter)
    return bytes(_joined(lines, len(lines), "\r\n")[0].as_buffer()) + b"\r\n"


def _joined(cells: Any, count: int, separator: str) -> Any:
    """Join each ``count`` neighbours of an Arrow array of strings into one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    starts = np.arange(0, len(cells) + 1, count, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(starts, cells), separator)


def arrow_strings(values: np.ndarray) -> Any:
    """Values as Arrow strings. What is no Unicode, as a file's name may be, is spelled ``\\udce9``."""
    import pyarrow as pa

    try:
        return pa.array(as_text(values), pa.string())
    except UnicodeEncodeError:
        return pa.array([t.encode(errors="backslashreplace") for t in as_text(values)], pa.string())


def _without_formulas(values: np.ndarray, decimal: Decimal) -> Any:
    """Prefix a quote to text that a spreadsheet would run as a formula (CSV injection)."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = arrow_strings(values)
    risky = pc.match_substring_regex(cells, f"^{FORMULA}")
    safe = [
        f"'{cell}" if parse_number(cell, decimal) is None else cell
        for cell in cells.filter(risky).to_pylist()
    ]
    return pc.replace_with_mask(cells, risky, pa.array(safe, pa.string()))


def _quoted(cells: Any, delimiter: str, width: int) -> Any:
    """Quote the cells that need it. An empty one does, if it would be an empty line."""
    import pyarrow.compute as pc

    needs = pc.match_substring_regex(cells, f'["{delimiter}\r\n]' + ("|^$" if width == 1 else ""))
    doubled = pc.replace_substring(cells.filter(needs), '"', '""')
    return pc.replace_with_mask(cells, needs, pc.binary_join_element_wise('"', doubled, '"', ""))


def _numbers(values: np.ndarray) -> Any:
    """Numbers as `str` writes them. pyarrow finds the same shortest digits several times faster."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if values.dtype.kind in "iu":
        return pa.array(values).cast(pa.string())
    if values.dtype not in (np.float32, np.float64):
        return pa.array(list(map(str, values)), pa.string())
    text, size = pa.array(values).cast(pa.string()), np.abs(values)
    # The two differ in 3.0 and in 1e-07, and in the sizes that they give an exponent.
    whole = (size == np.rint(size)) & (size < 1e6)
    short_exponent = (size > 1.001e-9) & (size < 0.999e-6)
    alike = ((size > 1.001e-4) & (size < 1e6)) | (size < 0.999e-9)
    others = ~(whole | short_exponent | alike)
    pieces = [
        text,
        pc.binary_join_element_wise(text.filter(whole), ".0", ""),
        pc.binary_replace_slice(text.filter(short_exponent), -1, -1, "0"),
        pa.array(list(map(str, values[others])), pa.string()),
    ]
    respelled = np.concatenate([np.flatnonzero(mask) for mask in (whole, short_exponent, others)])
    order = np.arange(len(values))
    order[respelled] = len(values) + np.arange(len(respelled))
    return pa.concat_arrays(pieces).take(order)
