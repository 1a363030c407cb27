"""The base class of the Dask actors that run worker groups and server groups."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import get_worker

from singax.base.errors import RunError, SingaxError

_CHECK_SECONDS = 0.5


class GroupActor:
    """A worker or server group as a Dask actor, whose coroutines run on its Dask worker's event loop."""

    def __init__(self, name: str) -> None:
        self._name = name

    async def _wait_until_released(self) -> None:
        """Wait until Dask drops this actor, as it does when the driver ends or is killed."""
        actors = get_worker().state.actors
        while self in actors.values():
            await asyncio.sleep(_CHECK_SECONDS)

    @contextmanager
    def _as_run_error(self) -> Iterator[None]:
        """Raise any failure as a singax error, which the driver can tell from a lost connection."""
        try:
            yield
        except SingaxError:
            raise
        except Exception as error:
            raise RunError(f"{self._name} failed: {type(error).__name__}: {error}") from error
