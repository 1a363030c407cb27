"""The errors that users see, formatted like a compiler's. Each class has its own exit status."""

import difflib
import importlib
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import ModuleType

from singax.base.position import Position

MAX_PROBLEMS_SHOWN = 20
_MAX_QUOTE = 160


@dataclass(frozen=True)
class Problem:
    """One mistake in the user's input, with its position, supporting detail and a hint."""

    message: str
    position: Position | None = None
    detail: str | None = None
    hint: str | None = None
    row: int | None = field(default=None, compare=False)
    """For a mistake that lies in one row of data alone, that row's index."""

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
    """Base class of every error that singax raises deliberately."""

    exit_status = 1
    reported = False
    """True if another process of the same run prints this error, so that this one need not."""


class InputError(SingaxError, ValueError):
    """Raised for an invalid job, data file or argument. ``problems`` lists each mistake found."""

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
        """Build one error that reports several mistakes, without duplicates."""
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
    """Raised when a run fails on valid input: the loss diverged, or memory or disk ran out."""


class Interrupted(SingaxError):
    """Raised when a signal stops training, after a checkpoint of ``step`` has been saved."""

    exit_status = 75

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Problems:
    """Collects independent mistakes, so that one error can report them all.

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
        """Catch an `InputError` from the block and record its mistakes.

        Those without a position get ``position``, and ``subject`` as a prefix to their message.
        """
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
        """Raise one `InputError` with all recorded mistakes, by file and line, if there are any."""
        if self.found:
            raise InputError.of(sorted(self.found, key=_reading_order))


def _reading_order(problem: Problem) -> tuple[str, int]:
    return (problem.position.file, problem.position.line or 0) if problem.position else ("", 0)


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """A hint for an unknown name: "did you mean" the closest choice, or else a list of choices."""
    by_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower()[:100], by_case, n=1):
        return f'did you mean "{by_case[near[0]]}"?'
    names = sorted(by_case.values())
    if not names:
        return None
    return "choose from " + ", ".join(names[:80]) + (", ..." if len(names) > 80 else "")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the package {module.partition('.')[0]}, which is not installed",
            hint=f'in the singax checkout, run: pip install ".[{extra}]"',
        ) from None
