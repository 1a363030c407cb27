"""Declare a neural net in a file; compile it to JAX and train it.

Names are imported on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from singax.base.version import __version__ as __version__

if TYPE_CHECKING:
    from singax import algorithms, autograd, data, device, layers, opt, optimizer, tensor, updaters
    from singax.algorithms import register_algorithm
    from singax.api import compile, load, load_job, train
    from singax.base.errors import InputError, Interrupted, RunError, SingaxError
    from singax.base.options import Location
    from singax.compiler import Net
    from singax.data import register_source, register_transform
    from singax.drawing.drawing import draw
    from singax.eager.trace.traced import Traced
    from singax.eager.trace.tracing import trace
    from singax.graph import Graph, Node, ParamOptions
    from singax.inference import Run
    from singax.job import Job
    from singax.layers import register_initializer, register_layer
    from singax.training.callbacks import Callback
    from singax.updaters import register_schedule, register_updater

_HOMES = {
    "algorithms": ["register_algorithm"],
    "api": ["compile", "load", "load_job", "train"],
    "base.errors": ["InputError", "Interrupted", "RunError", "SingaxError"],
    "base.options": ["Location"],
    "compiler": ["Net"],
    "data": ["register_source", "register_transform"],
    "eager.trace.traced": ["Traced"],
    "eager.trace.tracing": ["trace"],
    "graph": ["Graph", "Node", "ParamOptions"],
    "inference": ["Run"],
    "job": ["Job"],
    "layers": ["register_initializer", "register_layer"],
    "drawing.drawing": ["draw"],
    "training.callbacks": ["Callback"],
    "updaters": ["register_schedule", "register_updater"],
}

__all__ = [
    "Callback",
    "Graph",
    "InputError",
    "Interrupted",
    "Job",
    "Location",
    "Net",
    "Node",
    "ParamOptions",
    "Run",
    "RunError",
    "SingaxError",
    "Traced",
    "algorithms",
    "autograd",
    "compile",
    "data",
    "device",
    "draw",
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
