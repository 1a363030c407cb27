"""A reader of LevelDB that parses its files directly.

LevelDB's own library cannot open a database without locking and rewriting it. A shared or read-only
dataset does not allow that, and several processes of one run could not read it together.
"""

import heapq
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from singax.base.errors import InputError, import_extra
from singax.base.files import reading
from singax.data.readers.databases.base import Database, Record
from singax.data.readers.wire import varint, varints
from singax.data.rows import file_position

_LOG_BLOCK = 32768
_FOOTER = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_ADDRESS = struct.Struct("<QQI")
"""A table's number, and a block's offset and size; all 0 for what is still in the log."""
# A manifest's edits by tag, each with its fields: n is a number, and b a string of bytes.
_EDITS = {
    1: ("order", "b"),
    2: ("log", "n"),
    3: ("next file", "n"),
    4: ("last sequence", "n"),
    5: ("compacted", "nb"),
    6: ("table gone", "nn"),
    7: ("new table", "nnnbb"),
    9: ("earlier log", "n"),
}


class _Version(NamedTuple):
    """One write to a LevelDB key. Versions sort by key, newest first; a deletion has no value."""

    key: bytes
    age: int
    block: bytes
    value: bytes | None


class LevelDb(Database):
    """A LevelDB folder, read by merging its live tables with its write-ahead logs."""

    def files(self) -> list[Path]:
        runs, logs = self._layout
        return [*(self._table(number) for run in runs for number in run), *logs]

    def records(self) -> Iterator[Record]:
        runs = (itertools.chain.from_iterable(map(self._versions, run)) for run in self._layout[0])
        merged = heapq.merge(self._logged, *runs, key=lambda version: version[:2])
        for key, versions in itertools.groupby(merged, lambda version: version.key):
            if (newest := next(versions)).value is not None:
                yield Record(key, newest.block + key, newest.value)

    def values(self, addresses: Sequence[bytes]) -> Iterator[bytes]:
        for block, group in itertools.groupby(addresses, lambda address: address[: _ADDRESS.size]):
            found = _newest(self._block_versions(block)) if any(block) else self._newest_logged
            yield from (found.get(self.key(address)) or b"" for address in group)

    def key(self, address: bytes) -> bytes:
        return address[_ADDRESS.size :]

    @cached_property
    def _layout(self) -> tuple[list[list[int]], list[Path]]:
        """Read the manifest: the live tables, in sorted runs, and the logs not yet compacted."""
        with _decoding(self.path / "CURRENT"):
            manifest = self.path / Path((self.path / "CURRENT").read_text("ascii").strip()).name
        tables: dict[tuple[int, int], tuple[bytes, int]] = {}
        numbers = {"log": 0, "earlier log": 0}
        with _decoding(manifest):
            for edit, values in _edits(manifest.read_bytes()):
                match edit, values:
                    case "new table", [int(level), int(number), _, bytes(least), _]:
                        tables[level, number] = least[:-8], -int.from_bytes(least[-8:], "little")
                    case "table gone", [int(level), int(number)]:
                        tables.pop((level, number), None)
                    case _, [int(number)]:
                        numbers[edit] = number
                    case "order", [bytes(order)] if order != b"leveldb.BytewiseComparator":
                        raise ValueError("its keys have an order of their own")
            if "last sequence" not in numbers:
                raise ValueError("it describes no state of the database")
        runs: dict[tuple[int, int], list[int]] = {}
        for level, number in sorted(tables, key=tables.__getitem__):
            runs.setdefault((level, 0 if level else number), []).append(number)  # level 0 overlaps
        logs = {int(log.stem): log for log in self.path.glob("*.log") if log.stem.isdecimal()}
        live = (n for n in sorted(logs) if n >= numbers["log"] or n == numbers["earlier log"])
        return list(runs.values()), [logs[number] for number in live]

    @cached_property
    def _logged(self) -> list[_Version]:
        found: list[_Version] = []
        for log in self._layout[1]:
            with _decoding(log):
                for batch in _log_records(log.read_bytes()):
                    found += _batch_versions(batch)
        return sorted(found, key=lambda version: version[:2])

    @cached_property
    def _newest_logged(self) -> dict[bytes, bytes | None]:
        return _newest(self._logged)

    def _table(self, number: int) -> Path:
        older = self.path / f"{number:06}.sst"
        return older if older.exists() else older.with_suffix(".ldb")

    def _versions(self, number: int) -> Iterator[_Version]:
        table = self._table(number)
        with _decoding(table):
            with table.open("rb") as file:
                file.seek(max(table.stat().st_size - _FOOTER, 0))
                footer = file.read()
            if not footer.endswith(_MAGIC):
                raise ValueError("it does not end as a table does")
            _, _, offset, size = itertools.islice(varints(footer), 4)
            index = _entries(_read_block(table, offset, size))
            blocks = [_ADDRESS.pack(number, *varints(handle)) for _, handle in index]
        for block in blocks:
            yield from self._block_versions(block)

    def _block_versions(self, block: bytes) -> list[_Version]:
        number, offset, size = _ADDRESS.unpack(block)
        table, found = self._table(number), []
        with _decoding(table):
            for key, value in _entries(_read_block(table, offset, size)):
                sequence, is_put = divmod(int.from_bytes(key[-8:], "little"), 256)
                found.append(_Version(key[:-8], -sequence, block, value if is_put else None))
        return found


