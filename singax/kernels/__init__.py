"""Interchangeable implementations of the hot operations, and the choice among them."""

from singax.kernels.choice import Choice
from singax.kernels.dispatch import Kernels

__all__ = ["Choice", "Kernels"]
