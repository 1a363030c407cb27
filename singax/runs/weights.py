"""Trained weights: choosing a run's checkpoint, and weights files in and out."""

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

from singax.base.downloads import refuse_stand_in
from singax.base.errors import InputError
from singax.base.files import display_path, reading, replacing, writing
from singax.base.position import Position
from singax.runs.checkpoints import Checkpoint, DamagedCheckpoint
from singax.runs.folder import RunFolder

log = logging.getLogger("singax")

EXPORT_FORMAT = 1
MODEL_WEIGHTS = "weights.safetensors"
"""The file in the folder of a converted model."""

Which: TypeAlias = Literal["best", "last"] | int | None


def choose_checkpoint(folder: RunFolder, which: Which = None) -> tuple[Checkpoint, str]:
    """A checkpoint and what it is: ``best``, ``last`` or ``chosen``. By default the best, if any."""
    saved = folder.checkpoints
    if which not in (None, "best", "last"):
        if not isinstance(which, int) or which not in saved.steps():
            steps = ", ".join(map(str, ["best", "last", *saved.steps()]))
            raise InputError(f"{folder} has no checkpoint {which}", hint=f"choose from {steps}")
        return saved.load(which), "chosen"
    if (last := saved.newest()) is None:
        raise InputError(f"{folder} has no checkpoint yet", hint=f"run: singax train {folder}")
    best = last.progress.best_step
    if which == "best" and best is None:
        raise InputError(f"{folder} has no best checkpoint, since it has not been validated")
    if which == "last" or best is None:
        return last, "last"
    try:
        return last if best == last.progress.step else saved.load(best), "best"
    except DamagedCheckpoint as error:
        if which == "best":
            raise
        log.warning("%s; using the last one instead of the best", error)
        return last, "last"


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Parameters and statistics by name, from a run's or model's folder, safetensors or npz."""
    if (path / MODEL_WEIGHTS).is_file() and not RunFolder(path).exists:
        path /= MODEL_WEIGHTS
    if path.is_dir():
        (folder := RunFolder(path)).manifest()
        params, state = choose_checkpoint(folder)[0].weights()
        return params | state
    with reading(path), path.open("rb") as file:
        start = file.read(200)
    refuse_stand_in(start, path)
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


def safetensors_bytes(arrays: Mapping[str, np.ndarray], notes: Mapping[str, str]) -> bytes:
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(tensors, {"singax_format": str(EXPORT_FORMAT), **notes})


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As ``numpy.savez``, which cannot take a key called ``file``."""
    with writing(path), replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
