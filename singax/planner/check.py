"""Comparing the planner's choice with pure data and tensor parallelism, by compiling each plan."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.units import show_bytes
from singax.compiler import Net
from singax.data import Data
from singax.job import Job
from singax.job.sections.cluster import ClusterSection
from singax.layers import Loss
from singax.planner.collectives import bytes_sent
from singax.prepare import PreparedJob
from singax.prepare.devices import make_mesh, place
from singax.prepare.plan import job_planner, planned, rebuild_net
from singax.prepare.prepared_job import data_and_net
from singax.sharding import MeshAxes
from singax.sharding.mesh import MAX_VIRTUAL_DEVICES
from singax.sharding.planner import Plan, Planner, too_large
from singax.training.compiled_step import CompiledStep

log = logging.getLogger("singax")

_MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class CompiledCost:
    """What a compiled training step costs one device, as XLA reports it.

    Attributes:
        memory: The bytes of its arguments, outputs and scratch space.
        collectives: The bytes that it sends, by kind of collective.
    """

    memory: int
    collectives: Mapping[str, int]

    @property
    def sent(self) -> int:
        return sum(self.collectives.values())


@dataclass(frozen=True)
class CheckedPlan:
    """A parallelism plan, with the cost of its compiled training step if that was compiled."""

    plan: Plan
    compiled: CompiledCost | None


def compare_plans(
    job: Job, devices: int, memory: int | None = None, *, compiles: bool = True
) -> dict[str, CheckedPlan]:
    """Plan a job for ``devices`` devices that need not be present, beside the two pure plans.

    Call it before JAX computes anything, so that the CPU can still be split into virtual devices.

    Args:
        memory: The bytes that each device holds; by default there is no limit.
        compiles: Also compile each plan, and choose another if the program exceeds ``memory``.

    Returns:
        The plan ``"chosen"``, and those of pure ``"data"`` and ``"model"`` parallelism if possible.
    """
    if compiles and devices > MAX_VIRTUAL_DEVICES:
        log.warning(
            "the plans are not compiled: a CPU gives at most %s devices", MAX_VIRTUAL_DEVICES
        )
        compiles = False
    if compiles:
        make_mesh(ClusterSection(device="cpu", mesh=MeshAxes(data=devices)))
    data, net = _data_and_net(job)
    planner, shard_state = job_planner(job, net, devices), job.cluster.shard_state
    best = planner.best(memory, shard_state=shard_state)
    if compiles and best.stage > 1:
        log.warning("the plans are not compiled: a pipeline is not one program")
        compiles = False
    compiler = _PlanCompiler(job, data, net, compiles)
    found = {"chosen": _fit_in_memory(planner, compiler, best, memory, shard_state)}
    for partition in ("data", "model"):
        if pure := planner.pure(partition, shard_state=shard_state):
            found[partition] = compiler.checked(pure)
    return found


def _data_and_net(job: Job) -> tuple[Data, Net]:
    problems, train = Problems(), job.train
    data, net = data_and_net(job, problems)
    problems.check()
    assert data and net
    if not any(isinstance(layer, Loss) for layer in net.metrics("train").values()):
        raise InputError("the net has no loss, so there is no training step to plan", job.at("net"))
    with problems.gather(job.at("train", "algorithm"), "train.algorithm"):
        train.algorithm.check(net)
    problems.check()
    return data, net


class _PlanCompiler:
    """Compiles a job's training step under different plans, for virtual CPU devices.

    It compiles one gradient accumulation step, with the reference kernels that every platform has.
    """

    def __init__(self, job: Job, data: Data, net: Net, compiles: bool) -> None:
        train = job.train.model_copy(
            update={"batch_size": job.train.rows_per_part, "accumulate": 1, "kernels": "reference"}
        )
        cluster = job.cluster.model_copy(update={"device": "cpu"})
        self._job = replace(job, train=train, cluster=cluster)
        self._data, self._net, self._compiles = data, net, compiles
        self._cache: list[tuple[Job, CompiledCost]] = []

    def checked(self, plan: Plan) -> CheckedPlan:
        if not self._compiles:
            return CheckedPlan(plan, None)
        job = planned(self._job, plan)
        found = next((compiled for other, compiled in self._cache if other == job), None)
        if found is None:
            self._cache.append((job, found := self._compile(job)))
        return CheckedPlan(plan, found)

    def _compile(self, job: Job) -> CompiledCost:
        mesh = make_mesh(job.cluster)
        net = rebuild_net(job, self._net, mesh)
        lowered = CompiledStep(PreparedJob(job, self._data, net, place(job, net, mesh))).lowered()
        # The code never runs, and buffers and collectives are settled before it is optimized.
        options: dict[str, Any] = {"xla_backend_optimization_level": 0}
        program = lowered.compile(options)
        sizes = program.memory_analysis()
        assert sizes
        fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        memory = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + fresh_outputs
        return CompiledCost(memory, bytes_sent(program.as_text() or "", mesh.size))


def _fit_in_memory(
    planner: Planner, compiler: _PlanCompiler, first: Plan, memory: int | None, shard_state: bool
) -> CheckedPlan:
    """Compile ``first``; while the program exceeds ``memory``, plan again with a smaller budget."""
    tried = [compiler.checked(first)]
    while memory is not None and (last := tried[-1]).compiled and last.compiled.memory > memory:
        smallest = planner.smallest(shard_state=shard_state)
        if last.plan.cost.memory <= smallest.cost.memory:
            raise too_large(last.plan, last.compiled.memory, memory, compiled=True)
        budget = int(last.plan.cost.memory * memory / last.compiled.memory)
        search_again = budget >= smallest.cost.memory and len(tried) < _MAX_ATTEMPTS
        plan = planner.best(budget, shard_state=shard_state) if search_again else smallest
        tried.append(compiler.checked(plan))
    if len(tried) > 1 and tried[0].compiled:
        log.warning(
            "the cost model's first choice needs %s once compiled, so this is another plan than "
            "mesh: auto would take",
            show_bytes(tried[0].compiled.memory),
        )
    return tried[-1]
