"""Where a job meets its data and devices. Whatever can be refused before training is refused here."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from jax.sharding import Mesh

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.compiler import Net
from singax.compiler.net import Precision
from singax.data import Data, DataSection, Dataset, Schema, check_labels, open_data
from singax.graph import Graph
from singax.job.document import Table
from singax.job.job import Job, locate
from singax.kernels import Kernels
from singax.layers import Loss
from singax.layers.layer import Phase, Spec
from singax.partition import Placement, make_mesh
from singax.updaters.schedules import Plateau


@dataclass(frozen=True)
class Setup:
    """A job that is ready to run."""

    job: Job
    data: Data
    net: Net
    placement: Placement

    @property
    def steps_per_epoch(self) -> int:
        return len(self.data.train) // self.job.train.batch_size

    @property
    def total_steps(self) -> int:
        return self.job.train.total_steps(self.steps_per_epoch)


def prepare(
    job: Job, *, schema: Schema | None = None, pinned: Mapping[str, str] | None = None
) -> Setup:
    """Open the data, compile the net and check the rest. A resume gives what its run has stored."""
    problems, train = Problems(), job.train
    mesh = kernels = None
    with problems.gather(job.at("cluster"), "cluster"):
        mesh = make_mesh(job.cluster, deterministic=train.deterministic)
        kernels = job_kernels(job, mesh, pinned)
    data, net = check_data_and_net(
        job.document,
        job.data,
        job.net,
        problems,
        seed=train.seed,
        schema=schema,
        rows=train.rows_per_part,
        kernels=kernels,
        precision=train.precision,
    )
    _check_evaluation(job, problems)
    if data:
        _check_length(job, data, problems)
    if net:
        _check_objective(job, net, problems)
    if net and mesh:
        with problems.gather():
            placement = Placement(mesh, net.parameters)
        _check_devices(job, net, mesh, problems)
    problems.check()
    assert data and net
    return Setup(job, data, net, placement)


def compile_job(job: Job, fields: Mapping[str, Spec]) -> Net:
    """The net alone, for the default device. Without ``fields``, the data is opened for its shapes."""
    train = job.train
    if not fields:
        data = open_data(job.data, seed=train.seed, positions=data_positions(job.document))
        fields = field_specs(data.schema, train.rows_per_part)
    return Net(job.net, fields, Kernels(train.kernels, workspace=train.workspace), train.precision)


def job_kernels(job: Job, mesh: Mesh, pinned: Mapping[str, str] | None = None) -> Kernels:
    return Kernels(
        job.train.kernels,
        workspace=job.train.workspace,
        pinned=pinned,
        mesh=mesh if mesh.size > 1 else None,
        platform=mesh.devices.flat[0].platform,
    )


def field_specs(schema: Schema, rows: int) -> dict[str, Spec]:
    return {name: Spec((rows, *f.shape), f.dtype) for name, f in schema.fields.items()}


def check_data_and_net(
    document: Table,
    section: DataSection | None,
    graph: Graph | None,
    problems: Problems,
    *,
    seed: int,
    schema: Schema | None = None,
    rows: int = 64,
    kernels: Kernels | None = None,
    precision: Precision = "f32",
) -> tuple[Data | None, Net | None]:
    """The data and the net, as far as mistakes allow."""
    data = None
    if section is not None:
        with problems.gather(locate(document, "data")):
            data = open_data(section, seed=seed, schema=schema, positions=data_positions(document))
    if data is None or graph is None:
        return data, None
    net = Net(graph, field_specs(data.schema, rows), kernels, precision, problems=problems)
    sets: list[tuple[Phase, Dataset | None]] = [
        ("train", data.train),
        ("validation", data.validation),
    ]
    for phase, dataset in [*sets, *(("test", test) for test in data.tests.values())]:
        if dataset is not None and schema is None:  # a resume has seen these rows before
            with problems.gather(locate(document, "data", phase)):
                check_indices(net, phase, dataset)
    return data, net if net.complete else None


def data_positions(document: Table) -> dict[str, Position]:
    section = document.get("data")
    tests = section.get("test") if isinstance(section, Table) else None
    places = dict(tests.positions) if isinstance(tests, Table) else {}
    places |= {
        name: locate(document, "data", name)
        for name in ("train", "validation", "test", "transforms")
    }
    return {name: at for name, at in places.items() if at}


def check_indices(net: Net, phase: Phase, dataset: Dataset) -> None:
    """Refuse labels and tokens that the net has no place for."""
    for field, indices in net.index_fields(phase):
        if field in dataset.encodings:
            check_labels(dataset, field, indices.count, ignore=indices.ignore)


def _check_evaluation(job: Job, problems: Problems) -> None:
    needs = {
        "validation": ["validate_every", "validate_first", "monitor", "early_stopping"],
        "test": ["test_every", "test_first"],
    }
    for split, keys in needs.items():
        hint = f"add {split}: 0.1 under data to hold out a tenth of the training rows"
        if getattr(job.data, split) is None:
            for key in keys:
                if getattr(job.train, key) is not None:
                    problems.add(f"train.{key} needs {split} data", job.at("train", key), hint=hint)
            if split == "validation" and isinstance(job.updater.schedule, Plateau):
                at = job.at("updater", "schedule")
                problems.add("the plateau schedule needs validation data", at, hint=hint)


def _check_length(job: Job, data: Data, problems: Problems) -> None:
    rows, batch_size = len(data.train), job.train.batch_size
    if rows < batch_size:
        problems.add(
            f"the batch of {batch_size} is larger than the training set of {rows} rows",
            job.at("train", "batch_size"),
            hint=f"set batch_size to {rows} or less",
        )
        return
    total = job.train.total_steps(rows // batch_size)
    if total >= 2**31:
        problems.add(f"{total:,} steps are past the limit of 2^31 - 1", job.at("train", "epochs"))
    with problems.gather(job.at("updater", "schedule"), "updater.schedule"):
        job.updater.schedule.check(total)


def _check_objective(job: Job, net: Net, problems: Problems) -> None:
    if not any(isinstance(m, Loss) and m.weight for m in net.metrics("train").values()):
        hint = "end it with, for example, - {name: loss, type: softmax_loss, from: [logits, y]}"
        problems.add(
            "the net has no loss, of a weight above 0, to train on", job.at("net"), hint=hint
        )
        return
    if all(parameter.frozen for parameter in net.parameters.values()):
        problems.add("the net has no parameter that can be trained", job.at("net"))
    with problems.gather(job.at("train", "algorithm"), "train.algorithm"):
        job.train.algorithm.check(net)
    results = net.result_names("validation")
    monitor = job.train.monitor or net.objective_name("validation")
    if job.data.validation is not None and monitor not in results:
        problems.add(
            f'validation gives no result "{monitor}" to choose the best checkpoint by',
            job.at("train", "monitor"),
            hint=suggest(monitor, results) or "keep a loss in the validation phase",
        )


def _check_devices(job: Job, net: Net, mesh: Mesh, problems: Problems) -> None:
    devices, train = mesh.shape["data"], job.train
    sizes = {"batch_size": train.rows_per_part, "eval_batch_size": train.eval_batch_size or 0}
    for key, rows in sizes.items():
        if rows % devices:
            problems.add(
                f"a batch of {rows} rows does not divide among {devices} devices",
                job.at("train", key),
                hint="change it, or cluster.mesh.data",
            )
    sizes = {name: 4 * math.prod(p.shape) for name, p in net.parameters.items()}
    if sum(sizes.values()) > (limit := memory_bytes(mesh)):
        owner = net.parameters[max(sizes, key=sizes.__getitem__)].owner
        problems.add(
            f"the parameters take {sum(sizes.values()) / 2**30:,.1f} GiB, "
            f"and the memory holds {limit / 2**30:,.1f}",
            owner.position if owner else None,
            hint="this layer has the largest",
        )


def memory_bytes(mesh: Mesh) -> int:
    """The memory of the mesh's accelerators together, or of this machine."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in mesh.devices.flat]
    return sum(limits) or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
