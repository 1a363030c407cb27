"""Benchmarks PyTorch, with the settings that its tuning guide recommends."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders import Run, timed
from benchmarks.contenders.torch_nets import NETS
from benchmarks.workloads import LEARNING_RATE, MOMENTUM, Workload
from singax.base.files import cache_folder


def objective(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def as_input(x: np.ndarray, *, channels_last: bool = False) -> Tensor:
    """Convert a NumPy batch to a tensor, transposing images from NHWC to NCHW."""
    if x.ndim != 4:
        return torch.from_numpy(x)
    return torch.from_numpy(x).permute(0, 3, 1, 2).clone(memory_format=_layout(channels_last))


@contextmanager
def training(
    workload: Workload, device: str, *, channels_last: bool, compiled: bool
) -> Iterator[Run]:
    target = _tuned(device)
    model = _model(workload, target, channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
    loss = torch.compile(objective) if compiled else objective
    batches = itertools.cycle(
        [
            (
                as_input(x, channels_last=channels_last).to(target),
                torch.from_numpy(y).long().to(target),
            )
            for x, y in workload.batches()
        ]
    )

    def step() -> None:
        optimizer.zero_grad()
        loss(model, *next(batches)).backward()
        optimizer.step()

    yield timed(step, _waiting(target))
    torch.compiler.reset()  # or else the next net would be compiled for dynamic shapes


@contextmanager
def inference(workload: Workload, device: str, *, channels_last: bool) -> Iterator[Run]:
    target = _tuned(device)
    model = _model(workload, target, channels_last).eval()
    x = as_input(workload.batches()[0][0], channels_last=channels_last)
    with torch.inference_mode():
        yield timed(lambda: model(x.to(target)).cpu())


def peak(device: str) -> float:
    """The FLOP/s of PyTorch's fastest of several large matrix products."""
    target, size = _tuned(device), 1024 if device == "cpu" else 8192
    a, b, product = torch.rand(3, size, size, device=target)
    run = timed(functools.partial(torch.mm, a, b, out=product), _waiting(target))
    return 2 * size**3 / min(run(1) for _ in range(10))


def _tuned(device: str) -> torch.device:
    """Apply PyTorch's performance settings for this kind of device, and return the device."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "benchmark" / "inductor")
    if device == "cpu":
        torch.set_flush_denormal(True)  # as XLA does
        return torch.device("cpu")
    if device != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"this build of PyTorch finds no {device.upper()}")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too
    return torch.device("cuda")


def _model(workload: Workload, device: torch.device, channels_last: bool) -> nn.Module:
    torch.manual_seed(0)
    return NETS[workload.name]().to(device, memory_format=_layout(channels_last))  # type: ignore[call-overload]


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _waiting(device: torch.device) -> Callable[[], None]:
    return torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
