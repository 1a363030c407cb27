"""Keeping a run alive when its output can no longer be written, as in ``singax train | head``."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

log = logging.getLogger("singax")


@contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """Drop standard output or error, with a warning, once its reader or terminal has gone.

    Only the main thread swaps the streams: runs in several would put them back out of order.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    out = cast(TextIO, _LossyStream(sys.stdout, "standard output"))
    err = cast(TextIO, _LossyStream(sys.stderr, "standard error"))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


class _LossyStream:
    """A text stream whose writes never raise `OSError`. Python gives None for a closed stream."""

    def __init__(self, stream: TextIO | None, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def _attempt(self, method: str, *arguments: str) -> None:
        if (stream := self._stream) is None:
            return
        try:
            getattr(stream, method)(*arguments)
        except OSError as error:
            self._stream = None
            # Python flushes what is left in the buffer as it exits, and that must not fail either.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
            log.warning("the rest of %s is dropped: %s", self._name, error.strerror or error)
