import os
import shutil
import tempfile

import jax
import pytest

import singax.job  # noqa: F401 (it fills the registries)
from singax.base.registry import Registry

jax.config.update("jax_num_cpu_devices", 8)
# An accelerator's default products are rounder than the tolerances here.
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_configure(config):
    """One cache for the whole run, which its workers and subprocesses inherit.

    It is a fresh one, unless SINGAX_TEST_CACHE names a folder to keep compiled programs in.
    """
    if kept := os.environ.get("SINGAX_TEST_CACHE"):
        os.environ["SINGAX_CACHE"] = kept
    elif not hasattr(config, "workerinput"):
        os.environ["SINGAX_CACHE"] = folder = tempfile.mkdtemp(prefix="singax-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    jax.config.update("jax_compilation_cache_dir", f"{os.environ['SINGAX_CACHE']}/compiled")


@pytest.fixture(autouse=True)
def _scratch_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _forget_registrations():
    """What a test registers is gone for the next, which may walk a whole registry."""
    before = {kind: dict(registry) for kind, registry in Registry.families.items()}
    yield
    for kind, members in before.items():
        Registry.families[kind]._members = members
