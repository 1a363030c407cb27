"""What the key-value stores have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    """``address`` is all that the database needs to find the value again."""

    key: bytes
    address: bytes
    value: bytes


@dataclass(frozen=True)
class Database(ABC):
    """A store that is only read: nothing in its folder is locked or changed."""

    path: Path

    @abstractmethod
    def files(self) -> list[Path]:
        """The files that hold it."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Every record, in the order of the keys."""

    @abstractmethod
    def values(self, addresses: Sequence[bytes]) -> Iterator[bytes]: ...

    def key(self, address: bytes) -> bytes:
        return address
