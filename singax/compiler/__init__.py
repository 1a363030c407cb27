"""The compiler: graph optimization passes, and lowering a graph to pure JAX functions."""

from singax.compiler.net import Net

__all__ = ["Net"]
