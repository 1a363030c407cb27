"""The ``vars`` section of a job, and filling in the other sections from it and from the data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.job.blocks import vars_in_blocks
from singax.job.document import Table
from singax.job.variables.scope import DataNeeded, Scope, is_text_key

_TAKE_SIZES = ("net", "params", "updater", "train")
"""The sections that are filled in even if the job has no ``vars``."""
_NOT_FILLED = ("vars", "blocks", "$schema")
"""A block is filled in where it is used, since its arguments hide variables."""


@dataclass(frozen=True)
class Pending:
    """A value that needs a size of the data, between `with_vars` and `with_sizes`."""

    text: str
    position: Position | None


def with_vars(document: Table, problems: Problems) -> tuple[Table, Scope]:
    """Fill in a job's variables and arithmetic. What needs the data becomes `Pending`.

    Returns:
        The filled document, and the scope in which its blocks are to be filled.
    """
    variables, mistakes = _variables(document), Problems()
    scope, filled = Scope(variables), document.pick(document)
    for name in variables or ():
        with mistakes.gather(), suppress(DataNeeded):
            scope.look_up(name)

    def fill(text: str, at: Position | None, textual: bool) -> Any:
        with mistakes.gather():
            try:
                return scope.fill(text, at, textual)
            except DataNeeded:
                return Pending(text, at)

    for key, value in document.items():
        if key in _TAKE_SIZES or (variables is not None and key not in _NOT_FILLED):
            filled[key] = _with_leaves(value, str, fill, document.at(key))
    mistakes.check()
    if variables and (used := _used(document, scope)) is not None:
        for name in variables.keys() - used - variables.optional:
            near = suggest(name, variables.optional - {name}) or ""
            hint = near if near.startswith("did you") else f"write ${name} where it goes"
            problems.add(f'the variable "{name}" is never used', variables.at(name), hint=hint)
    return filled, scope


def with_sizes(document: Table, scope: Scope) -> Table:
    """Fill in what `with_vars` left `Pending`, now that ``scope`` can read the data's sizes."""
    mistakes = Problems()

    def fill(pending: Pending, *_: Any) -> Any:
        with mistakes.gather():
            return scope.fill(pending.text, pending.position)

    filled: Table = _with_leaves(document, Pending, fill, None)
    mistakes.check()
    return filled


def refuse_sizes(value: Any, subject: str) -> None:
    """Refuse ``$data.<size>`` in a part of the job that is needed to open the data."""

    def refuse(pending: Pending, *_: Any) -> None:
        message = f"{pending.text[:80]}: {subject} cannot depend on the data's own sizes"
        raise InputError(message, pending.position)

    _with_leaves(value, Pending, refuse, None)


def allowing_unused(document: Table, *, every: bool = False) -> Table:
    """A copy of a job whose vars may lose their uses to what is laid over it, unless that sets them.

    Args:
        every: Allow it of those that are unused already, too.
    """
    if not isinstance(variables := document.get("vars"), Table):
        return document
    used = None if every else _used(document, Scope(variables))
    document, variables = document.pick(document), variables.pick(variables)
    variables.optional |= frozenset(variables if used is None else used)
    document["vars"] = variables
    return document


def _variables(document: Table) -> Table | None:
    if (variables := document.get("vars")) is None:
        return None
    if not isinstance(variables, Table):
        message, hint = "vars should be a mapping of names to values", "as in vars: {width: 128}"
        raise InputError(message, document.at("vars"), hint=hint)
    for name in variables:
        if not str(name).isidentifier() or name == "data":
            hint = 'use letters, digits and _, start with no digit, and leave "data" to $data'
            raise InputError(f'a variable cannot be called "{name}"', variables.at(name), hint=hint)
    return variables


def _used(document: Table, scope: Scope) -> set[str] | None:
    """The variables that a job mentions, or None if a mistake, reported elsewhere, hides some."""
    with suppress(InputError):
        used = scope.mentions(
            [v for k, v in document.items() if k not in ("blocks", "$schema")], None
        )
        return used | vars_in_blocks(document.get("blocks"), scope)
    return None


def _with_leaves(
    value: Any,
    kind: type,
    change: Callable[[Any, Position | None, bool], Any],
    at: Position | None,
    textual: bool = False,
) -> Any:
    """A copy of ``value`` with ``change(leaf, position, textual)`` for each leaf of a ``kind``."""
    if isinstance(value, list):
        return [_with_leaves(item, kind, change, at, textual) for item in value]
    if not isinstance(value, Table):
        return change(value, at, textual) if isinstance(value, kind) else value
    table = value.pick(value)
    for key, item in value.items():
        table[key] = _with_leaves(item, kind, change, value.at(key), textual or is_text_key(key))
    return table
