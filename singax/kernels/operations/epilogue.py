"""The epilogue that operations share: ``activation(x + bias + residual) * gate``."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from singax.kernels import extrema
from singax.kernels.native import Library

Activation: TypeAlias = Literal["relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]

# In the order of `Activation` in csrc/core/activation.h.
ACTIVATIONS: dict[Activation | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "relu6": lambda x: extrema.clip(x, 0.0, 6.0),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


def reference(
    x: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation | None,
    gate: Array | None = None,
) -> Array:
    """The epilogue in plain JAX."""
    if bias is not None:
        x = x + bias
    if residual is not None:
        x = x + residual
    y = ACTIVATIONS[activation](x)
    return y if gate is None else y * gate


def attribute(activation: Activation | None) -> dict[str, Any]:
    """The activation as an attribute of a native kernel."""
    return {"activation": list(ACTIVATIONS).index(activation)}


def needs_input(activation: Activation | None, gate: Array | None = None) -> bool:
    """Whether the forward pass must store the activation's input. A ReLU's output does as well."""
    return gate is not None or activation not in (None, "relu")


def saved(
    activation: Activation | None, y: Array, z: Array, gate: Array | None = None
) -> Array | None:
    """Which of the output ``y`` and the activation's input ``z`` to keep for `gradient`."""
    return z if needs_input(activation, gate) else y if activation else None


def gradient(
    library: Library,
    dy: Array,
    bias: Array | None,
    activation: Activation | None = None,
    z: Array | None = None,
    gate: Array | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of the activation's input, the bias and the gate, in one native pass."""
    if z is None and bias is None:
        return dy, None, None
    dz, dbias, dgate = library.call(
        "epilogue_gradient",
        [dy, z, gate],
        [None if z is None else dy.shape, dy.shape[-1:], None if gate is None else dy.shape],
        overwrite=None if z is None else {0: 0} if gate is None else {0: 0, 2: 2},
        **attribute(activation),
    )
    return dy if z is None else dz, None if bias is None else dbias, None if gate is None else dgate
