"""The data that was opened to load a job, kept so that training need not open it again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from singax.base.errors import SingaxError
from singax.base.position import Position
from singax.data import Data, DataSection, Schema, open_data
from singax.data.load import NORMALISERS, open_for_shapes, with_statistics, without_transforms

StoredSchema = Callable[[], Schema | None]


class OpenedData:
    """Holds the data that gave a job its ``$data`` sizes, until `take` hands it on, once."""

    def __init__(
        self, stored_schema: StoredSchema | None = None, inspected: DataSection | None = None
    ) -> None:
        self._stored_schema, self._inspected = stored_schema, inspected
        self._data: Data | None = None
        self._opened: tuple[DataSection, int] | None = None
        self._fitted = False
        self._positions: Mapping[str, Position] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenedData, ()

    def run_schema(self, section: DataSection) -> Schema | None:
        """The stored schema of the run that is inspected, if it was trained with this section."""
        if self._stored_schema and self._inspected and self._inspected == section:
            return self._stored_schema()
        return None

    def open(self, section: DataSection, seed: int, positions: Mapping[str, Position]) -> Data:
        """Open a data section, unless it is the one that is held."""
        if self._data and self._holds(section, seed):
            return self._data
        self._data = None
        # If a run's schema does not suit the data, the job differs, and resuming will say how.
        with suppress(SingaxError):
            resumed = self._stored_schema and not self._inspected and self._stored_schema()
            if schema := resumed or self.run_schema(section):
                self._data = open_data(section, seed=seed, schema=schema, positions=positions)
        self._opened, self._fitted = (section, section.seed_or(seed)), self._data is None
        self._positions = positions
        fit = open_for_shapes if _needs_devices(section) else open_data
        self._data = self._data or fit(section, seed=seed, positions=positions)
        return self._data

    def take(self, section: DataSection, seed: int, schema: Schema | None) -> Data | None:
        """The data, if it is what opening ``section`` with this seed and schema would give."""
        if self._data is None or not self._holds(section, seed):
            return None
        data, self._data = self._data, None
        if schema is not None:
            same = without_transforms(schema) == without_transforms(data.schema)
            return replace(data, schema=schema) if same else None
        if not self._fitted:
            return None
        return with_statistics(section, data, self._positions) if _needs_devices(section) else data

    def _holds(self, section: DataSection, seed: int) -> bool:
        with suppress(ValueError):  # sections that hold different NumPy arrays do not compare
            return self._opened == (section, section.seed_or(seed))
        return False


def _needs_devices(section: DataSection) -> bool:
    """Whether fitting the transforms would start JAX, before the job has said on which devices."""
    return any(isinstance(each, NORMALISERS) for each in section.transforms[1:])


_SHARED: ContextVar[OpenedData | None] = ContextVar("opened_data", default=None)


def opened_data() -> OpenedData:
    """Where a job that is being loaded is to keep its data."""
    return _SHARED.get() or OpenedData()


@contextmanager
def sharing_data(
    stored_schema: StoredSchema | None = None, inspected: DataSection | None = None
) -> Iterator[None]:
    """Make the jobs that are loaded in the block open the same data only once.

    Args:
        stored_schema: Gives the schema of the run that they resume, so that nothing is fitted.
        inspected: That run's data section, if they only inspect the run. See `OpenedData.run_schema`.
    """
    token = _SHARED.set(OpenedData(stored_schema, inspected))
    try:
        yield
    finally:
        _SHARED.reset(token)
