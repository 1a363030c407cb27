"""Devices, each with its own random stream."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from singax.base.errors import InputError


class Device:
    """Where tensors live and compute. `get_default_device` and `create_cuda_gpu` give one.

    Its random stream feeds the random fills, the first values of parameters and dropout. It starts
    as if seeded with 0.
    """

    def __init__(self, hardware: Any) -> None:
        self._hardware = hardware
        self.SetRandSeed(0)

    def __repr__(self) -> str:
        return f"{self._hardware.platform}:{self._hardware.id}"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def id(self) -> int:
        """The index of a GPU; -1 for the CPU."""
        return -1 if self._hardware.platform == "cpu" else self._hardware.local_hardware_id

    def SetRandSeed(self, seed: int) -> None:
        """Restart the random stream. The same seed gives the same numbers on every device."""
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"a seed is a whole number from 0, not {seed!r}")
        self._stream = np.random.default_rng(seed)
        self._keys = zip(itertools.repeat(self._stream.integers(2**32)), itertools.count())

    def Sync(self) -> None:
        """Wait until the device has done the work that it was given."""
        for array in jax.live_arrays(self._hardware.platform):
            if self._hardware in array.devices():
                array.block_until_ready()

    def _next_key(self) -> np.ndarray:
        return np.array(next(self._keys)).astype(np.uint32)


def as_key(bits: Any) -> jax.Array:
    """The JAX key for what `Device._next_key` drew."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


@functools.cache
def device_of(hardware: Any) -> Device:
    """The one `Device` of a JAX device, so that all of its users share a stream."""
    return Device(hardware)


def _gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:
        return []


@functools.cache
def get_default_device() -> Device:
    """The CPU, where a tensor is made unless another device is named."""
    return device_of(jax.local_devices(backend="cpu")[0])


def get_num_gpus() -> int:
    """How many GPUs JAX finds."""
    return len(_gpus())


def create_cuda_gpu_on(device_id: int) -> Device:
    """The GPU with this index. An `InputError` says so if there is none."""
    gpus = _gpus()
    if not gpus:
        raise InputError(
            f"there is no GPU {device_id}: JAX finds no GPU",
            hint='use device.get_default_device(); on a machine with a GPU, pip install ".[cuda]"',
        )
    if device_id not in range(len(gpus)):
        raise InputError(f"there is no GPU {device_id}: JAX finds GPUs 0 to {len(gpus) - 1}")
    return device_of(gpus[device_id])


def create_cuda_gpu() -> Device:
    """The first GPU."""
    return create_cuda_gpu_on(0)


def create_cuda_gpus_on(device_ids: Iterable[int]) -> list[Device]:
    """The GPUs with these indices."""
    return [create_cuda_gpu_on(index) for index in device_ids]


def create_cuda_gpus(num: int) -> list[Device]:
    """The first ``num`` GPUs."""
    return create_cuda_gpus_on(range(num))
