"""The job file: its syntax, its overrides, and the schema gathered from the packages below."""

from singax.job.job import Job
from singax.job.load import load_job
from singax.job.prepare import Setup, prepare

__all__ = ["Job", "Setup", "load_job", "prepare"]
