"""Building what a job declares: its data sets and its net."""

from collections.abc import Mapping
from dataclasses import replace

from jax.sharding import Mesh

from singax.base.errors import Problems
from singax.base.position import Position
from singax.compiler import Net
from singax.data import Data, DataSection, Dataset, Schema, check_labels, open_data
from singax.data.encodings.features import standard_deviations
from singax.data.schema import batch_specs
from singax.graph.tasks import FieldSpecs, Target
from singax.job.document import Table
from singax.job.job import Job, locate
from singax.job.per_pixel import settle_per_pixel
from singax.job.sections.params import apply_rules
from singax.kernels import Kernels
from singax.layers.layer import Phase, Spec
from singax.layers.masks import PADDING
from singax.sharding.mesh import stage_meshes


def job_data(job: Job, schema: Schema | None = None) -> Data:
    """Open the job's training, validation and test sets.

    Args:
        schema: The encodings and statistics of an earlier run. By default they are fitted on the
            training rows.
    """
    schema = schema or job._opened.run_schema(job.data)
    data = job._opened.take(job.data, job.train.seed, schema)
    data = data or open_section(job.data, job.document, job.train.seed, schema)
    if schema and schema.per_pixel is not None:
        return data
    return replace(data, schema=settle_per_pixel(job, data))


def build_net(
    job: Job,
    fields: Schema | Mapping[str, Spec] | None = None,
    mesh: Mesh | None = None,
    *,
    pinned: Mapping[str, str] | None = None,
    problems: Problems | None = None,
) -> Net:
    """The job's net, with its shapes inferred and with the job's rules, kernels and precision.

    Args:
        fields: The data's schema, or each field's shape and type with the batch axis. By default
            the job's data is opened to find them.
        mesh: The devices to choose kernels for; by default JAX's default device.
        pinned: The kernel for each operation, as an earlier run chose it.
        problems: Collects mistakes instead of raising them. Check `Net.complete` afterwards.
    """
    if fields is None:
        fields = job_data(job).schema
    if isinstance(fields, Schema):
        fields = field_specs(fields, job.train.rows_per_part)
    stage = None if mesh is None else stage_meshes(mesh)[0]
    kernels = Kernels(
        job.train.kernels,
        workspace=job.train.workspace,
        pinned=pinned,
        mesh=stage if stage is not None and stage.size > 1 else None,
        platform=None if stage is None else stage.devices.flat[0].platform,
    )
    found = problems or Problems()
    net = Net(job.net, fields, kernels, job.train.precision, problems=problems)
    apply_rules(net, job.params, found)
    if problems is None:
        found.check()
    return net


def field_specs(schema: Schema, rows: int) -> dict[str, Spec]:
    """The shape and type of each data field in a batch of ``rows`` rows, and what its labels are."""
    specs = batch_specs(schema.fields, rows)
    return FieldSpecs(specs, {name: _target(schema, name) for name in specs})


def _target(schema: Schema, name: str) -> Target:
    field, image = schema.fields[name], schema.fields[schema.input_name].shape
    if field.padded:
        return Target(padded=True)
    if name in schema.quantiles and name not in schema.transformed:
        return Target(quantiles=schema.quantiles[name])
    if field.role == "labels":
        return Target("multilabel")
    if len(field.shape) == 1 and name in schema.summaries and schema.summaries[name].is_one_hot:
        return Target("multiclass")
    grid = field.shape[:2] if field.shape[2:] == (1,) else field.shape
    like_image = len(image) == 3 and name != schema.input_name and grid in (image[:2], image[1:])
    if len(grid) == 2 and (field.role == "mask" or like_image):
        return Target("binary")
    transformed = name in schema.transformed
    return Target(scales={} if transformed else standard_deviations(schema.encoding(name)))


def open_section(
    section: DataSection, document: Table, seed: int, schema: Schema | None = None
) -> Data:
    """Open a ``data`` section, with errors that point at its lines in ``document``."""
    return open_data(section, seed=seed, schema=schema, positions=data_positions(document))


def data_positions(document: Table) -> dict[str, Position]:
    """Where each data set and the transforms are declared in a job's document."""
    section = document.get("data")
    tests = section.get("test") if isinstance(section, Table) else None
    places = dict(tests.positions) if isinstance(tests, Table) else {}
    places |= {
        name: locate(document, "data", name)
        for name in ("train", "validation", "test", "transforms")
    }
    return {name: at for name, at in places.items() if at}


def check_all_indices(net: Net, data: Data, document: Table, problems: Problems) -> None:
    """Apply `check_indices` to every data set, collecting the mistakes in ``problems``."""
    sets: list[tuple[Phase, Dataset | None]] = [
        ("train", data.train),
        ("validation", data.validation),
    ]
    sets += [("test", dataset) for dataset in data.tests.values()]
    for phase, dataset in sets:
        if dataset is not None:
            with problems.gather(locate(document, "data", phase)):
                check_indices(net, phase, dataset)


def check_indices(net: Net, phase: Phase, dataset: Dataset) -> None:
    """Refuse labels and tokens that are out of range for the layers that read them."""
    for field, indices in net.index_fields(phase):
        if field in dataset.encodings:
            # A layer that would read the padding is refused with the net; the rows are not at fault.
            ignore = PADDING if field in dataset.padded else indices.ignore
            check_labels(dataset, field, indices.count, ignore=ignore)
