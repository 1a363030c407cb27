"""`ImportRequest`: the file to import, the user's options for it, and the notes made on the way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from singax.base.errors import InputError, Problem
from singax.base.position import Position
from singax.importers.layer_map import LayerMap

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ImportRequest:
    """The file that an importer is to translate, and the user's options for it.

    Attributes:
        root: Where the file's relative paths start; by default the working folder.
        data: A job fragment whose data replaces the file's data layers.
        input_shape: The shape of one example of the first input, channel-first.
        until: The last output that is wanted; the layers that it does not need are left out.
        layer_map: The ``--map-layer`` options.
        cluster: The cluster file of an early SINGA job, which came as two files.
        stages: The stages that select a Caffe net's layers.
        level: The level that selects a Caffe net's layers.
        training: Whether the data must exist. Otherwise zeros of its shapes may stand in for it.
        data_overrides: The ``--set data...`` overrides, which apply before the data is opened.
        notes: What the user should know although it is no error. `note` adds to it.
    """

    file: Path
    root: Path | None = None
    data: Path | None = None
    input_shape: Shape | None = None
    until: str | None = None
    layer_map: LayerMap = field(default_factory=LayerMap, compare=False)
    cluster: Path | None = None
    stages: tuple[str, ...] = ()
    level: int | None = None
    training: bool = False
    data_overrides: Sequence[str | tuple[str, Any]] = ()
    notes: list[Problem] = field(default_factory=list, compare=False)

    @classmethod
    def from_options(cls, file: Path, options: Mapping[str, Any], **fields: Any) -> Self:
        """Make a request from the keyword options of `singax.load_job`, and any other ``fields``."""
        paths = {key: Path(options[key]) for key in ("data", "root", "cluster") if key in options}
        if "root" in paths and not os.path.isdir(paths["root"]):  # noqa: PTH112 (it never raises)
            raise InputError(f"--root {paths['root']}: there is no such folder")
        stages = options.get("stages", ())
        return cls(
            file,
            root=paths.get("root"),
            data=paths.get("data"),
            cluster=paths.get("cluster"),
            input_shape=tuple(options["input_shape"]) if "input_shape" in options else None,
            until=options.get("until"),
            layer_map=LayerMap(options.get("layers")),
            stages=(stages,) if isinstance(stages, str) else tuple(stages),
            level=options.get("level"),
            **fields,
        )

    @property
    def folder(self) -> Path:
        """The absolute folder from which the imported file's relative paths start."""
        return (self.root or Path.cwd()).absolute()

    def path(self, written: str) -> Path:
        """Resolve a path that the imported file names, as the original framework would.

        If nothing is there but a file of that name lies beside the imported file, that one is used.
        """
        if "\0" in written:
            raise InputError(f"{written!r} is not the path of a file")
        path = self.folder / written
        beside = self.file.absolute().parent / path.name
        if not os.path.exists(path) and os.path.exists(beside):  # noqa: PTH110 (it never raises)
            self.note(f"{written} does not exist; using {path.name} beside {self.file.name}")
            return beside
        return path

    def note(self, message: str, position: Position | None = None) -> None:
        """Add a note for the user, unless the same one was made already."""
        if (note := Problem(message, position)) not in self.notes:
            self.notes.append(note)
