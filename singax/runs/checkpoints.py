"""Checkpoints: named arrays and the trainer's progress, written by Orbax in the background."""

import errno
import functools
import itertools
import json
import logging
import shutil
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np

from singax.base.errors import InputError, RunError, SingaxError
from singax.base.files import display_path
from singax.base.stored import check_format

log = logging.getLogger("singax")

FORMAT = 1
NOTES_FILE = "notes/metadata"
"""The JSON file in a checkpoint that holds its format version, `Progress` and checksum."""

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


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
    """

    step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    settled_value: float | None = None
    stale: int = 0
    plateau_value: float | None = None
    plateau: int = 0
    rate_factor: float = 1.0


@dataclass(frozen=True)
class Checkpoint:
    """A training run's saved state at one step.

    Attributes:
        arrays: The train state as host arrays, under names such as ``params/fc1.weight``.
    """

    progress: Progress
    arrays: Mapping[str, np.ndarray]

    def group(self, name: str) -> dict[str, np.ndarray]:
        """The arrays whose keys start with ``name/``, without that prefix."""
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def weights(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The ``(params, state)`` to predict with, using the EMA of the parameters if there is one."""
        return self.group("params") | self.group("average"), self.group("state")


class DamagedCheckpoint(InputError):
    """A checkpoint is incomplete or fails its checksum, so an earlier one may be used instead."""


