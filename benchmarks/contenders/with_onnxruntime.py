"""Benchmarks ONNX Runtime, with all graph optimisations, on an export of the PyTorch model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime  # type: ignore[import-untyped]
import torch

from benchmarks.contenders import Run, timed
from benchmarks.contenders.with_torch import as_tensor, model_of
from benchmarks.description import Description
from benchmarks.workloads import Workload


@contextmanager
def inference(workload: Workload, device: str, *, net: Description) -> Iterator[Run]:
    session = session_for(net, workload.batch, device)
    inputs = {"x": as_tensor(net.batch(workload.batch)["x"]).numpy()}
    yield timed(lambda: session.run(None, inputs))


def session_for(net: Description, batch: int, device: str) -> onnxruntime.InferenceSession:
    """A session that is optimised for one batch size."""
    options = onnxruntime.SessionOptions()
    # By default it counts all of the machine's cores, even those that this process may not use.
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", batch)
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(_exported(net), options, [provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"it has no {provider}; install onnxruntime-gpu")
    return session


def _exported(net: Description) -> Path:
    if not (path := net.folder / "pytorch.onnx").exists():
        model, x = model_of(net, loss=False).eval(), as_tensor(net.batch(1)["x"])
        # The TorchScript exporter needs no further package, but warns that it is the older one.
        with warnings.catch_warnings(action="ignore"):
            names = {
                "input_names": ["x"],
                "output_names": ["y"],
                "dynamic_axes": {"x": {0: "batch"}},
            }
            torch.onnx.export(model, (x,), path, dynamo=False, **names)
    return path
