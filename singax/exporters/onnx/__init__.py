"""x"""

from singax.exporters.onnx.writer import write_onnx

__all__ = ["write_onnx"]
