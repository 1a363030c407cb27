"""Source positions, which let an error point at a line of the user's file."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Position:
    """A place in the user's input: a file name and, optionally, a line number.

    ``file`` may also describe another origin, such as ``--set updater.lr=0.1``. ``text`` is the
    line as it was read, so that an error can quote it after the file has changed.
    """

    file: str
    line: int | None = None
    text: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"
