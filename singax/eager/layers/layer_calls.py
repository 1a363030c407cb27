"""`LayerCall`: a registered layer as an eager operation, on the same kernels as in a job."""

import functools
import logging
from collections.abc import Callable, Sequence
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
from singax.layers import BatchNorm, Context, Conv, ConvTranspose, Layer, Loss, Metric
from singax.layers.layer import Spec
from singax.layers.measure import Sums
from singax.layers.shapes import show

log = logging.getLogger("singax")

A = TypeVar("A", np.ndarray, Array)


def uses_channel_axis(layer: Layer) -> bool:
    """Whether a layer expects images channels-last, so that eager tensors must be transposed.

    Layers that were given an ``axis``, and those that only rearrange, take tensors as the user sees
    them.
    """
    if "axis" in type(layer).model_fields:
        return "axis" not in layer.model_fields_set
    return not layer.moves_only and layer.type_name not in ("matmul", "parameter")


def _is_filter(layer: Layer, name: str, axes: int) -> bool:
    return isinstance(layer, Conv | ConvTranspose) and name == "weight" and axes > 3


def to_layer_layout(layer: Layer, name: str, array: A) -> A:
    """Transpose a parameter to the layer's layout. Eager filters are ``[out, in, *kernel]``."""
    filters = _is_filter(layer, name, array.ndim)
    return array.transpose(*range(2, array.ndim), 1, 0) if filters else array


def user_axis_order(layer: Layer, name: str, axes: int) -> tuple[int, ...]:
    """The permutation that takes a parameter from the layer's layout to the eager one."""
    filters = _is_filter(layer, name, axes)
    return (axes - 1, axes - 2, *range(axes - 2)) if filters else tuple(range(axes))


@dataclass(frozen=True)
class LayerCall(Operation):
    """One call of a registered layer, as an eager operation.

    The operands are the inputs, the parameters, the running statistics and the bits of a random
    key. The results are the outputs, and then the new statistics.

    Attributes:
        identity: The layer's type and ``repr``, by which equal calls share a compiled program.
        channels: Whether images are transposed to channels-last for the layer.
        params: The names of the parameters among the operands.
        state: The names of the statistics among the operands.
    """

    layer: Layer = field(compare=False)
    identity: tuple[type, str]
    channels: bool
    training: bool = False
    params: tuple[str, ...] = ()
    state: tuple[str, ...] = ()

    def user_inputs(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[: -1 - len(self.params) - len(self.state)]

    def takes_images(self, inputs: Sequence[Value]) -> bool:
        return self.channels and len(inputs[0].shape) > 3

    def layer_inputs(self, inputs: Sequence[Value]) -> list[Array]:
        """The input arrays in the layout that the layer expects."""
        images, axes = self.takes_images(inputs), len(inputs[0].shape)
        return [x.in_layout(images and len(x.shape) == axes) for x in inputs]

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        inputs, layer = self.user_inputs(operands), self.layer
        arrays = self.layer_inputs(inputs)
        specs = [Spec(x.shape, x.dtype) for x in arrays]
        layer.check(*specs)
        if self.training and isinstance(layer, BatchNorm) and arrays[0].size == specs[0].shape[-1]:
            log.warning("batch norm gets one value in each channel, so its output is its bias")
        variables = dict(zip(self.params + self.state, operands[len(inputs) :], strict=False))
        self._check_param_shapes(variables, specs)
        stored = {
            f"{self.name}.{k}": to_layer_layout(layer, k, v.in_layout())
            for k, v in variables.items()
        }
        context = Context("train" if self.training else "test", kernels=Kernels(platform=platform))
        dtype = self._compute_dtype(arrays, variables, specs)
        call = lower.Call(context, as_key(operands[-1].array), dtype)
        given = [lower.Value(array, x.mask) for array, x in zip(arrays, inputs, strict=True)]
        run = functools.partial(call.run_node, Node(self.name, layer), stored, stored)
        if isinstance(layer, Metric) or any(x.shape[:1] != (0,) for x in arrays):
            outputs, changed = run(given)
        else:
            outputs, changed = _empty_outputs(run, given), {}
        if isinstance(layer, Metric):
            results = [Value(_metric_value(layer, outputs[0].array))]
        else:
            axes = arrays[0].ndim if self.takes_images(inputs) else None
            results = [Value(y.array, y.mask, y.array.ndim == axes) for y in outputs]
        state = [(stored | changed)[f"{self.name}.{name}"] for name in self.state]
        return (*results, *map(Value, jax.lax.stop_gradient(state)))

    def _check_param_shapes(self, variables: dict[str, Value], specs: list[Spec]) -> None:
        for name, param in self.layer.parameters(*specs).items():
            order = user_axis_order(self.layer, name, len(param.shape))
            shape = [param.shape[axis] for axis in order]
            if name not in variables or list(variables[name].shape) != shape:
                has = (
                    f"its {name} is {show(variables[name].shape)}"
                    if name in variables
                    else f"it has no {name}"
                )
                raise InputError(f"{has}, and this input needs {show(shape)}")

    def _compute_dtype(
        self, arrays: list[Array], variables: dict[str, Value], specs: list[Spec]
    ) -> Any:
        """The type to compute in: that of the parameters and inputs that are not indices."""
        if isinstance(self.layer, Metric):
            return float32
        indices = self.layer.indices(*specs)
        values = [x for index, x in enumerate(arrays) if index not in indices]
        values += [variables[name].array for name in self.params]
        check_one_type(values)
        return next((x.dtype for x in values if x.dtype in FLOATS), float32)


def _empty_outputs(run: Callable[[Any], Any], inputs: Sequence[lower.Value]) -> list[lower.Value]:
    """A layer's outputs for a batch of no rows, shaped like those for one row.

    The layer itself would fail to infer sizes, or put the mean of nothing into its statistics.
    """
    one_row = jax.tree.map(lambda x: Spec((1, *x.shape[1:]), x.dtype), list(inputs))
    outputs = jax.eval_shape(lambda given: run(given)[0], one_row)
    return list(jax.tree.map(lambda y: jnp.zeros((0, *y.shape[1:]), y.dtype), outputs))


def _metric_value(layer: Metric, sums: Sums) -> Array:
    """Reduce a loss's sums to its weighted mean, or a metric's to its value, of shape ``(1,)``."""
    if isinstance(layer, Loss):
        count = jnp.where(sums["count"] > 0, sums["count"], 1)
        return (layer.weight * sums["total"] / count).reshape(1)

    def value(sums: Sums) -> np.ndarray:
        return np.array([layer.value(layer.merge([jax.tree.map(np.asarray, sums)]))], float32)

    return jax.pure_callback(value, Spec((1,), float32), jax.lax.stop_gradient(sums))