def _newest(versions: Sequence[_Version]) -> dict[bytes, bytes | None]:
    return {version.key: version.value for version in reversed(versions)}


@contextmanager
def _decoding(file: Path) -> Iterator[None]:
    """Report any parsing error inside as an `InputError` about this LevelDB file."""
    try:
        with reading(file):
            yield
    except InputError:
        raise
    except (ValueError, IndexError, struct.error) as error:
        message = "this file of the LevelDB is cut off or damaged"
        raise InputError(message, file_position(file), detail=str(error)) from None


def _verify_checksum(data: bytes, stored: int) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != stored:
        raise ValueError("a checksum does not match")


def _length_prefixed(data: bytes, at: int) -> tuple[bytes, int]:
    """Read a varint length at ``at``, then that many bytes. Returns them and the next offset."""
    size, at = varint(data, at)
    if at + size > len(data):
        raise ValueError("a value runs past the end")
    return data[at : at + size], at + size


def _log_records(log: bytes) -> Iterator[bytes]:
    """Yield the records of a LevelDB log file, joining their fragments.

    A record is one fragment (kind 1), or a first (2), any in between (3) and a last (4).
    """
    pieces: list[bytes] = []
    for start in range(0, len(log), _LOG_BLOCK):
        block, at = log[start : start + _LOG_BLOCK], 0
        while any(block[at : at + 7]):  # zeros fill what is left of a block
            crc, size, kind = struct.unpack_from("<IHB", block, at)
            _verify_checksum(block[at + 6 : at + 7 + size], crc)
            pieces.append(block[at + 7 : at + 7 + size])
            at += 7 + size
            if kind in (1, 4):
                yield b"".join(pieces)
                pieces = []
    if pieces:
        raise ValueError("its last record is unfinished")


def _edits(manifest: bytes) -> Iterator[tuple[str, list[int | bytes]]]:
    """Yield each edit of a LevelDB manifest, as its name in `_EDITS` and its fields."""
    for record in _log_records(manifest):
        at = 0
        while at < len(record):
            tag, at = varint(record, at)
            if tag not in _EDITS:
                raise ValueError("it holds an edit that LevelDB does not write")
            (edit, kinds), values = _EDITS[tag], list[int | bytes]()
            for kind in kinds:
                value, at = varint(record, at) if kind == "n" else _length_prefixed(record, at)
                values.append(value)
            yield edit, values


def _batch_versions(batch: bytes) -> Iterator[_Version]:
    """Yield the puts and deletions of one write batch of a log."""
    (first, count), at = struct.unpack_from("<QI", batch), 12
    for sequence in range(first, first + count):
        is_put = batch[at]
        key, at = _length_prefixed(batch, at + 1)
        value, at = _length_prefixed(batch, at) if is_put else (None, at)
        yield _Version(key, -sequence, bytes(_ADDRESS.size), value)


def _read_block(table: Path, offset: int, size: int) -> bytes:
    """Read, verify and decompress one block of a LevelDB table.

    In the file, it is followed by its compression type and by a checksum of both.
    """
    if offset + size + 5 > table.stat().st_size:
        raise ValueError("a block runs past the end")
    with table.open("rb") as file:
        file.seek(offset)
        stored, crc = file.read(size + 1), file.read(4)
    _verify_checksum(stored, int.from_bytes(crc, "little"))
    if stored[-1] == 0:
        return stored[:-1]
    cramjam = import_extra("cramjam", "leveldb", "reading a compressed LevelDB")
    if stored[-1] != 1 or varint(stored, 0)[0] > 32 * size:  # Snappy shrinks by 22 at the most
        raise ValueError("a block is not compressed with Snappy")
    try:
        return bytes(cramjam.snappy.decompress_raw(stored[:-1]))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a table block, whose keys are prefix-compressed."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, at = b"", 0
    while at < end:
        shared, at = varint(block, at)
        own, at = varint(block, at)
        size, at = varint(block, at)
        key, at = key[:shared] + block[at : at + own], at + own + size
        yield key, block[at - size : at]
