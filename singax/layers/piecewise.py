"""The piecewise-linear embedding of numbers, which lets a net respond sharply to each of them."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from singax.base.options import Count
from singax.kernels import extrema
from singax.layers import moments
from singax.layers.initializers import Gaussian
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_vectors

Quantiles = tuple[tuple[float, ...], ...]
"""For each feature, its values at evenly spaced ranks from the least to the greatest."""

_EVEN_RANGE = (-3.0, 3.0)
_NARROWEST_BIN = 1e-12


@register_layer("piecewise_embed")
class PiecewiseEmbed(Layer):
    """Piecewise-linear embedding of numbers: ``[batch, features]`` to ``[batch, features, units]``.

    Each feature's range is cut into ``bins``, and its vector is a learned function that is linear
    within each bin and constant past the ends (Gorishniy et al. 2022). With ``t[k]`` the fraction of
    bin ``k`` that lies below the value, it is the sum over the bins of
    ``(t[k] - 1 + (k + 0.5) / bins) * weight[feature, k]``. ``weight`` starts normal with a standard
    deviation of 0.02.

    On the field ``x`` of a table with ``columns``, the bins follow the quantiles of the training
    rows. On any other input they divide -3 to 3 evenly, which suits standardised values.
    """

    units: Count
    """The length of each feature's vector."""
    bins: Count = 32
    """The number of bins for each feature."""

    def check(self, *inputs: Spec) -> None:
        check_vectors(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return {"weight": Param((inputs[0].shape[1], self.bins, self.units), Gaussian(std=0.02))}

    def edges(self) -> np.ndarray:
        """The edges of the bins, as ``[features, bins + 1]`` or one row for all features."""
        return np.linspace(*_EVEN_RANGE, self.bins + 1)[None]

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, edges = moments.widened(context.filled(inputs[0])), self.edges()
        starts, slopes = edges[:, :-1], 1 / np.maximum(np.diff(edges), _NARROWEST_BIN)
        below = extrema.clip((x[..., None] - starts.astype(x.dtype)) * slopes.astype(x.dtype), 0, 1)
        # Centred, a change to one bin's weight leaves the feature's mean vector as it was.
        centred = below - (1 - (np.arange(self.bins) + 0.5) / self.bins).astype(x.dtype)
        weight = params["weight"]
        return (jnp.einsum("bfk,fku->bfu", centred.astype(weight.dtype), weight),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]

    def at_quantiles(self, quantiles: Quantiles) -> "PiecewiseEmbed":
        """The same layer with its bins at the ``quantiles`` of its input."""
        return _AtQuantiles(units=self.units, bins=self.bins, quantiles=quantiles)


class _AtQuantiles(PiecewiseEmbed):
    quantiles: Quantiles = Field(exclude=True, repr=False)

    def edges(self) -> np.ndarray:
        ranks, wanted = (np.linspace(0, 1, n) for n in (len(self.quantiles[0]), self.bins + 1))
        return np.array([np.interp(wanted, ranks, each) for each in self.quantiles])
