"""Preparing batches on a background thread."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class _Buffer(Generic[T]):
    """A bounded queue whose producer sleeps until it is half empty.

    Each wake-up takes the interpreter from the training loop, so there should be few.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.items: deque[T] = deque()
        self.changed = threading.Condition()
        self.closed = False
        self.error: BaseException | None = None

    def fill(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self.changed:
                    self.items.append(item)
                    self.changed.notify()
                    if len(self.items) >= self.depth:
                        self.changed.wait_for(lambda: self.closed or self._low())
                    if self.closed:
                        return
        except BaseException as error:
            self.error = error
        finally:
            self.close()

    def drain(self) -> Iterator[T]:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.items or self.closed)
                if not self.items:
                    break
                item = self.items.popleft()
                if self._low():
                    self.changed.notify()
            yield item
        if self.error:
            raise self.error

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def _low(self) -> bool:
        return len(self.items) <= self.depth // 2


@contextmanager
def prefetch(items: Iterable[T], depth: int = 16) -> Iterator[Iterator[T]]:
    """The same items, with up to ``depth`` made ahead. An error is raised where its item was."""
    buffer: _Buffer[T] = _Buffer(depth)
    thread = threading.Thread(target=buffer.fill, args=(items,), name="singax-data", daemon=True)
    thread.start()
    try:
        yield buffer.drain()
    finally:
        buffer.close()
        thread.join()
