"""The contract of an updater, and the chain that all of them share."""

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
    """Clips the gradients, applies a rule to them and scales each update by its ``lr_mult``."""

    lr: NonNegative = 0.01
    """The learning rate that the schedule starts from."""
    schedule: Schedule = Constant()
    weight_decay: NonNegative = 0.0
    """L2 decay: this times ``decay_mult`` times the parameter is added to its gradient."""
    l1_decay: NonNegative = 0.0
    """The same with the parameter's sign."""
    clip_norm: Positive | None = None
    """Scale the gradients down when their joint L2 norm is above this, before decay is added."""
    clip_value: Annotated[float | tuple[float, float] | None, _RANGE] = None
    """Clamp each gradient element to plus or minus this, or to ``[low, high]``, before
    ``clip_norm``."""
    average: Annotated[float, Field(gt=0, le=1)] | None = None
    """Evaluate, predict and export with a moving average of the parameters that keeps this share
    of itself at each step. 1 is the plain mean of all steps."""

    def rule(self, rate: Array | float, decay: Transformation) -> Transformation:
        """The step from gradients to updates at the current rate, with ``decay`` in its place."""
        raise NotImplementedError

    def clamp(self) -> Transformation:
        """What ``clip_value`` does to the gradients."""
        clip = self.clip_value
        limits = (-clip, clip) if isinstance(clip, float) else clip
        return clamp(*limits) if limits else optax.identity()

    def chain(self, rate: Array | float, parameters: Mapping[str, Parameter]) -> Transformation:
        """The whole update. Its state has the same form at every rate.

        The parts are named because their names become the keys of a checkpoint.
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
