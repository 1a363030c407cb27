"""Turning the signals that ask a job to stop into a request to save first."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopSignals:
    """While entered, SIGTERM, SIGUSR1 and Ctrl-C set ``received``. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
            self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
