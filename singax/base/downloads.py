"""Detecting a failed download: a Git LFS pointer or a web page saved in place of a model file."""

from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.position import Position


def check_not_placeholder(start: bytes, path: Path) -> None:
    """Raise an `InputError` if a file is a Git LFS pointer or a web page.

    ``start`` holds the first bytes of the file at ``path``.
    """
    at, start = Position(display_path(path)), start[:200].lstrip(b"\xef\xbb\xbf \r\n\t").lower()
    if start.startswith(b"version https://git-lfs"):
        message = "this is a Git LFS pointer, not the file that it stands for"
        raise InputError(message, at, hint="fetch it with `git lfs pull`, or download the raw file")
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError("this is a web page", at, hint="download the raw file, not the page of it")
