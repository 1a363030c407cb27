"""The job file: its syntax, sections and overrides, and building the net and data that it declares."""

from singax.job.build import build_net, job_data
from singax.job.job import Job
from singax.job.load import read_job

__all__ = ["Job", "build_net", "job_data", "read_job"]
