"""Faults at random moments of a run. Nothing may be lost, and nothing may resume wrongly.

Every run must end with the last and the best checkpoint and the log of an unbroken one, bit for bit.
Each command is a fork of this process, which has done the imports, so that the kills land in singax
and not in them.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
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

import singax.launching
import singax.runs.orbax_io
import singax.training.console  # noqa: F401
from singax.cli.app import app
from singax.runs.checkpoints import NOTES_FILE
from singax.runs.folder import RunFolder
from singax.runs.weights import choose_checkpoint

JOB = """\
data:
  train: {type: npz, path: rows.npz}
  validation: 0.2
  test: {type: random, shape: [8, 8, 1], classes: 4, rows: 16}
  transforms: [mirror]
net:
  - {type: conv, filters: 8, kernel: 3}
  - batch_norm
  - relu
  - flatten
  - {type: dense, units: 32, lora: 4}
  - dropout
  - {name: logits, type: dense, units: 4}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: adam, lr: 3e-3, schedule: cosine}
train:
  steps: 600
  batch_size: 16
  display_every: 7
  checkpoint_every: 20
  keep_checkpoints: 1
  validate_every: 50
  test_every: 120
"""
FORK = multiprocessing.get_context("fork")
NAME_PARTS = ["[v1]", "[", "*", "?", "{a,b}", "'", '"', " ", "$HOME", "\\", "%20", "#", "é", "実験"]
MOMENTS = {"in start-up": 1, "in training": 0.15, "in a save": 0.05}
"""The longest delay of a kill after each moment begins, in start-up times, to suit any machine."""
SYMPTOMS = ["Traceback", "Exception ignored", "damaged (", "failed verification"]


def start(folder: Path) -> BaseProcess:
    def train() -> None:
        with Path("output").open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        app(["train", "job.yaml", "--out", str(folder)])

    Path("output").write_text("")
    process = FORK.Process(target=train)
    process.start()
    return process


def ended(process: BaseProcess, *statuses: int) -> str:
    process.join(300)
    output = Path("output").read_text()
    if process.exitcode not in statuses or any(symptom in output for symptom in SYMPTOMS):
        sys.exit(f"FAILED: the exit status was {process.exitcode}, and the output:\n{output}")
    return output


def wait_until(process: BaseProcess, condition: Callable[[], object]) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.002)


def newest(folder: Path) -> int:
    return max(RunFolder(folder).checkpoints.steps(), default=0)


def finish(folder: Path) -> None:
    """Train to the end, and compare with the unbroken run."""

    def compare() -> None:
        for choice in ("last", "best"):
            ours, _ = choose_checkpoint(RunFolder(folder), choice)
            theirs, _ = choose_checkpoint(RunFolder("unbroken"), choice)
            assert ours.progress == theirs.progress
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


def is_training() -> bool:
    return b"\nstep " in Path("output").read_bytes()


def is_saving(folder: Path) -> bool:
    """Whether a checkpoint is half written or half pruned."""
    return any(not entry.name.isdecimal() for entry in folder.glob("checkpoints/*"))


def start_up_seconds() -> float:
    began, process = time.monotonic(), start(Path("again"))
    wait_until(process, is_training)
    seconds = time.monotonic() - began
    ended(process, 0)
    finish(Path("again"))
    return seconds


def kill_once(folder: Path, start_up: float, rng: random.Random) -> list[str]:
    """Start or resume a run, kill it, and check what is left. Returns what to count it as."""
    moment = rng.choice(list(MOMENTS))
    how = rng.choice(["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGTERM then SIGKILL"])
    delay, second_delay = (start_up * rng.uniform(0, most) for most in (MOMENTS[moment], 0.1))
    process = start(folder)
    if moment != "in start-up":
        wait_until(process, is_training)
    if moment == "in a save":
        wait_until(process, lambda: is_saving(folder))
    process.join(delay)
    saved = newest(folder)
    if how != "SIGKILL":
        process.terminate()
    if how == "SIGTERM then SIGKILL":
        process.join(second_delay)
    if how != "SIGTERM":
        process.kill()
    output = ended(process, 0, 75, -signal.SIGKILL, -signal.SIGTERM)
    if promised := re.search(r"stopped by SIGTERM at step (\d+)", output):
        saved = max(saved, int(promised[1]))
    if how == "SIGTERM" and is_training():  # every step that it has shown must be saved
        saved = max(saved, *map(int, re.findall(r"^step +(\d+)/", output, re.MULTILINE)))
    check_kept(folder, saved)
    half_done = ["left a save half done"] if is_saving(folder) and is_training() else []
    return [] if process.exitcode == 0 else ["kills", how, moment, *half_done]


def check_kept(folder: Path, step: int) -> None:
    """There is a checkpoint from ``step`` on, and its best one. The next resume will read it."""
    if (found := newest(folder)) < step:
        sys.exit(f"FAILED: {folder} has lost the checkpoint of step {step}")
    if found:
        notes = json.loads((folder / f"checkpoints/{found}" / NOTES_FILE).read_bytes())
        if notes["progress"]["best_step"] not in [None, *RunFolder(folder).checkpoints.steps()]:
            sys.exit(f"FAILED: {folder} has lost its best checkpoint")


def kills(count: int, rng: random.Random) -> str:
    """Kill runs in awkwardly named folders until each finishes, ``count`` times in all."""
    began, start_up, seen, runs = time.monotonic(), start_up_seconds(), Counter[str](), 0
    while seen["kills"] < count:
        folder = Path(*("".join(rng.sample(NAME_PARTS, 3)) for _ in range(2)))
        while seen["kills"] < count:
            before, counted = newest(folder), kill_once(folder, start_up, rng)
            check_kept(folder, before)
            if not counted:
                break
            seen.update(counted)
        finish(folder)
        runs += 1
        print(
            f"{seen['kills']} kills, {time.monotonic() - began:.0f} s: {folder} is equal",
            flush=True,
        )
    kinds = ", ".join(f"{n} {kind}" for kind, n in sorted(seen.items()) if kind != "kills")
    return f"{count} kills in {runs} runs and {time.monotonic() - began:.0f} s ({kinds})"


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
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--disks", type=int, default=5, help="how often to fill the disk")
    parser.add_argument("--no-disks", action="store_true", help="skip that, and mount nothing")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, numbers = random.Random(options.seed), np.random.default_rng(options.seed)
    rows = {
        "x": numbers.normal(size=(200, 8, 8, 1)).astype("f4"),
        "y": numbers.integers(4, size=200),
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SINGAX_CACHE"], tempfile.tempdir = f"{scratch}/cache", scratch
        gc.freeze()  # or each fork would copy the imports' memory as it collects garbage
        gc.set_threshold(500_000)  # as the singax program does
        Path("job.yaml").write_text(JOB)
        np.savez("rows.npz", **rows)
        ended(start(Path("unbroken")), 0)
        print("passed:", kills(options.kills, rng), flush=True)
        if not options.no_disks:
            print("passed:", disk_faults(options.disks, rng), flush=True)
        print("passed:", changed_data(rows))


if __name__ == "__main__":
    main()
