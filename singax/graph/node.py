"""Graph nodes: a layer with its name, its inputs and its training settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from singax.base.errors import InputError, suggest
from singax.base.options import Name, NonNegative, Options
from singax.base.position import Position
from singax.layers import Initializer, Layer, Metric, State
from singax.layers.layer import PHASES, Phase
from singax.layers.lora import Lora

Partition: TypeAlias = Literal["data", "model", "none"]
Channels: TypeAlias = Literal["first", "last"]


class ParamOptions(Options):
    """A job's settings for one parameter of a layer, under that layer's ``params``."""

    init: Initializer | None = None
    """The initializer to use instead of the layer's default."""
    lr_mult: NonNegative = 1.0
    """A multiplier on the learning rate, for this parameter alone."""
    decay_mult: NonNegative = 1.0
    """A multiplier on the weight decay, for this parameter alone."""
    frozen: bool = False
    """Do not train this parameter: it keeps its initial value."""
    share: Name | None = None
    """Weight tying: use another layer's parameter, such as ``encoder.weight``, and its settings."""
    transpose: bool = False
    """Use the shared parameter with its last two axes swapped."""

    @model_validator(mode="after")
    def _one_owner(self) -> Self:
        own = self.model_dump(exclude_defaults=True, exclude={"share", "transpose"})
        if self.share and own:
            raise ValueError(f"a shared parameter takes {', '.join(own)} from {self.share}")
        if self.transpose and not self.share:
            raise ValueError("transpose goes with share")
        return self


@dataclass(frozen=True)
class Node:
    """One vertex of a net's graph: a named layer, its inputs and its settings.

    Attributes:
        inputs: Names of layers or data fields. ``name:1`` is a layer's second output, and
            ``block/input`` the layer before that block in each phase. When empty, the input is the
            previous layer (``x`` for the first), and a loss or metric also gets ``y``.
        phases: The phases that include the node. Nodes with the same name in different phases share
            their parameters.
        params: Settings for its parameters, by short name such as ``weight``.
        share: Another layer whose parameters and running statistics it uses.
        frozen: Whether its parameters and running statistics stay fixed in training. Its
            adapters train all the same.
        partition: ``data`` for data parallelism, ``model`` for tensor parallelism, or ``none``. If
            unset, it is ``data`` for a layer with parameters, and otherwise that of the input.
        stage: Its pipeline stage. If unset, the latest stage among its inputs.
        remat: Its gradient checkpointing group. Adjacent nodes with the same value are recomputed
            together in the backward pass.
        covers: For a node that a compiler pass made, the declared layers that it replaces.
        channels: With ``first``, its arrays have their channels on axis 1 (NCHW).
        whole_batch: Whether the layer gets the batch as one example of shape ``[1, batch, ...]``,
            so that it can mix examples.
        aliases: For each output, None or another name by which a user can request it.
        lora: The settings of its low-rank adapters, if it is a dense or attention layer with some.
    """

    name: str
    layer: Layer
    inputs: tuple[str, ...] = ()
    phases: tuple[Phase, ...] = PHASES
    params: Mapping[str, ParamOptions] = field(default_factory=dict)
    share: str | None = None
    frozen: bool = False
    partition: Partition | None = None
    stage: int | None = None
    remat: str | None = None
    position: Position | None = field(default=None, compare=False)
    covers: tuple[str, ...] = field(default=(), compare=False)
    channels: Channels = "last"
    whole_batch: bool = False
    aliases: tuple[str | None, ...] = ()
    lora: Lora | None = None

    def __post_init__(self) -> None:
        for key in ("inputs", "phases", "aliases"):
            value = getattr(self, key)
            object.__setattr__(self, key, (value,) if isinstance(value, str) else tuple(value))
        for phase in self.phases:
            if phase not in PHASES:
                raise InputError(f'there is no phase "{phase}"', hint=suggest(phase, PHASES))
        if self.whole_batch and (self.channels == "first" or self.measures):
            raise InputError(
                "whole_batch goes neither with channels: first nor on a loss or metric"
            )
        params = {name: ParamOptions.model_validate(given) for name, given in self.params.items()}
        object.__setattr__(self, "params", params)
        object.__setattr__(self, "covers", self.covers or (self.name,))

    @property
    def subject(self) -> str:
        """The node's name in error messages, as in ``layer "fc1" (dense)``."""
        kind = getattr(self.layer, "type_name", type(self.layer).__name__)
        return f'layer "{self.covers[0]}" ({kind})'

    @property
    def measures(self) -> bool:
        """Whether the node's layer is a loss or a metric."""
        return isinstance(self.layer, Metric)

    def options(self, short_name: str) -> ParamOptions:
        """The settings of the parameter with this short name, such as ``weight``."""
        if short_name in self.params:
            return self.params[short_name]
        return ParamOptions(share=f"{self.share}.{short_name}") if self.share else _DEFAULTS

    def stored_name(self, short_name: str) -> str:
        """A parameter's key in ``params``: ``<node>.<short_name>``, or that of the one it is tied to."""
        return self.options(short_name).share or f"{self.name}.{short_name}"

    def state_name(self, short_name: str, state: State) -> str:
        """A state array's key in ``state``. Statistics can be shared, and recurrent state cannot."""
        return f"{self.name}.{short_name}" if state.carry else self.stored_name(short_name)


_DEFAULTS = ParamOptions()


class Unreadable(Layer):
    """Placeholder for a layer whose error has been reported, so that checking can continue."""

    arity = (0, 0)


def producer(edge: str) -> str:
    """The name of the layer or data field that an edge comes from: ``a`` for ``a:1``."""
    name, colon, index = edge.rpartition(":")
    return name if colon and index.isdecimal() else edge


def edge(name: str, index: int) -> str:
    """The name of a layer's output by index: ``name`` for the first, then ``name:1`` and so on."""
    return f"{name}:{index}" if index else name


def blocks_around(name: str) -> list[str]:
    """The names of the blocks that enclose a layer: ``a`` and ``a/0`` for ``a/0/conv``."""
    return [name[:end] for end, letter in enumerate(name) if letter == "/"]
