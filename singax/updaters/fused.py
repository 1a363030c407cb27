"""SGD, Adam and AdamW as one native pass, with the results and the state of their optax chains.

XLA makes a pass through memory for each array that an optimizer writes, and copies each weight
first.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from singax.graph.variables import Parameter
from singax.kernels.native import Library
from singax.kernels.operations import optimizer
from singax.updaters.parts import Arrays
from singax.updaters.rules import Adam, AdamW, Sgd
from singax.updaters.updater import Updater


def can_fuse(updater: Updater, params: Arrays) -> bool:
    """Whether `fused_update` covers this updater's options and these parameters."""
    if (
        updater.l1_decay
        or updater.clip_value
        or {p.dtype.name for p in params.values()} != {"float32"}
    ):
        return False
    if type(updater) is Sgd:
        return updater.momentum_rule == "optax"
    return (type(updater) is Adam or type(updater) is AdamW) and not updater.eps_in_sqrt


def fused_update(
    library: Library,
    updater: Updater,
    rate: Array,
    parameters: Mapping[str, Parameter],
    grads: Arrays,
    state: Any,
    params: Arrays,
    *,
    apply: Array,
) -> tuple[tuple[Arrays, Any], Array]:
    """The parameters and the optimizer state after a step, and the gradients' norm before clipping.

    Unless ``apply``, only the state changes.
    """
    names, scaler = list(params), state["rule"]["scaler"]
    settings = optimizer.Settings(rate, apply, updater.clip_norm or 0)
    if isinstance(updater, Sgd):
        moments = ["trace"] if updater.momentum else []
        settings = settings._replace(beta1=updater.momentum, nesterov=updater.nesterov)
    else:
        assert isinstance(updater, Adam)
        moments, scaler = ["mu", "nu"], scaler._replace(count=optax.safe_increment(scaler.count))
        settings = _with_adam(settings, updater, scaler.count)
    variables = [params, *(getattr(scaler, moment) for moment in moments)]
    updated, norm = optimizer.step(
        library,
        [[arrays[name] for name in names] for arrays in variables],
        [grads[name] for name in names],
        [(parameters[k].lr_mult, updater.weight_decay * parameters[k].decay_mult) for k in names],
        settings,
    )
    params, *new = (dict(zip(names, arrays, strict=True)) for arrays in updated)
    scaler = scaler._replace(**dict(zip(moments, new, strict=True)))
    return (params, state | {"rule": state["rule"] | {"scaler": scaler}}), norm


def _with_adam(settings: optimizer.Settings, adam: Adam, t: Array) -> optimizer.Settings:
    first, second = 1 - adam.beta1**t, 1 - adam.beta2**t
    if adam.bias_correction == "moments":
        settings = settings._replace(scale1=1 / first, scale2=1 / second)
    elif adam.bias_correction == "rate":
        settings = settings._replace(scale1=jnp.sqrt(second) / first)
    return settings._replace(
        decoupled=isinstance(adam, AdamW),
        beta1=adam.beta1,
        rest1=1 - adam.beta1,
        beta2=adam.beta2,
        rest2=1 - adam.beta2,
        eps=adam.eps,
    )
