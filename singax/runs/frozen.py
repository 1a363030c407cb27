"""A run's frozen parameters, which are stored once for all of its checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.runs import npz
from singax.runs.integrity import (
    DamagedCheckpoint,
    finding_damage,
    flush,
    reporting_failed_write,
    verifying,
)

FROZEN_FILE = "frozen.npz"


class FrozenFile:
    """The file of a run's frozen parameters. A checkpoint refers to it by its checksum."""

    def __init__(self, path: Path) -> None:
        self._path, self._staged = path, path.with_name(f"{path.name}.tmp")

    def __str__(self) -> str:
        return display_path(self._path)

    def read(self, checksum: int) -> dict[str, np.ndarray]:
        """The parameters by name.

        Raises:
            InputError: The file is missing, is damaged, or has another checksum.
        """
        try:
            with self._local_copy() as path, finding_damage(str(self)):
                if not path.exists():
                    raise DamagedCheckpoint(f"{self} is missing")
                if npz.checksum(path) != checksum:
                    raise ValueError("it does not hold this run's weights")
                return dict(npz.each_array(path))
        except DamagedCheckpoint as error:  # which would make a reader try an earlier checkpoint
            raise InputError(
                str(error),
                detail="it holds the frozen weights, which all of the run's checkpoints need",
                hint="restore it from a copy, or from a new run of the same job",
            ) from None

    def write(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Write and verify the file, and return its checksum.

        It returns only then, so ``arrays`` may be views of the memory that training uses.
        """
        try:
            with reporting_failed_write(str(self)):
                npz.write_arrays(self._staged, arrays)
                checksum = self._verify(arrays)
                self._commit()
        finally:
            with suppress(OSError):
                self._staged.unlink()
        return checksum

    def delete(self) -> None:
        for path in (self._path, self._staged):
            path.unlink(missing_ok=True)

    def _verify(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Read the new file back, and return its checksum if it holds ``arrays``."""
        with verifying(str(self)):
            for name, (found, array) in zip(arrays, npz.each_array(self._staged), strict=True):
                if name != found or not np.array_equal(array, arrays[name]):
                    raise ValueError(f"{name} differs from what was saved")
            return npz.checksum(self._staged)

    @contextmanager
    def _local_copy(self) -> Iterator[Path]:
        """Yield the place on the local disk where the file is, if the run has it."""
        yield self._path

    def _commit(self) -> None:
        flush(self._staged)
        self._staged.replace(self._path)
        flush(self._path.parent)
