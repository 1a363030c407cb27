"""Using a trained run: evaluation, prediction, export and text generation."""

from singax.inference.run import Run

__all__ = ["Run"]
