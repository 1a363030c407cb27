import asyncio
import random
from dataclasses import dataclass

import pytest

from singax.distributed.parameter_server.batch_scheduler import Ledger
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


async def work(ledger, group, delay, made):
    loan = None
    while loan := loan or await ledger.lend(group):
        await turns(delay(group))
        turn, following = await ledger.commit(group)
        if turn:
            made.append(Update(group, loan.batch, turn.step, turn.updates - loan.updates))
        loan = following


def simulate(groups, delay, steps, pause_every, start=0):
    async def run():
        ledger, made = Ledger(groups, start, steps), []
        tasks = [
            asyncio.create_task(work(ledger, g, delay, made)) for g in range(groups.worker_groups)
        ]
        for limit in [*range(start + pause_every, steps, pause_every), steps]:
            tally = await ledger.run(limit, 30)
            await turns(3)
            assert tally.step == limit == start + len(made) == start + sum(tally.updates)
        await ledger.close()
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
        ledger, made = Ledger(Groups(worker_groups=2, max_staleness=0), 0, 3), []
        await ledger.lend(0)
        task = asyncio.create_task(work(ledger, 1, lambda _: 0, made))
        assert (await ledger.run(3, 0.01)).step == 0
        assert (await ledger.run(3, 30, lost={0})).step == 3
        assert [u.batch for u in made] == [0, 1, 2]
        assert await ledger.commit(0) == (None, None) and await ledger.lend(0) is None
        await ledger.close()
        await task

    asyncio.run(run())


def test_a_silent_group_forfeits_its_batch_and_may_come_back():
    async def run():
        ledger = Ledger(Groups(worker_groups=2, group_timeout=1e-9), 0, 5)
        await ledger.lend(0)
        await ledger.lend(1)
        delivered = asyncio.create_task(ledger.commit(1))  # it waits for the driver, so is not late
        await asyncio.sleep(0.001)
        assert (await ledger.run(1, 30)).overdue == (0,)
        assert (await delivered)[1].batch == 0
        assert await ledger.commit(0) == (None, None)
        assert (await ledger.lend(0)).batch == 2

    asyncio.run(run())
