"""A layer's keys in a job file, read from a constructor's signature."""

import collections.abc
import functools
import inspect
import math
import operator
import sys
import types
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from singax.base.options import Integer, guess_type
from singax.job.sections.net import RESERVED
from singax.layers import Layer

_PREFIX = "option_"
"""Of the field for a key that is also the name of one of `Layer`'s own members."""

_NOT: Any = object()
_SCALARS: dict[Any, Any] = {bool: bool, int: Integer, float: float, str: str, type(None): None}
_SEQUENCES = (tuple, list, collections.abc.Sequence, collections.abc.Iterable)


def keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that can be given by name."""
    # An NNX class's own signature is that of its metaclass, which takes anything.
    base = function.func if isinstance(function, functools.partial) else function
    if inspect.isclass(base):
        args, given = getattr(function, "args", ()), getattr(function, "keywords", {})
        function = functools.partial(base.__init__, None, *args, **given)
    found = inspect.signature(function).parameters
    return {k: p for k, p in found.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def option_fields(factory: Callable[..., Any], supplied: Collection[str]) -> dict[str, Any]:
    """Pydantic fields for what a job file can write, of the parameters that are not ``supplied``."""
    fields = {}
    for name, parameter in keywords(factory).items():
        required = parameter.default is parameter.empty
        kind = _writable(_annotation(factory, parameter))
        if name in supplied or not (
            required or (kind is not _NOT and _is_plain(parameter.default))
        ):
            continue
        way_out = "register a function that builds the module without it"
        if kind is _NOT:
            raise TypeError(f'"{name}" is of a type that a job file cannot write; {way_out}')
        if name in RESERVED:
            raise TypeError(f'"{name}" is a key of every layer; {way_out}')
        default = ... if required else _plain(parameter.default)
        if not required and not _admits(kind, default):  # as in `units: int = None`
            kind = kind | None if default is None else kind | Any
        typed = kind if kind in (str, str | None) else Annotated[kind, BeforeValidator(_plain)]
        hidden = hasattr(Layer, name) or name.startswith("_")
        fields[_PREFIX + name if hidden else name] = typed, Field(default, alias=name)
    return fields


def _admits(kind: Any, value: Any) -> bool:
    """A stored job spells every default out, and must load again."""
    try:
        TypeAdapter(kind).validate_python(value)
    except ValidationError:
        return False
    return True


def _annotation(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Each is resolved by itself, since one name that only a type checker imports must not stop all."""
    base: Any = factory.func if isinstance(factory, functools.partial) else factory
    module = sys.modules.get((base.__init__ if inspect.isclass(base) else base).__module__)
    if parameter.annotation is not parameter.empty:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return typing.get_type_hints(holder, vars(module) if module else {})["value"]
        except (NameError, AttributeError, TypeError):
            pass
    # A default of 1 may well stand for any number, so only the other scalars tell their type.
    return type(parameter.default) if isinstance(parameter.default, bool | float | str) else Any


def _writable(kind: Any) -> Any:
    """The part of a type that a job file can write, with tuples for sequences; else `_NOT`."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any or origin is Literal:
        return kind
    if origin in (typing.Union, types.UnionType):
        members = [member for member in map(_writable, arguments) if member is not _NOT]
        real = any(member is not None for member in members)
        return functools.reduce(operator.or_, members) if real else _NOT
    if origin in _SEQUENCES:
        items = [_writable(item) for item in arguments if item is not ...] or [Any]
        fixed = origin is tuple and arguments and ... not in arguments
        shape = tuple(items) if fixed else (items[0], ...)
        return _NOT if _NOT in items else types.GenericAlias(tuple, shape)
    return _SCALARS.get(kind, _NOT) if isinstance(kind, type) else _NOT


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS and (not isinstance(value, float) or math.isfinite(value))


def _plain(value: Any) -> Any:
    """Typed, and hashable, as a layer must be."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, collections.abc.Mapping):
        raise ValueError("it should be a number, a word or a list")
    return guess_type(value)
