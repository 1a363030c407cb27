"""The `Layer` base class, the specs of its parameters and state, and the context of a call."""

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
"""An array's shape and dtype, without its values."""
Arrays: TypeAlias = Mapping[str, Array]
"""Arrays by name: parameters, state, or the fields of a batch."""
Inputs: TypeAlias = tuple[Array, ...]
Result: TypeAlias = tuple[tuple[Any, ...], Arrays]
"""What calling a layer returns: a tuple of outputs, and the layer's new state."""


@dataclass(frozen=True)
class Param:
    """Declares a trainable float32 parameter: its shape and its default initializer."""

    shape: tuple[int, ...]
    init: Initializer


@dataclass(frozen=True)
class State:
    """Declares a non-trainable float32 array that a layer updates, such as a running mean.

    Attributes:
        shape: The array's shape.
        fill: The initial value of every element.
        carry: False for statistics, which are saved with the model. True for recurrent state, which
            has a batch axis and is reset at each call, unless an algorithm such as truncated BPTT
            passes it on.
        init: An initializer to use instead of ``fill``, for statistics that do not start constant.
    """

    shape: tuple[int, ...]
    fill: float = 0.0
    carry: bool = False
    init: Initializer | None = None


class JointInitializer(Initializer):
    """Base class for initializers whose arrays depend on each other.

    All arrays of one layer that use such an initializer are drawn from the same random key.
    """


@dataclass(frozen=True)
class Indices:
    """Declares that a layer's input holds integers in ``range(count)``, or the value ``ignore``."""

    count: int
    ignore: int | None = None


@dataclass(frozen=True)
class Context:
    """The phase, random key, padding masks and kernels that a layer is called with.

    Attributes:
        phase: ``train``, ``validation`` or ``test``.
        key: Returns a random key that is unique to this layer and step. Prefer `random`.
        rows: ``[batch]``, each example's index in the global batch.
        weights: ``[batch]``, 0 for the examples that only pad an evaluation batch, and otherwise 1.
        masks: For each input, None or ``[batch, time]`` booleans that are false in the padding.
        kernels: The implementations of convolution, pooling and the other expensive operations.
        frozen: Whether the layer must leave its running statistics unchanged.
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
        """Whether the layer is running in the training phase."""
        return self.phase == "train"

    def valid(self, x: Array) -> Array | None:
        """The first input's padding mask, shaped to broadcast against ``x``; None without one."""
        mask = self.masks[0]
        return None if mask is None else masks.against(mask, x)

    def filled(self, x: Array, value: float = 0) -> Array:
        """Replace the values of ``x`` with ``value`` wherever the first input is padding."""
        return masks.fill(x, self.masks[0], value)

    def random(self, draw: Callable[[Array], Array], batch_size: int) -> Array:
        """Draw random numbers for each example: ``draw(key)``, stacked along the batch axis.

        An example's key depends on its index in the global batch, so the numbers do not change with
        data parallelism or gradient accumulation.
        """
        if self.key is None:
            raise InputError(
                "it draws random numbers, and no key was given",
                hint="pass key=jax.random.key(0), or another phase than train",
            )
        key = self.key()
        rows = self.rows
        # An earlier `whole_batch` layer may have changed the batch size.
        if rows is None or rows.shape[0] != batch_size:
            rows = jnp.arange(batch_size)
        return jax.vmap(lambda row: draw(jax.random.fold_in(key, row)))(rows)


class Layer(Component):
    """Base class for layers: typed options, declared parameters and one pure function.

    The fields are the layer's keys in a job file. A subclass defines ``__call__``, and `parameters`
    if it has weights. Output shapes, FLOP counts, the JSON Schema and the reference page are
    derived from the class.
    """

    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The minimum and maximum number of inputs. A maximum of None means no limit."""
    moves_only: ClassVar[bool] = False
    """True if the layer only selects or rearranges values, so that integer inputs pass through it
    without being cast to floating point.
    """

    def check(self, *inputs: Spec) -> None:
        """Raise an `InputError` if the layer cannot take inputs of these shapes.

        The caller adds the inputs' names and shapes to the message.
        """

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        """Declare the layer's trainable parameters by name, for inputs of these shapes."""
        return {}

    def state(self, *inputs: Spec) -> dict[str, State]:
        """Declare the layer's running statistics or recurrent state by name."""
        return {}

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        """Declare which inputs, by position, hold class labels or token ids.

        Those inputs stay integers, and the data's range is checked before training.
        """
        return {}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        """Compute the layer's outputs, as a pure function that JAX can trace.

        Args:
            params: The arrays that `parameters` declares.
            state: The arrays that `state` declares.
            inputs: One array for each input, with the batch as axis 0.
            context: The phase, random key, padding masks and kernels.

        Returns:
            A tuple of the outputs, and the new state.
        """
        raise NotImplementedError

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        """The ``[batch, time]`` padding mask of one of the layer's outputs, or None.

        By default a position is valid where it is valid in all inputs. A layer that moves, mixes or
        resizes the time axis overrides this.
        """
        # A sequence that became [batch, features] has no time axis, even if the sizes agree.
        return masks.intersection(
            mask
            for x, mask in zip(inputs, context.masks, strict=False)
            if x.shape[:2] == output.shape[:2] and output.ndim >= min(x.ndim, 3)
        )


class KernelLayer(Layer):
    """Base class for layers that are one call of a kernel, which a compiler pass may add to."""

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        """The method of ``context.kernels`` with this layer's arguments filled in."""
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self.bind(params, state, inputs[0], context)(),), state


LAYERS = Registry("layer", Layer)
register_layer = LAYERS.register
