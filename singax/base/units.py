"""Counts and sizes as people read them."""

from collections.abc import Sequence


def scaled(number: float, base: int, units: Sequence[str]) -> str:
    """``number`` in the largest of ``units`` that leaves it at 1 or more."""
    power = max(p for p in range(len(units)) if p == 0 or number >= base**p)
    return f"{number / base**power:.{1 if power else 0}f}{units[power]}"


def show_count(number: float) -> str:
    return scaled(number, 1000, ["", " k", " M", " G", " T"])


def show_bytes(number: float) -> str:
    return scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])
