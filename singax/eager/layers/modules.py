"""`Layer`: the base class of eager layers and models, which finds and holds their parameters."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from singax.base.errors import InputError, Problems, suggest
from singax.eager import mode
from singax.eager.backprop import gradients_of
from singax.eager.devices import Device
from singax.eager.dtypes import FLOATS, as_dtype
from singax.eager.tensor import Tensor, as_tensor
from singax.eager.tensor_base import as_device, as_shape
from singax.graph import ParamOptions
from singax.layers.shapes import show

Tensors = Tensor | Sequence[Tensor]
Shape = tuple[int, ...]


class Layer:
    """Base class of eager models: keep layers as attributes, and define ``__call__``.

    Its parameters are the tensors with ``stores_grad`` among its attributes and theirs, lists and
    dictionaries included. A subclass may define ``forward(x)`` instead, as in SINGA 3.
    """

    _target_device: Device | None = None
    _output_shapes: list[Shape] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if type(self).forward is Layer.forward:
            raise NotImplementedError(f"{type(self).__name__} should define __call__")
        return self.forward(*inputs)

    def get_states(self) -> dict[str, Tensor]:
        """The parameters and running statistics by path, as in ``conv1.W``; a shared one once."""
        names: dict[Tensor, str] = {}
        for name, member in named_members(self):
            if isinstance(member, Tensor):
                names.setdefault(member, name)
        return {name: tensor for tensor, name in names.items()}

    def get_params(self) -> dict[str, Tensor]:
        """The parameters by path, as in ``conv1.W``, without the running statistics."""
        return {name: t for name, t in self.get_states().items() if t.stores_grad}

    def set_params(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Copy arrays or tensors into the parameters or statistics of those names."""
        own, problems, arrays = self.get_states(), Problems(), {}
        for name, value in _flatten_names({**(values or {}), **more}):
            if name not in own:
                hint = suggest(name, own) or "a layer has its parameters after setup or a call"
                problems.add(f'there is no parameter "{name}"', hint=hint)
            elif (array := np.asarray(value)).shape != own[name].shape:
                shapes = show(own[name].shape), show(array.shape)
                problems.add("{} is {}, and the new value is {}".format(name, *shapes))
            else:
                arrays[name] = array
        problems.check()
        for name, array in arrays.items():
            own[name].copy_from_numpy(array)

    set_states = set_params

    def param_names(self) -> list[str]:
        """The paths of the parameters, as in ``conv1.W``."""
        return list(self.get_params())

    def param_values(self) -> list[Tensor]:
        """The parameter tensors, in the order of `param_names`."""
        return list(self.get_params().values())

    def param_specs(self) -> list[ParamOptions]:
        """Each parameter's options: ``init``, ``lr_mult``, ``decay_mult`` and ``frozen``."""
        return [param_options(param) for param in self.param_values()]

    def to_device(self, device: Device) -> Self:
        """Move the parameters and statistics to a device, and create any later ones there."""
        self._target_device = as_device(device)
        for _, member in named_members(self):
            if isinstance(member, Tensor):
                member.to_device(device)
            else:
                member._target_device = device
        return self

    def as_type(self, dtype: Any) -> Self:
        """Cast the parameters to a float type, in place. Running statistics stay float32."""
        if as_dtype(dtype) not in FLOATS:
            raise InputError(f"parameters are floats, not {as_dtype(dtype)}")
        for param in self.param_values():
            param._assign(param.as_type(dtype))
        return self

    def setup(self, in_shapes: Sequence[int] | Sequence[Sequence[int]]) -> None:
        """Create the parameters from the shape of one row of the input, or of each input."""
        several = len(in_shapes) > 0 and np.ndim(in_shapes[0]) > 0
        shapes: Any = in_shapes if several else [in_shapes]
        unplaced = [
            m for _, m in named_members([self]) if isinstance(m, Layer) and m._target_device is None
        ]
        rows = [Tensor((1, *as_shape(shape)), self._target_device) for shape in shapes]
        with mode.override(False, mode.capture):
            self._output_shapes = [y.shape[1:] for y in as_tensor_list(self(*rows))]
        for layer in unplaced:  # They still move to the device of their first real input.
            layer._target_device = None

    def get_output_sample_shape(self) -> Shape | list[Shape]:
        """After `setup`, the shape of one row of the output, or of each output."""
        if self._output_shapes is None:
            raise InputError("the shape of the output is known only after setup")
        return self._output_shapes[0] if len(self._output_shapes) == 1 else self._output_shapes

    @cached_property
    def _forwards(self) -> list[tuple[Tensors, list[Tensor]]]:
        """The inputs and outputs of each `forward` in training that awaits its `backward`."""
        return []

    def forward(self, flag: bool, x: Tensors) -> Any:
        """Run the layer on ``x``, in training mode if ``flag`` is true (SINGA's older API).

        It returns the output, or a list of them. In training, the layer keeps what it needs for a
        later call of `backward`.
        """
        training = _is_training(flag)
        if mode.capture:
            with mode.override(training and mode.training, mode.capture):
                return self(*as_tensor_list(x))
        inputs = [given.detach() for given in as_tensor_list(x)]
        for given in inputs:
            given.stores_grad = True
        with mode.override(training, None):
            # Clones, because an in-place change of a tensor with stores_grad is not recorded.
            y = self(*(given.clone() for given in inputs))
        if training:
            self._forwards.append(
                (inputs[0] if isinstance(x, Tensor) else inputs, as_tensor_list(y))
            )
        return y.detach() if isinstance(y, Tensor) else [each.detach() for each in y]

    def backward(self, flag: bool, dy: Tensors | None = None) -> tuple[Any, list[Tensor]]:
        """Backpropagate through the latest `forward` in training (SINGA's older API).

        It returns the input's gradient, and a list of each parameter's.

        Args:
            dy: The gradient of the output, or a list of them. For a loss it may be left out.
        """
        _is_training(flag)
        if not self._forwards:
            raise InputError("backward: there is no forward(True, x) left to undo")
        x, outputs = self._forwards[-1]
        if dy is None and outputs[0].size() == 1:
            dy = Tensor(outputs[0].shape, outputs[0].device, outputs[0].dtype).set_value(1)
        if len(given := as_tensor_list(dy)) != len(outputs):
            raise InputError(f"backward: it got {len(given)} gradients for {len(outputs)} outputs")
        found = gradients_of(outputs, given)
        self._forwards.pop()

        def gradient(t: Tensor) -> Tensor:
            return found[t] if t in found else Tensor(t.shape, t.device, t.dtype)

        dx = gradient(x) if isinstance(x, Tensor) else list(map(gradient, x))
        return dx, list(map(gradient, self.param_values()))


