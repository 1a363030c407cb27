"""The driver's calls to its Dask actors, with timeouts and detection of lost processes."""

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
from singax.distributed.parameter_server.dask_cluster import lost_error, worker_addresses
from singax.job.sections.worker_groups import Groups

log = logging.getLogger("singax")

_CHECK_SECONDS = 0.25
_GONE = "its process has ended or cannot be reached"


@dataclass(eq=False)
class ActorHandle:
    """A reference to one Dask actor.

    Attributes:
        name: What messages call it.
        address: The address of the Dask worker that hosts it.
        group: The index of its worker group; None for a server group or the batch scheduler.
        actor: Dask's proxy for it, once it has been created.
    """

    name: str
    address: str
    group: int | None = None
    actor: Any = None


class ActorPool:
    """The Dask actors of an asynchronous run: server groups, worker groups and the batch scheduler.

    Losing a server group raises `RunError`. Losing a worker group only logs a warning, unless it
    was the last. A group that does not answer within ``cluster.group_timeout`` counts as lost.

    Args:
        addresses: A Dask worker for each server group, followed by one for each worker group.

    Attributes:
        lost: The indices of the worker groups that have been lost.
    """

    def __init__(self, client: Client, groups: Groups, addresses: list[str]) -> None:
        self._client, self._timeout, count = (
            client,
            groups.group_timeout_seconds,
            groups.server_groups,
        )
        self.servers = [
            ActorHandle(f"server group {n}", at) for n, at in enumerate(addresses[:count])
        ]
        self.workers = [
            ActorHandle(f"worker group {n}", at, n) for n, at in enumerate(addresses[count:])
        ]
        self.scheduler = ActorHandle(self.servers[0].name, addresses[0])
        self.lost: set[int] = set()
        self._training: dict[ActorHandle, Any] = {}
        self._checked_at = time.monotonic()

    def create(self, handle: ActorHandle, kind: type, *arguments: Any) -> None:
        """Construct the actor ``kind(*arguments)`` on the handle's Dask worker."""
        options = {"actor": True, "workers": [handle.address], "key": f"singax-{uuid.uuid4().hex}"}
        handle.actor = self._result(handle, self._client.submit(kind, *arguments, **options))

    def call(self, handle: ActorHandle, method: str, *arguments: Any) -> Any:
        """Call a method of one actor, and wait for its result."""
        return self._result(handle, self._send(handle, method, *arguments))

    def call_all(self, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Make remote calls concurrently, each ``(handle, method, *arguments)``; return the results."""
        pending = [(handle, self._send(handle, *call)) for handle, *call in calls]
        return [self._result(handle, future) for handle, future in pending]

    def start_training(self, handle: ActorHandle, server: ActorHandle) -> None:
        """Start a worker group's training loop against its server, without waiting for it."""
        if future := self._send(handle, "work", handle.group, server.actor):
            self._training[handle] = future

    def check_health(self) -> None:
        """Look for lost groups, and raise any error that a worker group's training loop has raised."""
        if time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        # Read before the Dask workers are listed, so that a lost server is not taken for lost workers.
        ended = {handle: future for handle, future in self._training.items() if future.done()}
        present = set(worker_addresses(self._client, self._timeout).values())
        self._checked_at = time.monotonic()
        for handle in self.servers + self.workers:
            if handle.address not in present:
                self._mark_lost(handle, _GONE)
        for handle, future in ended.items():
            del self._training[handle]
            self._result(handle, future)

    def _send(self, handle: ActorHandle, method: str, *arguments: Any) -> Any:
        """Start a remote call and return its future; None if the worker group is lost."""
        if handle.group in self.lost:
            return None
        try:
            return getattr(handle.actor, method)(*arguments)
        except RuntimeError as error:  # Dask has noticed first
            return self._mark_lost(handle, str(error))

    def _result(self, handle: ActorHandle, future: Any) -> Any:
        """Wait for the result of a remote call; None if it went to a worker group that is lost."""
        waited = 0.0  # not read from the clock, which runs on while the run is suspended
        while handle.group not in self.lost and not _done_soon(future):
            self.check_health()
            if (waited := waited + _CHECK_SECONDS) > self._timeout:
                self._mark_lost(handle, f"no answer in cluster.group_timeout, {self._timeout:g} s")
        try:
            return None if handle.group in self.lost else future.result()
        except SingaxError:
            raise
        except (OSError, CancelledError):
            return self._mark_lost(handle, _GONE)
        except Exception as error:
            raise RunError(
                f"{handle.name} at {handle.address} failed: {type(error).__name__}: {error}\n"
                "  hint: the Dask scheduler and its workers need the driver's singax and Python"
            ) from error

    def _mark_lost(self, handle: ActorHandle, cause: str) -> None:
        if handle.group is None:
            raise lost_error(f"{handle.name} at {handle.address}", cause)
        if handle.group not in self.lost:
            self.lost.add(handle.group)
            if not (left := len(self.workers) - len(self.lost)):
                raise lost_error("the last worker group", cause)
            log.warning("%s at %s is lost: %s; %d go on", handle.name, handle.address, cause, left)


def _done_soon(future: Any) -> bool:
    with suppress(Exception):  # a timeout, or the call's own error, which `result` raises again
        future.result(timeout=_CHECK_SECONDS)
    return future.done()
