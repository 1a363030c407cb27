"""Comparisons of singax with Transformers, one module for each subject.

A module may have two functions. ``compare(folder)`` works in an empty folder, and yields a `Result`
for each comparison. ``record()`` rewrites the answers that the default tests read.
"""

from typing import NamedTuple


class Result(NamedTuple):
    """One comparison, which passes if its error is at most the limit."""

    what: str
    error: float
    limit: float
