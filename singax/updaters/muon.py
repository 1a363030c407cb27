"""The Muon optimizer: momentum, orthogonalised by Newton-Schulz iterations."""

import math
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from pydantic import Field

from singax.base.options import Count, Fraction, NonNegative, Positive
from singax.updaters.parts import Arrays
from singax.updaters.updater import Transformation, Updater, register_updater

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients, which take singular values to between about 0.7 and 1.2."""


def orthogonalise(update: Array, steps: int) -> Array:
    """Move the singular values of ``[..., outputs]``, taken as a matrix, towards 1.

    A matrix with more outputs than inputs is then scaled by the root of their ratio.
    """
    x = update.reshape(-1, update.shape[-1])
    inputs, outputs = x.shape
    x = x.T if inputs > outputs else x  # so that the Gram matrix is the smaller one
    x /= jnp.linalg.norm(x) + 1e-7
    a, b, c = _QUINTIC
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.T if inputs > outputs else x
    return x.reshape(update.shape) * math.sqrt(max(1, outputs / inputs))


def _matrices_and_vectors(arrays: Arrays) -> tuple[Arrays, Arrays]:
    matrices = {name: array for name, array in arrays.items() if array.ndim > 1}
    return matrices, {name: array for name, array in arrays.items() if name not in matrices}


@register_updater("muon")
class Muon(Updater):
    """The Muon optimizer, which orthogonalises each matrix's momentum.

    For a parameter ``w`` of ``[inputs, outputs]`` with gradient ``g``:

        v = momentum * v + g
        u = orthogonalise(g + momentum * v) * sqrt(max(1, outputs / inputs))
        w -= learning_rate * (u + weight_decay * w)

    All of a convolution's axes but the last count as inputs. Vectors have no orthogonal form, and
    are trained by AdamW at ``adam_lr``.
    """

    lr: Positive = 0.02
    momentum: Fraction = 0.95
    """The momentum coefficient."""
    nesterov: bool = True
    """Use Nesterov momentum. If false, the velocity ``v`` itself is orthogonalised."""
    ns_steps: Count = Field(default=5, le=20)
    """The number of Newton-Schulz iterations."""
    adam_lr: NonNegative = 0.001
    """The base learning rate of the parameters with fewer than two axes, such as biases."""

    def scaler(self) -> Transformation:
        """The transformation from gradients to directions, before the learning rate."""
        momentum, adam = optax.trace(self.momentum, self.nesterov), optax.scale_by_adam()

        def init(params: Arrays) -> Any:
            matrices, vectors = _matrices_and_vectors(params)
            return {"momentum": momentum.init(matrices), "adam": adam.init(vectors)}

        def update(updates: Arrays, state: Any, params: Any = None) -> tuple[Arrays, Any]:
            matrices, vectors = _matrices_and_vectors(updates)
            matrices, velocity = momentum.update(matrices, state["momentum"])
            vectors, moments = adam.update(vectors, state["adam"])
            matrices = {name: orthogonalise(v, self.ns_steps) for name, v in matrices.items()}
            return {**matrices, **vectors}, {"momentum": velocity, "adam": moments}

        return optax.GradientTransformation(init, update)

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        def descend(update: Array, _: Any) -> Array:
            return -rate * (1 if update.ndim > 1 else self.adam_lr / self.lr) * update

        descent = optax.stateless_with_tree_map(descend)
        return optax.named_chain(("scaler", self.scaler()), ("decay", decay), ("rate", descent))
