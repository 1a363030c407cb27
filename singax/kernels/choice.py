"""The records of kernel selection: an operation's candidates, and the choice among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REFERENCE = "reference"
BATCH_AXIS = "data"


@dataclass(frozen=True)
class Choice:
    """Records which kernel was chosen for one operation.

    ``operation`` is a string of its name, dtype, shapes and options, and is stable from run to run.
    """

    operation: str
    kernel: str


@dataclass(frozen=True)
class Candidate:
    """One implementation of an operation for given shapes, with its estimated cost.

    Attributes:
        name: The kernel's name in a `Choice`.
        function: Takes the same operands as the reference form, and returns the same results.
        cost: Estimated CPU cycles, meaningful only among the candidates of one operation.
        workspace: Bytes of scratch memory, in addition to the operands and results.
    """

    name: str
    function: Callable[..., Any]
    cost: float = math.inf
    workspace: int = 0
