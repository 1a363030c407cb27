"""Counting the values that encodings replace, such as empty cells, to report them in one warning."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from singax.base.notices import note
from singax.data.table import counts_by_column

log = logging.getLogger("singax")

Kind = Literal[
    "unseen",
    "missing",
    "unknown",
    "gap",
    "unreadable",
    "new gap",
    "rare",
    "new category",
    "new value",
    "infinite",
    "percent",
    "order",
    "own zone",
    "converted zone",
    "calendar",
    "no words",
    "no image",
    "new label",
    "cut",
]
_DESCRIPTIONS: dict[Kind, str] = {
    "unseen": "categories that the training rows lack, encoded as all zeros",
    "missing": "empty cells, given the training mean or median, or no category",
    "unknown": "tokens outside the vocabulary, read as <unk>",
    "gap": "empty cells, marked as missing",
    "unreadable": "stray words, read as empty cells",
    "new gap": "empty cells where training had none, given a typical value",
    "rare": "rare or new categories, pooled",
    "new category": 'categories that the training rows lack, read as "other"',
    "new value": "booleans that the training rows lack, read as the one that they have",
    "infinite": "infinities, read as the greatest or least training value",
    "percent": "numbers with a % sign where training had none, or the reverse, read as 12% = 0.12",
    "order": "dates that fit both day first and month first, read as in training",
    "own zone": "times in a zone that the training rows lack, read as their own clock shows them",
    "converted zone": "times in another zone than the training rows, converted to theirs",
    "calendar": "weekdays, months or hours that the training rows lack, read as the nearest",
    "no image": "empty cells of an image column, read as a black image",
    "new label": "cells with a label that the net has no output for, which is left out",
    "no words": "texts with no word of the vocabulary",
    "cut": "texts with more different words than `length`, cut to the first",
}
_EXPECTED: set[Kind] = {"gap", "rare", "cut", "no words"}
"""What training has prepared the net for, which needs a note and no warning."""


@dataclass
class Substitutions:
    """How many values were replaced in each column, and an example, for each kind of reason."""

    counts: Counter[tuple[Kind, str]] = field(default_factory=Counter)
    examples: dict[tuple[Kind, str], str] = field(default_factory=dict)

    def add(
        self, kind: Kind, column: str, replaced: np.ndarray, text: np.ndarray | None = None
    ) -> None:
        """Count the values where the mask ``replaced`` is true. ``text`` has them as they were."""
        if count := int(np.count_nonzero(replaced)):
            self.counts[kind, column] += count
            if text is not None:
                self.examples.setdefault((kind, column), str(text[replaced][0]))

    def update(self, later: "Substitutions") -> None:
        """Add those of other rows, keeping the first examples."""
        self.counts += later.counts
        self.examples = later.examples | self.examples


def warn_of_substitutions(found: Mapping[str, Substitutions]) -> None:
    """Give one warning for all that was replaced in some data sets, which are given by name."""
    total, names = Substitutions(), []
    for name, each in found.items():
        if each.counts:
            total.update(each)
            names.append(name)
    if not names:
        return
    sets = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
    lines = [f"some values of the {sets} data were replaced"]
    for kind, description in _DESCRIPTIONS.items():
        if counts := {column: n for (k, column), n in total.counts.items() if k == kind}:
            examples = {column: text for (k, column), text in total.examples.items() if k == kind}
            lines.append(f"  {description}: {counts_by_column(counts, examples)}")
    kinds = {kind for kind, _ in total.counts}
    # A training text has unknown tokens only if `vocab` asks for that.
    if kinds <= _EXPECTED or ("train" in names and kinds == {"unknown"}):
        note("\n".join(lines))
    else:
        log.warning("%s", "\n".join(lines))
