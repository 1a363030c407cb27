from contextlib import contextmanager

import dask
import pytest
from distributed import LocalCluster


@contextmanager
def threads(count):
    """A Dask cluster within this process, which spares the tests an import of JAX for each group."""
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=False,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def shared():
    with threads(5) as cluster:
        yield cluster


@pytest.fixture
def disposable():
    with threads(3) as cluster:
        yield cluster
