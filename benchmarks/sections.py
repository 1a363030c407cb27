"""The benchmark's sections: each function runs one kind of measurement and returns a table."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.eager import eager
from benchmarks.fine_tuning import fine_tuning, lora
from benchmarks.generation import generation
from benchmarks.memory import attention, memory
from benchmarks.plan import Plan
from benchmarks.speed import inference, training
from benchmarks.tables import Row, Spread, Table, compared
from benchmarks.workers import Contender, Pool
from benchmarks.workloads import CLASSIC, Workload
from singax.base.errors import InputError
from singax.base.files import cache_folder

_AUGMENTATION = [{"type": "random_crop", "padding": 2}, {"type": "mirror"}]


def scaling(plan: Plan) -> Table:
    """Time singax's training step at the usual batch size and at ten times that."""
    rows: list[Row] = []
    for workload in plan.workloads(CLASSIC):
        batches = {"usual batch": workload.batch, "10 x batch": 10 * workload.batch}
        times = plan.measure(
            {
                name: Contender("singax", "training", replace(workload, batch=batch))
                for name, batch in batches.items()
            }
        )
        rows.append({"net": workload.name, "batch": workload.batch, **compared(times)})
    return Table("Training step at ten times the batch", rows)


def devices(plan: Plan) -> Table:
    """Time data parallelism over N devices in one process, and over N processes."""
    rows: list[Row] = []
    present = plan.pool.worker("singax").call("device_count")
    counts = [2**power for power in range(present.bit_length())]
    for usual in plan.workloads(_classic("lenet", "resnet20")):
        workload = replace(usual, batch=usual.batch * counts[-1])
        meshes = {
            str(count): Contender("singax", "training", workload, {"cluster.mesh": {"data": count}})
            for count in counts
        }
        with closing(Pool()) as fresh:  # JAX fixes the number of CPU devices at first use
            times = replace(plan, pool=fresh).measure(meshes)
        steps = math.ceil(3 * plan.seconds / statistics.median(times["1"]))
        launched = {count: _launched(workload, count, steps, plan.rounds) for count in counts}
        rows += [
            {
                "net": workload.name,
                "batch": workload.batch,
                "N": count,
                "N devices, ms": 1e3 * statistics.median(times[str(count)]),
                "speed-up on N devices": Spread.of_ratios(times["1"], times[str(count)]),
                "N processes, ms": 1e3 * statistics.median(launched[count]),
                "speed-up in N processes": Spread.of_ratios(launched[1], launched[count]),
            }
            for count in counts
        ]
    note = "On a CPU one device uses all the cores already, so this shows what splitting costs."
    notes = [note] if plan.device == "cpu" else []
    return Table("Training step with one batch split N ways", rows, notes)


def epoch(plan: Plan) -> Table:
    """Compare the time of a step in a real epoch of ``singax train`` with a bare step's."""
    rows: list[Row] = []
    for workload in plan.workloads(_classic("mlp", "lenet"), only=True):
        for label, transforms in [("none", []), ("crop, mirror", _AUGMENTATION)]:
            source = {"type": "fashion_mnist", "split": "train"}
            changes = {"data": {"train": source, "transforms": transforms}}
            steps = plan.pool.worker("singax").call("epoch_steps", workload, changes)
            contenders = {
                "bench": Contender("singax", "training", workload, changes),
                "train": Contender("singax", "trainer", workload, changes, steps),
            }
            longer = replace(plan, rounds=min(plan.rounds, 3), seconds=3 * plan.seconds)
            times = longer.measure(contenders)
            rows.append({"net": workload.name, "augmentation": label, **compared(times)})
    return Table("A step in a whole epoch of `train` on Fashion-MNIST, and in `bench`", rows)


def startup(plan: Plan) -> Table:
    """Time ``singax train`` from its start to its first step, with a warm compilation cache."""
    rows: list[Row] = []
    for workload in plan.workloads(_classic("lenet"), only=True):
        _seconds_to_first_step(workload)  # fills the compilation cache
        seconds = [_seconds_to_first_step(workload) for _ in range(plan.rounds)]
        rows.append({"net": workload.name, "seconds": Spread.of(seconds)})
    return Table("From the start of `singax train` to its first step, with a warm cache", rows)


def compilerless(plan: Plan) -> Table:
    """Time the training step without the native kernels, against Flax."""
    rows: list[Row] = []
    for workload in plan.workloads(_classic("lenet")):
        contenders = {
            "singax": Contender("singax", "training_without_native_kernels", workload),
            "Flax": Contender("flax", "training", workload, {"net": plan.describe(workload)}),
        }
        rows.append({"net": workload.name, **compared(plan.measure(contenders))})
    return Table("Training step without the native kernels", rows)


SECTIONS: dict[str, Callable[[Plan], Table]] = {
    "training": training,
    "inference": inference,
    "memory": memory,
    "attention": attention,
    "scaling": scaling,
    "devices": devices,
    "epoch": epoch,
    "startup": startup,
    "compilerless": compilerless,
    "eager": eager,
    "fine_tuning": fine_tuning,
    "lora": lora,
    "generation": lambda plan: Table("Generation", []) if plan.nets else generation(plan.rounds),
}


def _classic(*names: str) -> dict[str, Workload]:
    return {name: CLASSIC[name] for name in names}


def _seconds_to_first_step(workload: Workload) -> float:
    """Time ``singax train`` until it prints step 1, which the device has finished by then."""
    command = [sys.executable, "-m", "singax", "train", str(workload.job)]
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        command += ["--out", folder, "--set", "train.display_first=1"]
        began, lines = time.perf_counter(), []
        with subprocess.Popen(command, env=_with_bytecode(), **output) as process:
            for line in process.stdout or ():
                if line.startswith("step "):
                    process.kill()
                    return time.perf_counter() - began
                lines.append(line)
    raise InputError("".join(lines))


def _launched(workload: Workload, processes: int, steps: int, rounds: int) -> list[float]:
    """The seconds per step in each round of ``singax launch``, after one round that compiles."""
    train = {"steps": steps * (rounds + 1), "display_every": steps, "batch_size": workload.batch}
    changes = {**workload.changes, "train": train, "cluster": {"mesh": {"data": processes}}}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "singax", "launch", str(workload.job), f"--out={folder}"]
        command += [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
        command.append(f"--processes={processes}")
        done = subprocess.run(command, env=_with_bytecode(), capture_output=True, text=True)
        if done.returncode:
            raise InputError(done.stderr)
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [workload.batch / record["samples_per_second"] for record in records][1:]


def _with_bytecode() -> dict[str, str]:
    """An environment in which Python caches bytecode, so that no start recompiles JAX's source."""
    environment = dict(os.environ)
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):
        environment["PYTHONPYCACHEPREFIX"] = str(cache_folder() / "benchmark" / "bytecode")
    return environment
