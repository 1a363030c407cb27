"""Catching the signals that stop a run, so that training can save a checkpoint first."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP


class StopSignals:
    """A context manager that records the `STOP_SIGNALS` instead of ending the process.

    The signal is stored in ``received``. A second Ctrl-C raises `KeyboardInterrupt`.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            numbers = set(STOP_SIGNALS)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
                numbers.remove(signal.SIGHUP)
            self._previous_handlers = {
                number: signal.signal(number, self._handle) for number in numbers
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Have SIGTERM raise `SystemExit`, so that a half-written temporary file is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
