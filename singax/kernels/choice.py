"""What there is to choose from, and what was chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REFERENCE = "reference"


@dataclass(frozen=True)
class Choice:
    """The kernel that runs an operation.

    ``operation`` names the shapes and options, and is the same from run to run.
    """

    operation: str
    kernel: str


@dataclass(frozen=True)
class Candidate:
    """One way to compute an operation on given shapes."""

    name: str
    function: Callable[..., Any]
    cost: float
    """Estimated time, comparable only among the candidates for one operation."""
    workspace: int = 0
    """Bytes of scratch memory, beside the operands and results."""
