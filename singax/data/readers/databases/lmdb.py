"""A reader of LMDB, through the ``lmdb`` package."""

import itertools
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, import_extra
from singax.data.readers.databases.base import Database, Record
from singax.data.rows import file_position

# Pages of the map count as the process's memory until it is closed, so it is closed often.
_ROWS_PER_MAP = 64
# LMDB forbids opening one database twice in a process.
_ONE_MAP = threading.Lock()
_CHECK_SCRIPT = """
import sys, lmdb
options = {"subdir": False, "readonly": True, "lock": False}
with lmdb.open(sys.argv[1], **options) as database, database.begin(buffers=True) as transaction:
    last, count = b"", 0
    for key, value in transaction.cursor():
        key, count = bytes(key), count + 1
        if key <= last or bytes(transaction.get(key)[-1:]) != bytes(value[-1:]):
            sys.exit(1)
        last = key
    sys.exit(count != database.stat()["entries"])
"""


class LmdbFile(Database):
    """The data file of an LMDB, opened read-only and without a lock."""

    def files(self) -> list[Path]:
        return [self.path]

    def records(self) -> Iterator[Record]:
        self._check_in_subprocess()
        key = b""
        while True:
            with self._transaction() as database:
                cursor = database.cursor()
                # The least key after the last one that was seen.
                found = cursor.set_range(key + b"\0")
                pairs = list(itertools.islice(cursor, _ROWS_PER_MAP)) if found else []
            if not pairs:
                return
            yield from (Record(key, key, value) for key, value in pairs)
            key = pairs[-1][0]

    def values(self, addresses: Sequence[bytes]) -> Iterator[bytes]:
        for first in range(0, len(addresses), _ROWS_PER_MAP):
            with self._transaction() as database:
                some = [database.get(key, b"") for key in addresses[first : first + _ROWS_PER_MAP]]
            yield from some

    def _check_in_subprocess(self) -> None:
        """Read the database through in a subprocess first: a damaged page crashes its reader."""
        with self._transaction():
            command = [sys.executable, "-P", "-c", _CHECK_SCRIPT, str(self.path.absolute())]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            raise InputError("the pages of this LMDB are damaged", file_position(self.path))

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        lmdb = import_extra("lmdb", "lmdb", "reading LMDB")
        options = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
        try:
            with _ONE_MAP, lmdb.open(str(self.path), **options) as environment:
                # Touching a page past the end of the file would kill the process.
                pages = environment.info()["last_pgno"] + 1
                if self.path.stat().st_size < pages * environment.stat()["psize"]:
                    raise InputError("the database is cut off", file_position(self.path))
                with environment.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            message = "this is not an LMDB database, or it is damaged"
            raise InputError(message, file_position(self.path), detail=str(error)) from None
