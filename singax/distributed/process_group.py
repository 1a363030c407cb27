"""The processes of a synchronous run, on ``jax.distributed``.

Arrays travel by XLA's collectives, and the few messages by the coordinator's key-value store. JAX
offers that store, and the address that Gloo listens on, only through its private modules.
"""

import atexit
import itertools
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils
from jaxlib import _jax

from singax.base.errors import InputError, Interrupted, RunError, SingaxError
from singax.job.sections.cluster import ClusterSection
from singax.processes.group import ProcessGroup, Requests
from singax.processes.peers import LOOPBACK, Peers, visible_gpus
from singax.processes.signals import StopSignals

_POLL_SECONDS = 0.5
_CHUNK_BYTES = 1 << 26
_FOREVER_MS = 30 * 24 * 3600 * 1000
"""Heartbeats notice a process that has died, so a live one may take as long as it needs."""
_FAREWELL_MS = 3000

_rounds = itertools.count()


def join(peers: Peers, cluster: ClusterSection, signals: StopSignals) -> None:
    """Connect to the others, or say within ``cluster.join_timeout`` that they did not come."""
    if xla_bridge.backends_are_initialized():
        raise InputError(
            "JAX has computed before this process joined the others",
            hint="call singax.train, or jax.distributed.initialize, before anything else of JAX",
        )
    gpus = None if cluster.device in ("cpu", "tpu") else peers.gpus(visible_gpus())
    if cluster.device == "cpu":  # the processes talk through JAX's default devices
        jax.config.update("jax_platforms", "cpu")
    if peers.method in ("ompi", "mpi4py") and gpus is None:  # JAX would take one GPU of several
        gpus = list(range(visible_gpus()))
    bind = None
    if peers.on_loopback:
        bind = str(peers.coordinator).replace("localhost", LOOPBACK)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    _choose_gloo_address(peers.on_loopback)
    if peers.rank == 0 and peers.coordinator:
        _check_port(bind or peers.coordinator, everywhere=bind is None)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    joined: Future[None] = Future()

    def connect() -> None:
        try:
            jax.distributed.initialize(
                bind or peers.coordinator,
                peers.processes,
                peers.rank,
                gpus,
                peers.method,
                # At its own limit JAX aborts the process, so ours comes first.
                initialization_timeout=cluster.join_timeout + 60,
                heartbeat_timeout_seconds=cluster.heartbeat_timeout,
                coordinator_bind_address=bind,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=connect, name="singax-join", daemon=True).start()
    try:
        _await(joined, peers, cluster.join_timeout, signals)
    except BaseException as error:
        _leave_at_once(error)
        raise


def _await(joined: Future[None], peers: Peers, seconds: int, signals: StopSignals) -> None:
    deadline = time.monotonic() + seconds
    who = f"process {peers.rank} of {peers.processes}" if peers.processes else "this process"
    while not wait([joined], 0.1).done:
        if signals.received:
            raise Interrupted(f"stopped by {signals.received.name} before training began")
        if time.monotonic() > deadline:
            raise RunError(
                f"{who} waited {seconds} s at {peers.coordinator or 'the coordinator'}, and not "
                "all processes came\n  hint: start every rank with the same coordinator and "
                "count, look at the others' logs, or raise cluster.join_timeout"
            )
    if error := joined.exception():
        raise RunError(f"{who} cannot join the others: {str(error).strip()[:500]}") from error


