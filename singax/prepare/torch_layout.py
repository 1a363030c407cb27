"""Converting PyTorch's weights (``layout: torch``): their names, axes and order of features.

PyTorch keeps an image's channels first and singax keeps them last, so the two flatten it into
different orders. The weights that meet such features must be reordered to match.
"""

import logging
import math
from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from singax import layers
from singax.base.errors import Problem
from singax.compiler import Net
from singax.graph import Graph, Node, views
from singax.graph.node import edge, producer
from singax.graph.shapes import Signature

log = logging.getLogger("singax")

_NAMES = {"scale": "weight", "slope": "weight", "mean": "running_mean", "var": "running_var"}
_ON_IMAGES = (layers.Conv, layers.ConvTranspose, layers.MaxPool, layers.AvgPool)
_RECURRENT = (layers.Rnn, layers.Gru, layers.Lstm)
_CHANNELS_LAST = (layers.Dense, layers.Attention, *_RECURRENT)
"""The layers that work on the last axis in PyTorch too."""
_MOVING_AXES = (layers.Flatten, layers.Reshape, layers.Permute)
_FEATURE_BY_FEATURE = (
    *(layers.Activation, layers.Prelu, layers.Softmax, layers.Exp, layers.Log, layers.Power),
    *(layers.BatchNorm, layers.LayerNorm, layers.RmsNorm, layers.Scale, layers.Bias),
    *(layers.Dropout, layers.Add, layers.Eltwise, layers.Math),
)
"""The layers that allow any order of features, if their own arrays have that order too."""

Layout: TypeAlias = Literal["same", "image", "unknown"] | np.ndarray
"""How PyTorch holds a layer's output: the ``same`` way, as an ``image`` with its channels first, or
in an ``unknown`` order. For flat features, an array gives PyTorch's index of each.
"""


def torch_name(name: str) -> str:
    """PyTorch's name for one of a net's arrays."""
    layer, dot, short_name = name.replace("/", ".").rpartition(".")
    return layer + dot + _NAMES.get(short_name, short_name)


def from_torch_axes(owner: Node | None, array: np.ndarray, *, transposed: bool) -> np.ndarray:
    """Move the axes of one of PyTorch's arrays to where the layer ``owner`` has them.

    Args:
        transposed: Whether ``map`` swaps the last two axes afterwards, for a transposed conv.
    """
    layer = owner.layer if owner else None
    if array.ndim < 2 or (layer and layer.type_name.endswith("embed")):
        return array
    if isinstance(layer, layers.ConvTranspose) and not (transposed or len(array) % layer.groups):
        grouped = array.reshape(layer.groups, -1, *array.shape[1:])  # [groups, in, out, *kernel]
        array = np.concatenate(list(grouped), axis=1).swapaxes(0, 1)
    return array.transpose(*range(2, array.ndim), 1, 0)


def warn_of_unconverted(net: Net, loaded: Mapping[str, np.ndarray]) -> None:
    """Warn of loaded layers whose arrays in PyTorch differ by more than `from_torch_axes` undoes."""
    owners = {
        p.owner.name: p.owner
        for name, p in net.parameters.items()
        if p.owner and name in loaded and len(p.shape) > 1
    }
    for node in owners.values():
        if isinstance(node.layer, _RECURRENT):
            hint = "PyTorch has two biases, bias_ih and bias_hh, to combine as the layer's formula does"
        elif isinstance(node.layer, layers.Learned | layers.Scale | layers.Bias):
            hint = "its axes were moved as those of a dense or conv weight are; check them"
        else:
            continue
        cause = f"{node.subject}: layout: torch has no rule for this type of layer"
        log.warning("%s", Problem(cause, node.position, hint=hint))


