"""Downpour and distributed Hogwild: worker groups that do not wait for each other."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from singax.base.errors import import_extra

if TYPE_CHECKING:
    from singax.training.engine import Engine
    from singax.training.program import Program
    from singax.training.state import TrainState

__all__ = ["asynchronous"]


def asynchronous(program: "Program", state: "TrainState") -> AbstractContextManager["Engine"]:
    """Start the groups, or join their scheduler. They end with the context."""
    import_extra("distributed", "dask", "training with several worker groups")
    from singax.cluster.asynchronous.driver import open_driver

    return open_driver(program, state)
