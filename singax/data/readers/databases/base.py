"""The interface that the LMDB and LevelDB readers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    """One entry of a database. `Database.values` finds its value again from ``address``."""

    key: bytes
    address: bytes
    value: bytes


@dataclass(frozen=True)
class Database(ABC):
    """A read-only key-value store. Nothing in its folder is locked or changed."""

    path: Path

    @abstractmethod
    def files(self) -> list[Path]:
        """List the files that hold the database's records."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Yield every record, in key order."""

    @abstractmethod
    def values(self, addresses: Sequence[bytes]) -> Iterator[bytes]:
        """Yield the values of the records at ``addresses``."""

    def key(self, address: bytes) -> bytes:
        """The key of the record at ``address``."""
        return address
