"""`autograd.layer`: any layer of the registry as an eager layer object."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError, Problems, suggest
from singax.eager import mode
from singax.eager.devices import Device, as_key, get_default_device
from singax.eager.dtypes import FLOATS, float32
from singax.eager.layers.layer_calls import LayerCall, user_axis_order, uses_channel_axis
from singax.eager.layers.modules import Layer, as_tensor_list
from singax.eager.ops.compiled import operation_error
from singax.eager.tensor import Tensor
from singax.eager.tensor_base import apply
from singax.eager.values import Value
from singax.graph import ParamOptions
from singax.job.document import from_python
from singax.job.validation import validate
from singax.layers import LAYERS, Initializer
from singax.layers import Dropout as DropoutDefinition
from singax.layers import Layer as LayerDefinition
from singax.layers.initializers import Constant
from singax.layers.layer import JointInitializer, Spec

_NO_KEY = Value(np.zeros(2, np.uint32))


def validate_options(parse: Any, options: Mapping[str, Any], subject: str) -> Any:
    """Call ``parse(options)``, and report mistakes in the same words as for a job file."""
    problems = Problems()
    result = validate(parse, from_python(options), subject, None, problems)
    if problems.found:
        raise InputError.of(replace(found, position=None) for found in problems.found)
    return result


def parse_layer(kind: str, **options: Any) -> LayerDefinition:
    """Make the registered layer of type ``kind`` from its job-file keys."""
    if (found := LAYERS.find(kind)) is None:
        raise InputError(f'unknown layer type "{kind}"', hint=suggest(kind, LAYERS))
    return validate_options(found.model_validate, options, kind)


class RegisteredLayer(Layer):
    """An eager object for a registered layer, with its parameters and statistics as attributes.

    Args:
        params: Options by parameter name, as under ``params`` in a job file.
        channels: Whether inputs of four or more axes may be taken for channels-first images.
    """

    _attributes: ClassVar[Mapping[str, str]] = {}
    """SINGA's attribute names for the parameters and statistics, where they differ."""

    def __init__(
        self,
        layer: LayerDefinition,
        params: Mapping[str, Any] | None = None,
        *,
        channels: bool = True,
    ) -> None:
        identity, channels = (type(layer), repr(layer)), channels and uses_channel_axis(layer)
        self._call = LayerCall(layer.type_name, layer, identity, channels)
        self._settings: dict[str, ParamOptions] = {
            name: validate_options(ParamOptions.model_validate, {**dict(given)}, f"params.{name}")
            for name, given in (params or {}).items()
        }
        if any(settings.share for settings in self._settings.values()):
            hint = "give both layers the same tensor, as in: second.weight = first.weight"
            raise InputError("share names a layer of a job file", hint=hint)
        self._built = False

    def __repr__(self) -> str:
        return f"<layer {self._call.layer!r}>"

    def __call__(self, *inputs: Any) -> Any:
        tensors = as_tensor_list(inputs[0] if len(inputs) == 1 else inputs)
        self._check_count(len(tensors))
        device = tensors[0].device
        if not self._built:
            self._build_for([x._value for x in tensors], self._target_device or device)
        if self._target_device is None:
            self.to_device(device)  # as in SINGA, a layer goes to where its first input is
        draws = mode.training and not mode.capture
        return self._run(tensors, mode.training, Value(device._next_key()) if draws else _NO_KEY)

    def _run(self, inputs: list[Tensor], training: bool, key: Value) -> Any:
        call = replace(self._call, training=training)
        variables = as_tensor_list([self._variable(name) for name in call.params + call.state])
        outputs = apply(call, *inputs, *variables, key)
        state = [outputs.pop() for _ in call.state][::-1]
        if not mode.capture:
            self._check_indices(inputs)
            for old, new in zip(variables[len(call.params) :], state, strict=True):
                old._value = new._value
        return outputs[0] if len(outputs) == 1 else outputs

    def _variable(self, name: str) -> Any:
        return getattr(self, self._attributes.get(name, name))

    def _check_count(self, count: int) -> None:
        fewest, most = self._call.layer.arity
        if not max(fewest, 1) <= count <= (count if most is None else most):
            if most is None:
                wanted = f"{fewest} or more"
            else:
                wanted = str(fewest) if most == fewest else f"{fewest} to {most}"
            raise InputError(f"{self._call.name}: it takes {wanted} input(s), not {count}")

    def _specs(self, inputs: Sequence[Value]) -> list[Spec]:
        """The inputs' shapes and types as the layer sees them, with images channels-last."""
        images, axes = self._call.takes_images(inputs), len(inputs[0].shape)
        shapes = [x.shape for x in inputs]
        shapes = [(s[0], *s[2:], s[1]) if images and len(s) == axes else s for s in shapes]
        return [Spec(shape, x.array.dtype) for shape, x in zip(shapes, inputs, strict=True)]

    def _check_indices(self, inputs: list[Tensor]) -> None:
        """Refuse labels or tokens that are out of range, which would silently give a wrong loss."""
        if type(self._call.layer).indices is LayerDefinition.indices:
            return
        specs = self._specs([x._value for x in inputs])
        for place, indices in self._call.layer.indices(*specs).items():
            found = np.asarray(inputs[place].data)
            wrong = (found < 0) | (found >= indices.count) | (found % 1 != 0)
            if wrong.any() and (wrong := wrong & (found != indices.ignore)).any():
                raise InputError(
                    f"{self._call.name}: a label or token is {found[wrong][0]}, "
                    f"and it takes whole numbers from 0 to {indices.count - 1}"
                )

    def _build_for(self, inputs: list[Value], device: Device) -> None:
        specs = self._specs(inputs)
        try:
            self._call.layer.check(*specs)
            self._build(specs, device)
        except InputError as error:
            raise operation_error(self._call.name, error, inputs) from None

    def _build(self, specs: list[Spec], device: Device | None = None) -> None:
        """Initialize the parameters and statistics, except any that the user has already set."""
        layer, device = self._call.layer, device or get_default_device()
        params = layer.parameters(*specs)
        state = {name: s for name, s in layer.state(*specs).items() if not s.carry}
        if unknown := self._settings.keys() - params.keys():
            name = min(unknown)
            raise InputError(f'it has no parameter "{name}"', hint=suggest(name, params))
        dtype = specs[0].dtype if specs[0].dtype in FLOATS else float32
        joint = device._next_key() if params or state else None

        def initialise(name: str, init: Initializer, shape: tuple[int, ...], dtype: Any) -> Tensor:
            key = joint if isinstance(init, JointInitializer) else device._next_key()
            array = np.asarray(_draw(init, shape, key))
            order = user_axis_order(layer, name, len(shape))
            return Tensor(data=array.transpose(order), device=device, dtype=dtype)

        made = {}
        for name, param in params.items():
            settings = self._settings.get(name, ParamOptions())
            init = settings.init or param.init
            made[name] = tensor = initialise(name, init, param.shape, dtype)
            tensor.stores_grad, tensor.requires_grad = True, not settings.frozen
            tensor._settings = settings
        for name, spec in state.items():
            init = spec.init or Constant(value=spec.fill)
            made[name] = initialise(name, init, spec.shape, float32)
            made[name].requires_grad = False
        for name, tensor in made.items():
            vars(self).setdefault(self._attributes.get(name, name), tensor)
        self._call = replace(self._call, params=tuple(params), state=tuple(state))
        self._built = True


