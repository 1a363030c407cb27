"""Graph passes, and the lowering of a graph to pure JAX functions."""

from singax.compiler.net import Net

__all__ = ["Net"]
