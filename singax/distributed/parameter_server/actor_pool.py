"""The actors of a run as the driver sees them: every wait ends, and every loss is noticed."""

import logging
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client

from singax.base.errors import RunError, SingaxError
from singax.distributed.parameter_server.hosting import lost, workers
from singax.job.sections.worker_groups import Groups

log = logging.getLogger("singax")

_WATCH_SECONDS = 0.25
_GONE = "its process has ended or cannot be reached"


@dataclass(eq=False)
class Seat:
    """An actor and its Dask worker. ``group`` is the number of a worker group, which may be lost."""

    name: str
    address: str
    group: int | None = None
    actor: Any = None


class Roster:
    """The loss of a server is a `RunError`. That of a worker group is a warning, unless it is the last.

    Attributes:
        lost: The numbers of the worker groups that are gone.
    """

    def __init__(self, client: Client, groups: Groups, addresses: list[str]) -> None:
        self._client, self._patience, count = client, groups.group_patience, groups.server_groups
        self.servers = [Seat(f"server group {n}", at) for n, at in enumerate(addresses[:count])]
        self.workers = [Seat(f"worker group {n}", at, n) for n, at in enumerate(addresses[count:])]
        self.ledger = Seat(self.servers[0].name, addresses[0])
        self.lost: set[int] = set()
        self._working: dict[Seat, Any] = {}
        self._watched = time.monotonic()

    def create(self, seat: Seat, kind: type, *arguments: Any) -> None:
        options = {"actor": True, "workers": [seat.address], "key": f"singax-{uuid.uuid4().hex}"}
        seat.actor = self._result(seat, self._client.submit(kind, *arguments, **options))

    def ask(self, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Make calls, each a seat, a method's name and its arguments, all at once; give the results."""
        pending = [(seat, self._call(seat, *call)) for seat, *call in calls]
        return [self._result(seat, future) for seat, future in pending]

    def set_to_work(self, seat: Seat, server: Seat) -> None:
        if future := self._call(seat, "work", seat.group, server.actor):
            self._working[seat] = future

    def watch(self) -> None:
        """Raise what a worker group has raised, and look for groups that are gone."""
        if time.monotonic() - self._watched < _WATCH_SECONDS:
            return
        # Noted before the roll is called, so that a lost server is not taken for lost workers.
        ended = {seat: future for seat, future in self._working.items() if future.done()}
        present = set(workers(self._client, self._patience).values())
        self._watched = time.monotonic()
        for seat in self.servers + self.workers:
            if seat.address not in present:
                self._lose(seat, _GONE)
        for seat, future in ended.items():
            del self._working[seat]
            self._result(seat, future)

    def _call(self, seat: Seat, method: str, *arguments: Any) -> Any:
        if seat.group in self.lost:
            return None
        try:
            return getattr(seat.actor, method)(*arguments)
        except RuntimeError as error:  # Dask has noticed first
            return self._lose(seat, str(error))

    def _result(self, seat: Seat, future: Any) -> Any:
        """None if the seat is that of a lost worker group."""
        waited = 0.0  # counted, since the clock runs on while the whole run is suspended
        while seat.group not in self.lost and not _done_soon(future):
            self.watch()
            if (waited := waited + _WATCH_SECONDS) > self._patience:
                self._lose(seat, f"no answer in cluster.group_timeout, {self._patience:g} s")
        try:
            return None if seat.group in self.lost else future.result()
        except SingaxError:
            raise
        except (OSError, CancelledError):
            return self._lose(seat, _GONE)
        except Exception as error:
            raise RunError(
                f"{seat.name} at {seat.address} failed: {type(error).__name__}: {error}\n"
                "  hint: the Dask scheduler and its workers need the driver's singax and Python"
            ) from error

    def _lose(self, seat: Seat, cause: str) -> None:
        if seat.group is None:
            raise lost(f"{seat.name} at {seat.address}", cause)
        if seat.group not in self.lost:
            self.lost.add(seat.group)
            if not (left := len(self.workers) - len(self.lost)):
                raise lost("the last worker group", cause)
            log.warning("%s at %s is lost: %s; %d go on", seat.name, seat.address, cause, left)


def _done_soon(future: Any) -> bool:
    with suppress(Exception):  # the time is over, or the future has an error that it keeps
        future.result(timeout=_WATCH_SECONDS)
    return future.done()
