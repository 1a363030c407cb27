"""Checks of a job's settings against each other, its data and its net."""

from functools import partial

import jax

from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.data import Data, augment
from singax.data.kinds.fields import table_fields
from singax.data.schema import batch_specs
from singax.data.transforms.cutout_mixup import Mixup
from singax.job.job import Job
from singax.job.trust import check_trusted
from singax.layers import Loss
from singax.prepare.custom_sums import warn_of_custom_sums
from singax.prepare.lint import warn_of_double_softmax
from singax.sharding import MeshAxes
from singax.updaters.schedules import Plateau


def check_groups(job: Job, problems: Problems) -> None:
    """Refuse the settings that asynchronous worker groups cannot honour."""
    train, cluster = job.train, job.cluster
    if not cluster.asynchronous:
        return

    def refuse(key: str, reason: str) -> None:
        problems.add(
            f"{key} does not go with {cluster.worker_groups} worker groups: {reason}",
            job.at(*key.split(".")),
            hint="leave it out, or train synchronously, without cluster.worker_groups",
        )

    if train.algorithm.continuous:
        name = train.algorithm.type_name
        refuse("train.algorithm", f"under {name} each step needs the state that the last one left")
    if train.deterministic:
        refuse("train.deterministic", "their updates come in no fixed order")
    if train.data_on_device is True:
        refuse("train.data_on_device", "each reads batch by batch")
    if train.steps_per_dispatch not in ("auto", 1):
        refuse("train.steps_per_dispatch", "each step goes through a server")
    if cluster.shard_state:
        refuse("cluster.shard_state", "the servers hold the updater's state")
    if cluster.mesh == "auto":
        refuse("cluster.mesh", "the planner plans synchronous training")
    if isinstance(cluster.mesh, MeshAxes) and cluster.mesh.stage != 1:
        refuse("cluster.mesh.stage", "a group cannot be a pipeline")


def check_evaluation(job: Job, problems: Problems) -> None:
    """Refuse settings that need validation or test data which the job does not have."""
    needs = {
        "validation": [
            "validate_every",
            "validate_first",
            "monitor",
            "monitor_mode",
            "early_stopping",
        ],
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


def check_length(job: Job, data: Data, problems: Problems) -> None:
    """Check the batch size and the number of steps against the training set and the schedule."""
    rows, batch_size = len(data.train), job.train.batch_size
    if data.train.rows.random_windows and not job.train.shuffles:
        cause = "bptt" if job.train.algorithm.continuous else "`shuffle: false`"
        at = job.at("data", "train", "windows")
        problems.add(f"the windows are random, and {cause} reads the text in order", at)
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
    for rule in job.params:
        if rule.options.updater:
            with problems.gather(rule.position, f"{rule.label}.updater.schedule"):
                rule.options.updater.schedule.check(total)


def check_objective(job: Job, net: Net, problems: Problems) -> None:
    """Check that the net has a loss and trainable parameters, and suits the algorithm."""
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
    warn_of_double_softmax(net)
    warn_of_custom_sums(net)


def check_groups_can_start(job: Job, processes: int | None) -> None:
    """Refuse asynchronous worker groups under several processes, or with an untrusted scheduler.

    Args:
        processes: How many processes run the job; None for several, of an unknown number.
    """
    if job.cluster.asynchronous and processes != 1:
        raise InputError(
            f"{job.cluster.worker_groups} worker groups run on Dask, which has its own processes, "
            f"and this run was given {processes or 'several'}",
            job.at("cluster", "worker_groups"),
            hint="start it once, with singax train; cluster.scheduler joins other machines",
        )
    if job.cluster.scheduler:
        check_trusted(
            job, "cluster", "scheduler", danger="runs the code that its cluster sends back"
        )


def check_mixup(job: Job, data: Data, net: Net, problems: Problems) -> None:
    """Check that the losses and metrics take mixup's labels, which shape inference never sees."""
    if not any(isinstance(transform, Mixup) for transform in job.data.transforms):
        return
    if table_fields(data.schema.encodings) and len(data.schema.fields.keys() - {"y"}) > 1:
        problems.add(
            "mixup blends one field with the labels, and this table has several",
            job.at("data", "transforms"),
            detail=f"its fields are {', '.join(data.schema.fields)}",
        )
        return
    key, raw = jax.random.key(0), batch_specs(data.schema.raw, job.train.rows_per_part)
    batch = jax.eval_shape(partial(augment, job.data, data.schema, key=key, training=True), raw)
    try:
        jax.eval_shape(net.loss, *jax.eval_shape(net.init, key), batch, key)
    except (TypeError, ValueError) as error:
        shapes = ", ".join(f"{name} is {list(x.shape)}" for name, x in batch.items())
        problems.add(
            "the net cannot take the blended labels of mixup",
            job.at("data", "transforms"),
            detail=f"after mixup, {shapes}\n" + str(error).partition("\n")[0],
            hint="set its classes to the number of the net's scores, and train with softmax_loss",
        )
