"""What `singax init` finds out about some data, before it chooses a net."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from singax.data.dataset import Dataset
    from singax.data.schema import Schema

Task = Literal[
    "classification",
    "multi_label",
    "segmentation",
    "regression",
    "language_model",
    "reconstruction",
]
DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True)
class Choices:
    """What the user has settled about the data, so that it need not be guessed."""

    labels: Sequence[str] = ()
    """The columns, or the one array, to predict."""
    task: Task | None = None
    encoding: str | None = None
    """The encoding of a text file, which the job then states."""
    sheet: str | None = None
    drop: Sequence[str] = ()
    """Columns of a table to leave out."""
    date_order: DateOrder | None = None
    """The order of dates such as 01/02/2024, in columns whose rows do not settle it."""

    @property
    def flags(self) -> list[str]:
        """The flags of `singax init` that were given."""
        given = {name: bool(value) or value == "" for name, value in vars(self).items()}
        return ["--" + n.removesuffix("s").replace("_", "-") for n in given if given[n]]


@dataclass(frozen=True)
class ColumnGuess:
    """What one column of a table is taken for, and why."""

    name: str
    role: Literal["input", "label", "id", "drop"]
    reason: str
    kind: str | None = None
    """Its kind under ``columns``, if it is an input or a label."""
    options: Mapping[str, Any] = field(default_factory=dict)
    plain: bool = False
    """Whether the guess is too obvious to need a line of its own among many."""

    @property
    def entry(self) -> Any:
        """The column's value under ``columns``."""
        return {"type": self.kind, **self.options} if self.options else self.kind


@dataclass(frozen=True)
class InferredConfig:
    """What `infer_config` found out about some data: how to read it, and what to predict."""

    data: dict[str, Any]
    """The job's ``data`` section, with only the keys that matter. Paths are absolute `Path`s."""
    task: Task
    input_shape: tuple[int, ...]
    outputs: int
    """The number of classes, tokens or values to predict."""
    rows: int
    """The number of training rows."""
    guesses: tuple[str, ...]
    """A sentence for each thing that the user should check."""
    schema: "Schema"
    """The fields that the net will get."""
    train: "Dataset"
    """The training rows themselves."""
    ignore: int | None = None
    """The label that the loss and the metrics should leave out."""
    columns: tuple[ColumnGuess, ...] = ()
    """A table's columns, with the labels first."""
    warnings: tuple[str, ...] = ()
    """The leaks that a table seems to have."""
    split_by_time: Mapping[str, Any] = field(default_factory=dict)
    """The ``validation`` and ``test`` keys to offer, if a table has dates."""


def quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def some_quoted(names: list[str], most: int) -> str:
    """The first ``most`` names in quotes, and a count of the rest."""
    return quoted(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def printable(text: str) -> str:
    """Replace unprintable characters, so that a line break in a name cannot end a YAML comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def task_flag(task: Task | None) -> str:
    """A task as ``--task`` spells it."""
    return str(task).replace("_", "-")
