"""The devices that eager tensors live on: the CPU, and GPUs by index."""

from singax.eager.devices import (
    Device,
    create_cuda_gpu,
    create_cuda_gpu_on,
    create_cuda_gpus,
    create_cuda_gpus_on,
    get_default_device,
    get_num_gpus,
)

__all__ = [
    "Device",
    "create_cuda_gpu",
    "create_cuda_gpu_on",
    "create_cuda_gpus",
    "create_cuda_gpus_on",
    "get_default_device",
    "get_num_gpus",
]
