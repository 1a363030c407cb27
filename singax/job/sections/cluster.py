"""The job's ``cluster`` section."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import ValidatorFunctionWrapHandler, WrapValidator, model_validator

from singax.base.options import Bytes, Count, Natural
from singax.job.sections.slurm import SlurmSection
from singax.job.sections.worker_groups import Groups
from singax.sharding import MeshAxes

Device: TypeAlias = Literal["auto", "cpu", "gpu", "tpu"]


def _auto_or_axes(given: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """A union would report each mistake once for each of its members."""
    if not isinstance(given, str):
        return None if given is None else MeshAxes.model_validate(given)
    if given.lower() != "auto":
        raise ValueError("it should be auto, or axes such as {data: 4, model: 2}")
    return "auto"


class ClusterSection(Groups):
    """Where the job runs. A resume may change all of it."""

    device: Device = "auto"
    """The kind of device; ``auto`` is the best one present. One that is absent is an error."""
    mesh: Annotated[MeshAxes | Literal["auto"] | None, WrapValidator(_auto_or_axes)] = None
    """By default the batch is split over all accelerators and processes; ``auto`` asks the
    planner. A CPU is divided into as many virtual devices as the axes need."""
    shard_state: bool = False
    """Spread the parameters and the updater's state over the devices, in place of copies."""
    micro_batches: Count | None = None
    """The pieces in which a batch goes through the stages. By default up to four for each stage,
    and one if the net has batch statistics."""
    memory: Bytes | None = None
    """What ``mesh: auto`` may use of each device; by default what the device reports."""
    join_timeout: Count = 300
    """Seconds that a process waits for the others to start."""
    heartbeat_timeout: Count = 60
    """Seconds of silence after which a process counts as dead, and the others stop."""
    restarts: Natural = 3
    """How often `singax launch` starts the processes again without a new checkpoint in between."""
    slurm: SlurmSection | None = None
    """The batch script of ``singax launch --slurm``."""

    @model_validator(mode="after")
    def _all_have_effect(self) -> Self:
        one_stage = self.mesh is None or (self.mesh != "auto" and self.mesh.stage == 1)
        if one_stage and self.micro_batches not in (None, 1):
            raise ValueError("micro_batches needs mesh.stage; without stages, use train.accumulate")
        if self.memory is not None and self.mesh != "auto":
            raise ValueError("memory is the planner's limit, so it needs mesh: auto")
        return self
