import asyncio
import random
from dataclasses import dataclass

import pytest

from singax.distributed.parameter_server.batch_scheduler import BatchScheduler
from singax.job.sections.worker_groups import Groups


@dataclass
class Update:
    group: int
    batch: int
    step: int
    staleness: int


async def turns(count):
    """Time that is counted in turns of the event loop, so that each case repeats exactly."""
    for _ in range(count):
        await asyncio.sleep(0)


async def work(scheduler, group, delay, made):
    lease = None
    while lease := lease or await scheduler.acquire(group):
        await turns(delay(group))
        slot, following = await scheduler.commit(group)
        if slot:
            made.append(Update(group, lease.batch, slot.step, slot.updates - lease.updates))
        lease = following


def simulate(groups, delay, steps, pause_every, start=0):
    async def run():
        scheduler, made = BatchScheduler(groups, start, steps), []
        tasks = [
            asyncio.create_task(work(scheduler, g, delay, made))
            for g in range(groups.worker_groups)
        ]
        for limit in [*range(start + pause_every, steps, pause_every), steps]:
            progress = await scheduler.run(limit, 30)
            await turns(3)
            assert progress.step == limit == start + len(made) == start + sum(progress.updates)
        await scheduler.close()
        await asyncio.gather(*tasks)
        return made

    return asyncio.run(run())


@pytest.mark.parametrize("seed", range(40))
def test_each_batch_and_each_step_comes_once_and_the_bound_holds(seed):
    draw = random.Random(seed)
    workers, bound, start = draw.randint(2, 7), draw.choice([None, 0, 1, 2, 5]), draw.randint(0, 9)
    groups = Groups(
        worker_groups=workers, server_groups=draw.randint(1, workers - 1), max_staleness=bound
    )
    made = simulate(groups, lambda g: draw.randint(0, 9 + 20 * g), 90, draw.randint(1, 30), start)
    assert sorted(u.batch for u in made) == sorted(u.step for u in made) == [*range(start, 90)]
    assert {u.group for u in made} == set(range(workers))
    assert bound is None or max(u.staleness for u in made) <= bound


def test_a_slow_group_holds_up_nobody_though_the_run_pauses_at_every_step():
    made = simulate(Groups(worker_groups=3), lambda group: 100 if group else 500, 220, 1)
    assert 18 <= sum(u.group == 0 for u in made) <= 26  # a fifth of what each of the others makes


def test_a_bound_is_used_to_the_full():
    groups = Groups(worker_groups=3, max_staleness=4)
    made = simulate(groups, lambda group: 10 if group else 500, 50, 50)
    assert {u.staleness for u in made if u.group == 0} == {4}


def test_the_batch_of_a_lost_group_is_the_next_to_be_lent():
    async def run():
        scheduler, made = BatchScheduler(Groups(worker_groups=2, max_staleness=0), 0, 3), []
        await scheduler.acquire(0)
        task = asyncio.create_task(work(scheduler, 1, lambda _: 0, made))
        assert (await scheduler.run(3, 0.01)).step == 0
        assert (await scheduler.run(3, 30, lost={0})).step == 3
        assert [u.batch for u in made] == [0, 1, 2]
        assert await scheduler.commit(0) == (None, None) and await scheduler.acquire(0) is None
        await scheduler.close()
        await task

    asyncio.run(run())


def test_a_silent_group_forfeits_its_batch_and_may_come_back():
    async def run():
        scheduler = BatchScheduler(Groups(worker_groups=2, group_timeout=1e-9), 0, 5)
        await scheduler.acquire(0)
        await scheduler.acquire(1)
        delivered = asyncio.create_task(
            scheduler.commit(1)
        )  # it waits for the driver, so is not late
        await asyncio.sleep(0.001)
        assert (await scheduler.run(1, 30)).overdue == (0,)
        assert (await delivered)[1].batch == 0
        assert await scheduler.commit(0) == (None, None)
        assert (await scheduler.acquire(0)).batch == 2

    asyncio.run(run())
