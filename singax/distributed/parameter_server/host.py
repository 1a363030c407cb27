"""The process of one local group: ``python -m`` this module, the scheduler's address, and a name.

Dask's own nannies would run the user's script again in each process, and a Ctrl-C would end the
servers before the driver had saved their state.
"""

import asyncio
import os
import signal
import sys
import threading
from typing import Any


def _exit_with_the_driver() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is written, and however the driver ends, it closes
    os._exit(0)


async def _serve(scheduler: str, name: str) -> None:
    from distributed import Worker

    # Imported here, and not on the event loop when the first message arrives.
    from singax.distributed.parameter_server import server, worker  # noqa: F401

    options: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    async with Worker(scheduler, name=name, nthreads=1, memory_limit=0, **options) as host:
        await host.finished()


if __name__ == "__main__":
    # A batch system signals every process of a job, and the driver needs this one for its save.
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    asyncio.run(_serve(*sys.argv[1:]))
