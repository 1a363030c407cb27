"""Runs `singax check` on mutated jobs, and `singax train` on a share of those that pass.

A failure is a traceback, a hang, a crash, a wrong exit status, a use of the network, or a file that
is changed, lost or left behind. The commands run in a fork of this process, which is replaced when
it dies. A mutant depends only on the seed and its number, so --first N --jobs 1 repeats one.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import orbax.checkpoint  # noqa: F401
from small_jobs import ROOT, cli

import singax.api  # noqa: F401
from mutation_campaign.mutants import draw_mutant
from mutation_campaign.originals import write_originals

CPU_SECONDS = 30
WALL_SECONDS = 300
MEMORY_BYTES = 3 * 2**30
JOBS_PER_FORK = 500
FORK = multiprocessing.get_context("fork")


class Outcome(NamedTuple):
    """How a job ended, or with ``failed`` the kind of failure, by which failures are grouped."""

    kind: str
    failed: bool = False
    detail: str = ""


def run_job(job: Path, trains: bool) -> Outcome:
    checked = cli("check", job, "--json")
    found = json.loads(checked.stdout)
    if checked.exit_code == 2 and found["error"]:
        return Outcome("refused", detail=found["error"])
    if checked.exit_code == 1 and "memory" in found["error"]:
        return Outcome("too large")
    if checked.exit_code or "error" in found:
        return Outcome(f"check exits with {checked.exit_code}", True, checked.stderr)
    if not (trains and "ready to train" in checked.stderr and is_small(found)):
        return Outcome("accepted")
    trained = cli("train", job, "--out", "../run")
    if trained.exit_code == 0:
        return Outcome("trained")
    if trained.exit_code == 1 and ("finite" in trained.stderr or "diverged" in trained.stderr):
        return Outcome("diverged")
    cause = trained.stderr.strip()[-300:]
    return Outcome(f"check passes, and train exits with {trained.exit_code}: {cause}", True)


def is_small(overview: dict[str, Any]) -> bool:
    small = overview["memory"]["total"] < 2**24 and overview["flops"] < 1e7
    return small and overview["steps"] <= 50 and max(overview["rows"].values()) <= 10_000


def serve(connection: Connection) -> None:
    """Run each job that arrives, within limits on time and memory and without the network."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.addaudithook(refuse_network)
    gc.set_threshold(500_000)
    while True:
        job, trains = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # it kills, even inside native code
        try:
            outcome = run_job(job, trains)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if frame.filename.startswith(str(ROOT))][-1]
            kind = f"{type(error).__name__} at {Path(ours.filename).name}:{ours.lineno}"
            outcome = Outcome(kind, True, traceback.format_exc())
        connection.send(outcome)


def refuse_network(event: str, _: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        raise AssertionError("the job uses the network")


class Worker:
    """The process in which the commands run."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._connection, theirs = FORK.Pipe()
        self._process = FORK.Process(target=serve, args=(theirs,))
        self._process.start()
        self._jobs = 0
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def run(self, job: Path, trains: bool) -> Outcome:
        before = file_stamps()
        self._connection.send((job, trains))
        self._jobs += 1
        try:
            outcome = self._connection.recv() if self._connection.poll(WALL_SECONDS) else None
        except EOFError:
            outcome = None
        if outcome is None or self._jobs == JOBS_PER_FORK:
            self.stop()
            status = self._process.exitcode
            kind = "a hang" if status in (-signal.SIGPROF, -signal.SIGKILL) else f"exit {status}"
            outcome = outcome or Outcome(f"{kind} in a mutant of {job.name}", True)
            self._start()
        shutil.rmtree("../run", ignore_errors=True)
        if changed := sorted({stamp[0] for stamp in before ^ file_stamps()}):
            return Outcome(f"files were changed: {', '.join(changed)}", True)
        return outcome


def file_stamps() -> set[tuple[str, int, int]]:
    found = ((str(path), path.stat()) for path in Path().rglob("*") if not path.is_dir())
    return {(name, status.st_size, status.st_ctime_ns) for name, status in found}


def campaign(worker: Worker, options: argparse.Namespace, originals: list[Path]) -> int:
    """Run the mutants, print each distinct failure and a summary, and return the exit status."""
    for original in originals:
        if (outcome := worker.run(original, False)).kind != "accepted":
            sys.exit(f"{original} is not valid to begin with: {outcome.kind}\n{outcome.detail}")
    began, counts = time.monotonic(), Counter[str]()
    failures: dict[str, list[int]] = defaultdict(list)
    for number in range(options.first, options.first + options.jobs):
        seed, original = f"{options.seed}:{number}", originals[number % len(originals)]
        (job := Path(f"mutant-{original}")).write_bytes(content := draw_mutant(original, seed))
        outcome = worker.run(job, random.Random(f"train {seed}").random() < options.train)
        job.unlink(missing_ok=True)
        counts["failed" if outcome.failed else outcome.kind] += 1
        if outcome.failed:
            if outcome.kind not in failures:
                print(f"=== mutant {number}, of {original}: {outcome.kind}")
                print(content.decode(errors="replace"), outcome.detail, sep="\n", flush=True)
            failures[outcome.kind].append(number)
    for kind, numbers in failures.items():
        print(f"FAILED: {kind} (mutants {', '.join(map(str, numbers))})")
    summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    seconds = time.monotonic() - began
    print(f"{options.jobs:,} mutants of {len(originals)} jobs in {seconds:.0f} s: {summary}")
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000, help="how many mutants")
    parser.add_argument("--first", type=int, default=0, help="the number of the first mutant")
    parser.add_argument(
        "--train", type=float, default=0.15, help="the share of valid ones to train"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "jobs")).mkdir()
        os.chdir(folder)
        os.environ["SINGAX_CACHE"] = f"{scratch}/cache"
        # Each program runs a few times, so compiling it is nearly all of the cost.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        originals, worker = write_originals(), Worker()
        try:
            return campaign(worker, options, originals)
        finally:
            worker.stop()


if __name__ == "__main__":
    sys.exit(main())
