"""``singax launch``: training in several processes on this machine, or as a Slurm job."""

import io
import json
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from singax.base.errors import InputError, Interrupted, RunError
from singax.base.files import shell_word
from singax.base.notices import already_shown
from singax.distributed.slurm import Submission, node_count, submit
from singax.job import Job
from singax.job.sections.cluster import ClusterSection
from singax.job.trust import check_slurm_trusted
from singax.prepare.checks import check_groups_can_start
from singax.processes.children import Child, Supervisor, singax_argv
from singax.processes.peers import LOOPBACK
from singax.processes.resources import pin_to_cores, visible_gpus
from singax.processes.signals import StopSignals
from singax.runs.folder import RunFolder

log = logging.getLogger("singax")

MAX_PROCESSES = 256
_GRACE_SECONDS = 5
"""How long the other processes get after one fails, to print their errors or finish a checkpoint."""


@dataclass(frozen=True)
class _Exit:
    """How one attempt to train has ended.

    Attributes:
        rank: The process that failed first, or 0 if none did.
        status: Its exit status; ``-N`` if signal N killed it.
        output: The JSON object that it printed, or else that of rank 0.
    """

    rank: int
    status: int
    output: str


def launch_locally(
    job: Job, job_argv: Sequence[str], folder: RunFolder | None, processes: int | None
) -> tuple[RunFolder, dict[str, Any]]:
    """Train in several processes on this machine, restarting all of them if one is killed.

    Args:
        job_argv: The arguments from which ``singax train`` loads ``job``.
        folder: The run folder; by default a new numbered one.

    Returns:
        The run folder, and the result of ``singax train --json`` with the count of ``restarts``.
    """
    check_groups_can_start(job, processes or 1)
    processes = _checked_count(processes, job.cluster)
    folder = _usable_folder(job, folder, create=True)
    argv = [*_train_argv(job_argv, folder), "--json"]
    ended, restarts = _run_with_restarts(argv, processes, folder, job.cluster.restarts)
    result = json.loads(ended.output or "{}")
    result.pop("warnings", None)  # those of every attempt have been passed on
    if ended.status == 0:
        return folder, result | {"restarts": restarts}
    if ended.status == Interrupted.exit_status or ended.status < 0:
        step = max(folder.checkpoints.steps(), default=0)
        again = f"singax launch {shell_word(folder)} --processes {processes}"
        raise Interrupted(f"stopped by a signal at step {step}; to go on, run: {again}", step)
    error = InputError if ended.status == InputError.exit_status else RunError
    raise error(result.get("error") or f"process {ended.rank} failed, as its log above shows")


def launch_on_slurm(
    job: Job,
    job_argv: Sequence[str],
    folder: RunFolder | None,
    processes: int | None,
    *,
    overrides: Mapping[str, Any],
    dry_run: bool,
) -> Submission:
    """Submit a Slurm job whose tasks run ``singax train``.

    Args:
        job_argv: The arguments from which ``singax train`` loads ``job``.
        folder: The run folder; by default a new numbered one.
        processes: The number of tasks over all nodes; by default one on each node.
        overrides: Values that replace those of ``cluster.slurm``.
        dry_run: Only return the batch script, and write nothing.
    """
    check_groups_can_start(job, processes or node_count(job.cluster.slurm, overrides))
    folder = _usable_folder(job, folder, create=not dry_run)
    if not dry_run:
        check_slurm_trusted(job)
    return submit(
        job.cluster.slurm,
        _train_argv(job_argv, folder),
        folder.location,
        name=job.label,
        processes=processes,
        overrides=overrides,
        dry_run=dry_run,
    )


def _checked_count(count: int | None, cluster: ClusterSection) -> int:
    if count is None:
        raise InputError(
            "give --processes N to train on this machine, or --slurm to submit the job"
        )
    if count > MAX_PROCESSES:
        raise InputError(f"{count} processes are past the limit of {MAX_PROCESSES} on one machine")
    if cluster.device != "cpu" and 0 < (gpus := len(visible_gpus())) < count:
        hint = "start fewer, or set cluster.device to cpu"
        raise InputError(f"{count} processes need a GPU each, and there are {gpus}", hint=hint)
    return count


