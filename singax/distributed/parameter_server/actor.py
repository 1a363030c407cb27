"""What the actors of a run have in common."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import get_worker

from singax.base.errors import RunError, SingaxError

_CHECK_SECONDS = 0.5


class Member:
    """A Dask actor. Its methods are coroutines, which run on the Dask worker's event loop."""

    def __init__(self, name: str) -> None:
        self._name = name

    async def _dismissal(self) -> None:
        """Returns once Dask has dropped the actor, as it does when the driver ends or is killed."""
        actors = get_worker().state.actors
        while self in actors.values():
            await asyncio.sleep(_CHECK_SECONDS)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Make any failure one of our errors, which the driver can tell from a lost connection."""
        try:
            yield
        except SingaxError:
            raise
        except Exception as error:
            raise RunError(f"{self._name} failed: {type(error).__name__}: {error}") from error
