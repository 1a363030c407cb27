"""What every test shares: the two tiers, XLA's settings, the allowed skips and scratch folders."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import jax
import pytest

import singax.job  # noqa: F401 (it fills the registries)
from singax.base.registry import Registry
from singax.kernels import native

jax.config.update("jax_num_cpu_devices", 8)
# An accelerator's default products are rounder than the tolerances here.
jax.config.update("jax_default_matmul_precision", "highest")

# The tests compile thousands of tiny programs and run each a few times. These flags cut the time
# of a compilation to a third.
FAST_COMPILATION = {
    "--xla_backend_optimization_level": "0",
    "--xla_llvm_disable_expensive_passes": "true",
    "--xla_cpu_use_fusion_emitters": "false",
    "--xla_cpu_parallel_codegen_split_count": "1",
}

# A skip for any other reason fails, so that a missing package or build cannot pass unseen.
ALLOWED_SKIPS = {
    "PyTorch is not installed",
    "Fashion-MNIST is not installed",
    "Caffe's examples are not at hand",
    "SINGA's examples are not at hand",
    "there is no C++ compiler to build the native kernels",
    "the native kernels are for the CPU",
    "there is a GPU",
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--optimized", action="store_true", help="compile with XLA's defaults, as users do"
    )


def pytest_configure(config):
    # Workers and subprocesses inherit the environment that is set up here.
    if not hasattr(config, "workerinput"):
        os.environ["SINGAX_CACHE"] = os.environ.get("SINGAX_TEST_CACHE") or fresh_cache(config)
        if not config.getoption("optimized"):
            os.environ["XLA_FLAGS"] = (
                f"{fast_compilation_flags()} {os.environ.get('XLA_FLAGS', '')}"
            )
    jax.config.update("jax_compilation_cache_dir", f"{os.environ['SINGAX_CACHE']}/compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Tracing allocates so many objects that the default threshold costs a tenth of the run.
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Spare the collection that ends each `singax.train` from going through earlier tests' objects."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


def fresh_cache(config):
    folder = tempfile.mkdtemp(prefix="singax-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


def fast_compilation_flags():
    """The flags of FAST_COMPILATION that this jaxlib has; an unknown one would abort the process."""
    usage = subprocess.run(
        [sys.executable, "-c", "import jax; jax.devices()"],
        env=os.environ | {"XLA_FLAGS": "--help", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    ).stderr
    return " ".join(f"{flag}={to}" for flag, to in FAST_COMPILATION.items() if f"{flag}=" in usage)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Leave the slow tests for --all, unless the command line names them or their file."""
    if config.getoption("all"):
        return
    named = {Path(config.invocation_params.dir, a.split("::")[0]).resolve() for a in config.args}
    left = {item for item in items if item.get_closest_marker("slow") and item.path not in named}
    items[:] = [item for item in items if item not in left]
    config.left_for_all = len(left)
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_for_all"] = len(left)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect tests, so the count comes from them."""
    if count := getattr(node, "workeroutput", {}).get("left_for_all"):
        node.config.left_for_all = count


def pytest_terminal_summary(terminalreporter, config):
    if count := getattr(config, "left_for_all", 0):
        terminalreporter.write_line(f"{count} slow tests were left for `scripts/test --all`")


def fail_unexpected_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIPS:
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that is not in ALLOWED_SKIPS: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.fixture(autouse=True)
def _scratch_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    """Loading a job with a mistake opens its data, which for MNIST would fetch it."""

    def urlopen(*args, **kwargs):
        raise urllib.error.URLError("the tests are offline")

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)


@pytest.fixture(autouse=True)
def _forget_registrations():
    """What a test registers is gone for the next, which may walk a whole registry."""
    before = {kind: dict(registry) for kind, registry in Registry.families.items()}
    yield
    for kind, members in before.items():
        Registry.families[kind]._members = members


@pytest.fixture
def instruction_sets():
    """The builds of the native CPU kernels that run here, for a test that needs one."""
    if jax.default_backend() != "cpu":
        pytest.skip("the native kernels are for the CPU")
    if not (native.instruction_sets() or shutil.which("c++")):
        pytest.skip("there is no C++ compiler to build the native kernels")
    assert native.instruction_sets(), "the native kernels were not built; install singax again"
    return native.instruction_sets()
