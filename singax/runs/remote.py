"""Run folders in an object store (``gs://``, ``s3://``), reached through fsspec.

A store cannot append, lock or rename, so the run works in a local copy and uploads its files.
"""

import atexit
import functools
import glob
import importlib.util
import posixpath
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, RunError, SingaxError, import_extra
from singax.base.locks import LOCK_FILE
from singax.runs.checkpoints import NOTES_FILE, Checkpoint, Checkpoints
from singax.runs.frozen import FROZEN_FILE, FrozenFile
from singax.runs.integrity import failed_verification

_CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
"""For each URL scheme, the package that implements it and singax's extra that installs it."""

_SMALL_FILES = ("run.json", "job.yaml", "job.*.yaml", "metrics.jsonl", "status.json")
_SECONDS_BETWEEN_UPLOADS = 60


def as_url(path: object) -> str | None:
    """A path as a normalised URL, or None if it is a local path.

    >>> as_url(Path("s3://bucket/run/")), as_url("runs/001")  # pathlib collapses the two slashes
    ('s3://bucket/run', None)
    """
    match = re.fullmatch(r"([a-z][a-z0-9]+):/+(.*?)/*", str(path), re.DOTALL)
    return f"{match[1]}://{match[2]}" if match else None


class StoreUnreachable(RunError):
    """A request to the object store that holds the run folder has failed."""


class ObjectStore:
    """A run folder at a URL, with a temporary local copy that the run works in.

    Attributes:
        location: The folder's URL.
        local: The local copy, which is deleted when the process ends.
    """

    def __init__(self, location: str) -> None:
        self._scheme = location.partition(":")[0]
        if self._scheme not in _CLIENTS:
            raise InputError(f"{location}: a run folder is a local path, or a gs:// or s3:// URL")
        self.location = location
        self.local = Path(tempfile.mkdtemp(prefix="singax-run-"))
        atexit.register(shutil.rmtree, self.local, ignore_errors=True)
        self._token: str | None = None
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._uploaded_at, self._uploading = 0.0, threading.Lock()

    @functools.cached_property
    def _filesystem(self) -> Any:
        import fsspec

        # Without this option, gcsfs leaves the objects of a zonal bucket open for appending.
        options = {"finalize_on_close": True} if self._scheme == "gs" else {}
        return fsspec.filesystem(self._scheme, **options)

    @contextmanager
    def client(self, error: type[SingaxError] = StoreUnreachable) -> Iterator[Any]:
        """Yield the store's fsspec file system, and turn any failure in the block into ``error``."""
        try:
            yield self._filesystem
        except SingaxError:
            raise
        except Exception as failure:  # each store's client has exceptions of its own
            package, extra = _CLIENTS[self._scheme]
            if isinstance(failure, ImportError) and not importlib.util.find_spec(package):
                import_extra(package, extra, f"the run folder {self.location}")
            cause = str(failure).partition("\n")[0][:300] or type(failure).__name__
            raise error(f"cannot reach {self.location}: {cause}") from failure

    def listdir(self, folder: str = "") -> list[str]:
        """The names in a subfolder right now, bypassing fsspec's cache of listings."""
        path = f"{self.location}/{folder}" if folder else self.location
        with self.client(StoreUnreachable if self._token else InputError) as fs:
            fs.invalidate_cache()
            entries = fs.ls(path, detail=False) if fs.exists(path) else []
        return [posixpath.basename(entry) for entry in entries]

    def download_small_files(self) -> None:
        """Copy the manifest, job files, log and status into the local folder."""
        for name in self.listdir():
            if any(Path(name).match(pattern) for pattern in _SMALL_FILES):
                with self.client(InputError) as fs:
                    fs.get_file(f"{self.location}/{name}", str(self.local / name))
                self._uploaded[self.local / name] = _mtime_and_size(self.local / name)

    def take_over(self) -> None:
        """Become the run's writer, by storing a new token that `check_writer` looks for."""
        token = secrets.token_hex(16)
        with self.client(InputError) as fs:
            fs.write_text(f"{self.location}/{LOCK_FILE}", token)
        self._token = token
        self.download_small_files()

    def check_writer(self) -> None:
        """Raise `RunError` if another process has taken the run over since this one did."""
        with self.client() as fs:
            fs.invalidate_cache()
            token = fs.read_text(f"{self.location}/{LOCK_FILE}")
        if token != self._token:
            raise RunError(f"another process has begun to train in {self.location}; this one stops")

    def publish(self, *, urgent: bool) -> None:
        """Upload the small files and logs that have changed; unless ``urgent``, once a minute."""
        if not urgent and time.monotonic() - self._uploaded_at < _SECONDS_BETWEEN_UPLOADS:
            return
        self._uploaded_at = time.monotonic()
        self.check_writer()
        for pattern in (*_SMALL_FILES, "tensorboard/*"):
            self.upload_changed(pattern)

    def upload_changed(self, pattern: str) -> None:
        """Copy the local files that match a glob to the store, unless it has them as they are."""
        with self._uploading, self.client() as fs:
            for path in self.local.glob(pattern):
                if self._uploaded.get(path) != (stamp := _mtime_and_size(path)):
                    name = path.relative_to(self.local).as_posix()
                    fs.put_file(str(path), f"{self.location}/{name}")
                    self._uploaded[path] = stamp


