"""Recognising file formats that singax does not read as tables, to refuse them by name."""

import re
from pathlib import Path

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import reading
from singax.base.text_files import unzipped
from singax.data.rows import file_position

_CONVERT = "save it as CSV or Parquet"
_XLSX_HINT = "for a workbook, end its name in .xlsx, and give it `type: xlsx`; otherwise unpack it"
_BINARY = {
    rb"PK\x03\x04": ("a zip archive, such as an Excel workbook", _XLSX_HINT),
    rb"\xd0\xcf\x11\xe0": ("an Excel workbook", _CONVERT),
    rb"\x1f\x8b": ("compressed with gzip", "unpack it"),
    rb"(?s).{257}ustar[\0 ]": ("a tar archive", "unpack it"),
    rb"BZh\d1AY&SY": ("compressed with bzip2", "unpack it"),
    rb"\xfd7zXZ\0": ("compressed with xz", "unpack it"),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "unpack it"),
    rb"PAR1\x15": ("a Parquet file", "end its name in .parquet, and give it `type: parquet`"),
    rb"ARROW1\0": ("an Arrow or Feather file", _CONVERT),
    rb"SQLite format 3\0": ("a SQLite database", _CONVERT),
    rb"\x80[\x04\x05]\x95": ("a pickle, which is never read", _CONVERT),
    rb"%PDF-": ("a PDF document", _CONVERT),
}
_JSON_HINT = "for JSON Lines, end its name in .jsonl, and give it `type: jsonl`"
_TEXT = {
    # An object with its first key, an array that opens others, or a line that is one array.
    rb'[\[\s]*\{\s*"[^"\n]*"\s*:|\[\s*[\[\n]|\[[^\]\n]*,[^\]\n]*\]\s*(\n|$)': (
        "JSON or JSON Lines",
        _JSON_HINT,
    ),
    rb"<\?xml": ("XML", _CONVERT),
}


def refuse_other_formats(path: Path) -> None:
    """Raise an `InputError` that names the format, if a file starts like one that is not CSV."""
    start = refuse_binary_formats(path, "CSV", unzip=True)
    # The signs of these formats are ASCII, to which Unicode adds only a mark and zeros.
    plain = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    _refuse(path, "CSV", plain, _TEXT)


def refuse_binary_formats(path: Path, wanted: str, *, unzip: bool = False) -> bytes:
    """Refuse a binary format by name, where a ``wanted`` file should be. Returns its first bytes.

    Args:
        unzip: Judge a gzipped file by its content, for a reader that takes those.
    """
    with reading(path):
        if not path.is_file():  # What is read from a pipe cannot be read again.
            return b""
        with unzipped(path) if unzip else path.open("rb") as file:
            start = file.read(1 << 16)
    check_not_placeholder(start, path)
    _refuse(path, wanted, start, _BINARY)
    return start


def _refuse(path: Path, wanted: str, start: bytes, signs: dict[bytes, tuple[str, str]]) -> None:
    for sign, (kind, hint) in signs.items():
        if re.match(sign, start):
            message = f"this is not a {wanted} file: it is {kind}"
            raise InputError(message, file_position(path), hint=hint)
