"""The arithmetic inside ``${...}``. It is parsed and then computed here, never run as Python.

Numbers are exact fractions, so that ``8 / 3 * 96`` and ``0.1 * 30`` are whole numbers.
"""

import ast
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from singax.base.errors import InputError, suggest

MAX_CHARACTERS = 200
MAX_VALUE = 10**30
_MAX_EXACT_BITS = 512


def _power(base: Fraction, exponent: Fraction) -> Fraction | float:
    exact = exponent.denominator == 1 and abs(exponent) <= 128
    return base**exponent if exact else math.pow(base, exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OF_ONE: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "int": math.trunc,
    "abs": abs,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {**_OF_ONE, "min": min, "max": max}
_GRAMMAR = f"it takes numbers, names, + - * / // % **, brackets, and {', '.join(_FUNCTIONS)}"
# A variable may be called `lambda`, so Python's keywords are parsed with this prefix.
_PREFIX = "_keyword_"
_KEYWORDS = re.compile(rf"\b({'|'.join(keyword.kwlist)})\b")


@dataclass(frozen=True)
class Expression:
    """A parsed expression, with the ``names`` that it reads, such as ``width`` or ``data.vocab``."""

    names: tuple[str, ...]
    tree: ast.expr

    def value(self, numbers: Mapping[str, Fraction]) -> Fraction:
        """Compute the expression from the values of its names."""
        try:
            return _computed(self.tree, numbers)
        except ZeroDivisionError:
            raise InputError("it divides by zero") from None
        except OverflowError:
            raise InputError(f"it reaches a number past the limit of {MAX_VALUE:.0e}") from None
        except ValueError:
            raise InputError("it takes a root of a negative number, or divides by zero") from None


@functools.lru_cache(1024)
def parse(text: str) -> Expression:
    """Parse arithmetic, in which a name may keep its ``$``. Anything else raises `InputError`."""
    if len(text) > MAX_CHARACTERS:
        hint = "move parts of it into vars"
        raise InputError(f"arithmetic may have at most {MAX_CHARACTERS} characters", hint=hint)
    source = _KEYWORDS.sub(rf"{_PREFIX}\1", re.sub(r"\$(?=[^\W\d])", "", " ".join(text.split())))
    try:
        # To Python, the rest of a line after # would be a comment.
        tree = ast.parse(source.replace("#", "?"), mode="eval").body
    except (SyntaxError, ValueError):
        raise InputError("this is not arithmetic", hint=_GRAMMAR) from None
    return Expression(tuple(dict.fromkeys(_names(tree))), tree)


def exact(number: Fraction | float) -> Fraction:
    """A number as a fraction of bounded size. A float counts as the decimal that it prints as."""
    if not -MAX_VALUE <= number <= MAX_VALUE:
        raise OverflowError
    if isinstance(number, float) or number.denominator.bit_length() > _MAX_EXACT_BITS:
        return Fraction(repr(float(number)))
    return Fraction(number)


def _names(node: ast.expr) -> list[str]:
    """The names that an expression reads. This also refuses all that is not arithmetic."""
    match node:
        case ast.Constant(value=int() | float()):
            return []
        case ast.Name(id=name):
            return [name.removeprefix(_PREFIX)]
        case ast.Attribute(value=ast.Name(id="data"), attr=size):
            return [f"data.{size.removeprefix(_PREFIX)}"]
        case ast.Attribute(value=ast.Name(id="vars")):
            raise InputError('a variable goes by its name alone, without "vars."')
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _names(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _names(left) + _names(right)
        case ast.BinOp(op=ast.BitXor()):
            raise InputError("there is no operator ^", hint="write a power as a ** b")
        case ast.Call(func=ast.Name(id=function), args=args, keywords=[]):
            if function not in _FUNCTIONS:
                hint = suggest(function, _FUNCTIONS)
                raise InputError(f'there is no function "{function}"', hint=hint)
            if not args or (function in _OF_ONE) != (len(args) == 1):
                count = "one number" if function in _OF_ONE else "several numbers"
                raise InputError(f"{function} takes {count}")
            return [name for arg in args for name in _names(arg)]
    raise InputError("this is not arithmetic", hint=_GRAMMAR)


def _computed(node: ast.expr, numbers: Mapping[str, Fraction]) -> Fraction:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return exact(number)
        case ast.UnaryOp(op=op, operand=operand):
            function, operands = _OPERATORS[type(op)], [operand]
        case ast.BinOp(left=left, op=op, right=right):
            function, operands = _OPERATORS[type(op)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=operands):
            function = _FUNCTIONS[name]
        case _:
            return numbers[_names(node)[0]]
    return exact(function(*[_computed(operand, numbers) for operand in operands]))
