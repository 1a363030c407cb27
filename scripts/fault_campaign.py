"""Faults at random moments of a run. Nothing may be lost, and nothing may resume wrongly.

Every run must end with the checkpoint and the log of an unbroken one, bit for bit. Each command is a
fork of this process, which has done the imports, so that the kills land in singax and not in them.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import orbax.checkpoint  # noqa: F401

import singax.launching  # noqa: F401
from singax.cli.app import app
from singax.runs.folder import RunFolder

JOB = """\
data:
  train: {type: npz, path: rows.npz}
  validation: 0.2
  transforms: [mirror]
net:
  - {type: conv, filters: 8, kernel: 3}
  - batch_norm
  - relu
  - flatten
  - dropout
  - {name: logits, type: dense, units: 4}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: adam, lr: 3e-3, schedule: cosine}
train: {steps: 400, batch_size: 16, display_every: 7, checkpoint_every: 20, validate_every: 50}
"""
FORK = multiprocessing.get_context("fork")


def start(folder: Path) -> BaseProcess:
    def train() -> None:
        with Path("output").open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        app(["train", "job.yaml", "--out", str(folder)])

    process = FORK.Process(target=train)
    process.start()
    return process


def ended(process: BaseProcess, *statuses: int) -> str:
    process.join(300)
    output = Path("output").read_text()
    if process.exitcode not in statuses or "Traceback" in output or "damaged (" in output:
        sys.exit(f"FAILED: the exit status was {process.exitcode}, and the output:\n{output}")
    return output


def wait_until(process: BaseProcess, condition: Callable[[], object]) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.001)


def newest(folder: Path) -> int:
    return max(RunFolder(folder).checkpoints.steps(), default=0)


def finish(folder: Path) -> None:
    """Train to the end, and compare with the unbroken run."""

    def compare() -> None:
        ours, theirs = (RunFolder(path).checkpoints.newest() for path in (folder, "unbroken"))
        assert ours and theirs and ours.progress == theirs.progress
        np.testing.assert_equal(dict(ours.arrays), dict(theirs.arrays))
        assert logged(folder) == logged(Path("unbroken"))

    ended(start(folder), 0)
    comparison = FORK.Process(target=compare)  # JAX must not start in the process that forks
    comparison.start()
    ended(comparison, 0)
    shutil.rmtree(folder)


def logged(folder: Path) -> list[str]:
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [line.partition(', "samples_per_second"')[0] for line in lines]


def kills(count: int, seconds: float, rng: random.Random) -> str:
    """Half come at any moment, and half while a checkpoint is being written."""
    folder, seen = Path("killed"), Counter[str]()
    while seen["kills"] < count:
        before, process = newest(folder), start(folder)
        if seen["kills"] % 2:
            half_written = lambda: any(folder.glob("checkpoints/*tmp*"))  # noqa: E731
            time.sleep(rng.uniform(0, seconds / 2))
            wait_until(process, half_written)
        process.join(rng.uniform(0, 0.05 if seen["kills"] % 2 else seconds))
        process.kill()
        ended(process, 0, -9)
        if newest(folder) < before:
            sys.exit(f"FAILED: the checkpoint of step {before} was lost")
        seen["kills"] += process.exitcode == -9
        seen["in a write"] += any(folder.glob("checkpoints/*tmp*"))
        if process.exitcode == 0 or seen["kills"] == count:
            finish(folder)
            seen["runs"] += 1
    return (
        f"{count} kills in {seen['runs']} runs, {seen['in a write']} with a checkpoint half written"
    )


def disk_faults(count: int, rng: random.Random) -> str:
    disk, folder = Path("disk"), Path("disk/run")
    disk.mkdir()
    mount("-t", "tmpfs", "-o", "size=4m", "tmpfs", "disk")
    for _ in range(count):
        process, step = start(folder), rng.randrange(0, 250)
        wait_until(process, lambda: folder.exists() and newest(folder) >= step)  # noqa: B023
        with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
            while process.is_alive():  # also takes the room that pruning frees
                with suppress(OSError):
                    ballast.write(bytes(1 << 16))
        ended(process, 1, 2)
        kept = newest(folder)
        ended(start(folder), 1, 2)  # still full
        (disk / "ballast").unlink()
        mount("-o", "remount,ro", "disk")
        if "Read-only" not in ended(start(folder), 2) or newest(folder) < kept:
            sys.exit("FAILED: a read-only folder was not refused as such, or a checkpoint was lost")
        mount("-o", "remount,rw", "disk")
        finish(folder)
    subprocess.run(["umount", "disk"], check=True)
    return f"{count} full disks, each then read-only"


def changed_data(rows: dict[str, np.ndarray]) -> str:
    folder = Path("changed")
    process = start(folder)
    wait_until(process, lambda: newest(folder))
    process.terminate()
    ended(process, 75)
    one_value = rows["x"].copy()
    one_value[17, 3, 3] += 1e-3
    changes = [{"x": one_value}, {"y": np.roll(rows["y"], 1)}, {k: v[:-1] for k, v in rows.items()}]
    for change in changes:
        np.savez("rows.npz", **rows | change)
        if "data has changed" not in ended(start(folder), 2):
            sys.exit("FAILED: changed data was refused for another reason")
    np.savez_compressed("rows.npz", **rows)  # other bytes, the same rows
    finish(folder)
    return f"{len(changes)} changes to the data refused"


def mount(*argv: str) -> None:
    subprocess.run(["mount", *argv], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--disks", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, numbers = random.Random(options.seed), np.random.default_rng(options.seed)
    rows = {
        "x": numbers.normal(size=(200, 8, 8, 1)).astype("f4"),
        "y": numbers.integers(4, size=200),
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SINGAX_CACHE"] = f"{scratch}/cache"
        Path("job.yaml").write_text(JOB)
        np.savez("rows.npz", **rows)
        ended(start(Path("unbroken")), 0)
        began = time.monotonic()
        finish(Path("again"))
        print("passed:", kills(options.kills, (time.monotonic() - began) / 2, rng), flush=True)
        print("passed:", disk_faults(options.disks, rng), flush=True)
        print("passed:", changed_data(rows))


if __name__ == "__main__":
    main()
