"""Learning rate schedules.

``lr`` is the updater's base learning rate. ``t`` counts the updates made so far, so it is 0 at the
first.
"""

import logging
import re
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, PlainValidator, TypeAdapter, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, Natural, NonNegative, Positive
from singax.base.registry import Component, Registry

log = logging.getLogger("singax")


def _steps_or_share(value: Any) -> int | str:
    if share := re.fullmatch(r"(\d{1,3}(?:\.\d{1,9})?) ?%", str(value)):
        if float(share[1]) >= 100:
            raise ValueError("it should be less than 100%")
        return f"{share[1]}%" if float(share[1]) else 0
    if "%" in str(value) or re.fullmatch(r"0?\.\d*[1-9]\d*", str(value)):
        raise ValueError("it should be a number of steps, or a share of the run such as 5%")
    return TypeAdapter(Natural).validate_python(value)


_Share = Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?%$")]
_WARMUP = PlainValidator(_steps_or_share, json_schema_input_type=Natural | _Share)


class Schedule(Component):
    """Base class for learning rate schedules, with linear warm-up. A subclass defines `decayed`."""

    warmup: Annotated[int | str, _WARMUP] = 0
    """The number of linear warm-up steps, or their share of the run, as in ``5%``. During them the
    learning rate at step ``t`` is multiplied by ``(t + 1) / warmup``.
    """

    def _warmup_steps(self, total: int) -> int:
        if isinstance(self.warmup, int):
            return self.warmup
        return round(total * float(self.warmup.removesuffix("%")) / 100)

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        """The learning rate at step ``t`` of ``total``, from the base ``lr`` and before warm-up."""
        raise NotImplementedError

    def check(self, total: int) -> None:
        """Raise an `InputError` if the schedule makes no sense in a run of ``total`` updates."""
        warmup = self._warmup_steps(total)
        if warmup > total:  # usual in a quick trial of a long job, so it is no error
            log.warning("the run of %d steps ends within its warm-up of %d", total, warmup)

    def __call__(self, lr: float, step: Array | int, total: int) -> Array:
        """The learning rate at ``step``, counted from 0, with the warm-up applied."""
        t, warmup = jnp.asarray(step), self._warmup_steps(total)
        in_steps = self.model_copy(update={"warmup": warmup})  # as a subclass expects to find it
        return in_steps.decayed(lr, t, total) * jnp.minimum(1, (t + 1) / max(warmup, 1))


SCHEDULES = Registry("schedule", Schedule)
register_schedule = SCHEDULES.register


