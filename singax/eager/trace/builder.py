"""The nodes and weights of one phase of a traced model, as the rules add them."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.eager.layers.modules import settings_of
from singax.eager.ops.operations import Plain
from singax.eager.tensor_base import Storage
from singax.eager.trace.capture import Symbol
from singax.graph import Node, ParamOptions
from singax.layers import Layer

MIXES_ROWS = "it mixes the rows of the batch, or depends on how many there are"


class Held(NamedTuple):
    """A tensor's values in some arrangement: ``order`` has each one's flat place in the tensor."""

    tensor: Storage
    order: np.ndarray

    def values(self) -> np.ndarray:
        return np.asarray(np.asarray(self.tensor._value.laid()).ravel()[self.order], np.float32)


def held(symbol: Any) -> Held | None:
    """The tensor that a symbol is, but for copies, reshapes and transposes."""
    if not isinstance(symbol, Symbol) or symbol.kind != "fixed":
        return None
    if symbol.tensor is not None:
        return Held(
            symbol.tensor, np.arange(np.prod(symbol.shape, dtype=int)).reshape(symbol.shape)
        )
    assert symbol.step
    operation, inner = symbol.step.operation, held(symbol.step.operands[0])
    if inner is None or operation.name not in ("clone", "reshape", "transpose"):
        return None
    if isinstance(operation, Plain) and operation.name == "transpose":
        return inner._replace(order=inner.order.transpose(*operation.options))
    return inner._replace(order=inner.order.reshape(symbol.shape))


@dataclass
class Shared:
    """What the phases of a model have in common, so that a layer has one name in all of them.

    Attributes:
        stems: What the user's code calls the layer of each parameter.
        images: For a flatten layer that reads the output of a kernel, the shape of that.
    """

    stems: Mapping[Storage, str]
    taken: set[str]
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    statistics: set[str] = field(default_factory=set)
    images: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _names: dict[Hashable, str] = field(default_factory=dict)

    def name(self, key: Hashable, stem: str) -> str:
        """Numbered as in a job file: ``relu``, ``relu_2``."""
        if key not in self._names:
            stem = re.sub(r"[^\w/-]+", "_", stem)  # it may be any key of the user's dictionary
            numbered = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.taken) + 2))
            self._names[key] = next(name for name in numbered if name not in self.taken)
            self.taken.add(self._names[key])
        return self._names[key]


class Builder:
    """``position`` is the user's line that the next nodes come from."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.nodes: dict[str, Node] = {}
        self.position: Position | None = None
        self._uses = Counter[Hashable]()
        self._owners: dict[Storage, tuple[str, np.ndarray]] = {}

    def add(
        self,
        layer: Layer,
        inputs: Iterable[str],
        params: Mapping[str, Held] | None = None,
        state: Mapping[str, Held] | None = None,
        *,
        stem: str | None = None,
        **keys: Any,
    ) -> str:
        """Add a node, and give its name."""
        params, state = params or {}, state or {}
        first = next(iter({**params, **state}.values()), None)
        key: Hashable = stem or layer.type_name
        if first and (first.tensor.stores_grad or first.tensor in self.shared.stems):
            key, stem = first.tensor, self.shared.stems.get(first.tensor) or first.tensor.name
        elif first:  # a constant, which each run of the model may make anew
            key, stem = (first.order.shape, first.values().tobytes()), stem or "constant"
        self._uses[key] += 1
        name = self.shared.name((key, self._uses[key]), stem or layer.type_name)
        node = Node(name, layer, tuple(inputs), position=self.position, **keys)
        self.nodes[name] = self._with_weights(node, params, state)
        return name

    def _with_weights(
        self, node: Node, params: Mapping[str, Held], state: Mapping[str, Held]
    ) -> Node:
        if any(kept.tensor in self._owners for kept in state.values()):
            owners = {
                self._owners.get(kept.tensor, ("",))[0].removesuffix(f".{short}")
                for short, kept in {**params, **state}.items()
            }
            if len(owners) > 1:
                raise InputError("it shares its statistics with a layer, but not all that it has")
            return replace(node, share=owners.pop())
        for short, kept in state.items():
            self._own(f"{node.name}.{short}", kept)
            self.shared.statistics.add(f"{node.name}.{short}")
        return self.with_params(node, params)

    def with_params(self, node: Node, params: Mapping[str, Held]) -> Node:
        options = {short: self._options(f"{node.name}.{short}", p) for short, p in params.items()}
        said = {short: given for short, given in options.items() if given != ParamOptions()}
        return replace(node, params={**node.params, **said})

    def _options(self, name: str, param: Held) -> ParamOptions:
        settings = settings_of(param.tensor)
        if settings.frozen or param.tensor not in self._owners:
            self._own(name, param)
            return settings
        owner, order = self._owners[param.tensor]
        if np.array_equal(order, param.order):
            return ParamOptions(share=owner)
        if order.ndim > 1 and np.array_equal(order.mT, param.order):
            return ParamOptions(share=owner, transpose=True)
        raise InputError(f"it uses the parameter {owner} in another shape")

    def _own(self, name: str, kept: Held) -> None:
        values = kept.values()
        if not np.array_equal(self.shared.weights.setdefault(name, values), values, equal_nan=True):
            raise InputError(f"{name} is not the same in training and in evaluation")
        self._owners.setdefault(kept.tensor, (name, kept.order))
