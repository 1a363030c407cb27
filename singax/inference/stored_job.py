"""A stored job, as it holds on the machine where its model is used."""

from typing import Literal

from singax.base.errors import Problems
from singax.job import Job
from singax.job.document import Table
from singax.job.load import JobLike, Overrides, build_job, job_document
from singax.job.overlay import with_override


def job_for_use(stored: JobLike, overrides: Overrides) -> Job:
    """The stored job without its cluster, whose machines this need not be one of."""

    def read(problems: Problems) -> Table:
        document = job_document(stored, problems)
        cluster = document.get("cluster")
        device = device_for_use(cluster.get("device") if isinstance(cluster, Table) else None)
        return with_override(document, ("cluster", {"device": device}), problems)

    return build_job(read, overrides)


def device_for_use(trained_on: str | None) -> Literal["cpu", "auto"]:
    """An accelerator that was trained on may be absent here, so it is used only if it is found."""
    return "cpu" if trained_on == "cpu" else "auto"
