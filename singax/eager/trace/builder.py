"""Building the nodes of one phase of a traced model: their names, weights and weight sharing."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.eager.layers.modules import param_options
from singax.eager.ops.operations import ArrayOperation
from singax.eager.tensor_base import TensorBase
from singax.eager.trace.capture import Symbol
from singax.graph import Node, ParamOptions
from singax.layers import Layer

MIXES_ROWS = "it mixes the rows of the batch, or depends on how many there are"


class TensorView(NamedTuple):
    """A reshaped or transposed view of a stored tensor. ``order`` has each value's flat index."""

    tensor: TensorBase
    order: np.ndarray

    def values(self) -> np.ndarray:
        flat = np.asarray(self.tensor._value.in_layout()).ravel()
        return np.asarray(flat[self.order], np.float32)


def as_tensor_view(symbol: Any) -> TensorView | None:
    """Resolve a symbol to a stored tensor through clones, reshapes and transposes, or give None."""
    if not isinstance(symbol, Symbol) or symbol.kind != "unbatched":
        return None
    if symbol.tensor is not None:
        return TensorView(
            symbol.tensor, np.arange(np.prod(symbol.shape, dtype=int)).reshape(symbol.shape)
        )
    assert symbol.step
    operation, inner = symbol.step.operation, as_tensor_view(symbol.step.operands[0])
    if inner is None or operation.name not in ("clone", "reshape", "transpose"):
        return None
    if isinstance(operation, ArrayOperation) and operation.name == "transpose":
        return inner._replace(order=inner.order.transpose(*operation.options))
    return inner._replace(order=inner.order.reshape(symbol.shape))


@dataclass
class SharedState:
    """The node names and weights that the phases of a traced model share.

    Attributes:
        name_hints: For each parameter, what the user's code calls its layer.
        taken: The node names that are in use.
        weights: The parameters and running statistics, by name.
        statistics: The names in ``weights`` that are running statistics.
        images: For each flatten node that reads channels-last images, the shape of those images.
    """

    name_hints: Mapping[TensorBase, str]
    taken: set[str]
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    statistics: set[str] = field(default_factory=set)
    images: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _names: dict[Hashable, str] = field(default_factory=dict)

    def name(self, key: Hashable, name_hint: str) -> str:
        """Give ``key`` a unique node name, numbered as in a job file: ``relu``, ``relu_2``."""
        if key not in self._names:
            stem = re.sub(r"[^\w/-]+", "_", name_hint)  # It may be any key of a user's dictionary.
            numbered = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.taken) + 2))
            self._names[key] = next(name for name in numbered if name not in self.taken)
            self.taken.add(self._names[key])
        return self._names[key]


class GraphBuilder:
    """Collects the nodes of one phase. ``position`` is the user's line for the next nodes."""

    def __init__(self, shared: SharedState) -> None:
        self.shared = shared
        self.nodes: dict[str, Node] = {}
        self.position: Position | None = None
        self._uses = Counter[Hashable]()
        self._owners: dict[TensorBase, tuple[str, np.ndarray]] = {}

    def add(
        self,
        layer: Layer,
        inputs: Iterable[str],
        params: Mapping[str, TensorView] | None = None,
        state: Mapping[str, TensorView] | None = None,
        *,
        name_hint: str | None = None,
        **keys: Any,
    ) -> str:
        """Add a node for a layer with its parameters and statistics, and return the node's name."""
        params, state = params or {}, state or {}
        first = next(iter({**params, **state}.values()), None)
        key: Hashable = name_hint or layer.type_name
        if first and (first.tensor.stores_grad or first.tensor in self.shared.name_hints):
            key = first.tensor
            name_hint = self.shared.name_hints.get(first.tensor) or first.tensor.name
        elif first:  # a constant, which each run of the model may make anew
            key, name_hint = (first.order.shape, first.values().tobytes()), name_hint or "constant"
        self._uses[key] += 1
        name = self.shared.name((key, self._uses[key]), name_hint or layer.type_name)
        node = Node(name, layer, tuple(inputs), position=self.position, **keys)
        self.nodes[name] = self._with_weights(node, params, state)
        return name

    def _with_weights(
        self, node: Node, params: Mapping[str, TensorView], state: Mapping[str, TensorView]
    ) -> Node:
        if any(view.tensor in self._owners for view in state.values()):
            owners = {
                self._owners.get(view.tensor, ("",))[0].removesuffix(f".{short}")
                for short, view in {**params, **state}.items()
            }
            if len(owners) > 1:
                raise InputError("it shares its statistics with a layer, but not all that it has")
            return replace(node, share=owners.pop())
        for short, view in state.items():
            self._store_weight(f"{node.name}.{short}", view)
            self.shared.statistics.add(f"{node.name}.{short}")
        return self.with_params(node, params)

    def with_params(self, node: Node, params: Mapping[str, TensorView]) -> Node:
        """Attach parameters to a node. A tensor that another node owns becomes a shared one."""
        options = {short: self._options(f"{node.name}.{short}", p) for short, p in params.items()}
        non_default = {short: given for short, given in options.items() if given != ParamOptions()}
        return replace(node, params={**node.params, **non_default})

    def _options(self, name: str, param: TensorView) -> ParamOptions:
        settings = param_options(param.tensor)
        if settings.frozen or param.tensor not in self._owners:
            self._store_weight(name, param)
            return settings
        owner, order = self._owners[param.tensor]
        if np.array_equal(order, param.order):
            return ParamOptions(share=owner)
        if order.ndim > 1 and np.array_equal(order.mT, param.order):
            return ParamOptions(share=owner, transpose=True)
        raise InputError(f"it uses the parameter {owner} in another shape")

    def _store_weight(self, name: str, view: TensorView) -> None:
        values = view.values()
        if not np.array_equal(self.shared.weights.setdefault(name, values), values, equal_nan=True):
            raise InputError(f"{name} is not the same in training and in evaluation")
        self._owners.setdefault(view.tensor, (name, view.order))
