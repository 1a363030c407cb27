"""Making a child process end when its parent does, even if the parent is killed with SIGKILL.

The lifeline is a pipe on the child's standard input. The parent's `Supervisor` holds the other end
and never writes to it, so the child reads end-of-file exactly when the parent has let go.
"""

import os
import signal
import threading
import time

VARIABLE = "SINGAX_LAUNCHED"
"""Set in the environment of a process whose standard input is a lifeline."""
_GRACE_SECONDS = 30


def watch_lifeline(*, save_first: bool) -> bool:
    """End this process when its lifeline closes. Call it before the slow import of JAX.

    Args:
        save_first: Raise SIGTERM and allow 30 s for a checkpoint, instead of exiting at once.

    Returns:
        Whether a `Supervisor` started this process. If none did, nothing is watched.
    """
    supervised = os.environ.pop(VARIABLE, None) is not None
    if supervised:
        watcher = threading.Thread(
            target=_exit_on_close, args=(save_first,), name="singax-lifeline", daemon=True
        )
        watcher.start()
    return supervised


def _exit_on_close(save_first: bool) -> None:
    while os.read(0, 1):
        pass
    if save_first:
        for stream in (1, 2):  # nobody reads them any more, and a write would fail
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
    os._exit(1)