def _draw(init: Initializer, shape: tuple[int, ...], key: Any) -> Any:
    if type(init) is Constant:  # The common case needs no compilation.
        return np.full(shape, init.value, np.float32)
    return _draw_compiled(init, shape, key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_compiled(init: Initializer, shape: tuple[int, ...], key: Array) -> Array:
    return jnp.asarray(init(as_key(key), shape))


class Dropout(RegisteredLayer):
    """Dropout: in training, zero values with probability ``ratio``, and scale up the rest."""

    def __init__(self, ratio: float = 0.5) -> None:
        super().__init__(parse_layer("dropout", rate=ratio))
        self._latest: tuple[Any, ...] | None = None

    def _run(self, inputs: list[Tensor], training: bool, key: Value) -> Any:
        if training and not mode.capture:
            self._latest = key, inputs[0].shape, inputs[0].device, inputs[0].dtype
        return super()._run(inputs, training, key)

    @property
    def mask(self) -> Tensor | None:
        """The dropout mask of the latest call in training: 0 or ``1 / (1 - ratio)``."""
        if self._latest is None:
            return None
        key, *like = self._latest
        return super()._run([Tensor(*like).set_value(1)], True, key)


def layer(
    kind: str | LayerDefinition, /, *, params: Mapping[str, Any] | None = None, **options: Any
) -> Layer:
    """Make an eager layer of any registered type, from its keys: ``layer("lstm", units=32)``.

    It creates its parameters in `Layer.setup` or its first call, and keeps them as attributes. A
    call returns a tensor, or a list if there are several outputs; a loss or metric has the shape
    ``(1,)``.

    Args:
        kind: A type name, or an object of `singax.layers`.
        params: Options by parameter, as in ``{"bias": {"lr_mult": 2}}``.
    """
    if not isinstance(kind, str | LayerDefinition) or (options and not isinstance(kind, str)):
        raise InputError("layer takes a type and its keys, or an object of singax.layers alone")
    defined = parse_layer(kind, **options) if isinstance(kind, str) else kind
    defined.check_registered()
    if type(defined) is DropoutDefinition and not params:
        return Dropout(defined.rate)
    return RegisteredLayer(defined, params)
