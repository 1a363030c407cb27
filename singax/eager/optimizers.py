"""Eager optimizers, which apply a job's updaters (optax chains) to one parameter at a time."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from singax.base.errors import InputError
from singax.eager import mode
from singax.eager.backprop import backward
from singax.eager.layers.registered import validate_options
from singax.eager.tensor import Tensor, as_tensor
from singax.eager.tensor_base import check_one_device
from singax.eager.values import Value
from singax.graph.variables import Parameter
from singax.job.validation import parser
from singax.layers.initializers import Constant
from singax.updaters import Sgd, Updater
from singax.updaters.schedules import Plateau


@dataclass(frozen=True)
class _UpdateConfig:
    """The static arguments of a compiled update.

    The learning rate is not among them, so it can change at every step without a recompilation.
    """

    updater: Updater = field(compare=False)
    identity: str
    steps: int
    lr_mult: float
    decay_mult: float

    def chain(self, learning_rate: Any) -> optax.GradientTransformation:
        return self.updater.chain(
            learning_rate, {"": Parameter((), Constant(), self.lr_mult, self.decay_mult)}
        )


@functools.partial(jax.jit, static_argnums=0)
def _init_state(config: _UpdateConfig, param: Array) -> Any:
    return jnp.zeros((), jnp.int32), config.chain(0.0).init({"": param.astype(jnp.float32)})


# Only the optimizer state is donated: the tape or a clone may still hold the old parameter.
@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update(
    config: _UpdateConfig, state: Any, param: Array, gradient: Array, lr: float
) -> tuple[Any, Array]:
    count, inner = state
    chain = config.chain(config.updater.schedule(lr, count, config.steps))
    params32 = {"": param.astype(jnp.float32)}
    updates, inner = chain.update({"": gradient.astype(jnp.float32)}, inner, params32)
    return (count + 1, inner), (params32[""] + updates[""]).astype(param.dtype)


class Optimizer:
    """An optimizer for any updater of a job: ``Optimizer({"type": "adamw", "lr": 0.001})``.

    A schedule counts each parameter's own updates. The optimizer state is float32, whatever the
    parameter's type.

    Args:
        updater: A type name, the keys of a job's ``updater``, or an object of `singax.updaters`.
        steps: The total number of steps, for a schedule that needs it.
    """

    # With slots, setting another attribute, such as momentum, raises instead of being ignored.
    __slots__ = ("_identity", "_lr", "_states", "_steps", "_updater")

    def __init__(
        self, updater: Updater | Mapping[str, Any] | str, *, steps: int | None = None
    ) -> None:
        if not isinstance(updater, Updater):
            keys = {"type": updater} if isinstance(updater, str) else updater
            updater = validate_options(_parse_updater(), keys, "the optimizer")
        assert isinstance(updater, Updater)
        unsupported = {
            "clip_norm": updater.clip_norm,
            "average": updater.average,
            "the plateau schedule": isinstance(updater.schedule, Plateau),
        }
        for feature, used in unsupported.items():
            if used:
                hint = "train the traced model with singax.train"
                raise InputError(f"{feature} needs more than one parameter's gradient", hint=hint)
        if steps is None and getattr(updater.schedule, "steps", 0) is None:
            name = updater.schedule.type_name
            raise InputError(f"the {name} schedule needs the length of the run", hint="pass steps")
        if steps is None and isinstance(warmup := updater.schedule.warmup, str):
            message = f"a warm-up of {warmup} needs the length of the run"
            raise InputError(message, hint="pass steps")
        self._lr, self._updater, self._steps = updater.lr, updater, steps or 1
        self._identity = repr(updater)
        self._states: dict[Tensor, Any] = {}

    @property
    def lr(self) -> float:
        """The learning rate, which may be set at any time."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        if not 0 <= float(lr) < math.inf:
            raise InputError(f"a learning rate is a number from 0, not {lr}")
        self._lr = float(lr)

    @property
    def updater(self) -> Updater:
        """This optimizer as the ``updater`` of a job, with the current learning rate."""
        if isinstance(self._updater, _Dampened):
            hint = "leave it out, and multiply lr by 1 - dampening"
            raise InputError("a job's sgd has no dampening", hint=hint)
        return self._updater.model_copy(update={"lr": self.lr})

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Update one parameter in place from its gradient. A frozen parameter is left alone."""
        if mode.capture:
            raise mode.capture.error("an update cannot be traced", "trace the forward pass alone")
        check_one_device("update", [as_tensor("update", param), as_tensor("update", grad)])
        if (param.shape, param.dtype) != (grad.shape, grad.dtype):
            raise InputError(
                f"update: the parameter is {param._value}, and the gradient {grad._value}"
            )
        if param.stores_grad and not param.requires_grad:
            return
        settings, array = param._settings, param.data
        config = _UpdateConfig(
            self._updater, self._identity, self._steps, settings.lr_mult, settings.decay_mult
        )
        state = self._states.get(param) or _init_state(config, array)
        if not state[0].committed or state[0].device != array.device:
            state = jax.device_put(state, array.device)
        self._states[param], array = _update(config, state, array, grad.data, self.lr)
        param._value, param._entry = Value(array), None

    def backward_and_update(self, loss: Tensor) -> None:
        """Backpropagate a loss and update its parameters. Calling the optimizer does the same."""
        for param, grad in backward(loss):
            self.update(param, grad)

    __call__ = backward_and_update

    def step(self) -> None:
        """Do nothing. SINGA's scripts call this to count steps, which `update` does here."""

    def apply(
        self, epoch: int, grad: Tensor, value: Tensor, name: str = "", step: int = -1
    ) -> Tensor:
        """Update the parameter ``value`` from ``grad``, with the signature of SINGA's older API.

        ``epoch``, ``name`` and ``step`` are ignored.
        """
        self.update(value, grad)
        return value

    def apply_with_lr(
        self, epoch: int, lr: float, grad: Tensor, value: Tensor, name: str = "", step: int = -1
    ) -> Tensor:
        """Set the learning rate to ``lr``, then update ``value`` from ``grad`` as `apply` does."""
        self.lr = lr
        return self.apply(epoch, grad, value, name)


