"""`Portable`: a model traced to one jaxpr, which is what the ONNX and StableHLO exporters take."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from singax.base.errors import Problem
from singax.base.position import Position
from singax.layers.layer import Spec

FORMAT = 1
"""The version of the inputs, outputs and metadata of an exported file."""


@dataclass(frozen=True)
class Portable:
    """A model as a jaxpr with its weights as constants, ready for export.

    Attributes:
        inputs: The name, shape and type of each of the jaxpr's inputs, in order.
        outputs: The name of each of its outputs, in order.
        places: For each outermost named scope, which is a layer, its line and how errors refer to it.
        metadata: Plain data by key, stored with the model.
    """

    name: str
    jaxpr: core.ClosedJaxpr
    inputs: Mapping[str, Spec]
    outputs: tuple[str, ...]
    places: Mapping[str, tuple[Position | None, str]]
    metadata: Mapping[str, Any]

    @property
    def has_float64(self) -> bool:
        """Whether an input or an output is float64."""
        return any(a.dtype == "float64" for a in (*self.jaxpr.in_avals, *self.jaxpr.out_avals))

    def problem(self, scope: str, cause: str, hint: str | None = None) -> Problem:
        """An export error located at the layer whose named scope is ``scope``."""
        position, subject = self.places.get(scope, (None, "the net"))
        return Problem(f"{subject}: {cause}", position, hint=hint)


def allowing_float64(needed: bool) -> AbstractContextManager[Any]:
    """A context in which JAX keeps float64 arrays, if ``needed``, and does not narrow them."""
    return jax.enable_x64(needed or jax.enable_x64.value)


def scope_of(equation: core.JaxprEqn) -> str:
    """The outermost `jax.named_scope` of a jaxpr equation, which is the layer that it came from."""
    return next((scope.name for scope in equation.source_info.name_stack.stack), "")
