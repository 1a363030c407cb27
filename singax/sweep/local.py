"""Training a sweep's trials on this machine, each in a process of its own."""

import json
import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence

from singax.base.errors import Interrupted
from singax.base.files import display_path, writing
from singax.distributed.launcher import share_cores
from singax.processes import lifeline
from singax.processes.peers import Environment, visible_gpus
from singax.processes.signals import StopSignals
from singax.runs.status import is_locked, read_status
from singax.sweep.folder import Sweep
from singax.sweep.trials import Trial

log = logging.getLogger("singax")

_POLL_SECONDS = 0.05


def train_here(sweep: Sweep, program: Sequence[str], at_once: int) -> dict[str, str]:
    """Train what is left to train. Returns why each trial failed that did, by its name.

    Args:
        program: The words that start singax.
    """
    waiting, running, failures = sweep.unsettled(), dict[int, _Process](), dict[str, str]()
    sweep.write(waiting)
    slots, passed_on = min(at_once, len(waiting)), False
    log.info("sweep %s: %d of %d trials to train", sweep, len(waiting), len(sweep.trials))
    for trial in waiting:
        if is_locked(sweep.run_folder(trial)):  # as when a killed sweep's trial is still saving
            log.info("%s waits for the process that is training in its folder", trial)
    try:
        with StopSignals() as signals:
            while running or (waiting and not signals.received):
                if signals.received and not passed_on:
                    passed_on = True
                    for process in running.values():
                        process.stop()
                for slot in set(range(slots)) - set(running) if not signals.received else ():
                    if ready := next(
                        (t for t in waiting if not is_locked(sweep.run_folder(t))), None
                    ):
                        waiting = [other for other in waiting if other is not ready]
                        running[slot] = _Process(sweep, ready, program, slot, slots)
                time.sleep(_POLL_SECONDS)
                for slot in [slot for slot, process in running.items() if process.ended]:
                    failures |= running.pop(slot).outcome(stopped=passed_on)
    finally:
        for process in running.values():
            process.close()
    if signals.received and (left := len(sweep.unsettled())):
        message = f"stopped by {signals.received.name} with {left} trial(s) left"
        raise Interrupted(f"{message}; to go on, run the same command with --out {sweep}")
    return failures


def gpu_share(slot: int, slots: int, environment: Environment) -> dict[str, str]:
    """The variables that give one of several processes its own GPUs, or a part of one."""
    count = visible_gpus(environment)
    if slots == 1 or not count:
        return {}
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:count] if listed else list(map(str, range(count)))
    if share := count // slots:
        return {"CUDA_VISIBLE_DEVICES": ",".join(names[slot * share : (slot + 1) * share])}
    return {"CUDA_VISIBLE_DEVICES": names[slot % count], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class _Process:
    """It holds a lifeline, so it saves and stops if the sweep is killed."""

    def __init__(
        self, sweep: Sweep, trial: Trial, program: Sequence[str], slot: int, slots: int
    ) -> None:
        self._trial, self._folder = trial, sweep.run_folder(trial)
        self._log = sweep.log_file(trial)
        words = [*program, "train", str(sweep.job_file(trial)), f"--out={self._folder}"]
        variables = {lifeline.MARK: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        with writing(self._log):
            self._log.parent.mkdir(exist_ok=True)
            self._answer = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
            with self._log.open("ab") as output:
                self._process = subprocess.Popen(
                    [*words, "--processes=1", "--json"],
                    stdin=subprocess.PIPE,
                    stdout=self._answer,
                    stderr=output,
                    env=os.environ | variables | gpu_share(slot, slots, os.environ),
                    start_new_session=True,  # Ctrl-C reaches it through us, and so only once
                )
        share_cores(self._process.pid, slot, slots)

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._answer.close()

    def outcome(self, *, stopped: bool) -> dict[str, str]:
        """Tell how it has ended, and return its failure if it has one."""
        status, cause = read_status(self._folder), self._cause()
        self.close()
        if status and status.state in ("finished", "diverged"):
            log.info("%s: %s", self._trial, status.error or status.outcome)
        elif not stopped:
            log.warning("%s failed: %s", self._trial, cause)
            return {self._trial.name: cause.partition("\n")[0]}
        return {}

    def _cause(self) -> str:
        self._answer.seek(0)
        try:
            return str(json.loads(self._answer.read().splitlines()[-1])["error"])
        except (ValueError, LookupError, TypeError):
            code = self._process.returncode
            ending = f"signal {-code} killed it" if code < 0 else f"its exit status is {code}"
            return f"{ending}; see {display_path(self._log)}"
