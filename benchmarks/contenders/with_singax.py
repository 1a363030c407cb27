"""Benchmarks singax, with the same compiled step and data loading as ``singax train``."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import singax
from benchmarks.contenders import Run, timed, typical
from benchmarks.contenders.describe import describe
from benchmarks.description import Description
from benchmarks.workloads import BATCHES, Workload
from singax.compiler.runtime import managed_runtime
from singax.data.sources.synthetic import Random
from singax.inference.converted import save_model
from singax.kernels import native
from singax.prepare import prepare
from singax.prepare.warm_start import initial_weights
from singax.profiling.bench import stepper
from singax.profiling.peak import peak_flops
from singax.training.callbacks import Callback, Training
from singax.training.compiled_step import CompiledStep
from singax.training.loader import Loader


def load(workload: Workload, changes: Mapping[str, Any] | None = None) -> singax.Job:
    """Load a workload's job for one device, with as much random data as the other frameworks hold."""
    changes = {"cluster.mesh": {"data": 1}, **(changes or {})}
    if workload.batch:
        changes["train.batch_size"] = workload.batch
    job = singax.load_job(workload.job, {**workload.changes, **changes})
    if not isinstance(job.data.train, Random):
        return job
    changes["data.train.rows"] = BATCHES * job.train.batch_size
    return singax.load_job(workload.job, {**workload.changes, **changes})


def batch_size(workload: Workload) -> int:
    return load(workload).train.batch_size


def description(workload: Workload, folder: Path) -> Description:
    with managed_runtime():
        return describe(load(workload), folder)


@contextmanager
def training(workload: Workload, device: str, **changes: Any) -> Iterator[Run]:
    """Run bare training steps, as ``singax bench`` does."""
    with managed_runtime(), stepper(prepare(load(workload, changes))) as run:
        yield run


@contextmanager
def training_without_native_kernels(workload: Workload, device: str) -> Iterator[Run]:
    """Run training steps as an install without a C++ compiler does: graph passes and plain JAX."""
    with mock.patch.object(native, "library", lambda: None), training(workload, device) as run:
        yield run


@contextmanager
def trainer(workload: Workload, device: str, **changes: Any) -> Iterator[Run]:
    """Run training steps inside ``singax.train``, logging included, in a new run for each turn."""

    def run(steps: int) -> float:
        length = {"train.steps": steps + 1, "train.display_first": 1}
        job, clock = load(workload, changes | length), _Clock()
        with tempfile.TemporaryDirectory() as folder:
            singax.train(job, folder, callbacks=[clock], progress=False)
        return (clock.records[-1] - clock.records[0]) / steps

    yield run


class _Clock(Callback):
    """Notes the time of each training log, before which the loop has waited for the device.

    The first log follows compilation, so the time between the first and the last excludes it.
    """

    def __init__(self) -> None:
        self.records: list[float] = []

    def on_record(self, training: Training, record: object) -> None:
        self.records.append(time.perf_counter())


@contextmanager
def fine_tuning(workload: Workload, device: str, *, batches: int) -> Iterator[Run]:
    """Train a pretrained model on some typical batches of an epoch."""
    with managed_runtime():
        prepared = prepare(load(workload))
        compiled, epoch = CompiledStep(prepared), np.arange(prepared.steps_per_epoch)
        state = compiled.initialize(initial_weights(prepared.job, prepared.net))
        rows = compiled.loader.row_numbers(epoch)
        tokens = prepared.data.train.lengths[rows].sum(1).tolist()

        def step(number: int) -> None:
            nonlocal state
            state = compiled.advance(state, [compiled.loader.read(rows[number])])

        chosen = typical(tokens, batches)
        for number in (tokens.index(max(tokens)), *chosen):  # compiles each of their lengths
            step(number)
        numbers = itertools.cycle(chosen)
        yield timed(lambda: step(next(numbers)), lambda: jax.block_until_ready(state))


def recipe(workload: Workload) -> dict[str, Any]:
    """The settings of a fine-tuning job, for another framework to follow."""
    job = load(workload)
    prepared, (model,) = prepare(job), job.origin.models.values()
    return {
        "model": model.given,
        "classes": len(prepared.data.schema.fields["y"].classes or ()),
        "length": prepared.net.lengths.limit,
        "batch_size": job.train.batch_size,
        "lr": job.updater.lr,
    }


def whole_run(workload: Workload) -> None:
    """Run ``singax.train`` until a batch of the longest bucket has come, and save a checkpoint."""
    prepared = prepare(load(workload))
    rows = Loader(prepared).row_numbers(np.arange(prepared.steps_per_epoch))
    steps = max(int(prepared.buckets.of_rows(rows).max(1).argmax()) + 1, 2)
    del prepared
    with tempfile.TemporaryDirectory() as folder:
        singax.train(load(workload, {"train.steps": steps}), folder, progress=False)


@contextmanager
def inference(workload: Workload, device: str, *, net: Description) -> Iterator[Run]:
    """Call `singax.Run.predict` on a loaded model, from a NumPy array to NumPy arrays."""
    run, batch = loaded(workload, net), {"x": net.batch(workload.batch)["x"]}
    yield timed(lambda: run.predict(batch))


def loaded(workload: Workload, net: Description) -> singax.Run:
    """The net with its initial weights, saved and then loaded as a trained one would be."""
    if not (folder := net.folder / "model").exists():
        with net.weights() as weights:
            save_model(folder, load(workload), dict(weights))
    return singax.load(folder, overrides={"train.eval_batch_size": workload.batch})


def epoch_steps(workload: Workload, changes: Mapping[str, Any]) -> int:
    return prepare(load(workload, changes)).steps_per_epoch


def peak(device: str) -> float:
    """The FLOP/s of JAX's fastest float32 matrix product on the default device."""
    return peak_flops(jax.devices()[0])


def device_count() -> int:
    """The number of accelerators, or on a CPU the cores that virtual devices would share."""
    if jax.default_backend() != "cpu":
        return jax.device_count()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> tuple[str, str]:
    """JAX's platform, and the accelerator's name or the CPU kernels' instruction set."""
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.platform, device.device_kind
    library = native.library()
    return "cpu", f"{library.instruction_set if library else 'no native'} kernels"
