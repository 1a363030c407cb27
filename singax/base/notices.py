"""Notes that ``--json`` lists among its ``warnings``, and warnings that count rows."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from singax.base.position import Position

log = logging.getLogger("singax")


def note(message: str) -> None:
    """Tell the user of a guess, or of a setting that has no effect."""
    log.info("note: %s", message, extra={"listed": message})


def already_shown(messages: Iterable[str]) -> None:
    """Have messages listed that were printed another way, such as by a child process."""
    for message in messages:
        log.info("%s", message, extra={"listed": message, "shown": True})


class _Count(NamedTuple):
    cause: str
    rows: int
    example: str
    origin: Position | None
    unless_all: bool

    def warn(self, total: int) -> None:
        if self.rows and not (self.unless_all and self.rows == total):
            message = f"{self.rows:,} of {total:,} {self.cause.replace('{}', self.example, 1)}"
            log.warning("%s", f"{self.origin}: {message}" if self.origin else message)


_counts: ContextVar[dict[str, _Count] | None] = ContextVar("counts", default=None)


def warn_of_rows(
    cause: str,
    count: int,
    total: int,
    example: str = "",
    origin: Position | None = None,
    *,
    unless_all: bool = False,
) -> None:
    """Warn, unless ``count`` is 0, that "3 of 10 " and then ``cause``. See also `adding_up`.

    Args:
        example: What ``{}`` in ``cause`` stands for, such as the first of those rows.
        unless_all: Say nothing if it is true of every row.
    """
    found = _Count(cause, int(count), example, origin, unless_all)
    if (counts := _counts.get()) is None:
        found.warn(total)
    elif earlier := counts.get(cause):
        counts[cause] = earlier._replace(rows=earlier.rows + found.rows)
    elif count:
        counts[cause] = found


@contextmanager
def adding_up(total: Callable[[], int]) -> Iterator[None]:
    """Give the messages of a block that works on an input part by part as for the whole input.

    A message that is repeated is given once. The counts of `warn_of_rows` are added up, and given
    at the end, out of ``total()`` rows.
    """
    counts: dict[str, _Count] = {}
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if _counts.get() is not counts:  # It is another thread's.
            return True
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    token = _counts.set(counts)
    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
        _counts.reset(token)
    for count in counts.values():
        count.warn(total())


@contextmanager
def unless_it_fails() -> Iterator[None]:
    """Take back what a block has counted for `adding_up`, if it raises and will be tried again."""
    counts = _counts.get()
    before = dict(counts or {})
    try:
        yield
    except Exception:
        if counts is not None:
            counts.clear()
            counts.update(before)
        raise
