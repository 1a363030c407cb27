"""Choosing a run's checkpoint, and reading and writing safetensors and npz files."""

import logging
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import display_path, reading, replacing, shell_word, writing
from singax.base.position import Position
from singax.graph.lora import Adapter, adapters
from singax.runs import npz
from singax.runs.checkpoints import Checkpoint
from singax.runs.folder import RunFolder
from singax.runs.integrity import DamagedCheckpoint

log = logging.getLogger("singax")

EXPORT_FORMAT = 1
MODEL_WEIGHTS = "weights.safetensors"
"""The name of the weights file in a converted model's folder."""

_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_NUMPY_LOADS = {name for name in _SAFETENSORS_TYPES if not name.startswith("F8")}
_SCALE = re.compile(r"(scale|absmax|SCB)[^.]*$")

CheckpointChoice: TypeAlias = Literal["best", "last"] | int | None
"""A choice of checkpoint: by name, by step, or None for the best, else the last."""


def choose_checkpoint(
    folder: RunFolder, choice: CheckpointChoice = None, *, frozen: bool = True
) -> tuple[Checkpoint, str]:
    """Load one checkpoint of a run: by default the best, or without validation, the last.

    Args:
        frozen: Whether to read the frozen parameters too, where the run stores them apart.

    Returns:
        The checkpoint and its label: ``best``, ``last``, or ``chosen`` for a given step.
    """
    checkpoint, label = _choose(folder, choice)
    return folder.checkpoints.with_frozen(checkpoint) if frozen else checkpoint, label


def _choose(folder: RunFolder, choice: CheckpointChoice) -> tuple[Checkpoint, str]:
    saved = folder.checkpoints
    if choice not in (None, "best", "last"):
        if not isinstance(choice, int) or choice not in saved.steps():
            steps = ", ".join(map(str, ["best", "last", *saved.steps()]))
            raise InputError(f"{folder} has no checkpoint {choice}", hint=f"choose from {steps}")
        return saved.load(choice, frozen=False), "chosen"
    if (last := saved.newest(frozen=False)) is None:
        hint = f"run: singax train {shell_word(folder)}"
        raise InputError(f"{folder} has no checkpoint yet", hint=hint)
    best = last.progress.best_step
    if choice == "best" and best is None:
        raise InputError(f"{folder} has no best checkpoint, since it has not been validated")
    if choice == "last" or best is None:
        return last, "last"
    try:
        return last if best == last.progress.step else saved.load(best, frozen=False), "best"
    except DamagedCheckpoint as error:
        if last.progress.step not in saved.steps():  # training has gone on, and pruned both
            return _choose(folder, choice)
        if choice == "best":
            raise
        log.warning("%s; using the last one instead of the best", error)
        return last, "last"


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Read parameters and state by name from a run, a converted folder, safetensors or npz."""
    if (path / MODEL_WEIGHTS).is_file() and not RunFolder(path).exists:
        path /= MODEL_WEIGHTS
    if path.is_dir():
        (folder := RunFolder(path)).manifest()
        params, state = choose_checkpoint(folder)[0].weights()
        return params | state
    with reading(path), path.open("rb") as file:
        start = file.read(200)
    check_not_placeholder(start, path)
    try:
        if start.startswith(b"PK") and path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                arrays = dict(archive)
        else:
            arrays = _read_safetensors(path)
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        TypeError,
        EOFError,
    ) as error:
        raise InputError(
            "this is not a whole .safetensors or .npz file of arrays",
            Position(display_path(path)),
            detail=str(error),
            hint="pickled weights (.pt, .pth, .bin) are never read; save them as safetensors",
        ) from None
    _check_plain_numbers(arrays, Position(display_path(path)))
    return arrays


def read_adapters(path: Path) -> dict[str, Adapter]:
    """The LoRA adapters among the arrays of `read_weights`. Only a run's job tells their scale."""
    folder = RunFolder(path)
    return adapters(folder.trained_job().net) if folder.exists else {}


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Read a safetensors file. The library's NumPy loader copies less, but knows no 8-bit floats."""
    with reading(path):
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            if all(file.get_slice(name).get_dtype() in _NUMPY_LOADS for name in names):
                return {name: _read_tensor(file, path, name) for name in names}
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    arrays = {}
    for name, tensor in sorted(tensors.items()):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            message = f'"{name}" has the type {tensor["dtype"]}, which is not read'
            raise InputError(message, Position(display_path(path)), hint="save it as float32")
        values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _read_tensor(file: Any, path: Path, name: str) -> np.ndarray:
    """Read one array. A large one gets its own mapping, whose pages stop counting as memory after."""
    if np.prod(file.get_slice(name).get_shape()) < 1 << 16:
        return file.get_tensor(name)
    with safetensors.safe_open(path, "numpy") as own:
        return own.get_tensor(name)


def _check_plain_numbers(arrays: Mapping[str, np.ndarray], file: Position) -> None:
    """Refuse arrays whose type was lost in saving, and quantized ones that need their scales."""
    scales = {name.rpartition(".")[0]: name for name in arrays if _SCALE.search(name)}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            continue
        if array.dtype.type is np.void:
            hint = "NumPy's files cannot record bfloat16 or float8; save it as float32"
            raise InputError(f'"{name}" holds records or bytes of no known type', file, hint=hint)
        scale = scales.get(name) or scales.get(name.rpartition(".")[0])
        if scale and array.itemsize == 1 and array.ndim > 1 and array.dtype != bool:
            raise InputError(
                f'"{name}" is quantized to {array.dtype}, with its scale in "{scale}"',
                file,
                hint="dequantize the weights, and save them as floats without scales",
            )


def safetensors_bytes(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """Serialize arrays as a safetensors file, with singax's format version in its metadata."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(tensors, {"singax_format": str(EXPORT_FORMAT), **metadata})


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray], **metadata: str) -> None:
    """Write the file of `safetensors_bytes`, without a copy of the arrays in memory."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = metadata or {"singax_format": str(EXPORT_FORMAT)}
    with writing(path), replacing(path) as scratch:
        mode = scratch.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        scratch.chmod(mode)  # the library leaves a file that only its owner can read


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an ``.npz`` file atomically."""
    with writing(path), replacing(path) as scratch:
        npz.write_arrays(scratch, arrays)
