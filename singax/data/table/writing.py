"""Writing columns to a CSV file that is safe to open in a spreadsheet."""

import csv
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from singax.base.files import replacing, writing
from singax.data.table.cells import as_text, is_text
from singax.data.table.spelling import parse_number


def write_csv(path: Path, table: Mapping[str, np.ndarray]) -> None:
    """Write columns, given by heading, to a UTF-8 CSV file. The file is replaced atomically."""
    headings = [_escape_formula(heading) for heading in table]
    columns = [
        [_escape_formula(c) for c in as_text(v)] if is_text(v) else v for v in table.values()
    ]
    # Without a BOM a spreadsheet misreads accents; with one, scripts misread the first heading.
    texts = [headings, *(column for column in columns if isinstance(column, list))]
    encoding = "utf-8" if all(cell.isascii() for text in texts for cell in text) else "utf-8-sig"
    with (
        writing(path),
        replacing(path) as scratch,
        scratch.open("w", encoding=encoding, newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(headings)
        writer.writerows(zip(*columns, strict=True))


def _escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would run as a formula (CSV injection)."""
    formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and parse_number(text, ".") is None
    return "'" + text if formula else text
