"""Who computes which batch, and which step each gradient becomes.

Batches are lent in order, and steps are numbered as their gradients arrive. So a slow group delays
only its own batch, and the batch of a lost group is lent again.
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
class Loan:
    """A batch, for the parameters that the group's server has after ``updates`` updates."""

    batch: int
    updates: int
    expires: float


class Turn(NamedTuple):
    """A gradient's place: after ``updates`` of its server, and after ``step`` steps of the run."""

    updates: int
    step: int


class Tally(NamedTuple):
    """Where the run stands.

    Attributes:
        updates: Those of each server.
        waited: The seconds that all groups together have spent reading their batches.
        overdue: The groups whose batch has just been taken back.
    """

    step: int
    updates: tuple[int, ...]
    waited: float = 0.0
    overdue: tuple[int, ...] = ()


class Ledger:
    """Steps are made only during `run`. Meanwhile the groups compute on, and their gradients wait."""

    def __init__(self, groups: Groups, step: int, total_steps: int) -> None:
        self._groups, self._total = groups, total_steps
        self._step = self._limit = self._next_batch = step
        self._updates = [0] * groups.server_groups
        self._loans: dict[int, Loan] = {}
        self._returned: list[int] = []
        self._lost: set[int] = set()
        self._queues: list[list[int]] = [[] for _ in self._updates]
        self._waited = 0.0
        self._closed = False
        self._changed = asyncio.Condition()
        self._at_limit = asyncio.Event()

    async def run(self, limit: int, seconds: float, lost: Collection[int] = ()) -> Tally:
        """Let steps be made up to step ``limit``, or until the time is over."""
        now = time.monotonic()
        self._lost.update(lost)
        overdue = {group for group, loan in self._loans.items() if loan.expires < now} - self._lost
        for group in (overdue | self._lost) & self._loans.keys():
            heapq.heappush(self._returned, self._loans.pop(group).batch)
        self._limit = limit
        self._at_limit.clear()
        await self._announce()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._at_limit.wait(), seconds)
        self._limit = self._step
        return Tally(self._step, tuple(self._updates), self._waited, tuple(sorted(overdue)))

    async def lend(self, group: int) -> Loan | None:
        """The group's next batch, as soon as there is one; None when the run is over."""
        server = self._groups.server_of(group)
        queue = self._queues[server]
        queue.append(group)
        await self._until(
            lambda: group in self._lost or (queue[0] == group and self._can_lend(server))
        )
        queue.remove(group)
        loan = None if self._closed or group in self._lost else self._new_loan(group)
        await self._announce()
        return loan

    async def commit(self, group: int, waited: float = 0.0) -> tuple[Turn | None, Loan | None]:
        """The turn of the group's gradient, unless its batch was taken back.

        The next batch comes with it if that takes no waiting, which saves the server a call.
        """
        if group in self._loans:
            self._loans[group].expires = float("inf")
        await self._until(lambda: group not in self._loans or self._can_commit(group))
        if self._closed or self._loans.pop(group, None) is None:
            return None, None
        server = self._groups.server_of(group)
        turn = Turn(self._updates[server], self._step)
        self._updates[server] += 1
        self._step += 1
        self._waited += waited
        if self._step == self._limit:
            self._at_limit.set()
        first_in_line = not self._queues[server] and self._can_lend(server)
        loan = self._new_loan(group) if first_in_line else None
        await self._announce()
        return turn, loan

    async def close(self) -> None:
        self._closed = True
        await self._announce()

    def _new_loan(self, group: int) -> Loan:
        if self._returned:
            batch = heapq.heappop(self._returned)
        else:
            batch, self._next_batch = self._next_batch, self._next_batch + 1
        updates = self._updates[self._groups.server_of(group)]
        self._loans[group] = Loan(batch, updates, time.monotonic() + self._groups.group_patience)
        return self._loans[group]

    def _can_lend(self, server: int) -> bool:
        bound = self._groups.max_staleness
        left = bool(self._returned) or self._next_batch < self._total
        return left and (bound is None or len(self._borrowers(server)) <= bound)

    def _can_commit(self, group: int) -> bool:
        """Whether the other gradients could all follow this one within the bound, oldest first."""
        bound, server = self._groups.max_staleness, self._groups.server_of(group)
        if self._step >= self._limit:
            return False
        if bound is None:
            return True
        others = [self._loans[other] for other in self._borrowers(server) if other != group]
        turns = enumerate(others, self._updates[server] + 1)
        return all(turn - loan.updates <= bound for turn, loan in turns)

    def _borrowers(self, server: int) -> list[int]:
        """Oldest first."""
        return [group for group in self._loans if self._groups.server_of(group) == server]

    async def _until(self, ready: Callable[[], bool]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or ready())

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()
