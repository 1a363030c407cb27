"""Declare a neural net in a file; compile it to JAX and train it.

Names are imported on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from singax.base.version import __version__ as __version__

if TYPE_CHECKING:
    from singax import (
        algorithms,
        autograd,
        data,
        device,
        kernels,
        layers,
        opt,
        optimizer,
        tensor,
        updaters,
    )
    from singax.algorithms import register_algorithm
    from singax.api import compile, fit, load, load_job, train
    from singax.base.errors import InputError, Interrupted, RunError, SingaxError
    from singax.base.options import Location
    from singax.compiler import Net
    from singax.data import register_source, register_transform
    from singax.drawing.drawing import Drawing, draw
    from singax.eager.trace.traced import Traced
    from singax.eager.trace.tracing import trace
    from singax.graph import Graph, Node, ParamOptions
    from singax.inference import Run
    from singax.job import Job
    from singax.layers import register_initializer, register_layer
    from singax.runs.logs import Record
    from singax.training.callbacks import Callback, Training
    from singax.training.summary import Summary
    from singax.updaters import register_schedule, register_updater

# The module that defines each public name. The other names in __all__ are modules themselves.
_HOMES = {
    "algorithms": ["register_algorithm"],
    "api": ["compile", "fit", "load", "load_job", "train"],
    "base.errors": ["InputError", "Interrupted", "RunError", "SingaxError"],
    "base.options": ["Location"],
    "compiler": ["Net"],
    "data": ["register_source", "register_transform"],
    "drawing.drawing": ["Drawing", "draw"],
    "eager.trace.traced": ["Traced"],
    "eager.trace.tracing": ["trace"],
    "graph": ["Graph", "Node", "ParamOptions"],
    "inference": ["Run"],
    "job": ["Job"],
    "layers": ["register_initializer", "register_layer"],
    "runs.logs": ["Record"],
    "training.callbacks": ["Callback", "Training"],
    "training.summary": ["Summary"],
    "updaters": ["register_schedule", "register_updater"],
}

__all__ = [
    "Callback",
    "Drawing",
    "Graph",
    "InputError",
    "Interrupted",
    "Job",
    "Location",
    "Net",
    "Node",
    "ParamOptions",
    "Record",
    "Run",
    "RunError",
    "SingaxError",
    "Summary",
    "Traced",
    "Training",
    "algorithms",
    "autograd",
    "compile",
    "data",
    "device",
    "draw",
    "fit",
    "kernels",
    "layers",
    "load",
    "load_job",
    "opt",
    "optimizer",
    "register_algorithm",
    "register_initializer",
    "register_layer",
    "register_schedule",
    "register_source",
    "register_transform",
    "register_updater",
    "tensor",
    "trace",
    "train",
    "updaters",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"singax.{home}"), name)
    if name in __all__:
        return importlib.import_module(f"singax.{name}")
    raise AttributeError(f"module 'singax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