def _check_port(address: str, *, everywhere: bool) -> None:
    """JAX crashes if it cannot listen, and shares a port with another run without a word."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server(
            ("" if everywhere else host.strip("[]"), int(port)), family=family
        ).close()
    except OSError as error:
        raise RunError(
            f"process 0 cannot listen on {address}: {os.strerror(error.errno or 0)}\n"
            "  hint: give another port with --coordinator"
        ) from None


def _choose_gloo_address(on_loopback: bool) -> None:
    """Gloo's own choice is the host name's address, which Debian sets to a loopback one."""

    def cpu_client() -> Any:
        address = (
            LOOPBACK
            if on_loopback
            else _address_towards(distributed.global_state.coordinator_address)
        )
        return xla_bridge.make_cpu_client(
            _jax.make_gloo_tcp_collectives(_store(), hostname=address)
        )

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


def _address_towards(coordinator: str | None) -> str | None:
    """This machine's address on the coordinator's network. Asking for the route sends nothing."""
    host, _, port = (coordinator or "").rpartition(":")
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def _store() -> Any:
    return distributed.global_state.client


def _leave_at_once(error: BaseException) -> None:
    """At exit JAX would wait for processes that will not come, and then abort."""

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(getattr(error, "exit_status", 1))

    atexit.register(leave)


class JaxProcessGroup(ProcessGroup):
    """All the processes that have joined."""

    def __init__(self) -> None:
        self.size, self.rank = (
            distributed.global_state.num_processes,
            distributed.global_state.process_id,
        )
        self.is_primary = self.rank == 0
        self._name, self._sent = f"singax/{next(_rounds)}", itertools.count()
        self._polled_step: int | None = None
        self._polled_at, self._stride = 0.0, 1

    @contextmanager
    def working(self) -> Iterator[None]:
        """An error that all processes have is shown once; after any other, this one leaves alone."""
        try:
            try:
                yield
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                if isinstance(error, SingaxError) or not _is_about_peers(cause):
                    raise
                message = f"process {self.rank} of {self.size} has lost the others ({cause[:160]})"
                raise RunError(
                    f"{message}\n  hint: the same --out folder resumes the run"
                ) from error
        except BaseException as error:
            try:
                errors = self._gather(f"{self._name}/end", str(error), _FAREWELL_MS)
            except jax.errors.JaxRuntimeError:
                _leave_at_once(error)
            else:
                if isinstance(error, SingaxError):
                    error.reported = errors.index(str(error)) < self.rank
            raise

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        own = None
        try:
            yield
        except SingaxError as error:
            own = error
        found = self._gather(self._key(), own and [own.exit_status, str(own)], _FOREVER_MS)
        if failed := [rank for rank, outcome in enumerate(found) if outcome]:
            status, message = found[failed[0]]
            if failed[0] != 0:
                message = f"process {failed[0]} of {self.size}: {message}"
            raise (InputError if status == InputError.exit_status else RunError)(message) from own

    def broadcast(self, message: Any) -> Any:
        key = self._key()
        if self.is_primary:
            _store().key_value_set(key, json.dumps(message))
            return message
        return json.loads(_store().blocking_key_value_get(key, _FOREVER_MS))

    def broadcast_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        forms = self.broadcast([[name, x.shape, x.dtype.name] for name, x in arrays.items()])
        sizes = [int(np.prod(shape)) * jax.numpy.dtype(kind).itemsize for _, shape, kind in forms]
        starts = np.cumsum([0, *(size + -size % 8 for size in sizes)])
        # As words in chunks of one size, all arrays travel exactly and through one program.
        chunk = min(_CHUNK_BYTES, max(starts[-1], 8))
        flat = np.zeros(starts[-1] + -starts[-1] % chunk, np.uint8)
        views = {
            name: flat[start : start + size].view(jax.numpy.dtype(kind)).reshape(shape)
            for (name, shape, kind), start, size in zip(forms, starts, sizes, strict=False)
        }
        for name, array in arrays.items() if self.is_primary else ():
            views[name][...] = array
        for words in flat.view(np.uint32).reshape(-1, chunk // 4):
            words[:] = multihost_utils.broadcast_one_to_all(words, self.is_primary)
        return views

    def poll(self, step: int, own: Requests) -> Requests:
        """The processes compare their wishes about twice a second, at steps agreed the time before."""
        if self._polled_step is not None and step < self._polled_step + self._stride:
            return Requests()
        steps, seconds = step - (self._polled_step or 0), time.monotonic() - self._polled_at
        stride = min(int(steps * _POLL_SECONDS / seconds), 2 * self._stride)
        wishes = multihost_utils.process_allgather(np.array([*own, -stride], np.int32)).max(0)
        self._polled_step, self._polled_at = step, time.monotonic()
        self._stride = max(-int(wishes[3]), 1)
        return Requests(int(wishes[0]), bool(wishes[1]), bool(wishes[2]))

    def _key(self) -> str:
        return f"{self._name}/{next(self._sent)}"

    def _gather(self, key: str, message: Any, timeout_ms: int) -> list[Any]:
        _store().key_value_set(f"{key}/{self.rank}", json.dumps(message))
        _store().wait_at_barrier(key, timeout_ms)
        found = {
            int(name.rpartition("/")[2]): text for name, text in _store().key_value_dir_get(key)
        }
        return [json.loads(found[rank]) for rank in range(self.size)]


def _is_about_peers(cause: str) -> bool:
    return any(word in cause.lower() for word in ("gloo", "nccl", "coordination", "unavailable"))
