"""Starting and supervising child processes: for the launcher, local sweeps and Dask workers."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, TypeAlias

from singax.base.plugins import given_plugins
from singax.base.trust import is_trusted
from singax.processes import lifeline
from singax.processes.signals import StopSignals

Child: TypeAlias = subprocess.Popen[bytes]

_POLL_SECONDS = 0.05
_REAP_SECONDS = 5
_CHILD_ENVIRONMENT = {lifeline.VARIABLE: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


def singax_argv() -> list[str]:
    """The command line that starts singax with this process's ``--plugin`` and ``--trust`` flags."""
    # -P keeps modules in the working directory from shadowing the installed ones.
    argv = [sys.executable, "-P", "-m", "singax", *(f"--plugin={name}" for name in given_plugins())]
    if is_trusted():
        argv.append("--trust")
    return argv


class Supervisor:
    """Starts child processes, forwards stop signals to them and reports their exits in order.

    Each child's standard input is a lifeline, so a child that calls `watch_lifeline` does not
    outlive this process. The owner ends supervision with `kill` or `release`.

    Args:
        signals: The stop signals to forward during `wait`. The children then run in sessions of
            their own, or Ctrl-C would reach them twice: from the terminal and from here.
        forward_as: The signal to send in place of the one that was received.
    """

    def __init__(
        self, signals: StopSignals | None = None, forward_as: signal.Signals | None = None
    ) -> None:
        self._signals, self._forward_as = signals, forward_as
        self._children: list[Child] = []
        self._exits: queue.Queue[Child] = queue.Queue()
        self.stopping = False
        """Whether a stop signal has been forwarded."""

    def start(
        self,
        argv: Sequence[str],
        *,
        stdout: int | IO[bytes],
        stderr: int | IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Child:
        """Start a child process, with ``environment`` added to this process's variables."""
        child = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **_CHILD_ENVIRONMENT, **(environment or {})},
            start_new_session=self._signals is not None,
        )
        self._children.append(child)
        threading.Thread(target=self._report_exit, args=(child,), daemon=True).start()
        return child

    def wait(self) -> Child | None:
        """The next child to exit, or None if none does within a twentieth of a second."""
        if self._signals and self._signals.received and not self.stopping:
            self.stopping = True
            for child in self._children:
                child.send_signal(self._forward_as or self._signals.received)
        try:
            return self._exits.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None

    def kill(self) -> None:
        """Kill the children with SIGKILL, and their own children too if they have sessions."""
        for child in self._children:
            if self._signals is None:
                child.kill()
            else:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_REAP_SECONDS)
        self.release()

    def release(self) -> None:
        """Close the lifelines without waiting, so that running children save and stop by themselves."""
        for child in self._children:
            _close_lifeline(child)

    def _report_exit(self, child: Child) -> None:
        child.wait()
        _close_lifeline(child)  # a long sweep would run out of file descriptors
        self._exits.put(child)


def _close_lifeline(child: Child) -> None:
    assert child.stdin
    child.stdin.close()
