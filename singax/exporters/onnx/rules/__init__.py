"""The ONNX rule for each JAX primitive, by family. Importing this package registers them.

To support another primitive, write a function with `translation.rule`. It takes the equation and a
`View` of each operand, and builds nodes, or calls `translation.translate_function` on simpler JAX code.
"""

from singax.exporters.onnx.rules import (  # noqa: F401 (they register their rules)
    control,
    convolution,
    elementwise,
    indexing,
    matmul,
    reductions,
    shapes,
)
