"""A model's JSON files, such as ``config.json``, and their validation."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self, TypeVar

import pydantic

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError, Problem
from singax.base.files import reading
from singax.base.position import Position
from singax.base.text_files import decode_text
from singax.pretrained.hub import Repository

MAX_BYTES = 32 * 2**20


class Settings(pydantic.BaseModel):
    """Base class for the settings in one of a model's JSON files, with the library's defaults.

    A setting of which only some values are supported is a ``Literal`` of those, and any other is
    then refused by name. Keys without a field are ignored, so they must not affect the result.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="ignore", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


def _refuse_any(value: Any) -> None:
    if value:
        raise ValueError("it is not supported")


Empty = Annotated[None, pydantic.BeforeValidator(_refuse_any)]
"""A setting that is refused unless it is null or empty."""

_S = TypeVar("_S", bound=Settings)


@dataclass(frozen=True)
class JsonFile:
    """The text of a JSON file, and the name that errors give it."""

    name: str
    text: str

    @classmethod
    def find(cls, repository: Repository, name: str) -> Self | None:
        """Read a model's file, if it has one of that name."""
        if not (path := repository.find(name)):
            return None
        with reading(path), path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        at = repository.position(name)
        if len(raw) > MAX_BYTES:
            raise InputError(f"a file of settings may hold at most {MAX_BYTES >> 20} MiB", at)
        check_not_placeholder(raw, path)
        return cls(at.file, decode_text(raw, path, key=None))

    @cached_property
    def content(self) -> Any:
        try:
            return json.loads(self.text)
        except json.JSONDecodeError as error:
            raise InputError(f"invalid JSON: {error.msg}", self._line(error.pos)) from None
        except (RecursionError, ValueError):
            raise InputError("its JSON is nested too deep, or too long", self.at()) from None

    @property
    def mapping(self) -> dict[str, Any]:
        """The content, which must be a JSON object."""
        if not isinstance(self.content, dict):
            raise InputError("it should hold a JSON object of settings", self.at())
        return self.content

    def at(self, *keys: Any) -> Position:
        """The line of a nested key, or of as much of it as the file has."""
        offset = None
        for key in keys:
            if match := re.compile(rf'"{re.escape(str(key))}"\s*:').search(self.text, offset or 0):
                offset = match.start()
        return Position(self.name) if offset is None else self._line(offset)

    def parse(self, settings: type[_S], filled: dict[str, Any] | None = None) -> _S:
        """Validate the content, and report each setting that is wrong or not supported.

        Args:
            filled: The content with defaults filled in, to validate in its place.
        """
        try:
            return settings.model_validate(filled or self.mapping)
        except pydantic.ValidationError as error:
            raise InputError.of(map(self._problem, error.errors())) from None

    def _problem(self, error: Any) -> Problem:
        key, at = ".".join(map(str, error["loc"])), self.at(*error["loc"])
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if error["type"] == "missing":
            return Problem(f"{key} is missing", at)
        if not key:  # a check of several settings, whose message starts with the one to blame
            return Problem(cause, self.at(cause.split()[0].rstrip(":")))
        setting = f"{key}: {json.dumps(error['input'])[:80]}"
        if error["type"] in ("literal_error", "none_required"):
            allowed = error.get("ctx", {}).get("expected", "None").replace("'", '"')
            spelled = re.sub(r"\b(True|False)\b", lambda word: word[0].lower(), allowed)
            hint = f"supported: {spelled.replace('None', 'null')}"
            return Problem(f"{setting} is not supported", at, hint=hint)
        return Problem(f"{setting}: {cause}", at)

    def _line(self, offset: int) -> Position:
        index = self.text.count("\n", 0, offset)
        return Position(self.name, index + 1, self.text.split("\n")[index].rstrip())