@functools.cache
def _parse_updater() -> Any:
    return parser(Updater)


class _Dampened(Sgd):
    """SGD with dampened momentum, which SINGA's optimizer has and a job's ``sgd`` does not."""

    dampening: float

    def rule(self, rate: Any, decay: optax.GradientTransformation) -> optax.GradientTransformation:
        share = optax.scale_by_schedule(lambda count: jnp.where(count, 1 - self.dampening, 1.0))
        return super().rule(rate, optax.chain(decay, share))


class SGD(Optimizer):
    """Stochastic gradient descent with momentum and weight decay.

    An update is ``g += weight_decay * w``, ``v = momentum * v + g``, and then ``w -= lr * v``. With
    ``dampening``, each ``g`` but the first is multiplied by ``1 - dampening``.
    """

    __slots__ = ()

    def __init__(
        self,
        lr: float = 0.1,
        momentum: float = 0,
        weight_decay: float = 0,
        *,
        dampening: float = 0,
        nesterov: bool = False,
    ) -> None:
        keys = {"momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        if not 0 <= dampening <= 1 or (dampening and (nesterov or not momentum)):
            raise InputError("dampening lies between 0 and 1, and needs momentum without nesterov")
        plain = validate_options(Sgd.model_validate, {"lr": lr, **keys}, "the optimizer")
        super().__init__(_Dampened(**dict(plain), dampening=dampening) if dampening else plain)


class Adam(Optimizer):
    """The Adam optimizer, which is a job's ``adam`` updater with SINGA's argument names."""

    __slots__ = ()

    def __init__(
        self,
        lr: float = 0.001,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        keys = {"beta1": beta_1, "beta2": beta_2, "eps": epsilon, "weight_decay": weight_decay}
        super().__init__({"type": "adam", "lr": lr, **keys})


class RMSProp(Optimizer):
    """The RMSProp optimizer, which is a job's ``rmsprop`` updater with SINGA's argument names."""

    __slots__ = ()

    def __init__(
        self, lr: float = 0.1, *, rho: float = 0.9, epsilon: float = 1e-8, weight_decay: float = 0
    ) -> None:
        keys = {"rho": rho, "eps": epsilon, "weight_decay": weight_decay}
        super().__init__({"type": "rmsprop", "lr": lr, **keys})


class AdaGrad(Optimizer):
    """The AdaGrad optimizer, which is a job's ``adagrad`` updater with SINGA's argument names."""

    __slots__ = ()

    def __init__(self, lr: float = 0.1, *, epsilon: float = 1e-8, weight_decay: float = 0) -> None:
        super().__init__(
            {"type": "adagrad", "lr": lr, "eps": epsilon, "weight_decay": weight_decay}
        )
