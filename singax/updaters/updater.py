"""The `Updater` base class, and the optax chain that every optimizer shares."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import optax
from jax import Array
from pydantic import AllowInfNan, Field, FiniteFloat, PlainValidator, TypeAdapter

from singax.base.options import NonNegative, Positive
from singax.base.registry import Component, Registry
from singax.graph.variables import Parameter
from singax.updaters.parts import add_decay, clamp, scale_each
from singax.updaters.schedules import Constant, Schedule

Transformation: TypeAlias = optax.GradientTransformation


def _clip_range(value: Any) -> float | tuple[float, float] | None:
    if not isinstance(value, list | tuple):
        return TypeAdapter(Annotated[Positive, AllowInfNan(False)] | None).validate_python(value)
    ends = TypeAdapter(list[FiniteFloat]).validate_python(value)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("it should be a number, or [low, high] with low below high")
    return ends[0], ends[1]


_RANGE = PlainValidator(_clip_range, json_schema_input_type=Positive | tuple[float, float] | None)


class Updater(Component):
    """Base class for optimizers, with gradient clipping, weight decay and a learning rate schedule.

    Gradients are clipped, turned into updates by the subclass's `rule`, and scaled by each
    parameter's ``lr_mult``.
    """

    lr: NonNegative = 0.01
    """The base learning rate, which the schedule scales."""
    schedule: Schedule = Constant()
    """The learning rate schedule. By default the rate is constant."""
    weight_decay: NonNegative = 0.0
    """L2 weight decay: ``weight_decay * decay_mult * w`` is added to each parameter's gradient
    (under ``adamw``, to its update).
    """
    l1_decay: NonNegative = 0.0
    """L1 weight decay: ``l1_decay * decay_mult * sign(w)`` is added to each parameter's gradient
    (under ``adamw``, to its update).
    """
    clip_norm: Positive | None = None
    """Gradient clipping by global norm: scale all gradients down when their joint L2 norm exceeds
    this. It applies before weight decay.
    """
    clip_value: Annotated[float | tuple[float, float] | None, _RANGE] = None
    """Gradient clipping by value: limit each element to plus or minus this, or to ``[low, high]``.
    It applies before ``clip_norm``.
    """
    average: Annotated[float, Field(gt=0, le=1)] | None = None
    """The decay of an exponential moving average (EMA) of the weights, which evaluation, prediction
    and export then use. 1 gives the plain mean over all steps.
    """

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        """Build the optax transformation from clipped gradients to parameter updates.

        Args:
            rate: The learning rate of this step.
            decay: The transformation that adds weight decay, to place where this optimizer wants
                it.
        """
        raise NotImplementedError

    def clamp(self) -> Transformation:
        """The optax transformation that applies ``clip_value`` to the gradients."""
        clip = self.clip_value
        limits = (-clip, clip) if isinstance(clip, float) else clip
        return clamp(*limits) if limits else optax.identity()

    def chain(self, rate: Array | float, parameters: Mapping[str, Parameter]) -> Transformation:
        """Build the complete optax optimizer for one step, at the learning rate ``rate``.

        The optimizer state has the same structure at every rate. The parts are named because their
        names become keys in a checkpoint.
        """
        decay_mults = {name: p.decay_mult for name, p in parameters.items()}
        clip_norm = self.clip_norm
        return optax.named_chain(
            ("clip_value", self.clamp()),
            ("clip_norm", optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()),
            ("rule", self.rule(rate, add_decay(self.weight_decay, self.l1_decay, decay_mults))),
            ("lr_mult", scale_each({name: p.lr_mult for name, p in parameters.items()})),
        )


UPDATERS = Registry("updater", Updater)
register_updater = UPDATERS.register
