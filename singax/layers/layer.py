"""The contract that every layer keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.registry import Component, Registry
from singax.kernels import Kernels
from singax.layers import masks
from singax.layers.initializers import Initializer

Phase: TypeAlias = Literal["train", "validation", "test"]
PHASES: tuple[Phase, ...] = ("train", "validation", "test")

Spec: TypeAlias = jax.ShapeDtypeStruct
Arrays: TypeAlias = Mapping[str, Array]
Inputs: TypeAlias = tuple[Array, ...]
Result: TypeAlias = tuple[tuple[Any, ...], Arrays]
"""A layer's outputs and its new state."""


@dataclass(frozen=True)
class Param:
    """A learned float32 array, and how it starts unless the job says otherwise."""

    shape: tuple[int, ...]
    init: Initializer


@dataclass(frozen=True)
class State:
    """A float32 array that the layer updates itself, filled with ``fill`` at first.

    Statistics belong to the model. A ``carry`` has one row per batch row and starts afresh at each
    call, unless an algorithm such as truncated BPTT hands it on. Statistics that do not start at
    one value have an ``init`` instead.
    """

    shape: tuple[int, ...]
    fill: float = 0.0
    carry: bool = False
    init: Initializer | None = None


class JointInitializer(Initializer):
    """One for arrays whose first values depend on each other: all of a layer's get the same key."""


@dataclass(frozen=True)
class Indices:
    """Says that an input holds whole numbers in ``range(count)``, or the value ``ignore``."""

    count: int
    ignore: int | None = None


@dataclass(frozen=True)
class Context:
    """What a layer may know of the call that it is part of.

    Attributes:
        phase: Which variant of the net is running.
        key: Gives a random key of this layer and step alone; see `random`.
        rows: ``[batch]``, each row's place in the global batch.
        weights: ``[batch]``, 0 for the rows that only pad an evaluation batch, else 1.
        masks: For each input, None or ``[batch, time]`` booleans that are false in the padding.
        kernels: The implementations of the hot operations.
        frozen: Whether the layer must leave its statistics as they are.
    """

    phase: Phase = "test"
    key: Callable[[], Array] | None = None
    rows: Array | None = None
    weights: Array | None = None
    masks: tuple[Array | None, ...] = (None,)
    kernels: Kernels = field(default_factory=lambda: Kernels("reference"))
    frozen: bool = False

    @property
    def training(self) -> bool:
        return self.phase == "train"

    def valid(self, x: Array) -> Array | None:
        """The first input's mask with as many axes as ``x``, to broadcast against it."""
        mask = self.masks[0]
        return None if mask is None else masks.against(mask, x)

    def filled(self, x: Array, value: float = 0) -> Array:
        """``x`` with ``value`` wherever the first input is masked."""
        return masks.fill(x, self.masks[0], value)

    def random(self, draw: Callable[[Array], Array], batch_size: int) -> Array:
        """Stack ``draw(key)`` over the batch, with a key for each row.

        A row's key depends on its place in the global batch, so the numbers stay the same when the
        batch is split over devices or accumulated in parts.
        """
        if self.key is None:
            raise InputError(
                "it draws random numbers, and no key was given",
                hint="pass key=jax.random.key(0), or another phase than train",
            )
        key = self.key()
        rows = self.rows
        # A layer above that works on the whole batch may have changed the number of rows.
        if rows is None or rows.shape[0] != batch_size:
            rows = jnp.arange(batch_size)
        return jax.vmap(lambda row: draw(jax.random.fold_in(key, row)))(rows)


class Layer(Component):
    """Typed options, parameter specs and one pure function.

    The fields are the layer's keys in a job file. Shape inference, FLOP counts, the JSON Schema and
    the reference page all follow from the class, so a new layer touches one file.
    """

    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The fewest and the most inputs; None is no limit."""
    moves_only: ClassVar[bool] = False
    """It only selects and rearranges values, so whole numbers need not be cast to go through it."""

    def check(self, *inputs: Spec) -> None:
        """Raise an `InputError` if the inputs do not suit. The caller adds their names and shapes."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return {}

    def state(self, *inputs: Spec) -> dict[str, State]:
        return {}

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        """Which inputs are labels or tokens, so that the data is checked before training."""
        return {}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        raise NotImplementedError

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        """The sequence mask of an output. By default a position is real where it is in all inputs.

        A layer that moves, mixes or resizes the time axis overrides this.
        """
        # A sequence that became [batch, features] has no time axis, even if the sizes agree.
        return masks.intersection(
            mask
            for x, mask in zip(inputs, context.masks, strict=False)
            if x.shape[:2] == output.shape[:2] and output.ndim >= min(x.ndim, 3)
        )


class Fusable(Layer):
    """A layer whose kernel can also add a residual and apply a relu, in the same pass."""

    def forward(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        context: Context,
        *,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Arrays]:
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        y, state = self.forward(params, state, inputs[0], context)
        return (y,), state


LAYERS = Registry("layer", Layer)
register_layer = LAYERS.register
