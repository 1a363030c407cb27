"""The pass that makes a causal net continue a sequence, instead of computing all of it again.

A layer either works on each position alone, and stays, or has a form with a cache. Only exact types
count, since a user's subclass may compute something else.
"""

from collections.abc import Mapping
from dataclasses import replace

from singax import layers
from singax.compiler.decoding.cached_layers import (
    CachedAttention,
    CachedConv,
    CachedPositions,
    CachedRecurrent,
    LastToken,
)
from singax.compiler.fusion.rewrite import tied_to
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.graph.shapes import Signature
from singax.layers import Attention, Conv, Dense, Embed, Gru, Lstm, PositionEmbed, Reshape, Rnn
from singax.layers.layer import Layer
from singax.layers.shapes import margins, per_axis

_ELEMENTWISE = (
    *(layers.Add, layers.Eltwise, layers.Math, layers.Exp, layers.Log, layers.Power),
    *(layers.Dropout, layers.StochasticDepth, layers.OneHot),
    *(k for k in layers.Activation.__subclasses__() if k.__module__ == layers.Relu.__module__),
)
_ON_LAST_AXIS = (Dense, layers.LayerNorm, layers.RmsNorm, layers.Prelu)
_ON_NAMED_AXES = (
    *(layers.Softmax, layers.Concat, layers.Slice, layers.Split, layers.Tile),
    *(layers.Scale, layers.Bias),
)


def first_uncacheable(graph: Graph, signatures: Mapping[str, Signature]) -> Node | None:
    """The first layer of a wired graph on one field of tokens that keeps it from having a cache."""
    for node in graph:
        if not _continued(node, signatures[node.name], graph.fields[0], capacity=1):
            return node
    return None


def context_limit(graph: Graph, signatures: Mapping[str, Signature], usual: int) -> int | None:
    """The most tokens that a cache may hold: ``usual``, or fewer if a position table is shorter.

    It is None for a graph that only carries a state, as recurrent and conv layers do.
    """
    limits = [usual for node in graph if type(node.layer) is Attention]
    for node in graph:
        if type(node.layer) is PositionEmbed:
            limits += usual, node.layer.max_length or signatures[node.name].inputs[0].shape[1]
    return min(limits, default=None)


def with_cache(graph: Graph, signatures: Mapping[str, Signature], capacity: int) -> Graph:
    """The graph that continues a sequence of up to ``capacity`` tokens, and outputs its last position.

    The cache is the carried state of its layers.
    """
    (tokens,) = graph.fields
    nodes = [n for node in graph for n in _continued(node, signatures[node.name], tokens, capacity)]
    return _last_position_only(replace(graph, nodes=tuple(nodes)), tokens)


def _continued(node: Node, signature: Signature, tokens: str, capacity: int) -> list[Node]:
    """The nodes that do a node's work on the next positions of a sequence; none if there are none."""
    layer, x = node.layer, signature.inputs[0]
    aligned = len({y.shape[:2] for y in (*signature.inputs, *signature.outputs)}) == 1
    if not aligned or node.whole_batch or (node.channels == "first" and x.ndim > 2):
        return []
    if type(layer) is Attention:
        return _attention(node, layer, signature, capacity) if layer.causal else []
    if type(layer) is Conv:
        return _conv(node, layer, tokens) if x.ndim == 3 else []
    new: Layer | None = layer if _is_position_wise(node, signature) else None
    if type(layer) is PositionEmbed:
        whole = layer.model_copy(update={"max_length": layer.max_length or x.shape[1]})
        new = CachedPositions(layer=whole, capacity=capacity)
    elif type(layer) is Rnn or type(layer) is Gru or type(layer) is Lstm:
        new = None if layer.bidirectional or node.inputs[1:] else CachedRecurrent(layer=layer)
    elif type(layer) is Reshape:
        new = Reshape(shape=(0, *signature.outputs[0].shape[2:]))
    elif type(layer) is Embed:  # No token is negative, so that mask would only cost time.
        new = layer.model_copy(update={"padding": None}) if (layer.padding or 0) < 0 else layer
    return [replace(node, layer=new)] if new else []


def _is_position_wise(node: Node, signature: Signature) -> bool:
    """Whether each position of a layer's outputs follows from that position of its inputs alone."""
    layer, ndim = node.layer, signature.inputs[0].ndim
    if any(x.ndim != ndim for x in signature.inputs):
        return False
    if type(layer) is layers.BatchNorm:
        return ndim > 2 and not layer.batch_statistics
    if type(layer) in _ON_NAMED_AXES and isinstance(layer, _ON_NAMED_AXES):
        axes = layer.axis if isinstance(layer.axis, tuple) else (layer.axis,)
        by_example = type(layer) in (layers.Scale, layers.Bias) and len(node.inputs) > 1
        return not by_example and all(axis % ndim > 1 for axis in axes)
    return type(layer) in _ELEMENTWISE or (type(layer) in _ON_LAST_AXIS and ndim > 2)


def _attention(node: Node, layer: Attention, signature: Signature, capacity: int) -> list[Node]:
    """Attention as four dense layers, which read its stored weights, around a `CachedAttention`."""

    def projection(part: str, name: str, source: str) -> Node:
        stored = tied_to(node, [f"{part}_weight", f"{part}_bias"])
        units = signature.parameters[f"{part}_weight"].shape[1]
        dense = Dense(units=units, bias=f"{part}_bias" in signature.parameters)
        params = {kind: stored[f"{part}_{kind}"] for kind in ("weight", "bias")}
        return replace(node, name=name, layer=dense, inputs=(source,), params=params)

    if len(set(node.inputs)) > 1:
        return []
    parts = [projection(p, f"{node.name}^{p}", node.inputs[0]) for p in ("query", "key", "value")]
    cached = CachedAttention(attention=layer, capacity=capacity)
    core = Node(f"{node.name}^cache", cached, tuple(part.name for part in parts))
    return [*parts, core, projection("output", node.name, core.name)]


def _conv(node: Node, layer: Conv, tokens: str) -> list[Node]:
    """A 1-D convolution that keeps the length is causal if all its padding is on the left."""
    (kernel,), (dilation,) = per_axis(layer.kernel, 1, "kernel"), per_axis(layer.dilation, 1, "")
    reach = (kernel - 1) * dilation
    padding = (0, 0) if isinstance(layer.padding, str) else margins(layer.padding, 1)[0]
    if per_axis(layer.stride, 1, "stride") != (1,) or padding != (reach, 0):
        return []
    cached = CachedConv(conv=layer.model_copy(update={"padding": 0}), reach=reach)
    return [replace(node, layer=cached, inputs=(*node.inputs, tokens))]


def _last_position_only(graph: Graph, tokens: str) -> Graph:
    """Give only the last position to the layers that no cache depends on, such as the head."""
    cached = CachedAttention, CachedConv, CachedPositions, CachedRecurrent
    everywhere = {tokens}
    for node in reversed(graph.nodes):
        if node.name in everywhere or isinstance(node.layer, cached):
            everywhere.update([node.name, *map(producer, node.inputs)])
    nodes: dict[str, Node] = {}

    def at_last(name: str) -> str:
        if producer(name) not in everywhere:
            return name
        new = f"{name.replace(':', '^')}^last"
        return nodes.setdefault(new, Node(new, LastToken(), (name, tokens))).name

    for node in graph:
        inputs = node.inputs if node.name in everywhere else tuple(map(at_last, node.inputs))
        nodes[node.name] = replace(node, inputs=inputs)
    outputs = tuple(map(at_last, graph.outputs))
    return Graph(tuple(nodes.values()), outputs)
