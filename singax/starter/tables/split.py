"""The held-out sets of a table, and the offer of a split by time."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.starter.tables.column import Guessed
from singax.starter.tables.headings import words

HELD_OUT = {"validation": 0.1, "test": 0.1}
"""The share of a table's rows in each held-out set."""
_FEWEST_ROWS, _FEWEST_TO_TEST, _ENOUGH_ROWS = 4, 20, 100
_FEWEST_DATES = 10
_BIRTHS = frozenset({"birth", "birthday", "birthdate", "born", "dob"})


def held_out(rows: int, guesses: list[str], *, classes: bool) -> dict[str, float]:
    """The ``validation`` and ``test`` keys for so many rows. Sentences go to ``guesses``."""
    if rows < _FEWEST_ROWS:
        cause = f"only {rows} row(s) have a label, too few to train on some and validate on others"
        raise InputError(cause, hint=f"at least {_FEWEST_ROWS} are needed")
    shares = HELD_OUT if rows >= _FEWEST_TO_TEST else {"validation": HELD_OUT["validation"]}
    sets = " and ".join(f"{share:.0%} as the {name} set" for name, share in shares.items())
    how = "at random within each class" if classes else "at random"
    guesses.append(f"Rows are held out {how}: {sets}.")
    if rows < _ENOUGH_ROWS:
        untested = "" if "test" in shares else "there is no test set, and "
        steadier = "singax sweep --folds 5 gives a steadier one" if "test" in shares else "add more"
        guesses.append(f"With only {rows} rows, {untested}a score is mostly luck; {steadier}.")
    return dict(shares)


def split_by_time(
    columns: Sequence[Guessed], shares: dict[str, float]
) -> tuple[dict[str, Any], list[str]]:
    """The keys that would hold out the latest rows, if a column has dates, and a sentence."""
    dates = [
        (column, guess)
        for column, guess in columns
        if guess.kind == "date"
        and column.distinct >= _FEWEST_DATES
        and not _BIRTHS.intersection(words(column.name))
    ]
    if not dates:
        return {}, []
    # A row without a date is neither early nor late.
    complete = [c for c, g in dates if c.filled == len(c.table) and "unreadable" not in g.options]
    name = (complete[0] if complete else dates[0][0]).name
    why = f'If you will predict rows that are later in "{name}", a random split flatters the model'
    if not complete:
        return {}, [f"{why}. A split by time needs a date in every row, which that column lacks."]
    offer = {key: {"fraction": share, "time": name} for key, share in shares.items()}
    return offer, [f"{why}; the job has the lines for a split by time."]
