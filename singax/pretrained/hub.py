"""Finding a model's files: in a folder, or on huggingface.co at one commit."""

import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BeforeValidator

from singax.base.errors import InputError, import_extra
from singax.base.files import display_path
from singax.base.position import Position

PREFIX = "hf:"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SECONDS_TO_ANSWER = 5
_KINDS_OF_FOLDER = ("job.yaml", "config.json", "adapter_config.json", "model.safetensors")


def name_or_folder(model: Any) -> Any:
    """A model as a `Path` if it is a folder, or else as its name on the hub, without ``hf:``.

    A folder in a job file is relative to that file. It wins over a hub name that is spelled alike.
    """
    if not isinstance(model, str | os.PathLike):
        return model
    text = os.fspath(model)
    if isinstance(model, str) and text.startswith(PREFIX):
        return text.removeprefix(PREFIX)
    base = getattr(model, "folder", None) or Path.cwd()
    folder = Path(os.path.normpath(base / os.path.expanduser(text)))  # noqa: PTH111
    named = isinstance(model, str) and (not text or _HUB_NAME.fullmatch(text))
    return str(text) if named and not (text and os.path.isdir(folder)) else folder  # noqa: PTH112


def is_model(source: str | os.PathLike[str]) -> bool:
    """Whether a command's argument is ``hf:NAME``, or a model's folder and not a job's."""
    if os.fspath(source).startswith(PREFIX):
        return True
    files = {name for name in _KINDS_OF_FOLDER if os.path.isfile(Path(source, name))}  # noqa: PTH113
    return bool(files) and "job.yaml" not in files


def is_inside(name: str) -> bool:
    """Whether a path that a model's file gives stays inside the model's folder, on any system."""
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", name))


ModelName = Annotated[str | Path, BeforeValidator(name_or_folder, json_schema_input_type=str)]
"""An option that names a model: a folder, ``NAME``, ``hf:NAME`` or ``NAME@REVISION``."""


class Repository:
    """The files of one model. Each is downloaded when it is first asked for.

    Args:
        model: A folder as a `Path`, or a name on the hub; `name_or_folder` tells which.
        revision: A branch, tag or commit on the hub, unless the name ends in ``@REVISION``.

    Attributes:
        name: The name on the hub, or the folder's path.
        commit: The commit that all files come from. Finding the first file resolves it.
    """

    def __init__(self, model: str | Path, revision: str | None = None) -> None:
        self.folder = model.absolute() if isinstance(model, Path) else None
        self.name, self._revision = str(self.folder or model).removeprefix(PREFIX), revision
        if self.folder:
            self._check_folder(self.folder)
        elif not _HUB_NAME.fullmatch(self.name):
            hint = "a name on huggingface.co looks like distilbert/distilgpt2"
            raise InputError(f'"{self.name}" is not the name of a model', hint=hint)
        elif "@" in self.name:
            self.name, _, self._revision = self.name.partition("@")
            if revision not in (None, self._revision):
                raise InputError(f"{model} names a revision, and {revision} is given as well")
        self.commit = self._revision if _COMMIT.fullmatch(self._revision or "") else None

    def __str__(self) -> str:
        return display_path(self.folder) if self.folder else self.name

    @property
    def pinned(self) -> str | Path:
        """What names exactly these files again: the folder, or ``NAME@COMMIT``."""
        revision = self.commit or self._revision
        return self.folder or (f"{self.name}@{revision}" if revision else self.name)

    def position(self, name: str) -> Position:
        """How errors name one of the files."""
        return Position(f"{self}/{name}")

    def file(self, name: str) -> Path:
        """The local path of a file that the model must have."""
        if path := self.find(name):
            return path
        raise self.lacks(name)

    def lacks(self, what: str, hint: str | None = None) -> InputError:
        """The error for a file that `find` did not find, which may be for want of a network."""
        if not (self.folder or self.commit or self.offline):
            # A mirror answers alike for a missing file, model and revision.
            cause = f"there is no {what} of {self.pinned} on huggingface.co"
            return InputError(cause, hint=hint or "check the name and the revision")
        if not self.offline:
            return InputError(f"{self} has no {what}", hint=hint)
        return InputError(
            f"{what} of {self.pinned} is not in the cache, and huggingface.co cannot be reached",
            detail=self._unreachable,
            hint="connect once, or copy the model's folder here and give its path",
        )

    def find(self, name: str) -> Path | None:
        """The local path of a file, or None if the model has none or, offline, the cache has none."""
        if not is_inside(name):
            raise InputError(f'{self} refers to "{name}", which is outside its folder')
        if self.folder:
            return self.folder / name if os.path.isfile(self.folder / name) else None  # noqa: PTH113
        import_extra("huggingface_hub", "hub", "a model from huggingface.co")
        try:
            path = self._fetch(name)
        except Exception as error:  # its HTTP library's errors come through too
            raise self._failure(name, error) from None
        if path:
            self.commit = path.parents[len(PurePosixPath(name).parts) - 1].name
        return path

    @property
    def offline(self) -> bool:
        """Whether the hub is needed and does not answer, so that only cached files are found."""
        return not self.folder and self._unreachable is not None

    def _check_folder(self, folder: Path) -> None:
        if not os.path.isdir(folder):  # noqa: PTH112 (it never raises)
            hint = "give a folder with a config.json, or a name such as distilbert/distilgpt2"
            raise InputError(f"there is no folder {self}", hint=hint)
        if self._revision:
            raise InputError(f"{self} is a folder, which has no revisions")

    @cached_property
    def _unreachable(self) -> str | None:
        """Why the hub does not answer, if so. It is asked once, as each download would retry."""
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.name, "config.json", revision=self._revision)
        try:
            hub.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:
            status = _status(error) or 500
            return _first_line(error) if status >= 500 or status == 429 else None
        return None

    def _fetch(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        if self.commit:  # a commit's files never change, so the cache may answer alone
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        revision, offline = self.commit or self._revision, self.offline
        try:
            return Path(
                hub.hf_hub_download(self.name, name, revision=revision, local_files_only=offline)
            )
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            # A mirror may answer a plain 404, without the hub's header that says what is missing.
            if offline or _status(cause) == 404:
                return None
            raise cause from None
        except errors.EntryNotFoundError:
            return None

    def _failure(self, name: str, error: Exception) -> InputError:
        from huggingface_hub import errors

        page = f"https://huggingface.co/{self.name}"
        if isinstance(error, errors.GatedRepoError):
            hint = f"accept its terms at {page}, then set HF_TOKEN or run `hf auth login`"
            return InputError(f"{self} is a gated model, and you have no access to it", hint=hint)
        if isinstance(error, errors.RevisionNotFoundError):
            hint = f"give a branch, a tag or a whole commit hash from {page}/commits"
            return InputError(f'{self} has no revision "{self._revision}"', hint=hint)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            hint = "check the name; for a private model, set HF_TOKEN or run `hf auth login`"
            return InputError(f"there is no model {self} on huggingface.co", hint=hint)
        return InputError(
            f"cannot fetch {name} of {self} from huggingface.co",
            detail=_first_line(error),
            hint="check the name, or download the model elsewhere and give its folder",
        )


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, or None if no server answered."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_line(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:1]) or type(error).__name__
