"""Read-only access to a run for its report, tolerating parts that are missing or damaged."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from singax.base.errors import InputError, SingaxError
from singax.base.files import shell_word
from singax.base.plugins import NEEDS_PLUGIN
from singax.compiler import Net
from singax.data import Schema
from singax.inference import SavedModel, read_saved_model
from singax.job import Job, build_net
from singax.runs.folder import RunFolder
from singax.runs.history import read_history
from singax.runs.remote import as_url
from singax.runs.status import find_runs, read_status

Part = TypeVar("Part")


class RunView:
    """A run or converted folder, read without its lock, so it may still be training.

    The job, net and model are loaded on first use, so a report shows whatever can be read.

    Attributes:
        status: How far the run has come.
        history: The curves in its log.
        last_step: The latest step in its status or its log.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = folder = RunFolder(path)
        status = read_status(folder.path, local=not as_url(path))
        if status is None and (inside := next(find_runs(folder.path, 1), None)):
            first = shell_word(Path(path) / inside[0].name)
            hint = f"name the runs in it, as in: singax report {first}"
            raise InputError(f"{folder} is not a run folder, but a folder of runs", hint=hint)
        if status is None or (status.state == "damaged" and not folder.exists):
            folder.manifest()  # raises the error that says why this is no run folder
        assert status
        self.status, self.history = status, read_history(folder.path, status.losses)
        # The log is ahead of the status in a run that is still training, or that was killed.
        logged = [c.steps[-1] for curves in self.history.metrics.values() for c in curves.values()]
        if status.step is not None and logged:
            self.status = replace(status, step=max(status.step, int(max(logged))))
        self.last_step = max([status.step or 0, *logged])
        self._omitted_by_cause: dict[str, list[str]] = {}

    def __str__(self) -> str:
        return str(self.folder)

    def attempt(self, part: str, make: Callable[[], Part]) -> Part | None:
        """Return ``make()``. If it fails, record that ``part`` is left out, and return None."""
        try:
            return make()
        except SingaxError as error:
            cause, *more = map(str.strip, str(error).split("\n"))
            self.omit(part, f"{cause}; {NEEDS_PLUGIN}" if NEEDS_PLUGIN in more else cause)
            return None

    def omit(self, part: str, cause: str) -> None:
        """Record that a part of the report, such as ``"the curves"``, is left out, and why."""
        self._omitted_by_cause.setdefault(cause, []).append(part)

    def omissions(self) -> list[str]:
        """The parts left out of the report so far, as one line for each cause."""
        return [
            f"{', '.join(dict.fromkeys(parts))}: {cause}"
            for cause, parts in self._omitted_by_cause.items()
        ]

    @cached_property
    def job(self) -> Job:
        return self.model.job if self.status.state == "converted" else self.folder.trained_job()

    @cached_property
    def schema(self) -> Schema:
        converted = self.status.state == "converted"
        return self.model.schema if converted else Schema.from_json(self.folder.manifest().schema)

    @cached_property
    def net(self) -> Net:
        """The net as it was built for training, which needs neither data nor a checkpoint."""
        return build_net(self.job, self.schema)

    @cached_property
    def model(self) -> SavedModel:
        return read_saved_model(self.folder.location)
