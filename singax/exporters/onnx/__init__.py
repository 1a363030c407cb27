"""ONNX export, from a jaxpr's primitives rather than from layers.

`translation` walks the jaxpr and asks a rule for each primitive. Rules take and give `views`, which
put off transposing and broadcasting, and build a graph of `tensors`. `fusion` then finds the larger
operators in that graph, and `writing` stores it.
"""

from singax.exporters.onnx import (  # noqa: F401 (they register their rules)
    control,
    elementwise,
    indexing,
    products,
    rearranging,
    reductions,
    windows,
)
from singax.exporters.onnx.writing import write_onnx

__all__ = ["write_onnx"]
