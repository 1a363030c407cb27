"""One step of SGD or Adam over all parameters, in one native pass. Its reference is optax."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.kernels.native import Library

Scalar: TypeAlias = Array | float


class Settings(NamedTuple):
    """The numbers that all parameters share. For a parameter ``w`` with clipped gradient ``g``:

        m = beta1 * m + rest1 * g
        v = beta2 * v + rest2 * g ** 2
        w -= rate * lr_mult * scale1 * m / (sqrt(scale2 * v) + eps)

    Without a second moment the direction is ``m``, and without a first it is ``g``.
    """

    rate: Scalar
    apply: Array | bool
    """If false, only the moments change."""
    clip_norm: float
    """0 for no clipping."""
    decoupled: bool = False
    """Whether weight decay is added to the direction, and not to the gradient."""
    beta1: float = 0
    rest1: float = 1
    beta2: float = 0
    rest2: float = 1
    eps: float = 0
    scale1: Scalar = 1
    scale2: Scalar = 1
    nesterov: bool = False


def step(
    library: Library,
    variables: Sequence[Sequence[Array]],
    gradients: Sequence[Array],
    lr_mults_and_decays: Sequence[tuple[float, float]],
    settings: Settings,
) -> tuple[list[Sequence[Array]], Array]:
    """Update ``variables``: the list of the parameters, and a like list for each moment.

    Returns:
        The new ``variables``, and the gradients' joint L2 norm before clipping.
    """
    arrays, count = [array for kind in variables for array in kind], len(gradients)
    numbers = jnp.stack([jnp.asarray(number, np.float32) for number in settings])
    *updated, norm = library.call(
        "optimizer_step",
        [*arrays, *gradients, np.array(lr_mults_and_decays, np.float32), numbers],
        [*(array.shape for array in arrays), (1,)],
        overwrite={index: index for index in range(len(arrays))},
    )
    return [updated[first : first + count] for first in range(0, len(arrays), count)], norm[0]
