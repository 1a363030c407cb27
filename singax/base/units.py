"""Human-readable counts, byte sizes and lists."""

from collections.abc import Sequence


def scaled(number: float, base: int, units: Sequence[str]) -> str:
    """Format ``number`` in the largest of ``units`` that keeps it at 1 or more.

    Each unit is ``base`` times the one before.
    """
    power = max(p for p in range(len(units)) if p == 0 or number >= base**p)
    return f"{number / base**power:.{1 if power else 0}f}{units[power]}"


def show_count(number: float) -> str:
    """Format a count with a decimal prefix, as in ``1.2 M``."""
    return scaled(number, 1000, ["", " k", " M", " G", " T"])


def show_bytes(number: float) -> str:
    """Format a size in binary units, as in ``1.5 GiB``."""
    return scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def show_some(names: Sequence[str]) -> str:
    """Format the first three names and count the rest, as in ``a, b, c and 2 more``."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
