"""Writing and reading one checkpoint's folder with Orbax, from any process and at any path.

Orbax is slow to import, so import this module only when a checkpoint is written or read.
"""

import asyncio
import functools
import json
import logging
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

_PLAIN_PATH = re.compile(r"(?!/(gs|s3|az|hf)/)(/\w[\w .+=-]*)+", re.ASCII)
"""The paths that Orbax takes literally. To it, ``/s3/x`` is a bucket and ``[v1]`` a pattern."""

_logging_lock = threading.Lock()
_logging_before: list[tuple[list[logging.Handler], list[bool]]] = []


def write_folder(folder: Path, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> None:
    """Write a new Orbax checkpoint with the items ``arrays`` and ``notes``."""
    quoted = _quoted(arrays)
    items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(quoted), notes=ocp.args.JsonSave(notes))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _plain_path(folder.parent) as parent, _quiet_orbax(), _checkpointer() as writer:
        writer.save(parent / folder.name, items)


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Read a checkpoint's arrays. If it is damaged, Orbax and TensorStore raise errors of any kind."""
    try:
        with _plain_path(folder.parent) as parent, _quiet_orbax(), _checkpointer() as reader:
            items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
            stored = reader.restore(parent / folder.name, items)
    except Exception:
        _ignore_abandoned_reads()
        raise
    return {unquote(key): np.asarray(array) for key, array in stored["arrays"].items()}


def verify_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Raise an error of any kind unless a checkpoint's folder holds exactly these arrays.

    It compares the stored bytes one array at a time, which takes a quarter of the time of
    `read_arrays` and little memory. Orbax restores only the smallest, to show that it can.
    """
    quoted = _quoted(arrays)
    with _plain_path(folder.parent) as parent, _quiet_orbax(), _checkpointer() as reader:
        # Restoring one named array works without this list, and restoring all does not.
        listed = json.loads((folder / "arrays/_METADATA").read_bytes())["tree_metadata"]
        if len(listed) != len(quoted):
            raise ValueError(f"it lists {len(listed)} of {len(quoted)} arrays")
        store = _open_store(parent / folder.name / "arrays").result()
        for name, array in quoted.items():
            shape = json.loads(store[f"{name}/.zarray"])["shape"]
            chunk = store.read(f"{name}/{'.'.join('0' * array.ndim) or '0'}").result().value
            if tuple(shape) != array.shape or not _same_bytes(chunk, array):
                raise ValueError(f"{unquote(name)} differs from what was saved")
        name = min(quoted, key=lambda name: quoted[name].size)
        one = ocp.args.PyTreeRestore({name: quoted[name]}, partial_restore=True)
        reader.restore(parent / folder.name, ocp.args.Composite(arrays=one))


def _same_bytes(stored: bytes, array: np.ndarray) -> bool:
    """Whether ``stored`` is an array's content. NumPy's comparison would allocate as much again."""
    return len(stored) == array.nbytes and stored.startswith(np.ravel(array).view(np.uint8).data)


def _quoted(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Arrays under URL-quoted keys, since Orbax makes paths of them and a name can be any text."""
    return {quote(name, safe=""): array for name, array in arrays.items()}


def _open_store(folder: object) -> "ts.Future[ts.KvStore]":
    """Open the key-value store of a checkpoint's arrays, with a cache for its index."""
    files = {"driver": "file", "path": f"{folder}/"}
    cache = {"total_bytes_limit": 32 << 20}
    return ts.KvStore.open({"driver": "ocdbt", "base": files, "cache_pool": cache})


class _HostArrays(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Writes NumPy arrays in Orbax's format, Zarr in an OCDBT store, in whichever process asks.

    Orbax's own handler silently writes nothing unless ``jax.process_index()`` is 0, which on a TPU
    pod need not be rank 0. It also copies every array, and compresses it, which takes most of a
    save's time and makes weights only 8% smaller.
    """

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        store = await _open_store(infos[0].parent_dir)
        transaction = ts.Transaction(atomic=True)

        async def write(name: str, array: np.ndarray) -> None:
            metadata = {"compressor": None, "chunks": [max(n, 1) for n in array.shape]}
            spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
            stored = await ts.open(
                spec,
                kvstore=store / f"{name}/",
                dtype=array.dtype,
                shape=array.shape,
                create=True,
                transaction=transaction,
            )
            await stored.write(array, can_reference_source_data_indefinitely=True)

        await asyncio.gather(*map(write, (info.name for info in infos), values))
        await transaction.commit_async()
        return []


def _checkpointer() -> ocp.Checkpointer:
    """An Orbax checkpointer that saves whole arrays from this process, and waits for no other."""
    own = jax.process_index() if jax.distributed.is_initialized() else 0
    local_only = {"multiprocessing_options": ocp.options.MultiprocessingOptions(own, {own})}
    types = ocp.type_handlers.create_type_handler_registry((np.ndarray, _HostArrays()))
    handlers = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(type_handler_registry=types, **local_only),
        notes=ocp.JsonCheckpointHandler(**local_only),
    )
    # `_HostArrays` writes at once, so its folder must be there by then.
    folders_first = ocp.AsyncOptions(create_directories_asynchronously=False)
    options = ocp.CompositeOptions(async_options=folders_first, **local_only)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=handlers)
    return ocp.Checkpointer(handler, **local_only)


@contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Yield a path to ``folder`` that Orbax takes literally: its own, or a temporary link's."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    usual = tempfile.gettempdir()
    parent = usual if _PLAIN_PATH.fullmatch(usual) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="singax-link-", dir=parent) as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(folder.absolute())
        yield link


@contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Silence Orbax's logging of errors that it also raises, and remove the handler it installs.

    Threads may overlap in this, so the last one to leave restores what the first one found.
    """
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    with _logging_lock:
        found = logging.root.handlers[:], [logger.disabled for logger in loggers]
        _logging_before.append(found)
        for logger in loggers:
            logger.disabled = True
    try:
        yield
    finally:
        with _logging_lock:
            handlers, before = _logging_before.pop()
            logging.root.handlers[:] = handlers
            for logger, disabled in zip(loggers, before, strict=True):
                logger.disabled = disabled


@functools.cache
def _ignore_abandoned_reads() -> None:
    """Hide the tracebacks that Orbax's pending reads print after one read has failed.

    Orbax closes its event loop on the failure, and the other reads end at some later time.
    """
    report = sys.unraisablehook

    def filtered(failure: Any) -> None:
        if failure.exc_type is not RuntimeError or str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = filtered
