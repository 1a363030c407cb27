"""Translating SINGA's workers and parameter servers to a job's ``cluster`` section."""

from collections.abc import Sequence

from singax.base.errors import InputError
from singax.importers.builder import table
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.job.document import Table

_COUNTS = ("nworker_groups", "nserver_groups", "nworkers_per_group", "nservers_per_group")
_IGNORED_FIELDS = {
    ("workspace", "log_dir"): "logs and checkpoints go to the run folder, --out",
    ("nworkers_per_procs", "nservers_per_procs", "hostfile"): (
        "`singax launch` and cluster.scheduler decide where processes run"
    ),
    (
        *("start_port", "poll_time", "share_memory", "zookeeper_host", "server_update"),
        *("bandwidth", "stub_timeout", "worker_timeout", "server_timeout"),
    ): "no effect here",
}


def translate_cluster(cluster: Message, entries: Sequence[Table], request: ImportRequest) -> Table:
    """The ``cluster`` section for a SINGA cluster, where each worker becomes one device."""
    for fields, cause in _IGNORED_FIELDS.items():
        note_ignored(cluster, fields, request, cause)
    for name in (*_COUNTS, "sync_freq"):
        if cluster[name] < 1:
            raise InputError(f"{name} should be 1 or more", cluster.at(name))
    section, groups = Table(cluster.position), cluster.nworker_groups
    if mesh := _mesh(cluster, entries):
        section.put("mesh", mesh, cluster.at("nworkers_per_group"))
    if groups > 1:
        section.put("worker_groups", groups, cluster.at("nworker_groups"))
    if cluster.nserver_groups > 1:
        section.put("server_groups", cluster.nserver_groups, cluster.at("nserver_groups"))
        section.put("sync_every", cluster.sync_freq * groups, cluster.at("sync_freq"))
    # Servers that sit beside the workers, each with a slice of the params, are AllReduce.
    sliced = not cluster.server_worker_separate and cluster.nservers_per_group > 1
    if sliced and groups == 1 and mesh.keys() - {"stage"}:
        section.put("shard_state", True, cluster.at("nservers_per_group"))
    elif cluster.nservers_per_group > 1:
        cause = "no effect here: a copy of the params is not divided among servers"
        note_ignored(cluster, ["nservers_per_group"], request, cause)
    return section


def _mesh(cluster: Message, entries: Sequence[Table]) -> Table:
    """The device mesh of one worker group, from its size and the layers' partitions and locations.

    With a ``model`` axis, the layers that are not split by feature are still split by batch along it.
    """
    workers, at = cluster.nworkers_per_group, cluster.at("nworkers_per_group")
    stages = len({0, *(entry["stage"] for entry in entries if "stage" in entry)})
    if workers == 1:
        return Table(at)
    if workers % stages:
        message = f"the layers have {stages} locations, and there are {workers} workers in a group"
        raise InputError(message, at, hint="give each location the same number of workers")
    axis = "model" if any(entry.get("partition") == "model" for entry in entries) else "data"
    sizes = {axis: workers // stages, "stage": stages}
    return table(at, **{name: size for name, size in sizes.items() if size > 1})