def param_options(tensor: Any) -> ParamOptions:
    """A tensor's `ParamOptions`, with ``frozen`` true unless it is a trainable parameter."""
    frozen = not (tensor.stores_grad and tensor.requires_grad)
    return tensor._settings.model_copy(update={"frozen": frozen})


def named_members(
    holder: Any, prefix: str = "", seen: Any = None
) -> Iterator[tuple[str, Tensor | Layer]]:
    """Yield the tensors and layers that an object holds, recursively, with their dotted paths."""
    seen = set() if seen is None else seen
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, list | tuple):
        named: Mapping[Any, Any] = dict(enumerate(holder))
    else:
        named = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    for name, member in named.items():
        if name == "_forwards":
            continue
        if isinstance(member, Tensor | Layer):
            yield f"{prefix}{name}", member
        if isinstance(member, Layer | Mapping | list | tuple):
            yield from named_members(member, f"{prefix}{name}.", seen)


def _flatten_names(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_names(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def as_tensor_list(given: Any) -> list[Tensor]:
    """Turn a tensor, or a list or tuple of them, into a list. Raises `InputError` otherwise."""
    tensors = given if isinstance(given, list | tuple) else [given]
    return [as_tensor("a layer", tensor) for tensor in tensors]


def _is_training(flag: Any) -> bool:
    known = {True: True, False: False, "train": True, "eval": False}
    if not isinstance(flag, int | str | np.bool_) or flag not in known:
        raise InputError(f'the flag is True or "train", or False or "eval"; not {flag!r:.40}')
    return known[flag]
