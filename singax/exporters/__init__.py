"""Exporters, which write trained models for other runtimes: ONNX, StableHLO and ``.caffemodel``.

`onnx` and `stablehlo` write a program. They take a `portable.Portable`, the model traced to one
jaxpr, so they know nothing of layers and a user's own layer exports with no code of its own.
`caffemodel` writes only weights, with the Caffe importer's tables; importers never import exporters.
`transformers` recognises a net as a pretrained model, whose folder `singax.inference.export` writes.

To add an exporter, write a module with ``write_<format>(model: Portable, path: Path)`` that returns
the files written, or for weights alone a function from the net and its arrays to bytes. Then add its
suffix to ``singax/inference/export/__init__.py``, which imports each exporter when it is asked for.
"""
