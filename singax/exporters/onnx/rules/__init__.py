"""x"""

from singax.exporters.onnx.rules import (  # noqa: F401 (they register their rules)
    control,
    convolution,
    elementwise,
    indexing,
    matmul,
    reductions,
    shapes,
)
