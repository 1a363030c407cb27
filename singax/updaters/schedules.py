"""Learning rate schedules. ``t`` counts the updates made so far, so the first update has t = 0."""

import logging
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, Natural, NonNegative, Positive
from singax.base.registry import Component, Registry

log = logging.getLogger("singax")


class Schedule(Component):
    warmup: Natural = 0
    """The rate of the first updates is multiplied by ``(t + 1) / warmup``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        """The rate before warm-up, in a run of ``total`` updates."""
        raise NotImplementedError

    def check(self, total: int) -> None:
        """Raise an `InputError` if the schedule makes no sense in a run of ``total`` updates."""
        if self.warmup > total:  # usual in a quick trial of a long job, so it is no error
            log.warning("the run of %d steps ends within its warm-up of %d", total, self.warmup)

    def __call__(self, lr: float, step: Array | int, total: int) -> Array:
        t = jnp.asarray(step)
        return self.decayed(lr, t, total) * jnp.minimum(1, (t + 1) / max(self.warmup, 1))


SCHEDULES = Registry("schedule", Schedule)
register_schedule = SCHEDULES.register


@register_schedule("constant")
class Constant(Schedule):
    """``lr``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return jnp.float32(lr)


@register_schedule("fixed")
class Fixed(Constant):
    """``constant``, by its name in Caffe and SINGA."""


@register_schedule("step")
class Step(Schedule):
    """``lr * gamma ** (t // every)``."""

    every: Count
    gamma: Positive = 0.1

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t // self.every).astype(jnp.float32)


@register_schedule("multistep")
class Multistep(Schedule):
    """``lr``, multiplied by ``gamma`` for each of ``steps`` that ``t`` has reached."""

    steps: Annotated[tuple[Natural, ...], Field(min_length=1)]
    gamma: Positive = 0.1

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t >= jnp.array(self.steps)).sum(dtype=jnp.float32)


@register_schedule("piecewise")
class Piecewise(Schedule):
    """``lr``, times the factor of the last of ``steps`` that ``t`` has reached."""

    steps: Annotated[tuple[Natural, ...], Field(min_length=1)]
    factors: tuple[NonNegative, ...]

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.factors) != len(self.steps):
            raise ValueError(f"there are {len(self.steps)} steps and {len(self.factors)} factors")
        if list(self.steps) != sorted(set(self.steps)):
            raise ValueError("the steps should rise")
        return self

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * jnp.array([1.0, *self.factors])[(t >= jnp.array(self.steps)).sum()]


@register_schedule("exponential")
class Exponential(Schedule):
    """``lr * gamma ** (t / every)``."""

    gamma: Positive
    every: Count = 1

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t / self.every)


@register_schedule("inverse")
class Inverse(Schedule):
    """``lr * (1 + gamma * t) ** -power``."""

    gamma: NonNegative
    power: NonNegative = 1.0

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * (1 + self.gamma * t) ** -self.power


@register_schedule("inverse_t")
class InverseT(Schedule):
    """``lr / (1 + t / half_life)``."""

    half_life: Positive

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr / (1 + t / self.half_life)


@register_schedule("sigmoid")
class Sigmoid(Schedule):
    """``lr / (1 + exp(-gamma * (t - midpoint)))``, as in Caffe: a negative ``gamma`` decays."""

    gamma: float
    midpoint: Natural

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * jax.nn.sigmoid(self.gamma * (t - self.midpoint))


class _Spanning(Schedule):
    """Goes from ``lr`` to ``final_lr`` as ``p`` goes from 0, after the warm-up, to 1."""

    steps: Count | None = None
    """When ``final_lr`` is reached. By default at the end of the run, wherever a resume moves that."""
    final_lr: NonNegative = 0.0

    def remaining(self, p: Array) -> Array:
        raise NotImplementedError

    def check(self, total: int) -> None:
        if self.steps is not None and self.warmup >= self.steps:
            raise InputError(f"the warm-up of {self.warmup} steps leaves none of {self.steps}")
        super().check(total)

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        span = max((self.steps or total) - self.warmup, 1)
        p = jnp.clip((t - self.warmup) / span, 0, 1)
        return self.final_lr + (lr - self.final_lr) * self.remaining(p)


@register_schedule("linear")
class Linear(_Spanning):
    """A straight line from ``lr``, after the warm-up, to ``final_lr``."""

    def remaining(self, p: Array) -> Array:
        return 1 - p


@register_schedule("polynomial")
class Polynomial(_Spanning):
    """From ``lr`` to ``final_lr`` along ``(1 - p) ** power``, where p is the share of the way."""

    power: Positive = 2.0

    def remaining(self, p: Array) -> Array:
        return (1 - p) ** self.power


@register_schedule("cosine")
class Cosine(_Spanning):
    """Half a cosine wave from ``lr``, after the warm-up, to ``final_lr``."""

    def remaining(self, p: Array) -> Array:
        return (1 + jnp.cos(jnp.pi * p)) / 2


@register_schedule("one_cycle")
class OneCycle(_Spanning):
    """Half a cosine wave up from ``lr / 25`` to ``lr``, and another down to ``final_lr``."""

    peak: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The share of the way at which the rate is ``lr``."""

    start: ClassVar[float] = 1 / 25

    def remaining(self, p: Array) -> Array:
        up = 1 - (1 - self.start) * (1 + jnp.cos(jnp.pi * p / self.peak)) / 2
        down = (1 + jnp.cos(jnp.pi * (p - self.peak) / (1 - self.peak))) / 2
        return jnp.where(p < self.peak, up, down)


@register_schedule("plateau")
class Plateau(Constant):
    """``lr``, multiplied by ``gamma`` whenever ``patience`` validations in a row bring no new best."""

    patience: Count = 3
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.1
    final_lr: NonNegative = 0.0
    """The rate goes no lower."""
