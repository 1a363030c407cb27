"""The process group of synchronous multi-process training, on ``jax.distributed``.

Arrays travel through XLA's collectives, and small messages through the coordinator's key-value store.
"""

import atexit
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from singax.base.errors import InputError, RunError, SingaxError
from singax.distributed import jax_internals
from singax.processes.group import LoopRequests, ProcessGroup

_POLL_SECONDS = 0.5
_CHUNK_BYTES = 1 << 26
_FOREVER_MS = 30 * 24 * 3600 * 1000
"""The timeout for messages. Heartbeats detect a dead process, so a live one may take any time."""
_SHUTDOWN_MS = 3000
_NETWORK_ERROR_WORDS = ("gloo", "nccl", "coordination", "unavailable")

_group_ids = itertools.count()


def skip_shutdown_barrier(error: BaseException) -> None:
    """Exit without JAX's shutdown barrier, which would wait for lost processes and then abort."""

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(getattr(error, "exit_status", 1))

    atexit.register(leave)


class JaxProcessGroup(ProcessGroup):
    """The process group of all ranks of ``jax.distributed``, which must be initialized already."""

    def __init__(self) -> None:
        self.rank, self.size = jax_internals.rank_and_size()
        self.is_primary = self.rank == 0
        self._store = jax_internals.key_value_store()
        # A key can be set only once, so each run in this process has its own prefix.
        self._prefix, self._message_ids = f"singax/{next(_group_ids)}", itertools.count()
        self._polled_step: int | None = None
        self._polled_at, self._stride = 0.0, 1

    @contextmanager
    def handling_failures(self) -> Iterator[None]:
        """Wrap a whole run, so that an error neither hangs the processes nor is printed by each.

        An error that all processes raise is printed by the lowest rank only. After an error that
        the others do not have, this process exits without waiting for them.
        """
        try:
            with self._explaining_lost_peers():
                yield
        except BaseException as error:
            try:
                errors = self._gather(f"{self._prefix}/end", str(error), _SHUTDOWN_MS)
            except jax.errors.JaxRuntimeError:
                skip_shutdown_barrier(error)
            else:
                if isinstance(error, SingaxError):
                    error.reported = errors.index(str(error)) < self.rank
            raise

    @contextmanager
    def _explaining_lost_peers(self) -> Iterator[None]:
        """Turn the failure of a collective into a `RunError` that says how to resume."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            # XLA has no exception type for a lost connection, so only the text can tell.
            is_network_error = any(word in cause.lower() for word in _NETWORK_ERROR_WORDS)
            if isinstance(error, SingaxError) or not is_network_error:
                raise
            message = f"process {self.rank} of {self.size} has lost the others ({cause[:160]})"
            raise RunError(f"{message}\n  hint: the same --out folder resumes the run") from error

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        own = None
        try:
            yield
        except SingaxError as error:
            own = error
        report = None if own is None else [own.exit_status, str(own)]
        reports = self._gather(self._next_key(), report, _FOREVER_MS)
        if failed := [rank for rank, failure in enumerate(reports) if failure]:
            status, message = reports[failed[0]]
            if failed[0] != 0:
                message = f"process {failed[0]} of {self.size}: {message}"
            raise (InputError if status == InputError.exit_status else RunError)(message) from own

    def broadcast(self, message: Any) -> Any:
        key = self._next_key()
        if self.is_primary:
            self._store.key_value_set(key, json.dumps(message))
            return message
        return json.loads(self._store.blocking_key_value_get(key, _FOREVER_MS))

    def broadcast_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # Packed into equal chunks of uint32, every dtype travels exactly and XLA compiles only once.
        specs = self.broadcast([[name, x.shape, x.dtype.name] for name, x in arrays.items()])
        sizes = [math.prod(shape) * jnp.dtype(dtype).itemsize for _, shape, dtype in specs]
        *starts, end = itertools.accumulate((_round_up(size, 8) for size in sizes), initial=0)
        chunk_bytes = min(_CHUNK_BYTES, max(end, 8))
        buffer = np.zeros(_round_up(end, chunk_bytes), np.uint8)
        views = {
            name: buffer[start : start + size].view(jnp.dtype(dtype)).reshape(shape)
            for (name, shape, dtype), start, size in zip(specs, starts, sizes, strict=True)
        }
        if self.is_primary:
            for name, array in arrays.items():
                views[name][...] = array
        for chunk in buffer.view(np.uint32).reshape(-1, chunk_bytes // 4):
            chunk[:] = multihost_utils.broadcast_one_to_all(chunk, self.is_primary)
        return views

    def maximum(self, number: int) -> int:
        return int(multihost_utils.process_allgather(np.int32(number)).max())

    def poll(self, step: int, own: LoopRequests) -> LoopRequests:
        """Combine the processes' requests to stop or save, about twice a second.

        Clocks differ, so each all-gather also fixes the number of steps until the next one.
        """
        if self._polled_step is not None and step < self._polled_step + self._stride:
            return LoopRequests()
        steps, seconds = step - (self._polled_step or 0), time.monotonic() - self._polled_at
        stride = min(int(steps * _POLL_SECONDS / seconds), 2 * self._stride)
        gathered = multihost_utils.process_allgather(np.array([*own, stride], np.int32))
        signals, stops, saves, strides = gathered.T
        self._polled_step, self._polled_at = step, time.monotonic()
        self._stride = max(int(strides.min()), 1)
        return LoopRequests(int(signals.max()), bool(stops.any()), bool(saves.any()))

    def _next_key(self) -> str:
        return f"{self._prefix}/{next(self._message_ids)}"

    def _gather(self, key: str, message: Any, timeout_ms: int) -> list[Any]:
        """All-gather a JSON-serializable value through the key-value store, in order of rank."""
        self._store.key_value_set(f"{key}/{self.rank}", json.dumps(message))
        self._store.wait_at_barrier(key, timeout_ms)
        by_key = self._store.key_value_dir_get(key)
        by_rank = {int(name.rpartition("/")[2]): text for name, text in by_key}
        return [json.loads(by_rank[rank]) for rank in range(self.size)]


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
