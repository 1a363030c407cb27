"""The element types of eager tensors, and the conversion of NumPy arrays to them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from singax.base.errors import InputError

float16: np.dtype[Any] = np.dtype(np.float16)
bfloat16: np.dtype[Any] = np.dtype(jnp.bfloat16)
float32: np.dtype[Any] = np.dtype(np.float32)
int32: np.dtype[Any] = np.dtype(np.int32)
int8: np.dtype[Any] = np.dtype(np.int8)

FLOATS = (float32, float16, bfloat16)
TYPES = (*FLOATS, int32, int8)


def as_dtype(given: Any) -> np.dtype[Any]:
    """Parse a type or its name as a tensor type. As in SINGA, float and int have 32 bits."""
    name = given.__name__ if given is float or given is int else given
    try:
        dtype = np.dtype(f"{name}32" if str(name) in ("float", "int") else name)
    except TypeError:
        dtype = given
    if not isinstance(dtype, np.dtype) or dtype not in TYPES:
        raise InputError(f"a tensor cannot hold {dtype}", hint=f"use {', '.join(map(str, TYPES))}")
    return dtype


def copy_as_supported(values: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """Copy an array as ``dtype``: by default its own type if supported, else float32 or int32.

    Without a copy, JAX would share the memory of an array that its owner may go on to change.

    Raises:
        InputError: The values are not real numbers, or do not fit in an integer ``dtype``.
    """
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" and array.dtype != bfloat16:
        raise InputError(f"a tensor holds real numbers, not {array.dtype}")
    if dtype is None:
        wide = float32 if array.dtype.kind == "f" else int32
        dtype = array.dtype if array.dtype in TYPES else wide
    with np.errstate(invalid="ignore"):
        copy = np.array(array, dtype, order="C")
    if dtype not in FLOATS and dtype != array.dtype and (lost := copy != array).any():
        raise InputError(f"the {array.dtype} value {array[lost][0]} does not fit in {dtype}")
    return copy


def sizeof(dtype: Any) -> int:
    """The size in bytes of one value of a tensor type."""
    return as_dtype(dtype).itemsize
