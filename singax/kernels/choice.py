"""What there is to choose from, and what was chosen."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REFERENCE = "reference"
BATCH_AXIS = "data"


@dataclass(frozen=True)
class Choice:
    """The kernel that runs an operation.

    ``operation`` names the shapes and options, and is the same from run to run.
    """

    operation: str
    kernel: str


@dataclass(frozen=True)
class Candidate:
    """One way to compute an operation on given shapes.

    Attributes:
        name: what a `Choice` calls it.
        function: takes the operands of the reference form, and returns what it does.
        cost: estimated processor cycles, only for comparing the candidates of one operation.
        workspace: bytes of scratch memory, beside the operands and results.
    """

    name: str
    function: Callable[..., Any]
    cost: float = math.inf
    workspace: int = 0
