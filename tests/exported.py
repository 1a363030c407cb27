"""Exporting to ONNX, and running the result in ONNX Runtime."""

from collections import Counter
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime

from singax.exporters.portable import Portable


class Exported:
    """A checked file. It takes its inputs by name, and gives its outputs by name."""

    def __init__(self, path):
        onnx.checker.check_model(str(path), full_check=True)
        self.model = onnx.load(path, load_external_data=False)
        self.ops = Counter(node.op_type for node in self.model.graph.node)
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options)

    def __call__(self, batch):
        names = [output.name for output in self.session.get_outputs()]
        inputs = {x.name: batch[x.name] for x in self.session.get_inputs()}
        return dict(zip(names, self.session.run(None, inputs), strict=True))


def written(model):
    from singax.exporters.onnx import write_onnx

    return Exported(write_onnx(model, Path("model.onnx"))[0])


def traced(function, **batch):
    """A JAX function with one result, ``y``, for any number of rows like those of ``batch``."""
    (rows,) = jax.export.symbolic_shape("batch")
    inputs = {k: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for k, x in batch.items()}
    return Portable("test", jax.make_jaxpr(function)(*inputs.values()), inputs, ("y",), {}, {})


def assert_agrees(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
