"""A model as one traced function, which is what the ONNX and StableHLO writers take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from singax.base.errors import Problem
from singax.base.position import Position
from singax.layers.layer import Spec

FORMAT = 1
"""The version of what an exported file takes, gives and says about itself."""


@dataclass(frozen=True)
class Portable:
    """A jaxpr with its weights as constants. Its inputs and outputs are in the order given here.

    Attributes:
        places: For the outermost named scope of an equation, its line and how a message calls it.
        metadata: Plain data by key, stored with the model.
    """

    name: str
    jaxpr: core.ClosedJaxpr
    inputs: Mapping[str, Spec]
    outputs: tuple[str, ...]
    places: Mapping[str, tuple[Position | None, str]]
    metadata: Mapping[str, Any]

    def problem(self, scope: str, cause: str, hint: str | None = None) -> Problem:
        position, subject = self.places.get(scope, (None, "the net"))
        return Problem(f"{subject}: {cause}", position, hint=hint)


def scope_of(equation: core.JaxprEqn) -> str:
    return next((scope.name for scope in equation.source_info.name_stack.stack), "")
