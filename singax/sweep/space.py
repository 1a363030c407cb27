"""A sweep's search space: parsing ``--vary``, and expanding it to a grid or to random draws."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import yaml

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import MAX_INT, guess_type
from singax.base.position import Position
from singax.job.document import parse_value

MAX_TRIALS = 1000
"""The most trials in a sweep, which is also Slurm's default limit for a job array."""
MAX_KEYS = 32

_DRAWS_PER_TRIAL = 50
_FORMS = "give values with commas between, or uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH"

Values: TypeAlias = dict[str, str]
"""One trial's hyperparameters: for each varied key, its value as ``--set`` would spell it."""


@dataclass(frozen=True)
class Choice:
    """A list of values for one key, each as the user wrote it."""

    values: tuple[str, ...]

    def quantile(self, q: float) -> str:
        return self.values[int(q * len(self.values))]


@dataclass(frozen=True)
class Range:
    """A distribution for one key: ``uniform``, ``log`` (log-uniform) or ``int``, ends included."""

    kind: str
    low: float
    high: float

    def quantile(self, q: float) -> str:
        """The value below which a fraction ``q`` of the draws lie, rounded and as text.

        >>> [Range(kind, 1, 100).quantile(0.5) for kind in ("uniform", "log", "int")]
        ['50.5', '10', '51']
        """
        low, high = self.low, self.high
        if self.kind == "int":
            return str(int(low) + int(q * (high - low + 1)))
        if self.kind == "log":
            value = math.exp((1 - q) * math.log(low) + q * math.log(high))
        else:
            value = (1 - q) * low + q * high
        # Short enough to read and type, yet with thousands of values in a narrow range.
        digits = 4 + int(math.log10(max(max(abs(low), abs(high)) / (high - low), 1)))
        return repr(min(max(float(f"{value:.{digits}g}"), low), high)).removesuffix(".0")


Space: TypeAlias = dict[str, Choice | Range]


def read_space(flags: Sequence[str], fixed: Sequence[str] = ()) -> Space:
    """Parse the search space from the ``KEY=VALUES`` of each ``--vary`` flag.

    Args:
        fixed: The ``KEY=VALUE`` of each ``--set`` flag. Those keys cannot also vary.
    """
    if not 0 < len(flags) <= MAX_KEYS:
        hint = "as in --vary updater.lr=0.1,0.01; or repeat the job with --seeds N or --folds K"
        raise InputError(f"a search needs 1 to {MAX_KEYS} --vary KEY=VALUES", hint=hint)
    space, problems = Space(), Problems()
    fixed_keys = {text.partition("=")[0].strip() for text in fixed}
    for flag in flags:
        with problems.gather(at := Position(f"--vary {flag[:80]}")):
            key, _, text = (part.strip() for part in flag.partition("="))
            if not key or not text:
                raise InputError("it should be KEY=VALUES", hint=_FORMS)
            if nested := next((k for k in space if f"{k}.".startswith(f"{key}.")), None):
                order = "give it once" if nested == key else f"put this before {nested}"
                raise InputError(f"it would replace the values of {nested}", hint=order)
            if key in fixed_keys:
                raise InputError(f"--set gives {key} too", hint="leave one of them out")
            space[key] = _range(text) or _choice(text, at)
    problems.check()
    return space


def _range(text: str) -> Range | None:
    """Parse ``KIND:LOW:HIGH``; None if the text does not look like a range."""
    if not re.fullmatch(r"[a-zA-Z_-]+ *(\(.*\)|(: *[-+.\d][^:,]*)+)", text):
        return None
    kind, *ends = (part.strip() for part in text.lower().split(":"))
    if len(ends) != 2:
        raise InputError("this is no range that a sweep knows", hint=_FORMS)
    if kind not in (kinds := ("uniform", "log", "int")):
        raise InputError(f'there is no range "{kind}"', hint=suggest(kind, kinds))
    try:
        low, high = map(float, ends)
    except ValueError:
        raise InputError("the ends of a range should be numbers") from None
    if not (low < high and math.isfinite(high - low)):
        raise InputError("the ends should be finite, and the lower one should come first")
    if kind == "log" and low <= 0:
        raise InputError("a log range needs ends above 0")
    if kind == "int" and not all(end.is_integer() and abs(end) <= MAX_INT for end in (low, high)):
        raise InputError("an int range needs whole numbers of 32 bits")
    return Range(kind, low, high)


def _choice(text: str, at: Position) -> Choice:
    """Parse comma-separated values as a YAML list, so that brackets and quotes may hold commas."""
    problems, listed = Problems(), f"[{text}]"
    parsed = guess_type(parse_value(listed, at.file, problems))
    problems.check()
    if not isinstance(parsed, list) or len(parsed) < 2:
        raise InputError("it has only one value", hint=f"{_FORMS}; --set fixes a key")
    if len(parsed) > MAX_TRIALS:
        raise InputError(f"{len(parsed):,} values are past the limit of {MAX_TRIALS:,}")
    (sequence,) = yaml.compose_all(listed, yaml.SafeLoader)
    items = sequence.value
    values = tuple(listed[item.start_mark.index : item.end_mark.index] for item in items)
    for index, value in enumerate(parsed):
        if value in parsed[:index]:
            raise InputError(f"it has the value {values[index]} twice")
    return Choice(values)


def trial_values(space: Space, count: int | None, seed: int | None) -> list[Values]:
    """The values of each trial: the whole grid, or ``count`` distinct random draws.

    With the same seed a larger ``count`` begins with the same draws, so a search can be extended.
    """
    if count is None:
        if seed is not None:
            hint = "the seed of training is --set train.seed=N"
            raise InputError("--seed is that of a random search, and needs --trials", hint=hint)
        return _grid(space)
    if not 0 < count <= MAX_TRIALS:
        raise InputError(f"--trials should be from 1 to the limit of {MAX_TRIALS:,}")
    # Python promises that `random()` stays the same for a seed; NumPy's distributions may change.
    streams = {key: random.Random(f"{seed or 0}/{key}") for key in space}
    drawn: dict[tuple[str, ...], None] = {}
    for _ in range(_DRAWS_PER_TRIAL * count):
        drawn[tuple(axis.quantile(streams[key].random()) for key, axis in space.items())] = None
        if len(drawn) == count:
            return [dict(zip(space, values, strict=True)) for values in drawn]
    raise InputError(
        f"there are only {len(drawn):,} different trials to draw, and --trials asks for {count:,}",
        hint="ask for fewer; without --trials, lists of values give their whole grid",
    )


def _grid(space: Space) -> list[Values]:
    choices = {key: axis.values for key, axis in space.items() if isinstance(axis, Choice)}
    if ranges := [key for key in space if key not in choices]:
        message = f"{ranges[0]} has a range, which only a random search can draw from"
        raise InputError(message, hint="add --trials N")
    if (size := math.prod(map(len, choices.values()))) > MAX_TRIALS:
        message = f"the grid has {size:,} trials, past the limit of {MAX_TRIALS:,}"
        raise InputError(message, hint="give fewer values, or draw some with --trials N")
    return [dict(zip(space, one, strict=True)) for one in itertools.product(*choices.values())]
