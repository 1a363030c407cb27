"""A run as a page sees it: read without a lock, and piece by piece, since any may be missing."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from singax.base.errors import InputError, SingaxError
from singax.compiler import Net
from singax.data import Schema
from singax.inference import Run
from singax.job import Job, build_net
from singax.runs.folder import RunFolder
from singax.runs.history import read_history
from singax.runs.remote import url
from singax.runs.status import find_runs, read_status

Part = TypeVar("Part")

_TRIES = 3


class Subject:
    """``left_out`` gathers, by the cause, the parts that could not be made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = folder = RunFolder(path)
        status = read_status(folder.path, local=not url(path))
        if status is None and (inside := next(find_runs(folder.path, 1), None)):
            hint = f"name the runs in it, as in: singax report {Path(path) / inside[0].name}"
            raise InputError(f"{folder} is not a run folder, but a folder of runs", hint=hint)
        if status is None or (status.state == "damaged" and not folder.exists):
            folder.manifest()
        assert status
        self.status, self.history = status, read_history(folder.path)
        # The log is written more often than the status, where a run goes on or was killed.
        logged = [c.steps[-1] for curves in self.history.metrics.values() for c in curves.values()]
        if status.step is not None and logged:
            self.status = replace(status, step=max(status.step, int(max(logged))))
        self.last_step = max([status.step or 0, *logged])
        self.left_out: dict[str, list[str]] = {}

    def __str__(self) -> str:
        return str(self.folder)

    def attempt(self, what: str, make: Callable[[], Part]) -> Part | None:
        try:
            return make()
        except SingaxError as error:
            self.leave_out(what, str(error).partition("\n")[0])
            return None

    def leave_out(self, what: str, cause: str) -> None:
        self.left_out.setdefault(cause, []).append(what)

    def omissions(self) -> list[str]:
        return [f"{', '.join(dict.fromkeys(parts))}: {why}" for why, parts in self.left_out.items()]

    @cached_property
    def job(self) -> Job:
        return self.run.job if self.status.state == "converted" else self.folder.trained_job()

    @cached_property
    def schema(self) -> Schema:
        converted = self.status.state == "converted"
        return self.run.schema if converted else Schema.from_json(self.folder.manifest().schema)

    @cached_property
    def net(self) -> Net:
        """As it was trained. This needs neither data nor a checkpoint."""
        return build_net(self.job, self.schema)

    @cached_property
    def run(self) -> Run:
        """The model. A run in progress may prune a checkpoint while it is being read."""
        for _ in range(_TRIES - 1):
            before = self.folder.checkpoints.steps()
            try:
                return Run(self.folder.location)
            except InputError:
                if self.folder.checkpoints.steps() == before:
                    raise
        return Run(self.folder.location)
