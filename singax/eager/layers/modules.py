"""The base of all layer objects: their parameters, and the explicit forward and backward passes."""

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
    """Subclass it to group layers: keep them as attributes, and define ``__call__``.

    Its parameters are the tensors with ``stores_grad`` among its attributes and theirs, lists and
    dictionaries included. A subclass may define ``forward(x)`` instead, as in SINGA 3.
    """

    _home: Device | None = None
    _output_shapes: list[Shape] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if type(self).forward is Layer.forward:
            raise NotImplementedError(f"{type(self).__name__} should define __call__")
        return self.forward(*inputs)

    def get_states(self) -> dict[str, Tensor]:
        """The parameters and statistics, by attribute, as in ``conv1.W``; a shared one once."""
        names: dict[Tensor, str] = {}
        for name, member in members(self):
            if isinstance(member, Tensor):
                names.setdefault(member, name)
        return {name: tensor for tensor, name in names.items()}

    def get_params(self) -> dict[str, Tensor]:
        """The parameters alone."""
        return {name: t for name, t in self.get_states().items() if t.stores_grad}

    def set_params(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Copy arrays or tensors into the parameters or statistics of those names."""
        own, problems, arrays = self.get_states(), Problems(), {}
        for name, value in _flattened({**(values or {}), **more}):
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
        """The names of the parameters."""
        return list(self.get_params())

    def param_values(self) -> list[Tensor]:
        """The parameters themselves, in the same order."""
        return list(self.get_params().values())

    def param_specs(self) -> list[ParamOptions]:
        """Their settings: ``init``, ``lr_mult``, ``decay_mult`` and ``frozen``."""
        return [settings_of(param) for param in self.param_values()]

    def to_device(self, device: Device) -> Self:
        """Move the parameters and statistics, and make later ones there."""
        self._home = as_device(device)
        for _, member in members(self):
            if isinstance(member, Tensor):
                member.to_device(device)
            else:
                member._home = device
        return self

    def as_type(self, dtype: Any) -> Self:
        """Convert the parameters. Statistics stay float32."""
        if as_dtype(dtype) not in FLOATS:
            raise InputError(f"parameters are floats, not {as_dtype(dtype)}")
        for param in self.param_values():
            param._become(param.as_type(dtype))
        return self

    def setup(self, in_shapes: Sequence[int] | Sequence[Sequence[int]]) -> None:
        """Make the parameters, given the shape of one row of the input, or of each input."""
        several = len(in_shapes) > 0 and np.ndim(in_shapes[0]) > 0
        shapes: Any = in_shapes if several else [in_shapes]
        unplaced = [m for _, m in members([self]) if isinstance(m, Layer) and m._home is None]
        rows = [Tensor((1, *as_shape(shape)), self._home) for shape in shapes]
        with mode.set_to(False, mode.capture):
            self._output_shapes = [y.shape[1:] for y in listed(self(*rows))]
        for layer in unplaced:  # they still go to where their first real input is
            layer._home = None

    def get_output_sample_shape(self) -> Shape | list[Shape]:
        """After `setup`, the shape of one row of the output, or of each output."""
        if self._output_shapes is None:
            raise InputError("the shape of the output is known only after setup")
        return self._output_shapes[0] if len(self._output_shapes) == 1 else self._output_shapes

    @cached_property
    def _forwards(self) -> list[tuple[Tensors, list[Tensor]]]:
        return []

    def forward(self, flag: bool, x: Tensors) -> Any:
        """The output, or a list of them, in training if ``flag`` is true and else in evaluation.

        In training, the layer remembers the call until `backward` undoes it.
        """
        training = _is_training(flag)
        if mode.capture:
            with mode.set_to(training and mode.training, mode.capture):
                return self(*listed(x))
        inputs = [given.detach() for given in listed(x)]
        for given in inputs:
            given.stores_grad = True
        with mode.set_to(training, None):
            # Copies, because a change in place of what stores its gradient is not recorded.
            y = self(*(given.clone() for given in inputs))
        if training:
            self._forwards.append((inputs[0] if isinstance(x, Tensor) else inputs, listed(y)))
        return y.detach() if isinstance(y, Tensor) else [each.detach() for each in y]

    def backward(self, flag: bool, dy: Tensors | None = None) -> tuple[Any, list[Tensor]]:
        """Undo the latest `forward` in training: its input's gradient, and each parameter's.

        ``dy`` is the gradient of the output, or a list of them. For a loss it may be left out.
        """
        _is_training(flag)
        if not self._forwards:
            raise InputError("backward: there is no forward(True, x) left to undo")
        x, outputs = self._forwards[-1]
        if dy is None and outputs[0].size() == 1:
            dy = Tensor(outputs[0].shape, outputs[0].device, outputs[0].dtype).set_value(1)
        if len(given := listed(dy)) != len(outputs):
            raise InputError(f"backward: it got {len(given)} gradients for {len(outputs)} outputs")
        found = gradients_of(outputs, given)
        self._forwards.pop()

        def gradient(t: Tensor) -> Tensor:
            return found[t] if t in found else Tensor(t.shape, t.device, t.dtype)

        dx = gradient(x) if isinstance(x, Tensor) else list(map(gradient, x))
        return dx, list(map(gradient, self.param_values()))


def settings_of(tensor: Any) -> ParamOptions:
    frozen = not (tensor.stores_grad and tensor.requires_grad)
    return tensor._settings.model_copy(update={"frozen": frozen})


def members(
    holder: Any, prefix: str = "", seen: Any = None
) -> Iterator[tuple[str, Tensor | Layer]]:
    """The tensors and layers that an object holds, each with the path to it."""
    seen = set() if seen is None else seen
    if id(holder) in seen:
        return
    seen.add(id(holder))
    named = (
        holder if isinstance(holder, Mapping | list | tuple) else getattr(holder, "__dict__", {})
    )
    for name, member in named.items() if isinstance(named, Mapping) else enumerate(named):
        if name == "_forwards":
            continue
        if isinstance(member, Tensor | Layer):
            yield f"{prefix}{name}", member
        if isinstance(member, Layer | Mapping | list | tuple):
            yield from members(member, f"{prefix}{name}.", seen)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def listed(given: Any) -> list[Tensor]:
    tensors = given if isinstance(given, list | tuple) else [given]
    return [as_tensor("a layer", tensor) for tensor in tensors]


def _is_training(flag: Any) -> bool:
    known = {True: True, False: False, "train": True, "eval": False}
    if not isinstance(flag, int | str | np.bool_) or flag not in known:
        raise InputError(f'the flag is True or "train", or False or "eval"; not {flag!r:.40}')
    return known[flag]
