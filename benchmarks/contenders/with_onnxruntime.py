"""Benchmarks ONNX Runtime, with all graph optimisations, on an export of the PyTorch model."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime  # type: ignore[import-untyped]
import torch

from benchmarks.contenders import Run, timed
from benchmarks.contenders.torch_nets import NETS
from benchmarks.contenders.with_torch import as_input
from benchmarks.workloads import Workload


@contextmanager
def inference(workload: Workload, device: str) -> Iterator[Run]:
    x, exported = as_input(workload.batches()[0][0]), io.BytesIO()
    # The TorchScript exporter needs no further package, but warns that it is the older one.
    with warnings.catch_warnings(action="ignore"):
        model = NETS[workload.name]().eval()
        torch.onnx.export(model, (x,), exported, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    # By default it counts all of the machine's cores, even those that this process may not use.
    options.intra_op_num_threads = torch.get_num_threads()
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(exported.getvalue(), options, [provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"it has no {provider}; install onnxruntime-gpu")
    inputs = {"x": x.numpy()}
    yield timed(lambda: session.run(None, inputs))
