"""The job files and checkpoints of SINGA 0.1 to 0.3."""

from singax.importers.singa.job import translate

__all__ = ["translate"]
