"""Writing a run's logs during training: ``metrics.jsonl`` and TensorBoard events."""

import json
import math
import os
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from singax.base.files import replacing
from singax.base.json_text import to_json
from singax.runs.events import EventWriter


@dataclass(frozen=True)
class Record:
    """One entry of the training log, as callbacks receive it and ``metrics.jsonl`` stores it.

    Attributes:
        phase: ``train``, ``validation``, ``test`` or ``debug``.
        metrics: Losses and metrics by name; for ``train``, over the batches since the last record.
        details: For ``train``: ``epoch``, ``lr``, ``grad_norm``, ``samples_per_second`` and
            ``data_wait_seconds``.
        set: For ``test``, the name of the test set.
    """

    step: int
    phase: str
    metrics: dict[str, float]
    details: dict[str, float] = field(default_factory=dict)
    set: str | None = None

    @property
    def name(self) -> str:
        """The name of the record's data set: the test set's, or else the phase."""
        return self.set or self.phase


class Logs:
    """Appends records to a run's ``metrics.jsonl`` and to its TensorBoard events.

    Args:
        step: The step that the run resumes from, or None for a new run. Later lines are dropped,
            since the run is about to write them again.
        validation_pending: Also drop the validation of ``step`` itself, and all that follows it.

    Attributes:
        tested: The test sets whose results are already logged at ``step``.
    """

    def __init__(self, folder: Path, step: int | None, *, validation_pending: bool = False) -> None:
        first_step = 0 if step is None else step + 1
        path = folder / "metrics.jsonl"
        self.tested: list[str] = []
        if path.exists():
            lines = path.read_bytes().splitlines(keepends=True)
            kept = [line for line in lines if _step_of(line) < first_step]
            if validation_pending:
                kept = list(takewhile(lambda line: not _is_validation(line, step), kept))
            last = [json.loads(line) for line in kept if _step_of(line) == step]
            self.tested = [record["set"] for record in last if "set" in record]
            if kept != lines:
                with replacing(path) as scratch:
                    scratch.write_bytes(b"".join(kept))
        self._file = path.open("ab", buffering=0)
        self._events = EventWriter(folder / "tensorboard", first_step)

    def write(self, record: Record) -> None:
        named = {"set": record.set} if record.set else {}
        line = {"step": record.step, "phase": record.phase, **named, "metrics": record.metrics}
        self._file.write(to_json(line | record.details).encode() + b"\n")
        values = record.details | record.metrics
        self._events.scalars(record.step, {f"{record.name}/{k}": v for k, v in values.items()})

    def sync(self) -> None:
        """Flush the log to disk. Call it before a checkpoint, since a resume keeps these lines."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._events.close()


def _is_validation(line: bytes, step: int | None) -> bool:
    return _step_of(line) == step and json.loads(line).get("phase") == "validation"


def _step_of(line: bytes) -> float:
    """A log line's step; infinity for a line that is damaged or cut off, so that it is dropped."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
