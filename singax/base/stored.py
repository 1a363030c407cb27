"""Reading and writing singax's own JSON files, each of which records its format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from singax.base.errors import InputError
from singax.base.files import display_path, reading, replacing
from singax.base.json_text import to_json
from singax.base.position import Position

Content = TypeVar("Content")


def check_format(
    found: float, newest: float, subject: str = "it", position: Position | None = None
) -> None:
    """Refuse stored data whose format version is newer than this release reads.

    Older versions pass, since whatever an earlier release wrote must keep opening.

    Args:
        subject: What the error calls the data, such as ``"the data schema"``.
    """
    if found > newest:
        message = f"{subject} has format {found}, and this singax reads up to {newest}"
        raise InputError(message, position, hint="upgrade singax")


def read_stored(
    path: Path, kind: type[Content], newest: float, shown: str | None = None
) -> Content:
    """Read a versioned JSON file and validate it as ``kind``, usually a dataclass.

    Args:
        newest: The newest format version that the caller understands.
        shown: The file's name in errors, if ``path`` is only a local copy.

    Raises:
        InputError: The file is missing, damaged or of a newer format.
    """
    position = Position(shown or display_path(path))
    with reading(path):
        text = path.read_bytes()
    try:
        content = json.loads(text)
        check_format(content["format"], newest, position=position)
        return TypeAdapter(kind).validate_python(content)
    except InputError:  # which is a ValueError too
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError("the file is damaged, or it is not singax's", position) from None


def write_stored(path: Path, content: Mapping[str, Any], version: int) -> None:
    """Write a JSON file atomically, with ``version`` as its ``format``. NaN becomes null."""
    with replacing(path) as scratch:
        scratch.write_text(to_json({"format": version, **content}) + "\n", "utf-8")
