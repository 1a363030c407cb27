"""The devices of eager tensors, each with its own random stream."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from singax.base.errors import InputError


class Device:
    """A CPU or GPU that tensors live on. Get one from `get_default_device` or `create_cuda_gpu`.

    Its random stream feeds random fills, parameter initialization and dropout. It starts with the
    seed 0.
    """

    def __init__(self, hardware: Any) -> None:
        self._hardware = hardware
        self.SetRandSeed(0)

    def __repr__(self) -> str:
        return f"{self._hardware.platform}:{self._hardware.id}"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def id(self) -> int:
        """The device's GPU index, or -1 for the CPU."""
        return -1 if self._hardware.platform == "cpu" else self._hardware.local_hardware_id

    def SetRandSeed(self, seed: int) -> None:
        """Restart the random stream. The same seed gives the same numbers on every device."""
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"a seed is a whole number from 0, not {seed!r}")
        self._stream = np.random.default_rng(seed)
        self._keys = zip(itertools.repeat(self._stream.integers(2**32)), itertools.count())

    def Sync(self) -> None:
        """Block until the device has finished all its pending work."""
        for array in jax.live_arrays(self._hardware.platform):
            if self._hardware in array.devices():
                array.block_until_ready()

    def _next_key(self) -> np.ndarray:
        """Draw the bits of a fresh JAX random key, without running anything on the device."""
        return np.array(next(self._keys)).astype(np.uint32)


def as_key(bits: Any) -> jax.Array:
    """Wrap the bits from `Device._next_key` as a JAX random key."""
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
    """Get the CPU device, on which tensors are made unless another device is given."""
    return device_of(jax.local_devices(backend="cpu")[0])


def get_num_gpus() -> int:
    """Count the GPUs that JAX finds on this machine."""
    return len(_gpus())


def create_cuda_gpu_on(device_id: int) -> Device:
    """Get the GPU with this index. Raises `InputError` if there is none."""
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
    """Get the first GPU. Raises `InputError` if there is none."""
    return create_cuda_gpu_on(0)


def create_cuda_gpus_on(device_ids: Iterable[int]) -> list[Device]:
    """Get the GPUs with these indices."""
    return [create_cuda_gpu_on(index) for index in device_ids]


def create_cuda_gpus(num: int) -> list[Device]:
    """Get the first ``num`` GPUs."""
    return create_cuda_gpus_on(range(num))
