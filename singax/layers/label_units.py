"""Errors of a standardised label, which are also reported in the label's own units."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from singax.layers import targets
from singax.layers.layer import Context, Inputs
from singax.layers.losses import MseLoss
from singax.layers.measure import Metric, Sums, counted
from singax.layers.metrics import Mae, Rmse

_SUFFIX = "_in_units"
_MAX_COLUMNS_LISTED = 8


def in_units(
    name: str, errors: np.ndarray, scales: Mapping[str, float], power: int
) -> dict[str, float]:
    """Convert each column's error, which is in standard deviations to a ``power``, to its units.

    Args:
        scales: Each column's standard deviation, by heading.

    Returns:
        The mean over the columns as ``<name>_in_units``, and each of a few columns as
        ``<name>_in_units[<heading>]``.
    """
    values = errors * np.array(list(scales.values())) ** power
    results = {f"{name}{_SUFFIX}": float(values.mean())}
    if 1 < len(scales) <= _MAX_COLUMNS_LISTED:
        each = zip(scales, values.tolist(), strict=True)
        results |= {f"{name}{_SUFFIX}[{heading}]": value for heading, value in each}
    return results


def units_note(names: Iterable[str]) -> str | None:
    """A sentence on the units of the results with these names, if the label is standardised."""
    plain = [name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)]
    if not plain:
        return None
    return (
        f"Standardised: {', '.join(dict.fromkeys(plain))}. "
        f"In the label's own units (squared, for a squared error): *{_SUFFIX}."
    )


class InUnits(Metric):
    """Base class for a mean error whose target is standardised columns, with sums for each."""

    scales: tuple[tuple[str, float], ...] = Field(exclude=True)
    """Each column's heading and standard deviation."""

    power: ClassVar[int]
    """The power of the absolute errors that are summed."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        sums = super().sums(inputs, context)
        if len(self.scales) == 1:
            return sums
        errors, columns = targets.errors(inputs, context), (-1, len(self.scales))
        weights = counted(errors.shape, context).reshape(columns)
        totals = (weights * jnp.abs(errors.reshape(columns)) ** self.power).sum(0)
        return {**sums, "by_column": jnp.stack([totals, weights.sum(0)])}

    def results_in_units(self, name: str, sums: Sums) -> dict[str, float]:
        """The results that go with the layer's own, which is called ``name``."""
        totals, counts = np.asarray(sums.get("by_column", (sums["total"], sums["count"])), float)
        means = totals / np.where(counts > 0, counts, 1)
        if isinstance(self, Rmse):
            return in_units(name, np.sqrt(means), dict(self.scales), 1)
        return in_units(name, means, dict(self.scales), self.power)

    def names_in_units(self, name: str) -> list[str]:
        """The keys of `results_in_units`."""
        return list(self.results_in_units(name, {"total": 0, "count": 0}))


class _MaeInUnits(InUnits, Mae):
    power: ClassVar = 1


class _RmseInUnits(InUnits, Rmse):
    power: ClassVar = 2


class _MseLossInUnits(InUnits, MseLoss):
    power: ClassVar = 2


_KINDS: dict[type, type[InUnits]] = {Mae: _MaeInUnits, Rmse: _RmseInUnits, MseLoss: _MseLossInUnits}


def with_units(layer: Metric, scales: Mapping[str, float]) -> Metric:
    """An ``mae``, ``rmse`` or ``mse_loss`` that knows its target's ``scales``; others unchanged."""
    kind = _KINDS.get(type(layer))
    return kind(**dict(layer), scales=tuple(scales.items())) if kind else layer
