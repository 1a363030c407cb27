"""A plan beside the pure ones, each checked against the program that XLA compiles for it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.units import show_bytes
from singax.compiler import Net
from singax.data import Data
from singax.job import Job, build_net
from singax.job.sections.cluster import ClusterSection
from singax.layers import Loss
from singax.planner.collectives import bytes_sent
from singax.prepare import PreparedJob
from singax.prepare.devices import make_mesh, place
from singax.prepare.plan import job_planner, planned
from singax.prepare.prepared_job import data_and_net
from singax.sharding import MeshAxes
from singax.sharding.mesh import MAX_VIRTUAL_DEVICES
from singax.sharding.planner import Plan, Planner, too_large
from singax.training.compiled_step import CompiledStep

log = logging.getLogger("singax")

_ATTEMPTS = 4


@dataclass(frozen=True)
class Compiled:
    """Of one device in one step, in bytes: its arguments and scratch, and what it sends by kind."""

    memory: int
    collectives: Mapping[str, int]

    @property
    def sent(self) -> int:
        return sum(self.collectives.values())


@dataclass(frozen=True)
class Checked:
    plan: Plan
    compiled: Compiled | None


def compare_plans(
    job: Job, devices: int, memory: int | None = None, *, compiles: bool = True
) -> dict[str, Checked]:
    """The ``chosen`` plan, and the pure ``data`` and ``model`` ones as far as they are possible.

    Call it before JAX computes anything, so that the CPU can still be divided.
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
    compiler = _Compiler(job, data, net, compiles)
    found = {"chosen": _fitting(planner, compiler, best, memory, shard_state)}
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


class _Compiler:
    """Compiles one accumulated part with the reference kernels, which every platform has."""

    def __init__(self, job: Job, data: Data, net: Net, compiles: bool) -> None:
        train = job.train.model_copy(
            update={"batch_size": job.train.rows_per_part, "accumulate": 1, "kernels": "reference"}
        )
        cluster = job.cluster.model_copy(update={"device": "cpu"})
        self._job = replace(job, train=train, cluster=cluster)
        self._data, self._fields, self._compiles = data, net.fields, compiles
        self._done: list[tuple[Job, Compiled]] = []

    def checked(self, plan: Plan) -> Checked:
        if not self._compiles:
            return Checked(plan, None)
        job = planned(self._job, plan)
        found = next((compiled for other, compiled in self._done if other == job), None)
        if found is None:
            self._done.append((job, found := self._compile(job)))
        return Checked(plan, found)

    def _compile(self, job: Job) -> Compiled:
        mesh = make_mesh(job.cluster)
        net = build_net(job, self._fields, mesh)
        lowered = CompiledStep(PreparedJob(job, self._data, net, place(job, net, mesh))).lowered()
        # The code never runs, and buffers and collectives are settled before it is optimised.
        options: dict[str, Any] = {"xla_backend_optimization_level": 0}
        program = lowered.compile(options)
        sizes = program.memory_analysis()
        assert sizes
        fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        memory = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + fresh_outputs
        return Compiled(memory, bytes_sent(program.as_text() or "", mesh.size))


def _fitting(
    planner: Planner, compiler: _Compiler, first: Plan, memory: int | None, shard_state: bool
) -> Checked:
    """The plan, or if its program is larger than foreseen, the best that leaves room for that."""
    tried = [compiler.checked(first)]
    while memory is not None and (last := tried[-1]).compiled and last.compiled.memory > memory:
        smallest = planner.smallest(shard_state=shard_state)
        if last.plan.cost.memory <= smallest.cost.memory:
            raise too_large(last.plan, last.compiled.memory, memory, compiled=True)
        budget = int(last.plan.cost.memory * memory / last.compiled.memory)
        hopeful = budget >= smallest.cost.memory and len(tried) < _ATTEMPTS
        plan = planner.best(budget, shard_state=shard_state) if hopeful else smallest
        tried.append(compiler.checked(plan))
    if len(tried) > 1 and tried[0].compiled:
        log.warning(
            "the cost model's first choice needs %s once compiled, so this is another plan than "
            "mesh: auto would take",
            show_bytes(tried[0].compiled.memory),
        )
    return tried[-1]
