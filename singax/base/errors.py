"""The errors that users see. Each reads like a compiler's and maps to one exit status."""

import difflib
import importlib
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType

from singax.base.position import Position

MAX_PROBLEMS_SHOWN = 20
_MAX_QUOTE = 160


@dataclass(frozen=True)
class Problem:
    """One mistake: its cause, its place, the facts behind it and a way out."""

    message: str
    position: Position | None = None
    detail: str | None = None
    hint: str | None = None

    def __str__(self) -> str:
        at = self.position
        lines = [f"{at}: {self.message}" if at else self.message]
        if at and at.line is not None and at.text:
            quote = at.text if len(at.text) <= _MAX_QUOTE else at.text[:_MAX_QUOTE] + " ..."
            lines.append(f"{at.line:>5} | {quote}")
        if self.detail:
            lines.append(textwrap.indent(self.detail, "  "))
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class SingaxError(Exception):
    """The base of every error that singax raises on purpose."""

    exit_status = 1
    reported = False
    """Another process of the same run has this very error, and shows it."""


class InputError(SingaxError, ValueError):
    """A job, a data file or an argument is wrong. ``problems`` lists each mistake found."""

    exit_status = 2

    def __init__(
        self,
        message: str,
        position: Position | None = None,
        *,
        detail: str | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.problems: tuple[Problem, ...] = (Problem(message, position, detail, hint),)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "InputError":
        """One error that reports several mistakes."""
        found = tuple(dict.fromkeys(problems))
        error = cls(found[0].message)
        error.problems = found
        return error

    def __str__(self) -> str:
        shown = [str(problem) for problem in self.problems[:MAX_PROBLEMS_SHOWN]]
        if len(self.problems) > MAX_PROBLEMS_SHOWN:
            shown.append(f"... and {len(self.problems) - MAX_PROBLEMS_SHOWN} more")
        return "\n".join(shown)


class RunError(SingaxError, RuntimeError):
    """The input was fine and the run failed: the loss diverged, memory or disk ran out."""


class Interrupted(SingaxError):
    """A signal stopped training. A checkpoint of ``step`` was saved first."""

    exit_status = 75

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Problems:
    """Gathers independent mistakes, so that a user sees them all at once.

    >>> problems = Problems()
    >>> with problems.gather(Position("job.yaml", 3), 'layer "fc1"'):
    ...     raise InputError("it needs one input")
    >>> print(problems.found[0])
    job.yaml:3: layer "fc1": it needs one input
    """

    def __init__(self) -> None:
        self.found: list[Problem] = []

    def add(
        self,
        message: str,
        position: Position | None = None,
        *,
        detail: str | None = None,
        hint: str | None = None,
    ) -> None:
        self.found.append(Problem(message, position, detail, hint))

    @contextmanager
    def gather(self, position: Position | None = None, subject: str = "") -> Iterator[None]:
        """Keep an `InputError` for later. Mistakes that have no place get this one and subject."""
        try:
            yield
        except InputError as error:
            prefix = f"{subject}: " if subject else ""
            self.found.extend(
                found
                if found.position
                else replace(found, message=prefix + found.message, position=position)
                for found in error.problems
            )

    def check(self) -> None:
        """Raise all that was found, in the order of the lines."""
        if self.found:
            raise InputError.of(sorted(self.found, key=_reading_order))


def _reading_order(problem: Problem) -> tuple[str, int]:
    return (problem.position.file, problem.position.line or 0) if problem.position else ("", 0)


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """A hint for a name that is not among ``choices``: the nearest one, or else the list."""
    by_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower()[:100], by_case, n=1):
        return f'did you mean "{by_case[near[0]]}"?'
    names = sorted(by_case.values())
    if not names:
        return None
    return "choose from " + ", ".join(names[:80]) + (", ..." if len(names) > 80 else "")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the package {module.partition('.')[0]}, which is not installed",
            hint=f'in the singax checkout, run: pip install ".[{extra}]"',
        ) from None
