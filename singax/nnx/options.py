"""Deriving a layer's job keys, with types and defaults, from an NNX constructor."""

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

_FIELD_PREFIX = "option_"
"""Prefixed to a field's name when its key would clash with an attribute of `Layer`."""

_UNWRITABLE: Any = object()
_SCALARS: dict[Any, Any] = {bool: bool, int: Integer, float: float, str: str, type(None): None}
_SEQUENCES = (tuple, list, collections.abc.Sequence, collections.abc.Iterable)


def keyword_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a function, class or partial that can be passed by keyword."""
    # An NNX class's own signature is that of its metaclass, which takes anything.
    base = function.func if isinstance(function, functools.partial) else function
    if inspect.isclass(base):
        args, given = getattr(function, "args", ()), getattr(function, "keywords", {})
        function = functools.partial(base.__init__, None, *args, **given)
    found = inspect.signature(function).parameters
    return {k: p for k, p in found.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def option_fields(factory: Callable[..., Any], supplied: Collection[str]) -> dict[str, Any]:
    """Pydantic fields for the constructor's parameters that a job file can set.

    Args:
        supplied: Parameters to leave out, since singax passes them itself.

    Raises:
        TypeError: A required parameter has a type or a name that a job file cannot use.
    """
    fields = {}
    for name, parameter in keyword_parameters(factory).items():
        required = parameter.default is parameter.empty
        kind = _writable_type(_annotation(factory, parameter))
        writable_default = kind is not _UNWRITABLE and _is_plain(parameter.default)
        if name in supplied or not (required or writable_default):
            continue
        hint = "register a function that builds the module without it"
        if kind is _UNWRITABLE:
            raise TypeError(f'"{name}" is of a type that a job file cannot write; {hint}')
        if name in RESERVED:
            raise TypeError(f'"{name}" is a key of every layer; {hint}')
        default = ... if required else _as_option(parameter.default)
        # A stored job spells out every default and must load again, even with `units: int = None`.
        if not required and not _validates(kind, default):
            kind = kind | None if default is None else kind | Any
        typed = kind if kind in (str, str | None) else Annotated[kind, BeforeValidator(_as_option)]
        clashes = hasattr(Layer, name) or name.startswith("_")
        fields[_FIELD_PREFIX + name if clashes else name] = typed, Field(default, alias=name)
    return fields


def _validates(kind: Any, value: Any) -> bool:
    try:
        TypeAdapter(kind).validate_python(value)
    except ValidationError:
        return False
    return True


def _annotation(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """A parameter's type, from its annotation or else from its default.

    Annotations are resolved one by one, so that a name imported only under ``TYPE_CHECKING``
    does not spoil the others.
    """
    base: Any = factory.func if isinstance(factory, functools.partial) else factory
    module = sys.modules.get((base.__init__ if inspect.isclass(base) else base).__module__)
    if parameter.annotation is not parameter.empty:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return typing.get_type_hints(holder, vars(module) if module else {})["value"]
        except (NameError, AttributeError, TypeError):
            pass
    # An integer default may stand for a float, so only other scalar defaults give the type.
    return type(parameter.default) if isinstance(parameter.default, bool | float | str) else Any


def _writable_type(kind: Any) -> Any:
    """Narrow a type to what a job file can write, with tuples for sequences; or `_UNWRITABLE`."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any or origin is Literal:
        return kind
    if origin in (typing.Union, types.UnionType):
        members = [member for member in map(_writable_type, arguments) if member is not _UNWRITABLE]
        real = any(member is not None for member in members)
        return functools.reduce(operator.or_, members) if real else _UNWRITABLE
    if origin in _SEQUENCES:
        items = [_writable_type(item) for item in arguments if item is not ...] or [Any]
        fixed = origin is tuple and arguments and ... not in arguments
        shape = tuple(items) if fixed else (items[0], ...)
        return _UNWRITABLE if _UNWRITABLE in items else types.GenericAlias(tuple, shape)
    return _SCALARS.get(kind, _UNWRITABLE) if isinstance(kind, type) else _UNWRITABLE


def _is_plain(value: Any) -> bool:
    """Whether a value is a finite scalar, or a nested sequence of them."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS and (not isinstance(value, float) or math.isfinite(value))


def _as_option(value: Any) -> Any:
    """Convert a job file's value for a layer: text to numbers, and lists to hashable tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_option, value))
    if isinstance(value, collections.abc.Mapping):
        raise ValueError("it should be a number, a word or a list")
    return guess_type(value)
