"""Plug-ins: running the files and modules of ``--plugin``, and locating the errors in them."""

import importlib
import importlib.util
import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from singax.base.errors import InputError, Problem
from singax.base.files import display_path
from singax.base.position import Position

NEEDS_PLUGIN = "a type of your own needs --plugin FILE.py; in Python, import its file first"
"""The detail of every error about an unknown type."""

_plugins: list[str] = []
_unloaded: list[str] = []
_packages: set[str] = set()


def set_plugins(plugins: Iterable[str]) -> None:
    """Record the values of ``--plugin``."""
    _plugins[:] = _unloaded[:] = dict.fromkeys(plugins)


def given_plugins() -> list[str]:
    return list(_plugins)


def load_plugins() -> None:
    """Run each file, and import each module, that ``--plugin`` names, unless that is done."""
    waiting, _unloaded[:] = _unloaded[:], []
    for plugin in waiting:
        try:
            if plugin.endswith(".py"):
                _run_file(plugin)
            else:
                _import(plugin)
        except InputError as error:
            if (at := _position(error)) is None:
                raise
            raise InputError(str(error), at) from None
        except Exception as error:
            cause = Problem(f"--plugin {plugin}: {describe(error)}")
            raise InputError.of([plugin_problem(error) or cause]) from None


def mark_as_plugin(module: str) -> None:
    """Count a module's package as a plug-in, so that `plugin_problem` locates errors in it."""
    if (package := module.partition(".")[0]) != "singax":
        _packages.add(package)


def is_plugin(module: str) -> bool:
    return module.partition(".")[0] in _packages


def plugin_problem(error: Exception) -> Problem | None:
    """An exception as a mistake at the last line of a plug-in that led to it; None if none did."""
    if (at := _position(error)) is None:
        return None
    return Problem(f"the plug-in raised {describe(error)}", at)


def _run_file(plugin: str) -> None:
    name = "singax_plugin_" + Path(plugin).stem.replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, plugin)
    if not (spec and spec.loader and Path(plugin).is_file()):
        raise InputError(f"--plugin {plugin}: there is no such file")
    mark_as_plugin(name)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _import(plugin: str) -> None:
    if not all(part.isidentifier() for part in plugin.split(".")):
        raise InputError(f"--plugin {plugin}: it is neither a .py file nor a module's name")
    mark_as_plugin(plugin)
    importlib.import_module(plugin)


def _position(error: Exception) -> Position | None:
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_plugin(str(frame.f_globals.get("__name__")))
    ]
    if isinstance(error, SyntaxError) and error.lineno and Path(error.filename or "").is_file():
        lines.append((str(error.filename), error.lineno))
    if not lines:
        return None
    file, line = lines[-1]
    linecache.checkcache(file)
    return Position(display_path(file), line, linecache.getline(file, line).rstrip())


def describe(error: Exception) -> str:
    """An exception's type and the first line of its message."""
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
