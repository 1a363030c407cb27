"""The table that matches a net's arrays with a model's stored ones, in both directions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

_PROJECTIONS = ("query", "key", "value", "output")


@dataclass(frozen=True)
class Row:
    """How one of a net's arrays is stored. Each ``*`` in the two names stands for the same number.

    Attributes:
        axes: The transposition that gives our array from theirs.
        leading: How many axes of size 1 their array has in front, as a class token does.
        part: Ours is piece ``part[0]`` of ``part[1]`` along its last axis, as in a joined q, k, v.
        aliases: Other names under which files store the same array, or our part of it alone.
        untied: A second name that holds the array in a model whose output layer is not tied.
    """

    ours: str
    theirs: str
    axes: tuple[int, ...] | None = None
    leading: int = 0
    part: tuple[int, int] = (0, 1)
    aliases: tuple[str, ...] = ()
    untied: str | None = None

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of their array, given that of ours."""
        whole = (*shape[:-1], shape[-1] * self.part[1])
        order = np.argsort(self.axes) if self.axes else range(len(whole))
        return (1,) * self.leading + tuple(whole[axis] for axis in order)

    def load(self, stored: np.ndarray) -> np.ndarray:
        """Our array, as a view of theirs."""
        array = stored.reshape(stored.shape[self.leading :])
        array = array.transpose(self.axes) if self.axes else array
        return np.split(array, self.part[1], -1)[self.part[0]]

    def store(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Their array, from all of ours that are parts of it, in order."""
        array = np.concatenate(parts, -1) if len(parts) > 1 else np.asarray(parts[0])
        array = array.transpose(np.argsort(self.axes)) if self.axes else array
        return np.ascontiguousarray(array).reshape((1,) * self.leading + array.shape)


def find_row(table: Iterable[Row], ours: str) -> Row | None:
    """The first row for one of the net's arrays, with numbers in place of each ``*``."""
    for row in table:
        if match := re.fullmatch(re.escape(row.ours).replace(r"\*", r"(\d+)"), ours):
            theirs, *aliases = (
                _numbered(name, match.groups()) for name in (row.theirs, *row.aliases)
            )
            return replace(row, ours=ours, theirs=theirs, aliases=tuple(aliases))
    return None


def _numbered(name: str, numbers: Sequence[str]) -> str:
    for number in numbers:
        name = name.replace("*", number, 1)
    return name


def embedding(ours: str, theirs: str) -> list[Row]:
    """The row of an ``nn.Embedding``."""
    return [Row(f"{ours}.weight", f"{theirs}.weight")]


def linear(ours: str, theirs: str, axes: tuple[int, ...] | None = (1, 0)) -> list[Row]:
    """The rows of an ``nn.Linear``, whose weight is ``[out, in]``; or of others, by ``axes``."""
    return [Row(f"{ours}.weight", f"{theirs}.weight", axes), Row(f"{ours}.bias", f"{theirs}.bias")]


def norm(ours: str, theirs: str) -> list[Row]:
    """The rows of a normalisation layer. Old files say ``gamma`` and ``beta``."""
    return [
        Row(f"{ours}.scale", f"{theirs}.weight", aliases=(f"{theirs}.gamma",)),
        Row(f"{ours}.bias", f"{theirs}.bias", aliases=(f"{theirs}.beta",)),
    ]


def attention(ours: str, theirs: str, *projections: str) -> list[Row]:
    """The rows of four ``nn.Linear`` inside ``theirs``: query, key, value and output."""
    return [
        Row(f"{ours}.{own}_{kind}", f"{theirs}.{other}.{kind}", axes)
        for own, other in zip(_PROJECTIONS, projections, strict=True)
        for kind, axes in (("weight", (1, 0)), ("bias", None))
    ]
