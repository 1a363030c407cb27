"""Exporting a model as ONNX, from the primitives of its jaxpr rather than from its layers.

`translation` goes through the jaxpr and calls a rule from `rules` for each primitive. Rules take and
return `views`, which put off transposing and broadcasting, and build a graph of `tensors`. `fusion`
then finds ONNX's larger operators in that graph, and `writer` stores it.
"""

from singax.exporters.onnx.writer import write_onnx

__all__ = ["write_onnx"]
