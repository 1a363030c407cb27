"""What a translator of another system's files is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from singax.base.errors import InputError, Problem
from singax.base.position import Position
from singax.job.document import Table

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ImportRequest:
    """How to read a foreign file: what the user says beside it, and the notes made on the way."""

    file: Path
    root: Path | None = None
    """Where the file's relative paths start; by default the working folder."""
    data: Path | None = None
    """A job fragment whose data replaces the file's data layers."""
    input_shape: Shape | None = None
    """One row of the first input, channel-first."""
    until: str | None = None
    """The last blob that is wanted; the layers that it does not need are left out."""
    layers: Mapping[str, str] = field(default_factory=dict)
    """From a foreign layer's name, type or Python class to one of our types, or to the YAML of an
    entry such as ``{type: leaky_relu, slope: 0.1}``."""
    cluster: Path | None = None
    """The cluster half of SINGA's early pair of files."""
    stages: tuple[str, ...] = ()
    level: int | None = None
    training: bool = False
    """Whether the data must be there. Otherwise zeros of its shapes may stand in for it."""
    data_overrides: tuple[str | tuple[str, Any], ...] = ()
    mapped: set[str] = field(default_factory=set, compare=False)
    """The keys of ``layers`` that some layer has answered to."""
    notes: list[Problem] = field(default_factory=list, compare=False)
    """What the user should know, though it is no mistake."""

    @property
    def folder(self) -> Path:
        """Where the file's relative paths start."""
        return (self.root or Path.cwd()).absolute()

    def path(self, written: str) -> Path:
        """A path of the file, resolved as the original did.

        What is not there, but lies under its own name beside the file, is taken from there.
        """
        if "\0" in written:
            raise InputError(f"{written!r} is not the path of a file")
        path = self.folder / written
        beside = self.file.absolute().parent / path.name
        if not _exists(path) and _exists(beside):
            self.note(f"{written} does not exist; using {path.name} beside {self.file.name}")
            return beside
        return path

    def note(self, message: str, position: Position | None = None) -> None:
        if (note := Problem(message, position)) not in self.notes:
            self.notes.append(note)


@dataclass(frozen=True)
class ImportedData:
    """A file's data layers, as a job's ``data`` section."""

    section: Table | None
    """None if the file only declares its inputs. The fields have the names that the net reads."""
    shapes: Mapping[str, Shape | None]
    """One row of each field, channel-first, where the file tells. Data comes before labels."""
    paths: Mapping[Path, Position] = field(default_factory=dict)
    """The files and folders that the section needs, and where each is named."""
    pixels: Literal["bgr", "rgb"] | None = "rgb"
    """The order of the channels, if the first field is pixels from 0 to 255 where it is images."""


def table(position: Position | None, /, **values: Any) -> Table:
    """A part of a job whose keys all come from one place. Keys that are None are left out."""
    result = Table(position)
    result.update((key, value) for key, value in values.items() if value is not None)
    return result


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False
