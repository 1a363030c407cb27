"""Asynchronous training with parameter servers on Dask: Downpour SGD and distributed Hogwild.

Each `worker` group computes gradients and sends them to a `server` group, which applies them to its
replica of the model. With one server group that is Downpour; with several, whose replicas are
averaged now and then, it is Hogwild. The `batch_scheduler` hands out batches and numbers the steps,
and the `driver` presents all of this to the ordinary training loop.
"""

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
    """A `StepRunner` that trains on parameter servers, whose processes end with the context."""
    import_extra("distributed", "dask", "training with several worker groups")
    from singax.distributed.parameter_server.driver import open_driver

    return open_driver(compiled, state)