def _upload_whole(store: ObjectStore, path: Path, url: str) -> None:
    """Upload a file, and raise `RunError` unless the store then shows it at its size."""
    with store.client() as fs:
        fs.put_file(str(path), url)
        fs.invalidate_cache()
        with suppress(FileNotFoundError):
            if int(fs.size(url)) == path.stat().st_size:
                return
    raise failed_verification(f"{url} did not arrive whole")


class RemoteFrozenFile(FrozenFile):
    """A run's frozen parameters in an object store, on the local disk only while written or read."""

    def __init__(self, store: ObjectStore) -> None:
        super().__init__(store.local / FROZEN_FILE)
        self._store, self._url = store, f"{store.location}/{FROZEN_FILE}"

    def __str__(self) -> str:
        return self._url

    def delete(self) -> None:
        if FROZEN_FILE in self._store.listdir():
            with self._store.client() as fs:
                fs.rm_file(self._url)

    @contextmanager
    def _local_copy(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._store.local) as folder:
            with self._store.client() as fs, suppress(FileNotFoundError):
                fs.get_file(self._url, f"{folder}/{FROZEN_FILE}")
            yield Path(folder, FROZEN_FILE)

    def _commit(self) -> None:
        self._store.check_writer()
        _upload_whole(self._store, self._staged, self._url)


class RemoteCheckpoints(Checkpoints):
    """A run's checkpoints in an object store, on the local disk only while written or read.

    A checkpoint's `NOTES_FILE` is uploaded last and deleted first, so it marks a complete one. Before
    that, the local copy has been read back, and the store has shown every other file at its size.
    """

    def __init__(self, store: ObjectStore) -> None:
        super().__init__(store.local / "checkpoints")
        self._store, self._url = store, f"{store.location}/checkpoints"
        self.frozen = RemoteFrozenFile(store)

    def __str__(self) -> str:
        return self._url

    def steps(self) -> list[int]:
        return sorted(
            (step for step, complete in self._listing().items() if complete), reverse=True
        )

    def _read(self, step: int) -> Checkpoint:
        try:
            with self._store.client() as fs:
                fs.get(self._pattern(step), str(self.path / str(step)), recursive=True)
            return super()._read(step)
        finally:
            shutil.rmtree(self.path / str(step), ignore_errors=True)

    def clean_up(self, resumed_step: int) -> None:
        if resumed_step < 0:
            self.frozen.delete()
        for step, complete in self._listing().items():
            with self._store.client() as fs:
                if not complete:
                    fs.rm(self._pattern(step), recursive=True)
                elif step > resumed_step:
                    name = self._damaged_name(step, self._store.listdir("checkpoints"))
                    # Not `mv`, which fails on S3, where a folder is no object that could be copied.
                    fs.copy(self._pattern(step), f"{self._url}/{name}", recursive=True)
                    fs.rm(self._pattern(step), recursive=True)

    def _pattern(self, step: int) -> str:
        """A checkpoint's URL for fsspec's recursive calls, which expand wildcards."""
        return glob.escape(f"{self._url}/{step}")

    def _listing(self) -> dict[int, bool]:
        """For each step that has a folder, whether its checkpoint is complete."""
        names = self._store.listdir("checkpoints")
        steps = [int(name) for name in names if name.isdecimal()]
        with self._store.client() as fs:
            complete = {step: fs.exists(f"{self._url}/{step}/{NOTES_FILE}") for step in steps}
        # Between the requests, training may have saved a new one and pruned all that were listed.
        if steps and not any(complete.values()) and self._store.listdir("checkpoints") != names:
            return self._listing()
        return complete

    def _commit(self, staged: Path, step: int) -> None:
        self._store.check_writer()
        self._store.upload_changed("run.json")  # it has the kernels that a resume must repeat
        if step in self.steps():
            self._delete(step)
        for path in staged.rglob("*"):
            if path.is_file() and path != staged / NOTES_FILE:
                name = path.relative_to(staged).as_posix()
                _upload_whole(self._store, path, f"{self._url}/{step}/{name}")
        self._upload_notes(step, (staged / NOTES_FILE).read_bytes())

    def _upload_notes(self, step: int, notes: bytes) -> None:
        self._store.check_writer()
        url = f"{self._url}/{step}/{NOTES_FILE}"
        with self._store.client() as fs:
            with fs.open(url, "wb") as file:
                file.write(notes)
            if self._read_notes(step) != notes:
                fs.rm_file(url)
                raise failed_verification(f"{url} did not arrive whole")

    def _read_notes(self, step: int) -> bytes:
        with self._store.client() as fs:
            return bytes(fs.cat_file(f"{self._url}/{step}/{NOTES_FILE}"))

    def _delete(self, step: int) -> None:
        with self._store.client() as fs:
            fs.rm_file(f"{self._url}/{step}/{NOTES_FILE}")
            fs.rm(self._pattern(step), recursive=True)


def _mtime_and_size(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_mtime_ns, stat.st_size
