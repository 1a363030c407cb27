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

_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


@dataclass(frozen=True)
class Progress:
    """The part of the training state that lives on the host.

    Attributes:
        best_step: The step of the best validation result so far, which is ``best_value``.
        stale: Validations since early stopping saw an improvement, to ``settled_value``.
        plateau: Validations since the plateau schedule cut the rate, or saw ``plateau_value``.
        rate_factor: The product of those cuts.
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
    progress: Progress
    arrays: Mapping[str, np.ndarray]

    def group(self, name: str) -> dict[str, np.ndarray]:
        """The arrays under ``name/``."""
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def weights(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The parameters (their average, if one is kept) and the statistics to predict with."""
        return self.group("params") | self.group("average"), self.group("state")


class DamagedCheckpoint(InputError):
    pass


class Checkpoints:
    """A folder with a subfolder for each saved step, which appears only once it is whole."""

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
        import orbax.checkpoint as ocp

        path = self.path / str(step)
        try:
            notes = self._notes(step)
            with _orbax() as reader:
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
            if isinstance(error, OSError) and error.errno not in (None, *_MISSING):
                raise  # no permission, or a failing file system: the checkpoint may be whole
            _ignore_abandoned_reads()
            cause = str(error).partition("\n")[0][:120] or type(error).__name__
            message = f"the checkpoint {self}/{step} is damaged ({cause})"
            raise DamagedCheckpoint(message) from None
        return Checkpoint(progress, arrays)

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, with a warning for each damaged one after it."""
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

    def tidy(self, resumed_step: int) -> None:
        """Clear what a kill left half written, and set the damaged later checkpoints aside."""
        for leftover in [*self.path.glob("*.orbax-checkpoint-tmp*"), *self.path.glob("*.deleted")]:
            shutil.rmtree(leftover, ignore_errors=True)
        for step in self.steps():
            if step > resumed_step:
                aside = self._aside(step, [entry.name for entry in self.path.iterdir()])
                (self.path / str(step)).rename(self.path / aside)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Start writing; the arrays must not change meanwhile. Then all but ``keep`` go."""
        self.wait()
        self._pending = self._writer.submit(self._write, checkpoint, keep)

    def wait(self) -> None:
        """Return when the last save is on disk, or raise its failure."""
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
        import orbax.checkpoint as ocp  # slow to import, so it happens here, beside the training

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
        with _orbax() as writer:
            writer.save(self.path / str(checkpoint.progress.step), items)
        self._commit(checkpoint.progress.step)
        self._prune(keep, checkpoint.progress.best_step)

    def _commit(self, step: int) -> None:
        """Orbax has renamed the folder, so on a file system nothing is left to do."""

    def _prune(self, keep: int, best: int | None) -> None:
        steps = self.steps()
        kept = {*steps[:keep], best}
        # A fall back to an older checkpoint must still find the one that it calls the best.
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

    def _aside(self, step: int, taken: Collection[str]) -> str:
        names = (f"damaged-{step}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def _read_notes(self, step: int) -> bytes:
        return (self.path / str(step) / "notes/metadata").read_bytes()

    def _notes(self, step: int) -> dict[str, Any]:
        notes: dict[str, Any] = json.loads(self._read_notes(step))
        check_format(notes["format"], FORMAT, f"checkpoint {step}")
        return notes


def _checksum(arrays: Mapping[str, np.ndarray], progress: Mapping[str, Any]) -> int:
    """TensorStore checks its index, but a changed byte among the values can pass unnoticed."""
    crc = zlib.crc32(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), crc))
    return crc


@contextmanager
def _orbax() -> Iterator[Any]:
    """A checkpointer for this process alone: it holds whole arrays, and waits for no other."""
    import orbax.checkpoint as ocp

    own = jax.process_index() if jax.distributed.is_initialized() else 0
    alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(own, {own})}
    handlers = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(**alone), notes=ocp.JsonCheckpointHandler(**alone)
    )
    options = ocp.CompositeOptions(**alone)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=handlers)
    with _quiet_orbax(), ocp.Checkpointer(handler, **alone) as checkpointer:
        yield checkpointer


@contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax logs tracebacks of the failures that it also raises, and installs a root handler."""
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
    """When one read fails, Orbax closes its event loop, and each of the others prints a traceback
    as it ends, at some later time.
    """
    report = sys.unraisablehook

    def filtered(failure: Any) -> None:
        if failure.exc_type is not RuntimeError or str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = filtered
