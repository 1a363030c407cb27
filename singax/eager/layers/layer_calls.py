"""A registered layer as an operation. It runs as it does in a net, on the same kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.compiler import lower
from singax.eager.devices import as_key
from singax.eager.dtypes import FLOATS, float32
from singax.eager.ops.operations import Operation, check_one_type
from singax.eager.values import Value
from singax.graph import Node
from singax.kernels import Kernels
from singax.layers import Context, Conv, ConvTranspose, Layer, Loss, Metric
from singax.layers.layer import Spec
from singax.layers.measure import Sums
from singax.layers.shapes import show

A = TypeVar("A", np.ndarray, Array)


def knows_channels(layer: Layer) -> bool:
    """False for the layers that work on a tensor just as the user sees it: those that were told an
    axis, and those that only rearrange.
    """
    if "axis" in type(layer).model_fields:
        return "axis" not in layer.model_fields_set
    return not layer.moves_only and layer.type_name not in ("matmul", "parameter")


def _is_filter(layer: Layer, name: str, axes: int) -> bool:
    return isinstance(layer, Conv | ConvTranspose) and name == "weight" and axes > 3


def as_stored(layer: Layer, name: str, array: A) -> A:
    """A parameter in the layer's own layout. To the user, filters are ``[out, in, *kernel]``."""
    filters = _is_filter(layer, name, array.ndim)
    return array.transpose(*range(2, array.ndim), 1, 0) if filters else array


def user_order(layer: Layer, name: str, axes: int) -> tuple[int, ...]:
    """The order of axes that undoes `as_stored`."""
    filters = _is_filter(layer, name, axes)
    return (axes - 1, axes - 2, *range(axes - 2)) if filters else tuple(range(axes))


@dataclass(frozen=True)
class LayerCall(Operation):
    """The operands are the inputs, the parameters, the statistics and the bits of a random key.

    The results are the outputs and then the new statistics.
    """

    layer: Layer = field(compare=False)
    identity: tuple[type, str]
    channels: bool
    training: bool = False
    params: tuple[str, ...] = ()
    state: tuple[str, ...] = ()

    def shown(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[: -1 - len(self.params) - len(self.state)]

    def takes_images(self, inputs: Sequence[Value]) -> bool:
        return self.channels and len(inputs[0].shape) > 3

    def seen(self, inputs: Sequence[Value]) -> list[Array]:
        """The inputs as the layer takes them."""
        images, axes = self.takes_images(inputs), len(inputs[0].shape)
        return [x.laid(images and len(x.shape) == axes) for x in inputs]

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        inputs, layer = self.shown(operands), self.layer
        arrays = self.seen(inputs)
        specs = [Spec(x.shape, x.dtype) for x in arrays]
        layer.check(*specs)
        held = dict(zip(self.params + self.state, operands[len(inputs) :], strict=False))
        self._check_held(held, specs)
        stored = {f"{self.name}.{k}": as_stored(layer, k, v.laid()) for k, v in held.items()}
        context = Context("train" if self.training else "test", kernels=Kernels(platform=platform))
        call = lower.Call(context, as_key(operands[-1].array), self._dtype(arrays, held, specs))
        given = [lower.Value(array, x.mask) for array, x in zip(arrays, inputs, strict=True)]
        outputs, changed = call.run_node(Node(self.name, layer), stored, stored, given)
        if isinstance(layer, Metric):
            results = [Value(_measured(layer, outputs[0].array))]
        else:
            axes = arrays[0].ndim if self.takes_images(inputs) else None
            results = [Value(y.array, y.mask, y.array.ndim == axes) for y in outputs]
        state = [(stored | changed)[f"{self.name}.{name}"] for name in self.state]
        return (*results, *map(Value, jax.lax.stop_gradient(state)))

    def _check_held(self, held: dict[str, Value], specs: list[Spec]) -> None:
        for name, param in self.layer.parameters(*specs).items():
            shape = [param.shape[axis] for axis in user_order(self.layer, name, len(param.shape))]
            if name not in held or list(held[name].shape) != shape:
                has = (
                    f"its {name} is {show(held[name].shape)}"
                    if name in held
                    else f"it has no {name}"
                )
                raise InputError(f"{has}, and this input needs {show(shape)}")

    def _dtype(self, arrays: list[Array], held: dict[str, Value], specs: list[Spec]) -> Any:
        """What it computes in: the type of its parameters and inputs, labels and tokens aside."""
        if isinstance(self.layer, Metric):
            return float32
        indices = self.layer.indices(*specs)
        values = [x for index, x in enumerate(arrays) if index not in indices]
        values += [held[name].array for name in self.params]
        check_one_type(values)
        return next((x.dtype for x in values if x.dtype in FLOATS), float32)


def _measured(layer: Metric, sums: Sums) -> Array:
    """A loss's share of the objective, or a metric's value, with the shape ``(1,)``."""
    if isinstance(layer, Loss):
        count = jnp.where(sums["count"] > 0, sums["count"], 1)
        return (layer.weight * sums["total"] / count).reshape(1)

    def value(sums: Sums) -> np.ndarray:
        return np.array([layer.value(layer.merge([jax.tree.map(np.asarray, sums)]))], float32)

    return jax.pure_callback(value, Spec((1,), float32), jax.lax.stop_gradient(sums))
