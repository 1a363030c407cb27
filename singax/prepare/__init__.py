"""Binding a job to its data and devices. Whatever can be refused before training is refused here."""

from singax.prepare.prepared_job import PreparedJob, prepare

__all__ = ["PreparedJob", "prepare"]
