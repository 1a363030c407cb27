"""A model's safetensors files, whole or in shards, read one array at a time."""

from collections.abc import Iterable, Iterator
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
_NO_PICKLES = (
    "pickled weights, such as pytorch_model.bin, are never read, as they can run code; "
    "load the model in its own library, and save it as safetensors"
)


class _Index(Settings):
    weight_map: dict[str, str]


def weight_files(repository: Repository) -> list[Path]:
    """The safetensors file of a model, or its shards, downloaded if need be."""
    if whole := repository.find(WEIGHTS):
        return [whole]
    if index := JsonFile.find(repository, f"{WEIGHTS}.index.json"):
        return list(map(repository.file, sorted(set(index.parse(_Index).weight_map.values()))))
    refuse_adapter(repository)
    raise repository.lacks(WEIGHTS, _NO_PICKLES)


def refuse_adapter(repository: Repository) -> None:
    """Raise an `InputError` if the files are those of a PEFT adapter."""
    if repository.find("adapter_config.json"):
        hint = "merge it into its base model with PEFT's merge_and_unload, and save that"
        raise InputError(f"{repository} is an adapter, not a whole model", hint=hint)


class Weights:
    """The arrays of a model by name. Only the headers are read at first.

    Args:
        folders: Subfolders with weights of their own, whose names get the prefix ``FOLDER/``.

    Attributes:
        shapes: The shape of each stored array.
    """

    def __init__(self, repository: Repository, folders: Iterable[str] = ()) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(repository):
            self._add(path, "")
        for folder in folders:
            if not (found := repository.find(f"{folder}/{WEIGHTS}")):
                raise repository.lacks(f"{folder}/{WEIGHTS}", _NO_PICKLES)
            self._add(found, f"{folder}/")

    def _add(self, path: Path, prefix: str) -> None:
        with _opened(path) as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dictionary)
                first, _ = self._places.setdefault(prefix + key, (path, key))
                if first != path:
                    raise InputError(
                        f'"{key}" is in {first.name} too', Position(display_path(path))
                    )
                self.shapes[prefix + key] = tuple(file.get_slice(key).get_shape())

    def position(self, name: str) -> Position:
        """The file that holds an array."""
        return Position(display_path(self._places[name][0]))

    def read(self, name: str) -> np.ndarray:
        """One array of floats, in its stored type."""
        path, key = self._places[name]
        # Opened for each array, since the pages of a mapped file count as memory until it closes.
        with _opened(path) as file:
            if (dtype := file.get_slice(key).get_dtype()) in _FLOATS:
                return np.asarray(file.get_tensor(key))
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
