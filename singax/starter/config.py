"""What `singax init` finds out about some data, before it chooses a net."""

from dataclasses import dataclass
from typing import Any, Literal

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
    schema: Schema
    """The fields that the net will get."""
    train: Dataset
    """The training rows themselves."""
    ignore: int | None = None
    """The label that the loss and the metrics should leave out."""


def quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def task_flag(task: Task | None) -> str:
    """A task as ``--task`` spells it."""
    return str(task).replace("_", "-")
