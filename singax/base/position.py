"""Where in a user's file something was written."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Position:
    """A file, or a stand-in such as ``--set updater.lr=0.1``, and optionally a line of it.

    ``text`` is that line as it was read, so that an error can quote it after the file has changed.
    """

    file: str
    line: int | None = None
    text: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"
