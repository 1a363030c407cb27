"""Benchmarks PyTorch, with the settings that its tuning guide recommends."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders import Run, best_product, timed
from benchmarks.contenders.torch_net import build, updater
from benchmarks.description import Description
from benchmarks.workloads import Workload


def as_tensor(x: np.ndarray, *, channels_last: bool = False) -> Tensor:
    """Convert a field of a batch to a tensor: images from NHWC to NCHW, and integers to int64."""
    tensor = torch.from_numpy(x)
    if x.ndim == 4:
        return tensor.permute(0, 3, 1, 2).clone(memory_format=_layout(channels_last))
    return tensor if tensor.is_floating_point() else tensor.long()


def model_of(net: Description, *, loss: bool, channels_last: bool = False) -> nn.Module:
    """The net with singax's initial weights."""
    with net.weights() as weights:
        return build(net, weights, loss=loss).to(memory_format=_layout(channels_last))


@contextmanager
def training(
    workload: Workload, device: str, *, net: Description, channels_last: bool, compiled: bool
) -> Iterator[Run]:
    target = tuned(device)
    model = model_of(net, loss=True, channels_last=channels_last).to(target)
    update, loss = updater(net, model), torch.compile(model) if compiled else model
    batches = itertools.cycle(
        [
            [as_tensor(batch[name], channels_last=channels_last).to(target) for name in "xy"]
            for batch in net.batches(workload.batch)
        ]
    )

    def step() -> None:
        loss(*next(batches)).backward()
        update()

    yield timed(step, waiting(target))
    if compiled:
        torch.compiler.reset()  # or else the next net would be compiled for dynamic shapes


@contextmanager
def inference(
    workload: Workload, device: str, *, net: Description, channels_last: bool
) -> Iterator[Run]:
    target = tuned(device)
    model = model_of(net, loss=False, channels_last=channels_last).to(target).eval()
    x = as_tensor(net.batch(workload.batch)["x"], channels_last=channels_last)
    with torch.inference_mode():
        yield timed(lambda: model(x.to(target)).cpu())


def peak(device: str) -> float:
    """The FLOP/s of PyTorch's fastest large matrix product."""
    target = tuned(device)

    def product(size: int) -> Run:
        a, b, result = torch.rand(3, size, size, device=target)
        return timed(functools.partial(torch.mm, a, b, out=result), waiting(target))

    return best_product(product, device)


def tuned(device: str) -> torch.device:
    """Apply PyTorch's performance settings for this kind of device, and return the device."""
    if device == "cpu":
        torch.set_flush_denormal(True)  # as XLA does
        return torch.device("cpu")
    if device != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"this build of PyTorch finds no {device.upper()}")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too
    return torch.device("cuda")


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def waiting(device: torch.device) -> Callable[[], None]:
    return torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
