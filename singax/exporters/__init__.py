"""Writing trained models for other runtimes: ONNX, StableHLO and ``.caffemodel``."""
