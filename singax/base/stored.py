"""Small JSON files of our own, each with the version of its format."""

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


def read_stored(
    path: Path, kind: type[Content], newest: float, shown: str | None = None
) -> Content:
    """The content as a ``kind``, unless it is damaged or its format is past ``newest``."""
    at = Position(shown or display_path(path))
    with reading(path):
        text = path.read_bytes()
    try:
        content = json.loads(text)
        if content["format"] <= newest:
            return TypeAdapter(kind).validate_python(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError("the file is damaged, or it is not singax's", at) from None
    message = f"it has format {content['format']}, and this singax reads up to {newest}"
    raise InputError(message, at, hint="upgrade singax")


def write_stored(path: Path, content: Mapping[str, Any], version: int) -> None:
    with replacing(path) as scratch:
        scratch.write_text(to_json({"format": version, **content}) + "\n", "utf-8")
