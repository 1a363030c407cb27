"""Loading the C++ kernel library that suits this CPU, and calling it through XLA's FFI."""

import ctypes
import functools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from singax.base.errors import InputError, suggest

Shape = tuple[int, ...]

_FOLDER = Path(__file__).parent
_ABSENT = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Library:
    """The native kernels built for one instruction set, whose SIMD vectors hold ``lanes`` floats."""

    instruction_set: str
    lanes: int
    fixed_weights: bool = False
    """Whether calls on the weights alone run once for many batches, so that packing them is free."""
    decoding: bool = False
    """Whether no gradient will be taken, so that a product with one row may use `matvec`."""

    def call(
        self,
        kernel: str,
        operands: Sequence[Array | np.ndarray | None],
        results: Sequence[Shape | jax.ShapeDtypeStruct | None],
        *,
        overwrite: Mapping[int, int] | None = None,
        **attributes: Any,
    ) -> Sequence[Array]:
        """Call a native kernel from within the XLA program.

        Args:
            kernel: The name of the C++ function.
            operands: Its inputs, with None for an absent one.
            results: The shape of each float32 output, with None for one that is not wanted.
            overwrite: Maps an operand's index to that of the result which may reuse its buffer.
        """
        types = [
            jax.ShapeDtypeStruct((0,) if result is None else result, np.float32)
            if not isinstance(result, jax.ShapeDtypeStruct)
            else result
            for result in results
        ]
        function = jax.ffi.ffi_call(
            _register(kernel, self.instruction_set),
            types,
            vmap_method="sequential",
            input_output_aliases=dict(overwrite or {}),
        )
        return function(
            *(_ABSENT if operand is None else operand for operand in operands),
            **{
                name: value if isinstance(value, float) else np.int64(value)
                for name, value in attributes.items()
            },
        )

    def vectors(self, floats: int) -> int:
        """The number of SIMD vectors that a row of ``floats`` values takes."""
        return -(-floats // self.lanes)


def library() -> Library | None:
    """Load the best native library for this CPU, or the one that ``$SINGAX_ISA`` names.

    Returns None if no build is available.
    """
    available = instruction_sets()
    if not available:
        return None
    name = os.environ.get("SINGAX_ISA") or available[0]
    if name not in available:
        raise InputError(
            f'SINGAX_ISA is "{name}", and no such kernels run on this machine',
            hint=suggest(name, available),
        )
    return Library(name, _open(name).singax_lanes())


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets whose kernels are installed and run on this CPU, best first."""
    try:
        portable = _open("portable")
        built_for = portable.singax_ffi_major(), portable.singax_ffi_minor()
        # Registering a handler that is too new would break the whole CPU backend.
        if built_for[0] != _ffi_version()[0] or built_for > _ffi_version():
            raise OSError("they were built for another release of jaxlib")
    except OSError as error:
        logging.getLogger("singax").warning(
            "The native CPU kernels are unavailable: %s. Convolutional and recurrent nets will "
            "train several times slower. To fix that, install a C++ compiler (g++, or on macOS "
            "`xcode-select --install`) and then install singax again.",
            error,
        )
        return ()
    portable.singax_instruction_sets.restype = ctypes.c_char_p
    return tuple(filter(_find, portable.singax_instruction_sets().decode().split()))


@functools.cache
def _register(kernel: str, instruction_set: str) -> str:
    """Register a kernel of one build as an FFI target, once in each process, and return its name."""
    target = f"singax_{kernel}_{instruction_set}"
    handler = jax.ffi.pycapsule(getattr(_open(instruction_set), f"singax_{kernel}"))
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return target


def _find(instruction_set: str) -> Path | None:
    paths = (_FOLDER / f"_{instruction_set}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next(filter(Path.exists, paths), None)


def _open(instruction_set: str) -> ctypes.CDLL:
    if path := _find(instruction_set):
        return ctypes.CDLL(str(path))
    raise OSError("they were not built when singax was installed")


def _ffi_version() -> tuple[int, ...]:
    """The FFI version of the installed jaxlib, which only its headers state."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    numbers = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(numbers.get("MAJOR", -1)), int(numbers.get("MINOR", -1))
