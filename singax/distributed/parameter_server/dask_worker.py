"""The entry point of a local Dask worker process: ``python -m`` this module ``SCHEDULER NAME``.

Dask's own nannies would run the user's script again in each process, and a Ctrl-C would end the
parameter servers before the driver had saved their state.
"""

import asyncio
import signal
import sys
from typing import Any

from singax.processes.lifeline import watch_lifeline
from singax.processes.signals import STOP_SIGNALS


async def _serve(scheduler: str, name: str) -> None:
    from distributed import Worker

    # Importing JAX when the first message arrives would block the event loop.
    from singax.distributed.parameter_server import server, worker  # noqa: F401

    options: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    async with Worker(scheduler, name=name, nthreads=1, memory_limit=0, **options) as dask_worker:
        await dask_worker.finished()


if __name__ == "__main__":
    # A batch system signals every process of a job, and the driver needs this one for its save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    watch_lifeline(save_first=False)
    asyncio.run(_serve(*sys.argv[1:]))
