"""What a job cannot ask of worker groups that do not wait for each other."""

from singax.base.errors import Problems
from singax.job.job import Job
from singax.partition.section import MeshAxes


def check_groups(job: Job, problems: Problems) -> None:
    train, cluster = job.train, job.cluster
    if not cluster.asynchronous:
        return
    dispatch = train.steps_per_dispatch
    stages = cluster.mesh.stage if isinstance(cluster.mesh, MeshAxes) else 1
    reasons = {
        ("train", "algorithm"): train.algorithm.continuous
        and f"under {train.algorithm.type_name} each step needs the state that the last one left",
        ("train", "deterministic"): train.deterministic and "their updates come in no fixed order",
        ("train", "data_on_device"): train.data_on_device is True and "each reads batch by batch",
        ("train", "steps_per_dispatch"): dispatch not in ("auto", 1)
        and "each step goes through a server",
        ("cluster", "shard_state"): cluster.shard_state and "the servers hold the updater's state",
        ("cluster", "mesh"): cluster.mesh == "auto" and "the planner plans synchronous training",
        ("cluster", "mesh", "stage"): stages != 1 and "a group cannot be a pipeline",
    }
    for keys, reason in reasons.items():
        if reason:
            problems.add(
                f"{'.'.join(keys)} does not go with {cluster.worker_groups} worker groups: {reason}",
                job.at(*keys),
                hint="leave it out, or train synchronously, without cluster.worker_groups",
            )
