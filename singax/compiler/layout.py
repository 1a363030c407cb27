"""The layout pass, which inserts the transposes that ``channels: first`` and ``whole_batch`` need.

In a channels-first (NCHW) net, arrays stay channels-last between layers for as long as those layers
allow. Usually one transpose remains after the input, and one before a flatten or an output.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from singax.graph import Graph, Node
from singax.graph.node import edge, producer
from singax.graph.shapes import Signature
from singax.graph.views import View, channels_first, channels_last, is_image, view_of
from singax.layers import (
    Activation,
    Add,
    Bias,
    Concat,
    Dropout,
    Eltwise,
    Exp,
    Layer,
    Log,
    Math,
    Permute,
    Power,
    Scale,
    Slice,
    Softmax,
    Split,
    StochasticDepth,
    Tile,
)
from singax.layers.layer import Arrays, Context, Inputs, Result

_ELEMENTWISE = (Add, Dropout, Eltwise, Exp, Log, Math, Power, StochasticDepth)
_ALONG_AN_AXIS = (Bias, Concat, Scale, Slice, Softmax, Split, Tile)


class LeadingAxis(Layer):
    """Adds or removes a leading axis of size 1, around a ``whole_batch`` layer."""

    add: bool
    moves_only: ClassVar = True

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (inputs[0][None] if self.add else inputs[0][0],), state


def lay_out(graph: Graph, signatures: Mapping[str, Signature]) -> Graph:
    """Replace a graph's ``channels: first`` and ``whole_batch`` with explicit layout changes."""
    if not any(node.channels == "first" or node.whole_batch for node in graph):
        return graph
    layout = _Layout()
    for node in graph:
        layout.add(node, signatures[node.name])
    outputs = tuple(layout.get(e, "plain", graph.by_name[producer(e)]) for e in graph.outputs)
    return Graph(tuple(layout.nodes), outputs)


class _Layout:
    """Builds the rewritten graph node by node, tracking the layout that each edge is in."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[str, View] = {}
        self._moved: dict[tuple[str, View], str] = {}
        self._ndim: dict[str, int] = {}

    def add(self, node: Node, signature: Signature) -> None:
        """Append a node, preceded by whatever layout changes its inputs need."""
        inputs = signature.inputs
        self._ndim.update((name, x.ndim) for name, x in zip(node.inputs, inputs, strict=True))
        images = [name for name in node.inputs if is_image(self._ndim[name], inputs)]
        follows = node.channels == "last" and not node.whole_batch
        arrives_last = any(self._made.get(name) == "last" for name in images)
        if follows and arrives_last and (layer := _for_channels_last(node.layer, inputs[0].ndim)):
            node = replace(node, layer=layer, channels="first")
        read = [self.get(e, view_of(node, self._ndim[e], inputs), node) for e in node.inputs]
        self.nodes.append(replace(node, inputs=tuple(read), channels="last", whole_batch=False))
        for index, y in enumerate(() if node.measures else signature.outputs):
            self._made[edge(node.name, index)] = view_of(node, y.ndim, inputs)
            self._ndim[edge(node.name, index)] = y.ndim

    def get(self, name: str, view: View, reader: Node) -> str:
        """The edge that holds ``name`` in the layout ``view``, adding a conversion on first use."""
        made = self._made.get(name, "plain")
        if view == made:
            return name
        if (name, view) not in self._moved:
            source = name if view == "plain" else self.get(name, "plain", reader)
            move = _move(made if view == "plain" else view, self._ndim[name], view != "plain")
            self._moved[name, view] = moved = f"{name}^{view}"
            self.nodes.append(
                Node(moved, move, (source,), remat=reader.remat, covers=reader.covers)
            )
        return self._moved[name, view]


def _move(view: View, ndim: int, inwards: bool) -> Layer:
    """The layer that converts an array into the layout ``view``, or else back out of it."""
    if view == "row":
        return LeadingAxis(add=inwards)
    return Permute(order=channels_last(ndim) if inwards else channels_first(ndim))


def _for_channels_last(layer: Layer, ndim: int) -> Layer | None:
    """The equivalent of a channels-first ``layer`` on channels-last arrays, or None."""
    kind = type(layer)
    if kind in _ELEMENTWISE or (Activation in kind.__bases__ and _is_built_in(kind)):
        return layer
    if kind not in _ALONG_AN_AXIS or not isinstance(layer, _ALONG_AN_AXIS):
        return None
    axes = layer.axis if isinstance(layer.axis, tuple) else (layer.axis,)
    if len(axes) != 1:  # several axes would change their order in a parameter
        return None if axes else layer
    place = channels_last(ndim).index(axes[0] % ndim)
    return layer.model_copy(update={"axis": place - ndim})


def _is_built_in(kind: type) -> bool:
    """Whether an activation class is singax's own. A user's may not be elementwise."""
    return kind.__module__ == Activation.__module__
