"""Where a job meets its data and devices. Whatever can be refused before training is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.compiler import Net
from singax.compiler.net import Precision
from singax.data import Data, DataSection, Dataset, Schema, check_labels, open_data
from singax.graph import Graph
from singax.job.cautions import warn_of_double_squashing
from singax.job.document import Table
from singax.job.groups import check_groups
from singax.job.job import Job, locate
from singax.job.placing import check_devices, job_kernels, micro_batches, place, with_plan
from singax.kernels import Kernels
from singax.layers import Loss
from singax.layers.layer import Phase, Spec
from singax.partition import ClusterSection, MeshAxes, Placement, make_mesh
from singax.updaters.schedules import Plateau


@dataclass(frozen=True)
class Setup:
    """A job that is ready to run. Under ``mesh: auto``, ``net`` has the planner's partitions."""

    job: Job
    data: Data
    net: Net
    placement: Placement
    micro_batches: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.data.train) // self.job.train.batch_size, 1)

    @property
    def total_steps(self) -> int:
        return self.job.train.total_steps(self.steps_per_epoch)


def prepare(
    job: Job,
    *,
    schema: Schema | None = None,
    pinned: Mapping[str, str] | None = None,
    processes: int = 1,
    data: Data | None = None,
    trains: bool = True,
) -> Setup:
    """Open the data, compile the net and check the rest.

    Args:
        schema: What a resumed run has fitted on its data, and ``pinned`` the kernels that it chose.
        processes: How many share the mesh.
        data: Takes the place of the job's.
        trains: Whether the net needs a loss and parameters to train.
    """
    problems, train = Problems(), job.train
    mesh = kernels = None
    # The driver of groups on other hosts only evaluates, on whatever it has.
    here = ClusterSection(mesh=MeshAxes()) if job.cluster.scheduler else job.cluster
    with problems.gather(job.at("cluster"), "cluster"):
        mesh = make_mesh(here, deterministic=train.deterministic, processes=processes)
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
        data=data,
    )
    check_groups(job, problems)
    _check_evaluation(job, problems)
    if data:
        _check_length(job, data, problems)
    if net and trains:
        _check_objective(job, net, problems)
    if net and mesh:
        with problems.gather(job.at("cluster"), "cluster"):
            placed = job
            if job.cluster.mesh == "auto" and not job.cluster.asynchronous:
                placed, net, mesh = with_plan(job, net, mesh, pinned)
            placement = place(placed, net, mesh)
            check_devices(placed, net, mesh, problems)
            pieces = 1 if problems.found else micro_batches(placed, net, mesh)
    problems.check()
    assert data and net
    return Setup(job, data, net, placement, pieces)


def compile_job(job: Job, fields: Mapping[str, Spec]) -> Net:
    """The net alone, for the default device. Without ``fields``, the data is opened for its shapes."""
    train = job.train
    if not fields:
        data = open_data(job.data, seed=train.seed, positions=data_positions(job.document))
        fields = field_specs(data.schema, train.rows_per_part)
    return Net(job.net, fields, Kernels(train.kernels, workspace=train.workspace), train.precision)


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
    data: Data | None = None,
) -> tuple[Data | None, Net | None]:
    """The data and the net, as far as mistakes allow."""
    if data is None and section is not None:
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
    if rows < batch_size and not job.train.wrap_around:
        problems.add(
            f"the batch of {batch_size} is larger than the training set of {rows} rows",
            job.at("train", "batch_size"),
            hint=f"set batch_size to {rows} or less",
        )
        return
    total = job.train.total_steps(max(rows // batch_size, 1))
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
    warn_of_double_squashing(net)
    results = net.result_names("validation")
    monitor = job.train.monitor or net.objective_name("validation")
    if job.data.validation is not None and monitor not in results:
        problems.add(
            f'validation gives no result "{monitor}" to choose the best checkpoint by',
            job.at("train", "monitor"),
            hint=suggest(monitor, results) or "keep a loss in the validation phase",
        )
