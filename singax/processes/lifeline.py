"""A launched process ends with its launcher, however that dies. This needs no JAX, so it comes first."""

import os
import signal
import threading
import time

MARK = "SINGAX_LAUNCHED"
_GRACE_SECONDS = 30


def hold_lifeline() -> bool:
    """Whether `singax launch` started this process. If so, it saves and stops when its input closes."""
    launched = os.environ.pop(MARK, None) is not None
    if launched:
        threading.Thread(target=_watch, name="singax-lifeline", daemon=True).start()
    return launched


def _watch() -> None:
    while os.read(0, 1):
        pass
    for stream in (1, 2):  # nobody reads them any more, and a write would fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
