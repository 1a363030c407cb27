"""The built-in optimizers: SGD, Adam, AdamW, AdaMax, AdaGrad, RMSProp, AdaDelta and any of optax."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import model_validator

from singax.base.errors import suggest
from singax.base.options import Fraction, Name, NonNegative, Positive, Untyped
from singax.graph.variables import Parameter
from singax.updaters.parts import root, scale_by_moments, scale_by_root_sum
from singax.updaters.schedules import Constant
from singax.updaters.updater import Transformation, Updater, register_updater


def _descent(
    decay: Transformation, scaler: Transformation, learning_rate: Array | float
) -> Transformation:
    """Chain weight decay, a gradient scaler and the learning rate, in that order."""
    return optax.named_chain(
        ("decay", decay), ("scaler", scaler), ("rate", optax.scale(-learning_rate))
    )


@register_updater("sgd")
class Sgd(Updater):
    """Stochastic gradient descent, with optional classical or Nesterov momentum.

    For a parameter ``w`` with gradient ``g``:

        v = momentum * v + g
        w -= learning_rate * v
    """

    momentum: Fraction = 0.0
    """The momentum coefficient. 0 gives plain gradient descent."""
    nesterov: bool = False
    """Use Nesterov momentum: step along ``g + momentum * v`` instead of the velocity ``v``."""
    momentum_rule: Literal["optax", "caffe"] = "optax"
    """Where the learning rate enters. ``caffe`` keeps it inside the velocity, as Caffe and SINGA
    do: ``v = momentum * v + learning_rate * g``, then ``w -= v``. The two rules differ once the
    learning rate changes.
    """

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
    """The options that Adam and its variants share."""

    lr: NonNegative = 0.001
    beta1: Fraction = 0.9
    """The decay rate of the first moment, the moving average of the gradient."""
    beta2: Fraction = 0.999
    """The decay rate of the second moment, which tracks the gradient's magnitude."""
    eps: Positive = 1e-8
    """Added to the update's denominator, for numerical stability."""


@register_updater("adam")
class Adam(_Moments):
    """The Adam optimizer.

    For a parameter ``w`` with gradient ``g``, at step ``t`` counted from 1:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w -= learning_rate * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

    ``weight_decay`` is added to ``g``, as an L2 penalty. For decoupled decay, use ``adamw``.
    """

    eps_in_sqrt: bool = False
    """Put ``eps`` under Adam's square root, ``sqrt(v + eps)``, as SINGA does."""
    bias_correction: Literal["moments", "rate", "none"] = "moments"
    """Where Adam's bias correction applies: to the ``moments``; to the learning ``rate``, as in
    Caffe, so that ``eps`` is added to the uncorrected second moment; or ``none``, as in SINGA.
    """

    def scaler(self) -> Transformation:
        """The transformation from gradients to Adam's direction, before the learning rate."""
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
    """The AdamW optimizer: Adam with decoupled weight decay.

    The decay is added to Adam's update direction, not to the gradient:

        w -= learning_rate * (adam_direction + weight_decay * w)
    """

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return optax.named_chain(
            ("scaler", self.scaler()), ("decay", decay), ("rate", optax.scale(-rate))
        )


@register_updater("adamax")
class AdaMax(_Moments):
    """The AdaMax optimizer: Adam with the infinity norm in place of the second moment.

    For a parameter ``w`` with gradient ``g``, at step ``t`` counted from 1:

        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g)) + eps
        w -= learning_rate * (m / (1 - beta1 ** t)) / u
    """

    bias_correction: Literal["moments", "none"] = "moments"
    """Whether the first moment is bias-corrected. SINGA's AdaMax has ``none``."""

    def _infinity_norm(self, u: Array, g: Array) -> Array:
        return jnp.maximum(self.beta2 * u, jnp.abs(g)) + self.eps

    def _direction(self, m: Array, u: Array, t: Array) -> Array:
        return (m if self.bias_correction == "none" else m / (1 - self.beta1**t)) / u

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        scaler = scale_by_moments(self.beta1, self._infinity_norm, self._direction)
        return _descent(decay, scaler, rate)


class _RootScaled(Updater):
    """The options that AdaGrad and RMSProp share."""

    eps: Positive = 1e-8
    """Added to the update's denominator, for numerical stability."""
    eps_in_sqrt: bool = True
    """Whether ``eps`` is under the square root. If false, the denominator is ``sqrt(h) + eps``, as
    in Caffe and PyTorch.
    """


