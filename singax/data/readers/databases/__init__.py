"""Reading LMDB and LevelDB, the key-value stores in which Caffe keeps its data."""

from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import reading
from singax.data.readers.databases.base import Database
from singax.data.readers.databases.leveldb import LevelDb
from singax.data.readers.databases.lmdb import LmdbFile
from singax.data.rows import file_position

__all__ = ["Database", "is_database", "open_database"]


def is_database(folder: Path) -> bool:
    """Whether a folder holds an LMDB or a LevelDB."""
    return (folder / "data.mdb").exists() or (folder / "CURRENT").exists()


def open_database(path: Path) -> Database:
    """Open the LMDB or LevelDB in a folder, or an LMDB's data file."""
    with reading(path):
        path.stat()
        if not path.is_dir():
            return LmdbFile(path)
        if not is_database(path):
            message = "this folder holds neither an LMDB (data.mdb) nor a LevelDB (CURRENT)"
            raise InputError(message, file_position(path))
    return LmdbFile(path / "data.mdb") if (path / "data.mdb").exists() else LevelDb(path)
