"""`prepare`: open a job's data, build its net and place both on the devices."""

from collections.abc import Mapping
from dataclasses import dataclass

from jax import Array
from jax.sharding import Mesh

from singax.algorithms.extras import extra_sums
from singax.base.errors import Problems
from singax.compiler import Net
from singax.data import Data, Schema
from singax.data.buckets import Buckets
from singax.job import Job, build_net, job_data
from singax.job.build import check_all_indices
from singax.job.sections.cluster import ClusterSection
from singax.prepare.buckets import training_buckets, warn_of_full_length, warn_of_short_rows
from singax.prepare.checks import (
    check_evaluation,
    check_groups,
    check_length,
    check_mixup,
    check_objective,
)
from singax.prepare.devices import check_devices, make_mesh, place
from singax.prepare.heads.settings import check_predict, warn_of_common_positive
from singax.prepare.label_lint import warn_of_labels
from singax.prepare.lint import warn_of_settings
from singax.prepare.monitor import check_monitor
from singax.prepare.pipeline import micro_batches
from singax.prepare.plan import with_plan
from singax.prepare.rounding import warn_of_rounding
from singax.sharding import MeshAxes, Placement


@dataclass(frozen=True)
class PreparedJob:
    """A checked job with its data, its net and their placement on the devices: ready to train.

    Attributes:
        net: Under ``mesh: auto``, its layers have the partitions that the planner chose.
            Its shapes are those of the longest training batch.
        micro_batches: The pieces in which a batch flows through a pipeline; 1 without stages.
        extra_sums: The entries that a custom algorithm adds to ``sums``, for the training log.
        buckets: The lengths that training batches are cut to, if the rows differ in length.
    """

    job: Job
    data: Data
    net: Net
    placement: Placement
    micro_batches: int = 1
    extra_sums: tuple[str, ...] = ()
    buckets: Buckets | None = None

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.data.train) // self.job.train.batch_size, 1)

    @property
    def total_steps(self) -> int:
        return self.job.train.total_steps(self.steps_per_epoch)

    def learning_rate(self, step: Array | int) -> Array:
        """The schedule's learning rate for the update that follows ``step`` earlier ones."""
        updater = self.job.updater
        return updater.schedule(updater.lr, step, self.total_steps)


def prepare(
    job: Job,
    *,
    schema: Schema | None = None,
    pinned: Mapping[str, str] | None = None,
    processes: int = 1,
    data: Data | None = None,
    trains: bool = True,
) -> PreparedJob:
    """Open the data, build the net, place it on the devices and check that all of them fit.

    Args:
        schema: The encodings and statistics that a resumed run fitted on its data.
        pinned: The kernels that a resumed run chose.
        processes: How many processes share the mesh.
        data: Already opened data, to use in place of the job's.
        trains: Whether the net must have a loss and parameters to train.

    Raises:
        InputError: With every independent mistake.
    """
    problems, mesh = Problems(), None
    # With worker groups on other hosts, this process only evaluates, and one device will do.
    cluster = ClusterSection(mesh=MeshAxes()) if job.cluster.scheduler else job.cluster
    with problems.gather(job.at("cluster"), "cluster"):
        mesh = make_mesh(cluster, deterministic=job.train.deterministic, processes=processes)
    data, net = data_and_net(job, problems, mesh, schema=schema, pinned=pinned, data=data)
    check_groups(job, problems)
    check_evaluation(job, problems)
    if data:
        check_length(job, data, problems)
    if net and data:
        check_predict(job, net, data.schema, problems)
    if net and trains:
        check_objective(job, net, problems)
        if job.has_loss:
            check_monitor(job, net, problems, resumed=schema is not None)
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
    if trains:
        check_mixup(job, data, net, problems)
        problems.check()
    with problems.gather(job.at("train", "algorithm"), "train.algorithm"):
        extra = extra_sums(job.train.algorithm, net, job.train.rows_per_part)
    problems.check()
    if trains:
        warn_of_settings(job, data, net, pieces)
        if schema is None:  # a resumed run has been told
            warn_of_labels(job, data, net)
            warn_of_common_positive(job, net, data.schema)
    buckets = training_buckets(net, data.train, job.train)
    if buckets and trains:
        warn_of_full_length(job, net, buckets)
        warn_of_short_rows(job, net, buckets)
    return PreparedJob(job, data, net, placement, pieces, extra, buckets)


def data_and_net(
    job: Job,
    problems: Problems,
    mesh: Mesh | None = None,
    *,
    schema: Schema | None = None,
    pinned: Mapping[str, str] | None = None,
    data: Data | None = None,
) -> tuple[Data | None, Net | None]:
    """The job's data and net. One that has mistakes is None, and ``problems`` then holds them."""
    if data is None:
        with problems.gather(job.at("data")):
            data = job_data(job, schema)
    if data is None:
        return None, None
    net = build_net(job, data.schema, mesh, pinned=pinned, problems=problems)
    if schema is None:  # a resumed run has checked these rows before
        check_all_indices(net, data, job.document, problems)
    if net.complete:
        warn_of_rounding(job, data, net)
        if buckets := training_buckets(net, data.train, job.train):
            net = net.at_length(buckets.lengths[-1])
    return data, net if net.complete else None
