"""Downpour and distributed Hogwild: worker groups that do not wait for each other."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from singax.base.errors import import_extra

if TYPE_CHECKING:
    from singax.training.compiled_step import CompiledStep
    from singax.training.loop import StepRunner
    from singax.training.state import TrainState

__all__ = ["asynchronous"]


def asynchronous(
    compiled: "CompiledStep", state: "TrainState"
) -> AbstractContextManager["StepRunner"]:
    """Start the groups, or join their scheduler. They end with the context."""
    import_extra("distributed", "dask", "training with several worker groups")
    from singax.distributed.parameter_server.driver import open_driver

    return open_driver(compiled, state)