@register_schedule("constant")
class Constant(Schedule):
    """Keeps the learning rate constant at ``lr``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return jnp.float32(lr)


@register_schedule("fixed")
class Fixed(Constant):
    """A constant learning rate, under the name that Caffe and SINGA use."""


@register_schedule("step")
class Step(Schedule):
    """Step decay: the learning rate at step ``t`` is ``lr * gamma ** (t // every)``."""

    every: Count
    """The number of steps between two decays of the learning rate."""
    gamma: Positive = 0.1
    """The factor by which each decay multiplies the learning rate."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t // self.every).astype(jnp.float32)


@register_schedule("multistep")
class Multistep(Schedule):
    """Multi-step decay: multiplies the learning rate by ``gamma`` at each of the listed ``steps``."""

    steps: Annotated[tuple[Natural, ...], Field(min_length=1)]
    """The steps at which the learning rate decays (PyTorch's ``milestones``)."""
    gamma: Positive = 0.1
    """The factor by which each decay multiplies the learning rate."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t >= jnp.array(self.steps)).sum(dtype=jnp.float32)


@register_schedule("piecewise")
class Piecewise(Schedule):
    """A piecewise constant learning rate: ``lr * factors[i]`` from step ``steps[i]`` on."""

    steps: Annotated[tuple[Natural, ...], Field(min_length=1)]
    """The steps at which the learning rate changes, in ascending order."""
    factors: tuple[NonNegative, ...]
    """For each of ``steps``, the learning rate from then on as a multiple of ``lr``."""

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
    """Exponential decay: the learning rate at step ``t`` is ``lr * gamma ** (t / every)``."""

    gamma: Positive
    """The factor by which the learning rate changes over ``every`` steps."""
    every: Count = 1
    """The number of steps over which the learning rate changes by ``gamma``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * self.gamma ** (t / self.every)


@register_schedule("inverse")
class Inverse(Schedule):
    """Inverse power decay: the learning rate at step ``t`` is ``lr * (1 + gamma * t) ** -power``."""

    gamma: NonNegative
    """The factor on the step number; a larger one decays the learning rate faster."""
    power: NonNegative = 1.0
    """The exponent of the learning rate's decay."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * (1 + self.gamma * t) ** -self.power


@register_schedule("inverse_t")
class InverseT(Schedule):
    """Inverse time decay: the learning rate at step ``t`` is ``lr / (1 + t / half_life)``."""

    half_life: Positive
    """The step at which the learning rate has fallen to half of ``lr``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr / (1 + t / self.half_life)


@register_schedule("sigmoid")
class Sigmoid(Schedule):
    """Caffe's sigmoid schedule: the learning rate is ``lr / (1 + exp(-gamma * (t - midpoint)))``."""

    gamma: float
    """The steepness of the sigmoid. A negative value makes the learning rate decay."""
    midpoint: Natural
    """The step at which the learning rate is half of ``lr``."""

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        return lr * jax.nn.sigmoid(self.gamma * (t - self.midpoint))


class _Spanning(Schedule):
    """Base class for schedules that take the learning rate from ``lr`` to ``final_lr``.

    The progress ``p`` runs from 0, at the end of the warm-up, to 1 at ``steps``.
    """

    steps: Count | None = None
    """The step at which the learning rate reaches ``final_lr``. By default the end of the run, even
    if a resume moves that.
    """
    final_lr: NonNegative = 0.0
    """The learning rate at the end of the schedule."""

    def remaining(self, p: Array) -> Array:
        """The fraction of ``lr - final_lr`` that is left at progress ``p``, from 0 to 1."""
        raise NotImplementedError

    def check(self, total: int) -> None:
        if self.steps is not None and (warmup := self._warmup_steps(total)) >= self.steps:
            raise InputError(f"the warm-up of {warmup} steps leaves none of {self.steps}")
        super().check(total)

    def decayed(self, lr: float, t: Array, total: int) -> Array:
        warmup = self._warmup_steps(total)
        p = jnp.clip((t - warmup) / max((self.steps or total) - warmup, 1), 0, 1)
        return self.final_lr + (lr - self.final_lr) * self.remaining(p)


@register_schedule("linear")
class Linear(_Spanning):
    """Linear decay of the learning rate from ``lr``, after the warm-up, to ``final_lr``."""

    def remaining(self, p: Array) -> Array:
        return 1 - p


@register_schedule("polynomial")
class Polynomial(_Spanning):
    """Polynomial decay of the learning rate: ``final_lr + (lr - final_lr) * (1 - p) ** power``.

    ``p`` runs from 0, at the end of the warm-up, to 1 at ``steps``.
    """

    power: Positive = 2.0
    """The exponent of the polynomial decay; 1 is linear."""

    def remaining(self, p: Array) -> Array:
        return (1 - p) ** self.power


@register_schedule("cosine")
class Cosine(_Spanning):
    """Cosine decay of the learning rate: ``final_lr + (lr - final_lr) * (1 + cos(pi * p)) / 2``.

    ``p`` runs from 0, at the end of the warm-up, to 1 at ``steps``.
    """

    def remaining(self, p: Array) -> Array:
        return (1 + jnp.cos(jnp.pi * p)) / 2


@register_schedule("one_cycle")
class OneCycle(_Spanning):
    """The one-cycle schedule: the learning rate rises to ``lr``, then falls to ``final_lr``.

    Each part is half a cosine wave. The rise starts at ``final_lr + (lr - final_lr) / 25``.
    """

    peak: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The fraction of the schedule after which the learning rate peaks at ``lr``."""

    start: ClassVar[float] = 1 / 25

    def remaining(self, p: Array) -> Array:
        up = 1 - (1 - self.start) * (1 + jnp.cos(jnp.pi * p / self.peak)) / 2
        down = (1 + jnp.cos(jnp.pi * (p - self.peak) / (1 - self.peak))) / 2
        return jnp.where(p < self.peak, up, down)


@register_schedule("plateau")
class Plateau(Constant):
    """Reduce on plateau: lowers the learning rate when the validation result stops improving.

    The rate is multiplied by ``gamma`` whenever ``patience`` validations in a row bring no new
    best. The training loop applies that factor, since it depends on results and not on the step.
    """

    patience: Count = 3
    """The number of validations without a new best before the learning rate is lowered."""
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The factor by which each reduction multiplies the learning rate."""
    final_lr: NonNegative = 0.0
    """The minimum learning rate."""
