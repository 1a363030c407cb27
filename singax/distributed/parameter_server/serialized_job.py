"""Sending a job to Dask workers, with the in-memory data and plug-ins that only the driver has."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.base.registry import Registry
from singax.base.version import __version__
from singax.data import Arrays, Batches, Data, Dataset, Schema, open_split
from singax.data.holdout import Holdout
from singax.data.rows import Rows
from singax.job import Job
from singax.job.sections.cluster import ClusterSection
from singax.prepare import PreparedJob, prepare


@dataclass(frozen=True)
class SerializedJob:
    """A job in the form that the driver sends to its worker and server groups.

    Each group rebuilds the driver's `PreparedJob` from it, without fitting the data again.

    Attributes:
        job: The pickled `Job`. Pickling it here, and not in Dask, reports a failure at the start.
        schema: The fitted data schema, as JSON data.
        rows: The number of training rows.
        fingerprint: The hash of those rows, if the worker groups read them from files themselves.
        version: The driver's singax version, which every group must have too.
    """

    job: bytes
    schema: Any
    rows: int
    fingerprint: str | None
    version: str

    @classmethod
    def of(cls, prepared: PreparedJob, *, with_data: bool) -> "SerializedJob":
        """Serialize a prepared job, ``with_data`` for the workers and without for the servers."""
        job, train = prepared.job, prepared.data.train
        source = job.data.train if with_data else Arrays()
        if isinstance(source, Batches):  # its iterator is spent, and its spool is on this host
            rows = {name: column[np.arange(len(column))] for name, column in source.read().items()}
            source = Arrays(fields=rows)
        # A holdout stays, since it decides which rows are trained on. Only the driver evaluates.
        others = {"validation": job.data.validation, "test": job.data.test}
        unread = {k: Arrays() for k, v in others.items() if not isinstance(v, Holdout | None)}
        job = replace(job, data=job.data.model_copy(update={"train": source, **unread}))
        fingerprint = None if isinstance(source, Arrays) else train.fingerprint
        schema = prepared.data.schema.to_json()
        return cls(_pickled(job), schema, len(train), fingerprint, __version__)

    def for_worker(self) -> PreparedJob:
        """Prepare the job in a worker group, checking that it reads the same data as the driver."""
        job, schema = self._deserialize()
        train = open_split(job.data, "train", seed=job.train.seed, schema=schema)
        if self.fingerprint and train.fingerprint != self.fingerprint:
            raise InputError(
                "a worker group finds other training data than the driver",
                train.rows.origin,
                detail=f"it reads {len(train):,} rows, and the driver {self.rows:,}",
                hint="every host needs the same files at the same paths",
            )
        return prepare(job, schema=schema, data=Data(train, None, {}, schema), trains=False)

    def for_server(self) -> PreparedJob:
        """Prepare the job in a parameter server: on one CPU device, and without reading any data."""
        job, schema = self._deserialize()
        # The learning-rate schedule needs the number of rows.
        blank = Dataset(Rows({"row": np.broadcast_to(0, self.rows)}, Position("<server>")), {})
        job = replace(job, cluster=ClusterSection(device="cpu"))
        return prepare(job, schema=schema, data=Data(blank, None, {}, schema), trains=False)

    def _deserialize(self) -> tuple[Job, Schema]:
        if self.version != __version__:
            raise InputError(
                f"a Dask worker has singax {__version__}, and the driver {self.version}",
                hint="install the same release on every host",
            )
        try:
            return pickle.loads(self.job), Schema.from_json(self.schema)
        except ImportError as error:
            raise InputError(
                f"a Dask worker cannot load the job: {error}",
                hint="install that module on every host; a --plugin FILE.py is sent along",
            ) from None


def _pickled(job: Job) -> bytes:
    try:
        with _plugins_by_value():
            return cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"the job cannot be sent to its worker groups: {error}",
            hint="a source or layer should open files, locks and the like only when it is used",
        ) from None


@contextmanager
def _plugins_by_value() -> Iterator[None]:
    """Make cloudpickle send the code of plug-in modules that a Dask worker could not import."""
    names = {
        member.__module__ for family in Registry.families.values() for member in family.values()
    }
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, names - {"__main__"})):
            if not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _importable(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
