"""The built-in updaters: the same few parts, in different orders."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import model_validator

from singax.base.errors import suggest
from singax.base.options import Fraction, Name, NonNegative, Positive, Untyped
from singax.updaters.parts import root, scale_by_moments, scale_by_root_sum
from singax.updaters.schedules import Constant
from singax.updaters.updater import Transformation, Updater, register_updater


def _descent(decay: Transformation, scaler: Transformation, rate: Array | float) -> Transformation:
    return optax.named_chain(("decay", decay), ("scaler", scaler), ("rate", optax.scale(-rate)))


@register_updater("sgd")
class Sgd(Updater):
    """``v = momentum * v + g``, then ``w -= rate * v``."""

    momentum: Fraction = 0.0
    nesterov: bool = False
    """Step along ``g + momentum * v`` instead."""
    momentum_rule: Literal["optax", "caffe"] = "optax"
    """Caffe and SINGA keep the rate inside the velocity: ``v = momentum * v + rate * g``, then
    ``w -= v``. The two differ once the rate changes."""

    @model_validator(mode="after")
    def _has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        velocity = optax.trace(self.momentum, self.nesterov) if self.momentum else optax.identity()
        if self.momentum_rule == "optax":
            return _descent(decay, velocity, rate)
        return optax.named_chain(
            ("decay", decay), ("rate", optax.scale(-rate)), ("scaler", velocity)
        )


class _Moments(Updater):
    lr: NonNegative = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Positive = 1e-8


@register_updater("adam")
class Adam(_Moments):
    """``w -= rate * m / (sqrt(v) + eps)``, with the bias-corrected moments ``m`` and ``v``."""

    eps_in_sqrt: bool = False
    """Divide by ``sqrt(v + eps)`` instead, as SINGA does."""
    bias_correction: Literal["moments", "rate", "none"] = "moments"
    """Caffe corrects the ``rate``, so that ``eps`` meets the uncorrected ``v``. SINGA has ``none``."""

    def scaler(self) -> Transformation:
        return scale_by_moments(self.beta1, self._mean_square, self._direction)

    def _mean_square(self, v: Array, g: Array) -> Array:
        return self.beta2 * v + (1 - self.beta2) * jnp.square(g)

    def _direction(self, m: Array, v: Array, t: Array) -> Array:
        first, second = 1 - self.beta1**t, 1 - self.beta2**t
        if self.bias_correction == "moments":
            m, v = m / first, v / second
        elif self.bias_correction == "rate":
            m *= jnp.sqrt(second) / first
        return m / root(v, self.eps, self.eps_in_sqrt)

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, self.scaler(), rate)


@register_updater("adamw")
class AdamW(Adam):
    """Adam, with the decay added to the update instead of the gradient."""

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return optax.named_chain(
            ("scaler", self.scaler()), ("decay", decay), ("rate", optax.scale(-rate))
        )


@register_updater("adamax")
class AdaMax(_Moments):
    """``u = max(beta2 * u, abs(g)) + eps``, then ``w -= rate * m / u``, with Adam's ``m``."""

    bias_correction: Literal["moments", "none"] = "moments"
    """SINGA has ``none``."""

    def _peak(self, u: Array, g: Array) -> Array:
        return jnp.maximum(self.beta2 * u, jnp.abs(g)) + self.eps

    def _direction(self, m: Array, u: Array, t: Array) -> Array:
        return (m if self.bias_correction == "none" else m / (1 - self.beta1**t)) / u

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, scale_by_moments(self.beta1, self._peak, self._direction), rate)


class _Rooted(Updater):
    eps: Positive = 1e-8
    eps_in_sqrt: bool = True
    """If false, divide by ``sqrt(h) + eps``, as Caffe and PyTorch do."""


@register_updater("adagrad")
class AdaGrad(_Rooted):
    """``h += g ** 2``, then ``w -= rate * g / sqrt(h + eps)``."""

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, scale_by_root_sum(self.eps, self.eps_in_sqrt), rate)


@register_updater("rmsprop")
class RmsProp(_Rooted):
    """``h = rho * h + (1 - rho) * g ** 2``, then ``w -= rate * g / sqrt(h + eps)``."""

    lr: NonNegative = 0.001
    rho: Fraction = 0.9

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        scaler = optax.scale_by_rms(self.rho, self.eps, eps_in_sqrt=self.eps_in_sqrt)
        return _descent(decay, scaler, rate)


@register_updater("adadelta")
class AdaDelta(Updater):
    """``w -= rate * s``, where ``s = g * sqrt(u + eps) / sqrt(h + eps)``, and ``h`` and ``u`` are the
    moving averages of ``g ** 2`` and of the earlier ``s ** 2``.
    """

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    eps: Positive = 1e-6

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, optax.scale_by_adadelta(self.rho, self.eps), rate)


@register_updater("optax")
class Optax(Updater):
    """Any optimizer of optax by name, as in ``{type: optax, name: lion, options: {b1: 0.9}}``.

    ``weight_decay`` is added to the gradient first. An optimizer's own decay, and its default, is
    one of its ``options``, and knows nothing of ``decay_mult``.
    """

    lr: NonNegative = 0.001
    name: Name
    options: Mapping[str, Untyped] = {}
    """The optimizer's keyword arguments, other than its learning rate."""

    @model_validator(mode="after")
    def _runs(self) -> Self:
        optimizers = _optax_optimizers()
        if self.name not in optimizers:
            raise ValueError(
                f'optax has no optimizer "{self.name}"; {suggest(self.name, optimizers)}'
            )
        if self.name.startswith("schedule_free"):
            raise ValueError(f"{self.name} evaluates other weights than it trains; use average")
        if self.name == "rprop" and (self.schedule.warmup or type(self.schedule) is not Constant):
            raise ValueError("rprop reads the rate only at the start, so it takes no schedule")
        known = set(inspect.signature(optimizers[self.name]).parameters) - {"learning_rate"}
        for key in sorted(self.options.keys() - known):
            raise ValueError(f'{self.name} has no option "{key}"; {suggest(key, known)}')
        try:
            jax.eval_shape(self._one_update)
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"optax's {self.name} cannot run from gradients so: {cause}") from None
        return self

    def _one_update(self) -> Any:
        params, rule = {"w": jnp.ones((2, 2))}, self.rule(jnp.ones(()), optax.identity())
        return rule.update(params, rule.init(params), params)

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        optimizer = _optax_optimizers()[self.name](learning_rate=rate, **self.options)
        return optax.named_chain(("decay", decay), ("optimizer", optimizer))


def _optax_optimizers() -> dict[str, Any]:
    return {
        name: member
        for module in (optax.contrib, optax)
        for name, member in inspect.getmembers(module, inspect.isfunction)
        if "learning_rate" in inspect.signature(member).parameters and "scale_by" not in name
    }
