"""Benchmarks singax's eager API on the model of examples/mnist_cnn.py, eagerly and traced."""

import itertools
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import singax
from benchmarks.contenders import Run, timed
from benchmarks.description import Description
from benchmarks.workloads import LEARNING_RATE, MOMENTUM, Workload
from singax import autograd, opt, tensor
from singax.compiler.runtime import managed_runtime
from singax.device import create_cuda_gpu, get_default_device
from singax.prepare import prepare
from singax.profiling.bench import stepper


def _model() -> Any:
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/mnist_cnn.py"))["CNN"]()


@contextmanager
def training(workload: Workload, device: str, *, net: Description) -> Iterator[Run]:
    """Run eager training steps, with ``autograd.backward`` and ``opt.SGD``."""
    dev = get_default_device() if device == "cpu" else create_cuda_gpu()
    model, sgd = _model(), opt.SGD(LEARNING_RATE, MOMENTUM)
    batches = itertools.cycle(
        [
            (tensor.from_numpy(x.transpose(0, 3, 1, 2), dev), tensor.from_numpy(y, dev))
            for x, y in map(itemgetter("x", "y"), net.batches(workload.batch))
        ]
    )

    def step() -> None:
        x, y = next(batches)
        for p, g in autograd.backward(autograd.softmax_cross_entropy(model.forward(x), y)):
            sgd.update(p, g)

    autograd.training = True
    yield timed(step, dev.Sync)


@contextmanager
def traced(workload: Workload, device: str, *, net: Description) -> Iterator[Run]:
    """Trace the eager model to a job, and run its compiled steps as ``singax bench`` does."""
    model = singax.trace(_model(), net.batch(workload.batch)["x"].transpose(0, 3, 1, 2))
    train = {"steps": 1, "batch_size": workload.batch}
    settings = {"loss": "softmax_loss", "train": train, "cluster": {"mesh": {"data": 1}}}
    with managed_runtime(), stepper(prepare(model.job(**workload.changes, **settings))) as run:
        yield run
