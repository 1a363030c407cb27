"""Checkpoints: named arrays and the trainer's progress, written and verified in the background."""

import itertools
import json
import logging
import shutil
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, RunError, SingaxError
from singax.base.files import display_path
from singax.base.stored import check_format
from singax.runs.frozen import FROZEN_FILE, FrozenFile
from singax.runs.integrity import (
    DamagedCheckpoint,
    finding_damage,
    flush,
    reporting_failed_write,
    verifying,
)

log = logging.getLogger("singax")

FORMAT = 4
NOTES_FILE = "notes/metadata"
"""The JSON file in a checkpoint that holds its format, `Progress`, calibration and checksum."""


@dataclass(frozen=True)
class Progress:
    """The part of the training state that lives on the host, stored with each checkpoint.

    Attributes:
        step: How many steps have been trained.
        best_step: The step of the best validation result so far.
        best_value: The monitored metric at that step.
        settled_value: Early stopping's reference: the last value that counted as an improvement.
        stale: Validations since that improvement.
        plateau_value: The plateau schedule's reference value.
        plateau: Validations since that value, or since the schedule cut the learning rate.
        rate_factor: The product of the cuts so far, which multiplies the learning rate.
        validation_pending: A signal cut this step's validation short, so a resume begins with it.
    """

    step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    settled_value: float | None = None
    stale: int = 0
    plateau_value: float | None = None
    plateau: int = 0
    rate_factor: float = 1.0
    validation_pending: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A training run's saved state at one step.

    Attributes:
        arrays: The train state as host arrays, under names such as ``params/fc1.weight``.
        frozen: The checksum of the run's `FROZEN_FILE`, if the frozen parameters are stored there.
            They are among ``arrays`` when a checkpoint is loaded, and not when it is saved.
        calibration: What was fitted on the validation rows for these weights, as plain data, if
            the job's ``predict`` section needed that.
    """

    progress: Progress
    arrays: Mapping[str, np.ndarray]
    frozen: int | None = None
    calibration: Mapping[str, Any] | None = None

    def group(self, name: str) -> dict[str, np.ndarray]:
        """The arrays whose keys start with ``name/``, without that prefix."""
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def weights(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The ``(params, state)`` to predict with, using the EMA and its statistics, if any."""
        params = self.group("params") | self.group("average")
        return params, self.group("state") | self.group("average_state")


class MissingCheckpoint(DamagedCheckpoint):
    """A checkpoint is not there. A run that is still training may just have pruned it."""