class Checkpoints:
    """A run's checkpoints on disk: a subfolder for each step, which appears only once complete."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = ThreadPoolExecutor(1, "singax-checkpoint")
        self._pending: Future[None] | None = None

    def __str__(self) -> str:
        return display_path(self.path)

    def steps(self) -> list[int]:
        """The saved steps, newest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def load(self, step: int) -> Checkpoint:
        """Read the checkpoint of one step, and verify its checksum.

        Raises:
            DamagedCheckpoint: It is missing, incomplete or corrupt.
        """
        import orbax.checkpoint as ocp

        path = self.path / str(step)
        try:
            notes = self._notes(step)
            with _checkpointer() as reader:
                stored = reader.restore(path, ocp.args.Composite(arrays=ocp.args.PyTreeRestore()))
            arrays = {unquote(key): np.asarray(array) for key, array in stored["arrays"].items()}
            if _checksum(arrays, notes["progress"]) != notes["crc32"]:
                raise ValueError("its checksum does not match")
            progress = Progress(**notes["progress"])
            if progress.step != step:
                raise ValueError(f"it holds step {progress.step}")
        except (SingaxError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself too
            if isinstance(error, OSError) and error.errno not in (None, *_MISSING_ERRNOS):
                raise  # no permission, or a failing file system: the checkpoint may be whole
            _ignore_abandoned_reads()
            cause = str(error).partition("\n")[0][:120] or type(error).__name__
            message = f"the checkpoint {self}/{step} is damaged ({cause})"
            raise DamagedCheckpoint(message) from None
        return Checkpoint(progress, arrays)

    def newest(self) -> Checkpoint | None:
        """The newest readable checkpoint, with a warning for each damaged one; None if none exist.

        Raises:
            InputError: There are checkpoints, and all of them are damaged.
        """
        damaged = []
        for step in self.steps():
            try:
                checkpoint = self.load(step)
            except DamagedCheckpoint as error:
                damaged.append(error)
            else:
                for found in damaged:
                    log.warning("%s; falling back to step %d", found, step)
                return checkpoint
        if damaged:
            raise InputError(
                f"no checkpoint in {self} can be read",
                detail="\n".join(map(str, damaged)),
                hint="restore them from a copy, or train afresh in another folder",
            )
        return None

    def clean_up(self, resumed_step: int) -> None:
        """Delete half-written checkpoints, and rename the damaged ones past ``resumed_step``."""
        for leftover in [*self.path.glob("*.orbax-checkpoint-tmp*"), *self.path.glob("*.deleted")]:
            shutil.rmtree(leftover, ignore_errors=True)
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
        self._pending = self._writer.submit(self._write, checkpoint, keep)

    def wait(self) -> None:
        """Block until the last `save` has finished, and raise `RunError` if it failed."""
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except SingaxError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:300]
            raise RunError(
                f"cannot write a checkpoint in {self}: {cause}\n"
                "  hint: the earlier checkpoints are intact; make room, then resume the run"
            ) from error

    def _write(self, checkpoint: Checkpoint, keep: int) -> None:
        import orbax.checkpoint as ocp  # slow to import, so do it on the background thread

        progress = asdict(checkpoint.progress)
        notes = {
            "format": FORMAT,
            "progress": progress,
            "crc32": _checksum(checkpoint.arrays, progress),
        }
        # Orbax makes paths out of keys, and a layer's name can be any text.
        arrays = {quote(name, safe=""): array for name, array in checkpoint.arrays.items()}
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(notes)
        )
        with _checkpointer() as writer:
            writer.save(self.path / str(checkpoint.progress.step), items)
        self._commit(checkpoint.progress.step)
        self._prune(keep, checkpoint.progress.best_step)

    def _commit(self, step: int) -> None:
        """Publish a written checkpoint. On a local disk, Orbax has done so by renaming its folder."""

    def _prune(self, keep: int, best: int | None) -> None:
        """Delete old checkpoints, sparing the newest ``keep`` and the best one as of each of those."""
        steps = self.steps()
        kept = {*steps[:keep], best}
        # A run that falls back to an older checkpoint needs the best one as of that step.
        for step in steps[:keep]:
            try:
                kept.add(self._notes(step)["progress"]["best_step"])
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                continue  # it is damaged, so nothing will fall back to it
            except (OSError, RunError):
                return  # it may be whole; the next save prunes
        for step in set(steps) - kept:
            self._delete(step)

    def _delete(self, step: int) -> None:
        shutil.rmtree((self.path / str(step)).rename(self.path / f"{step}.deleted"))

    def _damaged_name(self, step: int, taken: Collection[str]) -> str:
        """An unused folder name under which to keep a damaged checkpoint."""
        names = (f"damaged-{step}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def _read_notes(self, step: int) -> bytes:
        return (self.path / str(step) / NOTES_FILE).read_bytes()

    def _notes(self, step: int) -> dict[str, Any]:
        notes: dict[str, Any] = json.loads(self._read_notes(step))
        check_format(notes["format"], FORMAT, f"checkpoint {step}")
        return notes


def _checksum(arrays: Mapping[str, np.ndarray], progress: Mapping[str, Any]) -> int:
    """The CRC-32 of a checkpoint's arrays and progress.

    TensorStore checks only its index, so a changed byte among the values could pass unnoticed.
    """
    crc = zlib.crc32(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), crc))
    return crc


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """An Orbax checkpointer that saves whole arrays from this process, and waits for no other."""
    import orbax.checkpoint as ocp

    own = jax.process_index() if jax.distributed.is_initialized() else 0
    local_only = {"multiprocessing_options": ocp.options.MultiprocessingOptions(own, {own})}
    handlers = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(**local_only),
        notes=ocp.JsonCheckpointHandler(**local_only),
    )
    options = ocp.CompositeOptions(**local_only)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=handlers)
    with _quiet_orbax(), ocp.Checkpointer(handler, **local_only) as checkpointer:
        yield checkpointer


@contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Silence Orbax's logging of errors that it also raises, and remove the handler it installs."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    before = [logger.disabled for logger in loggers]
    handlers = logging.root.handlers[:]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        for logger, disabled in zip(loggers, before, strict=True):
            logger.disabled = disabled


@functools.cache
def _ignore_abandoned_reads() -> None:
    """Hide the tracebacks that Orbax's pending reads print after one read has failed.

    Orbax closes its event loop on the failure, and the other reads end at some later time.
    """
    report = sys.unraisablehook

    def filtered(failure: Any) -> None:
        if failure.exc_type is not RuntimeError or str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = filtered
