"""A layer in its place in a net."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from singax.base.errors import InputError, suggest
from singax.base.options import Name, NonNegative, Options
from singax.base.position import Position
from singax.layers import Initializer, Layer, Metric, State
from singax.layers.layer import PHASES, Phase

Partition: TypeAlias = Literal["data", "model", "none"]
Channels: TypeAlias = Literal["first", "last"]


class ParamOptions(Options):
    """The settings of one parameter of a layer."""

    init: Initializer | None = None
    """How it starts, in place of the layer's default."""
    lr_mult: NonNegative = 1.0
    """Multiplies the learning rate."""
    decay_mult: NonNegative = 1.0
    """Multiplies the weight decay."""
    frozen: bool = False
    """It keeps its first value."""
    share: Name | None = None
    """Use another layer's parameter, such as ``encoder.weight``, with that one's settings."""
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
    """A named layer and its connections.

    Attributes:
        inputs: Names of layers or data fields; ``name:1`` is a layer's second output, and
            ``block/input`` the layer above that block in each phase. When empty,
            the input is the layer above (``x`` for the first), and a loss or metric also gets ``y``.
        phases: Where it exists. Nodes of one name in different phases share their parameters.
        params: Settings by the parameter's short name.
        share: A layer whose parameters and statistics it uses.
        frozen: Neither its parameters nor its statistics change.
        partition: How it is split over devices; unset, by batch, or like its input if it has no
            parameters.
        stage: Its place in a pipeline; unset, the latest stage among its inputs.
        remat: Neighbours with the same value are computed again in the backward pass.
        channels: With ``first``, its arrays have their channels on axis 1.
        whole_batch: The layer sees the batch as a single row, so its axis 1 is the batch.
        aliases: For each output, None or another name by which a user can ask for it.
        covers: For a node that a pass made, the declared layers whose work it does.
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

    def __post_init__(self) -> None:
        for key in ("inputs", "phases", "aliases"):
            value = getattr(self, key)
            object.__setattr__(self, key, (value,) if isinstance(value, str) else tuple(value))
        for phase in set(self.phases) - set(PHASES):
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
        """How a message refers to it."""
        kind = getattr(self.layer, "type_name", type(self.layer).__name__)
        return f'layer "{self.covers[0]}" ({kind})'

    @property
    def measures(self) -> bool:
        """Whether it is a loss or a metric."""
        return isinstance(self.layer, Metric)

    def options(self, short_name: str) -> ParamOptions:
        if short_name in self.params:
            return self.params[short_name]
        return ParamOptions(share=f"{self.share}.{short_name}") if self.share else _DEFAULTS

    def stored_name(self, short_name: str) -> str:
        """The name under which one of its parameters is kept."""
        return self.options(short_name).share or f"{self.name}.{short_name}"

    def state_name(self, short_name: str, state: State) -> str:
        """The same for its state. A carry belongs to this node's input, so it is never shared."""
        return f"{self.name}.{short_name}" if state.carry else self.stored_name(short_name)


_DEFAULTS = ParamOptions()


class Unreadable(Layer):
    """Stands in for a layer with a reported mistake, so that the rest can still be checked."""

    arity = (0, 0)


def producer(edge: str) -> str:
    """The layer or data field that an edge comes from."""
    name, colon, index = edge.rpartition(":")
    return name if colon and index.isdecimal() else edge


def edge(name: str, index: int) -> str:
    """The name of a layer's output."""
    return f"{name}:{index}" if index else name


def blocks_around(name: str) -> list[str]:
    """The uses of blocks that a layer is in: ``a`` and ``a/0``, for ``a/0/conv``."""
    return [name[:end] for end, letter in enumerate(name) if letter == "/"]
