"""Assigning batches to asynchronous workers, and step numbers to their gradients.

Batches are leased out in order, and steps are numbered as gradients arrive. A slow worker group
therefore delays only its own batch, and the batch of a lost group is leased to another.
"""

import asyncio
import heapq
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from singax.job.sections.worker_groups import Groups


@dataclass
class Lease:
    """A worker group's right to compute the gradients of one batch.

    Attributes:
        batch: The batch's index in the run.
        updates: The version of the parameters to use: the update count of the group's server.
        expires: The `time.monotonic` time after which the batch may go to another group.
    """

    batch: int
    updates: int
    expires: float


class UpdateSlot(NamedTuple):
    """When to apply a gradient: after ``updates`` updates of its server and ``step`` of the run."""

    updates: int
    step: int


class RunProgress(NamedTuple):
    """How far an asynchronous run has come, as the batch scheduler reports it to the driver.

    Attributes:
        step: The number of steps made, over all servers.
        updates: The number of updates that each server has made.
        waited: The seconds that all groups together have spent reading their batches.
        overdue: The worker groups whose leases have just expired.
    """

    step: int
    updates: tuple[int, ...]
    waited: float = 0.0
    overdue: tuple[int, ...] = ()


class BatchScheduler:
    """Leases batches to worker groups and orders their gradients, within ``cluster.max_staleness``.

    Gradients are committed only during `run`. Between calls the workers keep computing and their
    gradients wait, so that the driver sees a consistent state.
    """

    def __init__(self, groups: Groups, step: int, total_steps: int) -> None:
        self._groups, self._total = groups, total_steps
        self._step = self._limit = self._next_batch = step
        self._updates = [0] * groups.server_groups
        self._leases: dict[int, Lease] = {}
        self._returned: list[int] = []
        self._lost: set[int] = set()
        self._queues: list[list[int]] = [[] for _ in self._updates]
        self._waited = 0.0
        self._closed = False
        self._changed = asyncio.Condition()
        self._at_limit = asyncio.Event()

    async def run(self, limit: int, seconds: float, lost: Collection[int] = ()) -> RunProgress:
        """Commit gradients until step ``limit``, or for ``seconds`` at most.

        Expired leases, and those of the ``lost`` worker groups, are first taken back.
        """
        now = time.monotonic()
        self._lost.update(lost)
        expired = {group for group, lease in self._leases.items() if lease.expires < now}
        overdue = expired - self._lost
        for group in (overdue | self._lost) & self._leases.keys():
            heapq.heappush(self._returned, self._leases.pop(group).batch)
        self._limit = limit
        self._at_limit.clear()
        await self._notify()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._at_limit.wait(), seconds)
        self._limit = self._step
        return RunProgress(self._step, tuple(self._updates), self._waited, tuple(sorted(overdue)))

    async def acquire(self, group: int) -> Lease | None:
        """Wait for a lease on a worker group's next batch; None if the run is over or the group lost."""
        server = self._groups.server_of(group)
        queue = self._queues[server]
        queue.append(group)
        await self._wait_until(
            lambda: group in self._lost or (queue[0] == group and self._can_acquire(server))
        )
        queue.remove(group)
        lease = None if self._closed or group in self._lost else self._new_lease(group)
        await self._notify()
        return lease

    async def commit(
        self, group: int, waited: float = 0.0
    ) -> tuple[UpdateSlot | None, Lease | None]:
        """End a worker group's lease, and wait until its gradient may be applied.

        Args:
            waited: The seconds that the group spent reading the batch.

        Returns:
            The gradient's slot, or None if the lease was taken back; and the group's next lease if
            that needs no waiting, which saves the server a call.
        """
        if group in self._leases:
            self._leases[group].expires = float("inf")
        await self._wait_until(lambda: group not in self._leases or self._can_commit(group))
        if self._closed or self._leases.pop(group, None) is None:
            return None, None
        server = self._groups.server_of(group)
        slot = UpdateSlot(self._updates[server], self._step)
        self._updates[server] += 1
        self._step += 1
        self._waited += waited
        if self._step == self._limit:
            self._at_limit.set()
        first_in_line = not self._queues[server] and self._can_acquire(server)
        lease = self._new_lease(group) if first_in_line else None
        await self._notify()
        return slot, lease

    async def close(self) -> None:
        """End the run, so that every waiting `acquire` and `commit` returns without a lease."""
        self._closed = True
        await self._notify()

    def _new_lease(self, group: int) -> Lease:
        if self._returned:
            batch = heapq.heappop(self._returned)
        else:
            batch, self._next_batch = self._next_batch, self._next_batch + 1
        updates = self._updates[self._groups.server_of(group)]
        self._leases[group] = Lease(
            batch, updates, time.monotonic() + self._groups.group_timeout_seconds
        )
        return self._leases[group]

    def _can_acquire(self, server: int) -> bool:
        """Whether a batch is left, and one more lease on this server keeps the staleness bound."""
        bound = self._groups.max_staleness
        left = bool(self._returned) or self._next_batch < self._total
        return left and (bound is None or len(self._lease_holders(server)) <= bound)

    def _can_commit(self, group: int) -> bool:
        """Whether a group's gradient may be applied now without making another group's too stale."""
        bound, server = self._groups.max_staleness, self._groups.server_of(group)
        if self._step >= self._limit:
            return False
        if bound is None:
            return True
        others = [self._leases[other] for other in self._lease_holders(server) if other != group]
        # At best the others follow this one at once, oldest first.
        slots = enumerate(others, self._updates[server] + 1)
        return all(slot - lease.updates <= bound for slot, lease in slots)

    def _lease_holders(self, server: int) -> list[int]:
        """The worker groups of one server that hold a lease, oldest lease first."""
        return [group for group in self._leases if self._groups.server_of(group) == server]

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or ready())

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
