"""Merging a job file with the one that it ``extends``, and applying ``--set`` overrides."""

import os
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.job.document import Table, from_python, parse_value, read_document
from singax.job.sections.net import entry_names
from singax.job.sections.vars import allowing_unused

MAX_BASES = 16

_MAIN_KEYS = {"early_stopping": "patience", "init_from": "path"}
"""For the options with a scalar shorthand, the key that the scalar sets, if not ``type``."""
_EXCLUSIVE_KEYS = {("train", "steps"): "epochs", ("train", "epochs"): "steps"}
"""Mutually exclusive keys: overriding one of a pair removes the other."""


def with_bases(document: Table, problems: Problems, seen: tuple[str, ...] = ()) -> Table:
    """Merge a document over the file that it ``extends``, recursively.

    ``seen`` holds the files on the way here, to detect a cycle.
    """
    if "extends" not in document:
        return document
    name, at = document.pop("extends"), document.at("extends")
    if not isinstance(name, str | Path) or "\0" in str(name):
        raise InputError("extends should be the path of a job file", at)
    path = os.path.realpath((getattr(name, "folder", None) or Path.cwd()) / name)
    if path in seen or len(seen) >= MAX_BASES:
        raise InputError(f"extends goes round in a circle, or through over {MAX_BASES} files", at)
    base_problems = Problems()
    with base_problems.gather(at, "extends"):
        base = with_bases(read_document(Path(path), problems), problems, (*seen, path))
    base_problems.check()
    return overlaid(allowing_unused(base, every=True), document)


def overlaid(base: Table, top: Table, path: tuple[str, ...] = ()) -> Table:
    """Merge the document ``top`` over ``base``, and return the result.

    Mappings merge key by key, unless their ``type`` differs. Lists and scalars replace, and null
    removes a key.
    """
    result = base.pick(base)
    for key, value in top.items():
        below, above = (_expand_shorthand(key, t.get(key), t.at(key)) for t in (base, top))
        given_mapping = isinstance(base.get(key), Table) or isinstance(value, Table)
        are_vars = (*path, key) == ("vars",) and all(
            isinstance(t.get(key), Table) for t in (base, top)
        )
        if are_vars or (given_mapping and _mergeable(below, above)):
            value = overlaid(below, above, (*path, key))
        _assign(result, (*path, key), value, top.at(key), keep=top)
    return result


def _mergeable(base: Any, top: Any) -> bool:
    if not (isinstance(base, Table) and isinstance(top, Table)):
        return False
    same_type = top.get("type", base.get("type")) == base.get("type")
    return same_type and not ("type" in base and ("fraction" in top or "folds" in top))


def _expand_shorthand(key: str, value: Any, at: Position | None) -> Any:
    """Expand a scalar shorthand to its mapping, such as ``cosine`` to ``{type: cosine}``."""
    is_path_list = key == "init_from" and type(value) is list
    if not (isinstance(value, str | int | float | Path) or is_path_list):
        return value
    fraction = key in ("validation", "test") and str(value)[:1] in "0."
    table = Table(at)
    table.put("fraction" if fraction else _MAIN_KEYS.get(key, "type"), value, at)
    return table


def _assign(
    table: Table, path: tuple[str, ...], value: Any, at: Position | None, keep: Any = ()
) -> None:
    """Set or, for None, remove a key. A key that it excludes is dropped, unless it is in ``keep``."""
    key = path[-1]
    excluded = _EXCLUSIVE_KEYS.get((path[0], path[-1])) if len(path) == 2 else None
    if value is None and key in table and path[:-1] != ("vars",):  # a variable may be null
        del table[key]
        return
    if excluded and value is not None and excluded not in keep:
        table.pop(excluded, None)
    table.put(key, value, at)


def with_override(
    document: Table, override: str | tuple[str, Any], problems: Problems, origin: str | None = None
) -> Table:
    """Return the document with one override applied: ``"key.path=value"`` or ``(key_path, value)``."""
    if isinstance(override, str):
        at = Position(f"--set {override}")
        key, equals, text = override.partition("=")
        if not equals or not text.strip():
            raise InputError("it should be KEY=VALUE", at, hint="as in --set updater.lr=0.1")
        value = parse_value(text, at.file, problems)
    else:
        key, value = override[0], from_python(override[1])
        at = Position(origin or f"override {key}")
    path = tuple(key.strip().split("."))
    if path[0] == "extends" or len(path) > MAX_BASES:
        raise InputError(f'"{key}" cannot be overridden', at)
    if path[0] == "vars" and path[1:]:
        _check_declared(document.get("vars"), path[1], at)
    changed: Table = _changed(document, path, 0, value, at)
    return changed


def _check_declared(variables: Any, name: str, at: Position) -> None:
    if not variables:
        hint = "a run's job.yaml has its variables filled in; to change one, train the original job"
        raise InputError("the job has no vars", at, hint=hint)
    if isinstance(variables, Table) and name not in variables:
        raise InputError(f'the job has no variable "{name}"', at, hint=suggest(name, variables))


def _changed(node: Any, path: tuple[str, ...], depth: int, value: Any, at: Position) -> Any:
    """A copy of ``node`` with ``value`` set at ``path``. YAML aliases may share the original."""
    if depth == len(path):
        return value
    if isinstance(node, list):
        index, depth = _find_item(node, path, depth, at)
        item = _changed(node[index], path, depth, value, at)
        return [*node[:index], *([] if item is None else [item]), *node[index + 1 :]]
    node = _expand_shorthand(path[depth - 1], node, at)
    if node is not None and not isinstance(node, Table):
        raise InputError(f"{'.'.join(path[:depth])} has no keys to set", at)
    table = Table(at) if node is None else node.pick(node)
    key, last = path[depth], depth + 1 == len(path)
    inner = _changed(table.get(key), path, depth + 1, value, at)
    _assign(table, path[: depth + 1], inner, at if last or key not in table else table.at(key))
    return table


def _find_item(
    items: list[Any], path: tuple[str, ...], depth: int, at: Position
) -> tuple[int, int]:
    """Find the list item that ``path`` selects at ``depth``, by name or by index.

    Returns the item's index, and the depth of the first key after its name.
    """
    names = entry_names(items)
    for end in range(len(path), depth, -1):  # a name may hold dots
        name = ".".join(path[depth:end])
        if names.count(name) > 1:
            places = ", ".join(str(i) for i, other in enumerate(names) if other == name)
            raise InputError(f'several items are "{name}"', at, hint=f"give its index: {places}")
        if name in names:
            return names.index(name), end
    key = path[depth]
    if key in map(str, range(len(items))):
        return int(key), depth + 1
    raise InputError(f'{".".join(path[:depth])} has no "{key}"', at, hint=suggest(key, names))
