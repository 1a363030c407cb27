"""A model's safetensors files, whole or in shards, read one array at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the bfloat16 that safetensors asks for)
import numpy as np
import safetensors

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.pretrained.hub import Repository
from singax.pretrained.settings import JsonFile, Settings

WEIGHTS = "model.safetensors"

_FLOATS = ("F16", "BF16", "F32", "F64")


class _Index(Settings):
    weight_map: dict[str, str]


def weight_files(repository: Repository) -> list[Path]:
    """The safetensors file of a model, or its shards, downloaded if need be."""
    if whole := repository.find(WEIGHTS):
        return [whole]
    if index := JsonFile.find(repository, f"{WEIGHTS}.index.json"):
        return list(map(repository.file, sorted(set(index.parse(_Index).weight_map.values()))))
    hint = (
        "pickled weights, such as pytorch_model.bin, are never read, as they can run code; "
        "load the model in Transformers, and save_pretrained writes safetensors"
    )
    raise repository.lacks(WEIGHTS, hint)


class Weights:
    """The arrays of a model by name. Only the headers are read at first.

    Attributes:
        shapes: The shape of each stored array.
    """

    def __init__(self, repository: Repository) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for path in weight_files(repository):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dictionary)
                    if self._files.setdefault(name, path) != path:
                        cause = f'"{name}" is in {self._files[name].name} too'
                        raise InputError(cause, Position(display_path(path)))
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())

    def position(self, name: str) -> Position:
        """The file that holds an array."""
        return Position(display_path(self._files[name]))

    def read(self, name: str) -> np.ndarray:
        """One array of floats, in its stored type."""
        # Opened for each array, since the pages of a mapped file count as memory until it closes.
        with _opened(self._files[name]) as file:
            if (dtype := file.get_slice(name).get_dtype()) in _FLOATS:
                return np.asarray(file.get_tensor(name))
        raise InputError(
            f'"{name}" has the type {dtype}: quantized weights are not supported',
            self.position(name),
            hint="use the model's float32, float16 or bfloat16 weights",
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with reading(path), path.open("rb") as start:
        check_not_placeholder(start.read(200), path)
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(
            "this safetensors file is damaged or cut off",
            Position(display_path(path)),
            detail=str(error),
            hint="delete it, and download or copy it again",
        ) from None
