"""Training a sweep's trials on this machine, each in a child process of its own."""

import json
import logging
import re
import signal
import tempfile
from contextlib import suppress
from typing import Any

from singax.base.errors import Interrupted
from singax.base.files import display_path, shell_word, writing
from singax.base.locks import is_locked
from singax.processes.children import Child, Supervisor, singax_argv
from singax.processes.resources import gpu_environment, pin_to_cores
from singax.processes.signals import StopSignals
from singax.runs.status import read_status
from singax.sweep.folder import FINAL_STATES, Sweep
from singax.sweep.trials import Trial

log = logging.getLogger("singax")


def train_locally(sweep: Sweep, parallel: int) -> dict[str, str]:
    """Train a sweep's pending trials, ``parallel`` at a time, with the GPUs and cores divided.

    Returns:
        The error of each trial that failed, by the trial's name.

    Raises:
        Interrupted: A signal stopped the sweep, after its running trials had saved checkpoints.
    """
    pending = sweep.pending()
    sweep.write(pending)
    log.info("sweep %s: %d of %d trials to train", sweep, len(pending), len(sweep.trials))
    for trial in pending:
        if is_locked(sweep.run_folder(trial)):  # as when a killed sweep's trial is still saving
            log.info("%s waits for the process that is training in its folder", trial)
    with StopSignals() as signals:
        failures = _train_in_slots(sweep, pending, min(parallel, len(pending)), signals)
    if signals.received and (left := len(sweep.pending())):
        message = f"stopped by {signals.received.name} with {left} trial(s) left"
        raise Interrupted(
            f"{message}; to go on, run the same command with --out {shell_word(sweep)}"
        )
    return failures


def _train_in_slots(
    sweep: Sweep, trials: list[Trial], slots: int, signals: StopSignals
) -> dict[str, str]:
    """Keep one trial running in each slot until all have ended; return the errors by trial."""
    supervisor = Supervisor(signals, forward_as=signal.SIGTERM)
    waiting = list(trials)
    running: dict[Child, _TrialProcess] = {}
    failures: dict[str, str] = {}
    warned: set[str] = set()
    try:
        while running or (waiting and not signals.received):
            for slot in set(range(slots)) - {process.slot for process in running.values()}:
                ready = next((t for t in waiting if not is_locked(sweep.run_folder(t))), None)
                if ready and not signals.received:
                    waiting.remove(ready)
                    process = _TrialProcess(supervisor, sweep, ready, slot, slots)
                    running[process.child] = process
            if child := supervisor.wait():
                process = running.pop(child)
                process.repeat_warnings(warned)
                if (error := process.finish(interrupted=supervisor.stopping)) is not None:
                    failures[process.trial.name] = error
    finally:
        supervisor.release()
        for process in running.values():
            process.close()
    return failures


class _TrialProcess:
    """A ``singax train`` process for one trial, on the GPUs and cores of one of ``slots``."""

    def __init__(
        self, supervisor: Supervisor, sweep: Sweep, trial: Trial, slot: int, slots: int
    ) -> None:
        self.trial, self.slot = trial, slot
        self._folder, self._log = sweep.run_folder(trial), sweep.log_file(trial)
        argv = [*singax_argv(), "train", str(sweep.job_file(trial)), f"--out={self._folder}"]
        with writing(self._log):
            self._log.parent.mkdir(exist_ok=True)
            self._stdout = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
            with self._log.open("ab") as stderr:
                self.child = supervisor.start(
                    [*argv, "--processes=1", "--json"],
                    stdout=self._stdout,
                    stderr=stderr,
                    environment=gpu_environment(slot, slots),
                )
        pin_to_cores(self.child.pid, slot, slots)

    def finish(self, *, interrupted: bool) -> str | None:
        """Log how the exited process has ended; if it failed, return its error's first line."""
        status, error = read_status(self._folder), self._error()
        self.close()
        if status and status.state in FINAL_STATES:
            log.info("%s: %s", self.trial, status.error or status.outcome)
        elif not interrupted:
            log.warning("%s failed: %s", self.trial, error)
            return error.partition("\n")[0]
        return None

    def repeat_warnings(self, warned: set[str]) -> None:
        """Log those of the exited process's warnings that are not in ``warned``, and add them."""
        for message in self._result().get("warnings", ()):
            # Each trial has a job file of its own, so one warning can come with many positions.
            cause = re.sub(r"^.*\.yaml:\d+: ", "", message.partition("\n")[0])
            if cause not in warned:
                warned.add(cause)
                log.warning("%s", message)

    def close(self) -> None:
        self._stdout.close()

    def _result(self) -> dict[str, Any]:
        """The process's JSON output, which is empty if it was killed."""
        self._stdout.seek(0)
        with suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(self._stdout.read().splitlines()[-1]))
        return {}

    def _error(self) -> str:
        """The error in the process's JSON output, or else a description of its exit status."""
        if error := self._result().get("error"):
            return str(error)
        code = self.child.returncode
        ending = f"signal {-code} killed it" if code < 0 else f"its exit status is {code}"
        return f"{ending}; see {display_path(self._log)}"
