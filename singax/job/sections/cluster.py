"""The ``cluster`` section of a job: devices, parallelism and processes."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import ValidatorFunctionWrapHandler, WrapValidator, model_validator

from singax.base.options import Bytes, Count, Natural
from singax.job.sections.slurm import SlurmSection
from singax.job.sections.worker_groups import Groups
from singax.sharding import MeshAxes

Device: TypeAlias = Literal["auto", "cpu", "gpu", "tpu"]


def _auto_or_axes(given: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Validate ``cluster.mesh`` by hand, since a union would report each mistake once per member."""
    if not isinstance(given, str):
        return None if given is None else MeshAxes.model_validate(given)
    if given.lower() != "auto":
        raise ValueError("it should be auto, or axes such as {data: 4, model: 2}")
    return "auto"


class ClusterSection(Groups):
    """The devices and processes that a job runs on. A resumed run may change any of these keys."""

    device: Device = "auto"
    """The kind of device to run on; ``auto`` takes the best one present. Naming a kind that is
    absent is an error.
    """
    mesh: Annotated[MeshAxes | Literal["auto"] | None, WrapValidator(_auto_or_axes)] = None
    """The device mesh: ``data`` for data parallelism, ``model`` for tensor parallelism and
    ``stage`` for pipeline parallelism. By default the batch is split over all accelerators and
    processes; ``auto`` lets the planner choose. A CPU is divided into as many virtual devices as
    the mesh needs.
    """
    shard_state: bool = False
    """Fully sharded data parallelism (FSDP): shard the parameters and the optimizer state over the
    devices, instead of replicating them.
    """
    micro_batches: Count | None = None
    """The number of micro-batches in pipeline parallelism. By default up to four for each stage,
    and one if the net has batch statistics.
    """
    memory: Bytes | None = None
    """The memory of each device that ``mesh: auto`` may plan for. By default what the device reports."""
    join_timeout: Count = 300
    """The seconds that a process waits for the run's other processes to start."""
    heartbeat_timeout: Count = 60
    """The seconds without a heartbeat after which a process counts as dead, and the others stop."""
    restarts: Natural = 3
    """How many times ``singax launch`` restarts failed processes without a new checkpoint in between."""
    slurm: SlurmSection | None = None
    """The resources and set-up of the batch script that ``singax launch --slurm`` submits."""

    @model_validator(mode="after")
    def _all_have_effect(self) -> Self:
        one_stage = self.mesh is None or (self.mesh != "auto" and self.mesh.stage == 1)
        if one_stage and self.micro_batches not in (None, 1):
            raise ValueError("micro_batches needs mesh.stage; without stages, use train.accumulate")
        if self.memory is not None and self.mesh != "auto":
            raise ValueError("memory is the planner's limit, so it needs mesh: auto")
        return self
