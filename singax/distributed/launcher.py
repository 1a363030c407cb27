"""Starting the processes of a run on this machine, and again when one of them dies."""

import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from singax.base.errors import InputError, RunError
from singax.job.sections.cluster import ClusterSection
from singax.processes import lifeline
from singax.processes.peers import LOOPBACK, visible_gpus
from singax.processes.signals import StopSignals

log = logging.getLogger("singax")

MAX_PROCESSES = 256
_GRACE_SECONDS = 5
"""For the survivors of a failure to finish their last words, and the leader its checkpoint."""


@dataclass(frozen=True)
class Ending:
    """``status`` is that of the first process to fail, or 0; ``answer`` is the leader's JSON."""

    rank: int
    status: int
    answer: str


def launch(
    words: Sequence[str], processes: int, *, restarts: int, progress: Callable[[], object]
) -> tuple[Ending, int]:
    """Run a ``singax train --json`` command that many times over; also says how often it restarted.

    A process that a signal killed is bad luck, and all start again. One that exits with an error
    would only repeat it. The count of ``restarts`` begins anew whenever ``progress`` has changed.
    """
    with StopSignals() as signals:
        total, left, reached = 0, restarts, progress()
        while (ending := _attempt(words, processes, signals)).status < 0 and not signals.received:
            cause = f"process {ending.rank} was killed by {_signal_name(-ending.status)}"
            left, reached = restarts if progress() != reached else left, progress()
            if not left:
                raise RunError(
                    f"{cause}, after {total} restart(s)\n  hint: the same --out folder resumes the run; "
                    "SIGKILL often means that memory ran out, and cluster.restarts allows more tries"
                )
            log.warning("%s; starting all %d again from the last checkpoint", cause, processes)
            total, left = total + 1, left - 1
    return ending, total


def check_processes(count: int | None, cluster: ClusterSection) -> None:
    if count is None:
        raise InputError(
            "give --processes N to train on this machine, or --slurm to submit the job"
        )
    if count > MAX_PROCESSES:
        raise InputError(f"{count} processes are past the limit of {MAX_PROCESSES} on one machine")
    if cluster.device != "cpu" and 0 < (gpus := visible_gpus()) < count:
        hint = "start fewer, or set cluster.device to cpu"
        raise InputError(f"{count} processes need a GPU each, and there are {gpus}", hint=hint)


def _attempt(words: Sequence[str], count: int, signals: StopSignals) -> Ending:
    with socket.create_server((LOOPBACK, 0)) as probe:
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    children: list[_Child] = []
    exits: queue.Queue[tuple[int, int]] = queue.Queue()
    try:
        for rank in range(count):
            flags = [f"--coordinator={coordinator}", f"--processes={count}", f"--rank={rank}"]
            children.append(_Child([*words, *flags], rank, count, exits))
        rank, status = _first_failure(children, exits, signals)
    finally:
        for child in children:
            child.end()
    return Ending(rank, status, children[rank].answer or children[0].answer)


def _first_failure(
    children: list["_Child"], exits: "queue.Queue[tuple[int, int]]", signals: StopSignals
) -> tuple[int, int]:
    ended: list[tuple[int, int]] = []
    deadline, passed_on = None, False
    while len(ended) < len(children) and not (deadline and time.monotonic() > deadline):
        if signals.received and not passed_on:
            passed_on = True
            for child in children:
                child.process.send_signal(signals.received)
        with suppress(queue.Empty):
            ended.append(exits.get(timeout=0.1))
            # 75 comes after a checkpoint that all have agreed on, so the rest are about to follow.
            if ended[-1][1] not in (0, 75):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    failures = [(rank, status) for rank, status in ended if status]
    # JAX aborts the survivors of a death, which can be seen to exit before the one that died.
    killed = [found for found in failures if found[1] < 0 and found[1] != -signal.SIGABRT]
    return next(iter(killed + failures), (0, 0))


class _Child:
    def __init__(
        self, words: list[str], rank: int, count: int, exits: "queue.Queue[tuple[int, int]]"
    ) -> None:
        self.answer = ""
        self.process = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ
            | {lifeline.MARK: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # or Ctrl-C would come twice: from the terminal, and from us
            encoding="utf-8",
            errors="replace",
        )
        if (os.cpu_count() or 1) >= 2 * count:  # Gloo's thread spins, and needs a core beside XLA's
            share_cores(self.process.pid, rank, count)
        jobs: list[Callable[[], None]] = [
            lambda: self._relay(self.process.stdout, rank),
            lambda: self._relay(self.process.stderr, rank),
            lambda: exits.put((rank, self.process.wait())),
        ]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def _relay(self, source: IO[str] | None, rank: int) -> None:
        for line in source or ():
            if source is self.process.stdout and line.startswith("{"):
                self.answer = line
            elif not line.startswith("[Gloo] Rank"):  # a greeting for each new group of devices
                target = sys.stderr if line.startswith("warning: ") else sys.stdout
                with suppress(OSError):  # the pipe must be drained, even if nobody reads on
                    print(f"[{rank}] {line.rstrip()}\n", end="", file=target, flush=True)

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            if pipe:
                pipe.close()


def share_cores(pid: int, rank: int, count: int) -> None:
    """Each process would start a busy thread for every core that it may use."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        share = len(cores) // count
        own = cores[rank * share : (rank + 1) * share] or [cores[rank % len(cores)]]
        with suppress(OSError):
            os.sched_setaffinity(pid, own)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
