"""Fusing dropout and a residual sum into the layer norm or RMS norm after them."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import InstanceOf

from singax.graph import Graph, Node
from singax.graph.node import edge
from singax.layers import Add, Dropout, LayerNorm, RmsNorm, masks
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec


class ResidualNorm(Layer):
    """``norm(dropout(x) + residual)``, where dropout and the residual are optional.

    With ``return_sum`` the norm's input is a second output. A pre-norm block's skip connection reads
    that, and so the norm's backward pass receives both gradients, and adds them as it goes.
    """

    arity: ClassVar = (1, 2)
    norm: InstanceOf[LayerNorm] | InstanceOf[RmsNorm]
    dropout: InstanceOf[Dropout] | None
    return_sum: bool

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.norm.parameters(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, residual = inputs[0], inputs[1] if len(inputs) > 1 else None
        summed = replace(context, masks=(masks.intersection(context.masks),))
        if not self.norm.has_kernel(x, summed):
            x = self.dropout({}, {}, (x,), context)[0][0] if self.dropout else x
            x = x if residual is None else x + residual
            (y,), _ = self.norm(params, state, (x,), summed)
            return (y, x) if self.return_sum else (y,), state
        outputs = self.norm.bind(params, state, x, summed)(
            residual=residual,
            kept=self.dropout.kept(x, context) if self.dropout else None,
            rate=self.dropout.rate if self.dropout else 0.0,
            return_sum=self.return_sum,
        )
        return outputs if self.return_sum else (outputs,), state


def fuse_norms(graph: Graph) -> Graph:
    """Give each layer norm and RMS norm the sum, and the dropout, that make its input."""
    for name in [node.name for node in graph if type(node.layer) in (LayerNorm, RmsNorm)]:
        if graph.by_name[name].partition != "model":
            graph = _fuse(graph, graph.by_name[name])
    return graph


def _fuse(graph: Graph, norm: Node) -> Graph:
    (source,) = norm.inputs
    after = graph.nodes[list(graph.by_name).index(norm.name) + 1 :]
    skips = {n.name: n for n in after if source in n.inputs and _casts(n) and _together(n, norm)}
    reads = 1 + sum(node.inputs.count(source) for node in skips.values())
    add = _absorbable(graph, source, Add, norm, reads)
    absorbed, inputs, dropout = [], norm.inputs, None
    if add and len(add.inputs) == 2:
        absorbed, inputs = [add], add.inputs
        for branch, residual in (inputs, inputs[::-1]):
            if dropout := _absorbable(graph, branch, Dropout, norm, 1):
                absorbed, inputs = [dropout, add], (*dropout.inputs, residual)
                break
    if not absorbed and not skips:
        return graph
    parts: dict[str, Any] = {"norm": norm.layer, "dropout": dropout.layer if dropout else None}
    layer = ResidualNorm(**parts, return_sum=bool(skips))
    covers = tuple(name for node in (*absorbed, norm) for name in node.covers)
    new = {norm.name: replace(norm, layer=layer, inputs=inputs, covers=covers)}
    for name, node in skips.items():
        read = tuple(edge(norm.name, 1) if each == source else each for each in node.inputs)
        new[name] = replace(node, inputs=read)
    gone = {node.name for node in absorbed}
    return replace(graph, nodes=tuple(new.get(n.name, n) for n in graph if n.name not in gone))


def _absorbable(graph: Graph, name: str, kind: type[Layer], norm: Node, reads: int) -> Node | None:
    """The node ``name``, if it is of that kind, runs with ``norm`` and is read only so often."""
    node = graph.by_name.get(name)
    found = node and type(node.layer) is kind and _together(node, norm)
    return node if found and graph.uses[name] == reads else None


def _casts(node: Node) -> bool:
    """Whether a node casts all its inputs to the compute dtype, as the norm does to its own."""
    layer = node.layer
    return not (node.measures or layer.moves_only) and type(layer).indices is Layer.indices


def _together(first: Node, second: Node) -> bool:
    """Whether two nodes run on the same devices, and in the same gradient checkpointing group."""
    return all(getattr(first, k) == getattr(second, k) for k in ("stage", "partition", "remat"))