def reorder_features(net: Net, loaded: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The ``loaded`` arrays that meet flattened images, in singax's order of features.

    It warns of each loaded layer whose order cannot be worked out.
    """
    found = _FeatureOrders()
    for phase, graph in net.phases.items():
        found.follow(graph, net.signatures[phase], net)
    changed: dict[str, np.ndarray] = {}
    for (name, axis), order in found.orders.items():
        if name in loaded and (order != np.arange(len(order))).any():
            changed[name] = changed.get(name, loaded[name]).take(order, axis)
    for node in {node.name: node for name, node in found.unsure if name in loaded}.values():
        cause = f"{node.subject}: PyTorch may order its features otherwise, and they load as stored"
        hint = "compare the outputs with PyTorch's; init_from.reorder: false ends this warning"
        log.warning("%s", Problem(cause, node.position, hint=hint))
    return changed


class _FeatureOrders:
    """Follows each edge's `Layout` through a net, to find the arrays that need another order.

    Attributes:
        orders: PyTorch's indices along an axis, by an array's stored name and that axis.
        unsure: The arrays whose order is unknown, each with its layer.
    """

    def __init__(self) -> None:
        self.orders: dict[tuple[str, int], np.ndarray] = {}
        self.unsure: list[tuple[str, Node]] = []

    def follow(self, graph: Graph, signatures: Mapping[str, Signature], net: Net) -> None:
        """Add the arrays of one phase's graph."""
        self._graph, self._signatures = graph, signatures
        layouts: dict[str, Layout] = {
            name: "image" if _looks_like_image(x.shape) else "same"
            for name, x in net.fields.items()
        }
        for node in graph:
            if not node.measures:
                layout = self._after(node, [layouts[name] for name in node.inputs])
                count = len(signatures[node.name].outputs)
                layouts.update((edge(node.name, index), layout) for index in range(count))

    def _after(self, node: Node, given: list[Layout]) -> Layout:
        """The layout of a node's outputs, from those of its inputs."""
        layer, signature = node.layer, self._signatures[node.name]
        kinds = {layout if isinstance(layout, str) else "flat" for layout in given}
        if isinstance(layer, _ON_IMAGES):
            return "image" if node.channels == "last" else "same"
        if isinstance(layer, layers.Spp):
            return "same" if layer.by_channel else _pyramid_order(layer, signature)
        if self._makes_image(node):
            return self._unflatten(node, given[0])
        if "unknown" in kinds:
            return self._give_up(node)
        if "flat" in kinds:
            return self._after_flat(node, given)
        if isinstance(layer, layers.Flatten | layers.Reshape):
            return self._after_reshape(node, "image" in kinds or node.channels == "first")
        if "image" not in kinds or isinstance(layer, _CHANNELS_LAST):
            return "same"
        x, y = signature.inputs[0], signature.outputs[0]
        if isinstance(layer, layers.Permute):
            order = tuple(axis % x.ndim for axis in layer.order if axis)
            return "same" if order == views.channels_first(x.ndim)[1:] else "unknown"
        return "image" if y.ndim > 2 else "same"

    def _after_reshape(self, node: Node, of_image: bool) -> Layout:
        signature = self._signatures[node.name]
        x, y = views.inside(node, signature.inputs)[0], signature.outputs[0]
        if not of_image or x.shape[-1] in (1, math.prod(x.shape[1:])):
            return "same"
        if y.ndim == 2:
            return _flat_order(x.shape[1:])
        return "image" if y.shape[-1] == x.shape[-1] else "unknown"

    def _after_flat(self, node: Node, given: list[Layout]) -> Layout:
        layer, signature = node.layer, self._signatures[node.name]
        orders = [
            np.arange(x.shape[-1]) if isinstance(layout, str) else layout
            for layout, x in zip(given, signature.inputs, strict=True)
        ]
        if isinstance(layer, layers.Dense):
            self._reorder(node, "weight", orders[0], axis=0)
            return "same"
        if isinstance(layer, layers.Concat):
            return _joined(orders)
        alike = all(np.array_equal(order, orders[0]) for order in orders)
        if alike and isinstance(layer, (*_FEATURE_BY_FEATURE, layers.Flatten)):
            self._reorder_outputs(node, orders[0])
            return orders[0]
        return self._give_up(node)

    def _makes_image(self, node: Node) -> bool:
        """Whether a node reshapes flat features into an image with several channels and pixels."""
        if not isinstance(node.layer, layers.Reshape):
            return False
        (x,), (y,) = self._signatures[node.name].inputs, self._signatures[node.name].outputs
        if x.ndim != 2 or y.shape[-1] in (1, x.shape[1]):
            return False
        if readers := self._readers(node):
            return any(isinstance(n.layer, _ON_IMAGES) and n.channels == "last" for n in readers)
        return _looks_like_image(y.shape)

    def _unflatten(self, reshape: Node, given: Layout) -> Layout:
        """Reorder the outputs of the dense layer that is reshaped into an image."""
        order = _flat_order(self._signatures[reshape.name].outputs[0].shape[1:])
        chain = [node for node in self._chain(reshape) if node]
        alone = all(len(node.inputs) == self._graph.uses[node.name] == 1 for node in chain)
        if chain and alone and isinstance(chain[-1].layer, layers.Dense):
            for node in chain:
                self._reorder_outputs(node, order)
        elif not np.array_equal(given, order):
            for node in self._readers(reshape) or chain:
                self._give_up(node)
        return "image"

    def _readers(self, node: Node) -> list[Node]:
        """The first layers after a node that show by their type which axis has the channels."""
        reached, found = {node.name}, []
        for later in self._graph:
            if not later.measures and reached & set(map(producer, later.inputs)):
                if isinstance(later.layer, _ON_IMAGES + _CHANNELS_LAST + _MOVING_AXES):
                    found.append(later)
                else:
                    reached.add(later.name)
        return found

    def _chain(self, node: Node) -> list[Node | None]:
        """The layers before a node, back to the first that mixes features; None is a data field."""
        before = self._graph.by_name.get(node.inputs[0])
        if before and isinstance(before.layer, _FEATURE_BY_FEATURE):
            return [before, *self._chain(before)]
        return [before]

    def _reorder_outputs(self, node: Node, order: np.ndarray) -> None:
        signature = self._signatures[node.name]
        for name, shape in _shapes(signature).items():
            if shape[-1] == len(order):
                self._reorder(node, name, order, axis=len(shape) - 1)

    def _reorder(self, node: Node, name: str, order: np.ndarray, axis: int) -> None:
        key = node.stored_name(name), 1 - axis if node.options(name).transpose else axis
        if not np.array_equal(self.orders.setdefault(key, order), order):
            self.unsure.append((key[0], node))

    def _give_up(self, node: Node) -> Layout:
        """Note that a node gets its features in an unknown order."""
        names = _shapes(self._signatures[node.name])
        self.unsure += [(node.stored_name(name), node) for name in names]
        return "same" if isinstance(node.layer, _CHANNELS_LAST) else "unknown"


def _shapes(signature: Signature) -> dict[str, tuple[int, ...]]:
    """The shapes of a layer's parameters and state, by short name."""
    parameters = {name: parameter.shape for name, parameter in signature.parameters.items()}
    return parameters | {name: state.shape for name, state in signature.state.items()}


def _looks_like_image(shape: tuple[int, ...]) -> bool:
    """Whether a shape is ``[batch, height, width, channels]``, to judge by its short last axis."""
    return len(shape) == 4 and (shape[3] <= 4 or shape[3] < min(shape[1:3]))


def _flat_order(image: tuple[int, ...]) -> np.ndarray:
    """PyTorch's index of each feature of a flattened image, whose shape has the channels last."""
    indices = np.arange(math.prod(image)).reshape(image[-1], *image[:-1])
    return np.moveaxis(indices, 0, -1).ravel()


def _pyramid_order(layer: layers.Spp, signature: Signature) -> np.ndarray:
    """PyTorch's index of each feature of a pyramid, whose levels are flattened images."""
    bins = [2 ** (level * (signature.inputs[0].ndim - 2)) for level in range(layer.levels)]
    channels = signature.outputs[0].shape[1] // sum(bins)
    return _joined([_flat_order((count, channels)) for count in bins])


def _joined(orders: list[np.ndarray]) -> np.ndarray:
    """The order of concatenated features, from that of each part."""
    starts = np.cumsum([0, *map(len, orders[:-1])])
    return np.concatenate([order + start for order, start in zip(orders, starts, strict=True)])