def _usable_folder(job: Job, folder: RunFolder | None, *, create: bool) -> RunFolder:
    folder = folder or RunFolder.numbered(job.label, create=create)
    folder.check_usable()
    return folder


def _train_argv(job_argv: Sequence[str], folder: RunFolder) -> list[str]:
    return [*singax_argv(), "train", *job_argv, f"--out={folder.location}"]


def _run_with_restarts(
    argv: Sequence[str], processes: int, folder: RunFolder, allowed: int
) -> tuple[_Exit, int]:
    """Run the processes until none is killed by a signal; return the exit and the restart count.

    A process that exits with an error is not restarted, since it would only repeat the error.
    ``allowed`` limits the restarts between one new checkpoint and the next.
    """
    restarts, left, saved = 0, allowed, folder.checkpoints.steps()
    with StopSignals() as signals:
        while (ended := _run_once(argv, processes, signals)).status < 0 and not signals.received:
            cause = f"process {ended.rank} was killed by {_signal_name(-ended.status)}"
            if (now_saved := folder.checkpoints.steps()) != saved:
                left, saved = allowed, now_saved
            if not left:
                raise RunError(
                    f"{cause}, after {restarts} restart(s)\n"
                    "  hint: the same --out folder resumes the run; "
                    "SIGKILL often means that memory ran out, and cluster.restarts allows more tries"
                )
            log.warning("%s; starting all %d again from the last checkpoint", cause, processes)
            restarts, left = restarts + 1, left - 1
    return ended, restarts


def _run_once(argv: Sequence[str], processes: int, signals: StopSignals) -> _Exit:
    """Start one process for each rank, and wait until all have exited or one has failed."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    argv = [*argv, f"--coordinator={coordinator}", f"--processes={processes}"]
    supervisor, pipe = Supervisor(signals), subprocess.PIPE
    children: list[Child] = []
    relays: list[_OutputRelay] = []
    try:
        for rank in range(processes):
            child = supervisor.start([*argv, f"--rank={rank}"], stdout=pipe, stderr=pipe)
            # Gloo's thread spins, so pinning pays only if that gets a core beside XLA's.
            if (os.cpu_count() or 1) >= 2 * processes:
                pin_to_cores(child.pid, rank, processes)
            children.append(child)
            relays.append(_OutputRelay(child, rank))
        failed = _first_failure(supervisor, processes)
    finally:
        supervisor.kill()
        for relay in relays:
            relay.join()
    for relay in relays:
        already_shown(json.loads(relay.json_line or "{}").get("warnings", ()))
    if failed is None:
        return _Exit(0, 0, relays[0].json_line)
    rank = children.index(failed)
    return _Exit(rank, failed.returncode, relays[rank].json_line or relays[0].json_line)


def _first_failure(supervisor: Supervisor, processes: int) -> Child | None:
    """Wait for the processes, and return the one that caused a failure, or None if all succeed."""
    exited: list[Child] = []
    deadline = math.inf
    while len(exited) < processes and time.monotonic() <= deadline:
        if child := supervisor.wait():
            exited.append(child)
            # All processes agree on an interruption, so the rest exit once its checkpoint is saved.
            if child.returncode not in (0, Interrupted.exit_status):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    failed = [child for child in exited if child.returncode]
    # When a process dies JAX aborts the others, and their exits may be seen before its own.
    killed = [c for c in failed if c.returncode < 0 and c.returncode != -signal.SIGABRT]
    return next(iter(killed + failed), None)


class _OutputRelay:
    """Prints a child's output with its rank before each line, and keeps its JSON result."""

    def __init__(self, child: Child, rank: int) -> None:
        self.json_line, self._rank = "", rank
        self._threads = [
            threading.Thread(target=self._relay, args=(pipe, pipe is child.stdout), daemon=True)
            for pipe in (child.stdout, child.stderr)
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def _relay(self, pipe: IO[bytes], is_stdout: bool) -> None:
        with io.TextIOWrapper(pipe, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if is_stdout and line.startswith("{") and line.endswith("}\n"):
                    self.json_line = line
                elif not line.startswith("[Gloo] Rank"):  # printed for each new group of devices
                    target = sys.stderr if line.startswith("warning: ") else sys.stdout
                    print(f"[{self._rank}] {line.rstrip()}\n", end="", file=target, flush=True)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
