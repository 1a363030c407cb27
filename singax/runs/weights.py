"""Choosing a run's checkpoint, and reading and writing safetensors and npz files."""

import logging
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import display_path, reading, replacing, writing
from singax.base.position import Position
from singax.runs.checkpoints import Checkpoint, DamagedCheckpoint
from singax.runs.folder import RunFolder

log = logging.getLogger("singax")

EXPORT_FORMAT = 1
MODEL_WEIGHTS = "weights.safetensors"
"""The name of the weights file in a converted model's folder."""

CheckpointChoice: TypeAlias = Literal["best", "last"] | int | None
"""A choice of checkpoint: by name, by step, or None for the best, else the last."""


def choose_checkpoint(folder: RunFolder, choice: CheckpointChoice = None) -> tuple[Checkpoint, str]:
    """Load one checkpoint of a run: by default the best, or without validation, the last.

    Returns:
        The checkpoint and its label: ``best``, ``last``, or ``chosen`` for a given step.
    """
    saved = folder.checkpoints
    if choice not in (None, "best", "last"):
        if not isinstance(choice, int) or choice not in saved.steps():
            steps = ", ".join(map(str, ["best", "last", *saved.steps()]))
            raise InputError(f"{folder} has no checkpoint {choice}", hint=f"choose from {steps}")
        return saved.load(choice), "chosen"
    if (last := saved.newest()) is None:
        raise InputError(f"{folder} has no checkpoint yet", hint=f"run: singax train {folder}")
    best = last.progress.best_step
    if choice == "best" and best is None:
        raise InputError(f"{folder} has no best checkpoint, since it has not been validated")
    if choice == "last" or best is None:
        return last, "last"
    try:
        return last if best == last.progress.step else saved.load(best), "best"
    except DamagedCheckpoint as error:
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
                return dict(archive)
        jnp.dtype("bfloat16")  # safetensors asks NumPy for this type by name, and JAX registers it
        return safetensors.numpy.load_file(path)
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


def safetensors_bytes(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """Serialize arrays as a safetensors file, with singax's format version in its metadata."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(tensors, {"singax_format": str(EXPORT_FORMAT), **metadata})


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an ``.npz`` file atomically. Unlike `numpy.savez`, it can take the key ``file``."""
    with writing(path), replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
