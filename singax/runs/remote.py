"""Run folders in an object store, reached through etils' epath as Orbax does.

A store cannot append, lock or rename, so the run works in a local copy and sends its files there.
"""

import atexit
import importlib.util
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, RunError, SingaxError, import_extra
from singax.runs.checkpoints import Checkpoint, Checkpoints

_PACKAGES = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
_SMALL_FILES = ("run.json", "job.yaml", "job.*.yaml", "metrics.jsonl", "status.json")
_LAST = "notes/metadata"
"""Sent last and deleted first, so that a checkpoint is whole if it has this file."""
_SECONDS_BETWEEN_LOGS = 60


def url(path: object) -> str | None:
    """The URL that a path stands for, if it is one. `pathlib` makes one slash of its two."""
    match = re.fullmatch(r"([a-z][a-z0-9]+):/+(.*?)/*", str(path), re.DOTALL)
    return match and f"{match[1]}://{match[2]}"


class Unreachable(RunError):
    pass


class Store:
    """A run folder's files at a URL, and the local copy in ``local``."""

    def __init__(self, location: str) -> None:
        scheme = location.partition(":")[0]
        if scheme not in _PACKAGES:
            raise InputError(f"{location}: a run folder is a local path, or a gs:// or s3:// URL")
        import_extra("fsspec", _PACKAGES[scheme][1], f"a run folder at {scheme}://")
        os.environ.setdefault("EPATH_USE_TF", "0")  # or an installed TensorFlow would do the work
        from etils import epath

        self.location, self.root = location, epath.Path(location)
        self.local = Path(tempfile.mkdtemp(prefix="singax-run-"))
        atexit.register(shutil.rmtree, self.local, ignore_errors=True)
        self._token: str | None = None
        self._sent: dict[Path, tuple[int, int]] = {}
        self._sent_at = 0.0

    @contextmanager
    def reaching(self, error: type[SingaxError] = Unreachable) -> Iterator[None]:
        try:
            yield
        except SingaxError:
            raise
        except Exception as failure:  # each store's client has exceptions of its own
            package, extra = _PACKAGES[self.location.partition(":")[0]]
            if isinstance(failure, ImportError) and not importlib.util.find_spec(package):
                import_extra(package, extra, f"the run folder {self.location}")
            cause = str(failure).partition("\n")[0][:300] or type(failure).__name__
            raise error(f"cannot reach {self.location}: {cause}") from failure

    def names(self, folder: str = "") -> list[str]:
        """What is in a folder right now: the clients would remember an earlier listing."""
        with self.reaching(Unreachable if self._token else InputError):
            self._forget_listings()
            return (
                [e.name for e in (self.root / folder).iterdir()]
                if (self.root / folder).exists()
                else []
            )

    def fetch_small_files(self) -> None:
        for name in self.names():
            if any(map(Path(name).match, _SMALL_FILES)):
                with self.reaching(InputError):
                    self.fetch(self.root / name, self.local / name)
                self._sent[self.local / name] = _stamp(self.local / name)

    def take_over(self) -> None:
        """Become the writer. One that is still alive finds that out before it writes again."""
        with self.reaching(InputError):
            (self.root / ".lock").write_text(token := secrets.token_hex(16))
        self._token = token
        self.fetch_small_files()

    def check_writer(self) -> None:
        with self.reaching():
            self._forget_listings()
            if (self.root / ".lock").read_text() != self._token:
                raise RunError(
                    f"another process has begun to train in {self.location}; this one stops"
                )

    def publish(self, *, urgent: bool) -> None:
        """Send the small files and the logs that have changed."""
        if not urgent and time.monotonic() - self._sent_at < _SECONDS_BETWEEN_LOGS:
            return
        self._sent_at = time.monotonic()
        self.check_writer()
        for pattern in (*_SMALL_FILES, "tensorboard/*"):
            for path in self.local.glob(pattern):
                if self._sent.get(path) != (stamp := _stamp(path)):
                    self.send(path)
                    self._sent[path] = stamp

    def send(self, path: Path) -> None:
        target = self.root / path.relative_to(self.local).as_posix()
        with self.reaching(), path.open("rb") as source, target.open("wb") as sent:
            shutil.copyfileobj(source, sent, 1 << 24)

    def fetch(self, source: Any, path: Path) -> None:
        if source.is_dir():
            for entry in source.iterdir():
                if entry.name not in ("", ".", "..") and entry != source:
                    self.fetch(entry, path / entry.name)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as stored, path.open("wb") as copy:
            shutil.copyfileobj(stored, copy, 1 << 24)

    def _forget_listings(self) -> None:
        from etils.epath import backend

        backend.fsspec_backend.fs(self.location).invalidate_cache()


class RemoteCheckpoints(Checkpoints):
    """A checkpoint is on the local disk only while it is being written or read."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.local / "checkpoints")
        self._store, self._root = store, store.root / "checkpoints"

    def __str__(self) -> str:
        return f"{self._store.location}/checkpoints"

    def steps(self) -> list[int]:
        return sorted((step for step, whole in self._listing().items() if whole), reverse=True)

    def load(self, step: int) -> Checkpoint:
        try:
            with self._store.reaching():
                self._store.fetch(self._root / str(step), self.path / str(step))
            return super().load(step)
        finally:
            shutil.rmtree(self.path / str(step), ignore_errors=True)

    def tidy(self, resumed_step: int) -> None:
        for step, whole in self._listing().items():
            with self._store.reaching():
                if not whole:
                    (self._root / str(step)).rmtree()
                elif step > resumed_step:
                    aside = self._aside(step, self._store.names("checkpoints"))
                    (self._root / str(step)).rename(self._root / aside)

    def _listing(self) -> dict[int, bool]:
        names = [name for name in self._store.names("checkpoints") if name.isdecimal()]
        with self._store.reaching():
            return {int(name): (self._root / name / _LAST).exists() for name in names}

    def _commit(self, step: int) -> None:
        folder = self.path / str(step)
        try:
            self._store.check_writer()
            for path in sorted(folder.rglob("*"), key=lambda path: path == folder / _LAST):
                if path.is_file():
                    self._store.send(path)
        finally:
            shutil.rmtree(folder)

    def _read_notes(self, step: int) -> bytes:
        with self._store.reaching():
            return (self._root / str(step) / _LAST).read_bytes()

    def _delete(self, step: int) -> None:
        with self._store.reaching():
            (self._root / str(step) / _LAST).unlink()
            (self._root / str(step)).rmtree()


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_mtime_ns, path.stat().st_size