class Checkpoints:
    """A run's checkpoints on disk: a subfolder for each step, which appears only once verified.

    A checkpoint is written as ``STEP.tmp``, read back, flushed to disk and only then renamed. Older
    ones are pruned after that, so a kill or a bad write at any moment leaves those intact.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.frozen = FrozenFile(path.with_name(FROZEN_FILE))
        self._pending: tuple[ThreadPoolExecutor, Future[None]] | None = None

    def __str__(self) -> str:
        return display_path(self.path)

    def steps(self) -> list[int]:
        """The saved steps, newest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def load(self, step: int, *, frozen: bool = True) -> Checkpoint:
        """Read the checkpoint of one step, and verify its checksum.

        Args:
            frozen: Whether to read the `FROZEN_FILE` too.

        Raises:
            DamagedCheckpoint: It is incomplete or corrupt, or (`MissingCheckpoint`) not there.
        """
        try:
            checkpoint = self._read(step)
        except (SingaxError, OSError):
            if step in self.steps():
                raise
            raise MissingCheckpoint(f"the checkpoint {self}/{step} has been deleted") from None
        return self.with_frozen(checkpoint) if frozen else checkpoint

    def with_frozen(self, checkpoint: Checkpoint) -> Checkpoint:
        """A checkpoint with the frozen parameters that it refers to.

        Raises:
            InputError: They are missing or damaged. No other checkpoint would do instead.
        """
        if checkpoint.frozen is None:
            return checkpoint
        frozen = {f"params/{k}": v for k, v in self.frozen.read(checkpoint.frozen).items()}
        return replace(checkpoint, arrays={**frozen, **checkpoint.arrays})

    def newest(self, *, frozen: bool = True) -> Checkpoint | None:
        """The newest readable checkpoint, with a warning for each damaged one; None if none exist.

        Raises:
            InputError: There are checkpoints, and all of them are damaged.
        """
        damaged: dict[int, DamagedCheckpoint] = {}
        while untried := [step for step in self.steps() if step not in damaged]:
            try:
                checkpoint = self.load(untried[0], frozen=frozen)
            except MissingCheckpoint:
                continue  # it was pruned, so there is a newer one
            except DamagedCheckpoint as error:
                damaged[untried[0]] = error
            else:
                for found in damaged.values():
                    log.warning("%s; falling back to step %d", found, untried[0])
                return checkpoint
        if damaged:
            raise InputError(
                f"no checkpoint in {self} can be read",
                detail="\n".join(map(str, damaged.values())),
                hint="restore them from a copy, or train afresh in another folder",
            )
        return None

    def clean_up(self, resumed_step: int) -> None:
        """Delete half-written checkpoints, and rename the damaged ones past ``resumed_step``."""
        for pattern in ("*.tmp", "*.orbax-checkpoint-tmp*", "*.deleted"):
            for leftover in list(self.path.glob(pattern)):
                shutil.rmtree(leftover, ignore_errors=True)
        if resumed_step < 0:  # an earlier job may have left them
            self.frozen.delete()
        for step in self.steps():
            if step > resumed_step:
                aside = self._damaged_name(step, [entry.name for entry in self.path.iterdir()])
                (self.path / str(step)).rename(self.path / aside)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Start writing a checkpoint in the background. Its arrays must not change meanwhile.

        Args:
            keep: How many of the newest checkpoints to keep afterwards, besides the best.
        """
        self.wait()
        thread = ThreadPoolExecutor(1, "singax-checkpoint")
        self._pending = thread, thread.submit(self._write, checkpoint, keep)

    def wait(self) -> None:
        """Block until the last `save` has finished, and raise `RunError` if it failed."""
        if not self._pending:
            return
        (thread, result), self._pending = self._pending, None
        thread.shutdown()
        with reporting_failed_write(f"a checkpoint in {self}"):
            result.result()

    def _read(self, step: int) -> Checkpoint:
        from singax.runs.orbax_io import read_arrays

        folder = self.path / str(step)
        with finding_damage(f"the checkpoint {self}/{step}"):
            notes = json.loads((folder / NOTES_FILE).read_bytes())
            check_format(notes["format"], FORMAT, f"checkpoint {step}")
            arrays, frozen = read_arrays(folder), notes.get("frozen")
            if _checksum(arrays, notes) != notes["crc32"]:
                raise ValueError("its checksum does not match")
            progress = Progress(**notes["progress"])
            if progress.step != step:
                raise ValueError(f"it holds step {progress.step}")
        return Checkpoint(progress, arrays, frozen, notes.get("calibration"))

    def _write(self, checkpoint: Checkpoint, keep: int) -> None:
        from singax.runs.orbax_io import write_folder

        step, notes = checkpoint.progress.step, _notes_of(checkpoint)
        staged = self.path / f"{step}.tmp"
        try:
            write_folder(staged, checkpoint.arrays, notes)
            self._verify(staged, checkpoint, notes)
            self._commit(staged, step)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        if not checkpoint.progress.validation_pending:  # or none might be left as it is replaced
            self._prune(keep, checkpoint.progress.best_step)

    def _verify(self, staged: Path, checkpoint: Checkpoint, notes: Mapping[str, Any]) -> None:
        """Read a new checkpoint back, and raise `RunError` unless it is what was saved."""
        from singax.runs.orbax_io import verify_arrays

        with verifying(f"the checkpoint {self}/{checkpoint.progress.step}"):
            if json.loads((staged / NOTES_FILE).read_bytes()) != notes:
                raise ValueError("its notes differ from what was saved")
            verify_arrays(staged, checkpoint.arrays)

    def _commit(self, staged: Path, step: int) -> None:
        """Make a verified checkpoint count. After a power cut too, it must outlast the pruning.

        It replaces any that was saved at that step with its validation pending.
        """
        for path in [*staged.rglob("*"), staged]:
            flush(path)
        final, replaced = self.path / str(step), self.path / f"{step}.deleted"
        with suppress(FileNotFoundError):
            final.rename(replaced)
        staged.rename(final)
        flush(self.path)
        shutil.rmtree(replaced, ignore_errors=True)

    def _prune(self, keep: int, best: int | None) -> None:
        """Delete old checkpoints, sparing the newest ``keep`` and the best one as of each of those."""
        try:
            steps = self.steps()
            # A run that falls back to an older checkpoint needs the best one as of that step.
            kept = {*steps[:keep], best, *map(self._best_as_of, steps[:keep])}
            for step in steps:  # newest first, so that none outlasts its best one
                if step not in kept:
                    self._delete(step)
        except (OSError, RunError) as error:
            cause = getattr(error, "strerror", None) or error
            log.warning("old checkpoints in %s are left for the next save: %s", self, cause)

    def _best_as_of(self, step: int) -> int | None:
        try:
            best: int | None = json.loads(self._read_notes(step))["progress"]["best_step"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # it is damaged, so nothing will fall back to it
        return best

    def _delete(self, step: int) -> None:
        # NFS keeps a file that a reader has open. `clean_up` gets what is left.
        deleted = (self.path / str(step)).rename(self.path / f"{step}.deleted")
        shutil.rmtree(deleted, ignore_errors=True)

    def _damaged_name(self, step: int, taken: Collection[str]) -> str:
        """An unused folder name under which to keep a damaged checkpoint."""
        names = (f"damaged-{step}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def _read_notes(self, step: int) -> bytes:
        return (self.path / str(step) / NOTES_FILE).read_bytes()


def _notes_of(checkpoint: Checkpoint) -> dict[str, Any]:
    progress = asdict(checkpoint.progress)
    notes = {"format": FORMAT, "progress": progress, "frozen": checkpoint.frozen}
    if checkpoint.calibration:
        notes["calibration"] = checkpoint.calibration
    return notes | {"crc32": _checksum(checkpoint.arrays, notes)}


def _checksum(arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> int:
    """The CRC-32 of a checkpoint's arrays and notes, which goes on from that of the frozen weights.

    TensorStore checks only its index, so a changed byte among the values could pass unnoticed.
    """
    stated = notes["progress"] | notes.get("calibration", {})
    crc = zlib.crc32(json.dumps(stated, sort_keys=True).encode(), notes.get("frozen") or 0)
    for name in sorted(arrays):
        content = np.ravel(arrays[name]).view(np.uint8)  # Python's buffers have no bfloat16
        crc = zlib.crc32(content.data, zlib.crc32(name.encode(), crc))
    return crc