@register_updater("adagrad")
class AdaGrad(_RootScaled):
    """The AdaGrad optimizer, which scales by the sum of all past squared gradients.

    For a parameter ``w`` with gradient ``g``:

        h += g ** 2
        w -= learning_rate * g / sqrt(h + eps)
    """

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, scale_by_root_sum(self.eps, self.eps_in_sqrt), rate)


@register_updater("rmsprop")
class RmsProp(_RootScaled):
    """The RMSProp optimizer, which scales by a moving average of the squared gradient.

    For a parameter ``w`` with gradient ``g``:

        h = rho * h + (1 - rho) * g ** 2
        w -= learning_rate * g / sqrt(h + eps)
    """

    lr: NonNegative = 0.001
    rho: Fraction = 0.9
    """The decay rate of the moving average of the squared gradient."""

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        scaler = optax.scale_by_rms(self.rho, self.eps, eps_in_sqrt=self.eps_in_sqrt)
        return _descent(decay, scaler, rate)


@register_updater("adadelta")
class AdaDelta(Updater):
    """The AdaDelta optimizer.

    For a parameter ``w`` with gradient ``g``:

        h = rho * h + (1 - rho) * g ** 2
        step = g * sqrt(u + eps) / sqrt(h + eps)
        u = rho * u + (1 - rho) * step ** 2
        w -= learning_rate * step
    """

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    """The decay rate of the moving averages of the squared gradient and the squared step."""
    eps: Positive = 1e-6
    """Added under both of AdaDelta's square roots, for numerical stability."""

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        return _descent(decay, optax.scale_by_adadelta(self.rho, self.eps), rate)


@register_updater("optax")
class Optax(Updater):
    """Any optax optimizer by name, as in ``{type: optax, name: lion, options: {b1: 0.9}}``.

    ``weight_decay`` is added to the gradient first. An optimizer's own weight decay, with optax's
    default, is one of its ``options`` and ignores ``decay_mult``. An option that is a second
    learning rate, such as muon's ``adam_learning_rate``, follows the schedule as ``lr`` does.
    """

    lr: NonNegative = 0.001
    name: Name
    """The name of an optimizer in ``optax`` or ``optax.contrib``, such as ``lion``."""
    options: Mapping[str, Untyped] = {}
    """The optax optimizer's keyword arguments, other than its learning rate."""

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
        if unknown := self.options.keys() - known:
            key = min(unknown)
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
        scheduled = {k: v * (rate / self.lr) for k, v in self._other_rates().items() if self.lr}
        optimizer = _optax_optimizers()[self.name](
            learning_rate=rate, **{**self.options, **scheduled}
        )
        return optax.named_chain(("decay", decay), ("optimizer", optimizer))

    def _other_rates(self) -> dict[str, float]:
        """The options that are learning rates too."""
        names = [k for k in self.options if k.endswith("learning_rate") or k == "optimism"]
        return {k: rate for k in names if isinstance(rate := self.options[k], int | float)}


def optax_caveats(updater: Optax, parameters: Mapping[str, Parameter]) -> Iterator[str]:
    """Describe each setting that an optax optimizer does not honour as a built-in one would."""
    name, options = updater.name, updater.options
    signature = inspect.signature(_optax_optimizers()[name]).parameters
    if "weight_decay" in signature:
        own = options.get("weight_decay", signature["weight_decay"].default)
        if own and any(parameter.decay_mult != 1 for parameter in parameters.values()):
            yield f"{name}'s own weight_decay of {own} ignores decay_mult"
        if updater.weight_decay and "weight_decay" not in options:
            yield (
                f"weight_decay is added to the gradients, and is not {name}'s own decay; "
                "move it under options, or set that one to 0"
            )
    if signature["learning_rate"].default == 1 and updater.lr == Optax.model_fields["lr"].default:
        yield f"{name} finds its own step size, which lr multiplies by {updater.lr}; set lr: 1"
    if updater._other_rates() and not updater.lr:
        yield f"under lr: 0, {min(updater._other_rates())} cannot follow a schedule"


def _optax_optimizers() -> dict[str, Any]:
    return {
        name: member
        for module in (optax.contrib, optax)
        for name, member in inspect.getmembers(module, inspect.isfunction)
        if "learning_rate" in inspect.signature(member).parameters and "scale_by" not in name
    }
