"""Recognising a trained net as one of Transformers' architectures, to name its weights for it.

The net's graph is compared with the family's, from the outputs back to the inputs. Layers may
have other names, and those that act only in training play no part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.graph import Graph, Node, select_phase
from singax.graph.node import producer
from singax.job.blocks import read_blocks
from singax.job.document import from_python
from singax.job.sections.net import RESERVED, entry_names, read_net
from singax.job.variables.scope import Scope
from singax.layers import Dense, Embed
from singax.pretrained.model import Model, with_inputs

_PASSED_THROUGH = ("dropout", "stochastic_depth", "identity", "stop_gradient")


@dataclass(frozen=True)
class Recognised:
    """A net as a pretrained model with one of its heads.

    Attributes:
        arrays: The weights, by the names of `Model.entries`.
        dense: A dense layer that follows a sentence embedding, as ``weight`` and perhaps ``bias``.
    """

    model: Model
    arrays: dict[str, np.ndarray]
    dense: dict[str, np.ndarray] | None = None


class _Mismatch(Exception):
    """Where a net parts from an architecture, and after how many layers that agree."""

    def __init__(self, node: Node | None, cause: str, agreeing: int) -> None:
        self.node, self.cause, self.agreeing = node, cause, agreeing


def recognise(
    net: Net, arrays: Mapping[str, np.ndarray], outputs: Sequence[str], model: Model, prefix: str
) -> Recognised:
    """Find the head with which ``model`` computes a net's ``outputs``, and its weights.

    Args:
        net: The net, without LoRA adapters.
        arrays: Its parameters and state.
        prefix: What the names of the model's layers start with in the net.

    Raises:
        InputError: No head does, so the export would give other results than the net.
    """
    graph = select_phase(net.graph, "test")
    edges = [_source(graph, graph.resolve(name)) for name in outputs]
    last = graph.by_name.get(edges[0]) if len(edges) == 1 else None
    dense = last if last and type(last.layer) is Dense else None
    mismatches = []
    for candidate in _candidates(model):
        match = _Match(net, graph, candidate, prefix)
        try:
            if dense and candidate.head == "sentence":
                match.outputs(dense.inputs)
                return Recognised(candidate, match.arrays(arrays), _own_arrays(net, dense, arrays))
            match.outputs(edges)
            return Recognised(candidate, match.arrays(arrays))
        except _Mismatch as mismatch:
            mismatches.append((mismatch, candidate))
    raise _refusal(*max(mismatches, key=lambda pair: pair[0].agreeing), prefix)


def _refusal(mismatch: _Mismatch, model: Model, prefix: str) -> InputError:
    node, body = (
        mismatch.node,
        [prefix + name for name in entry_names(from_python(model.family.body_entries()))],
    )
    hint = "export it as .onnx or .safetensors"
    if not (node and any(f"{node.name}/".startswith(f"{name}/") for name in body)):
        hint = (
            "Transformers has room for one dense layer after the model; "
            f"--layer {body[-1]} exports the model without your layers, and .onnx holds any net"
        )
    return InputError(
        f"the net is no {model.architecture}, so Transformers could not load it",
        node.position if node else None,
        detail=f"{node.subject}: {mismatch.cause}" if node else mismatch.cause,
        hint=hint,
    )


def _candidates(model: Model) -> list[Model]:
    """The model with each head that a net may end in, the likeliest first."""
    stated = {"pooled": "classification", "hidden": "base"}.get(model.head, model.head)
    whole = [head for head in model.heads if head not in ("hidden", "pooled")]
    found = [model.with_head(head) for head in sorted(whole, key=lambda head: head != stated)]
    return found + [each.without_normalization() for each in found if each.head == "sentence"]


def _source(graph: Graph, edge: str) -> str:
    """The edge that gives the same values in the test phase, and that some real layer computes."""
    while (node := graph.by_name.get(edge)) and node.layer.type_name in _PASSED_THROUGH:
        edge = node.inputs[0]
    return edge


def _own_arrays(net: Net, node: Node, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A layer's parameters by their short names, as it uses them."""
    own = {k: arrays[node.stored_name(k)] for k in net.signatures["test"][node.name].parameters}
    return {k: x.swapaxes(-1, -2) if node.options(k).transpose else x for k, x in own.items()}


class _Match:
    """Pairs the layers of a model ("theirs") with those of a net ("ours")."""

    def __init__(self, net: Net, graph: Graph, model: Model, prefix: str) -> None:
        problems = Problems()
        blocks = read_blocks(from_python(model.blocks()), RESERVED, Scope(None), problems)
        typed = len({node.inputs for node in graph if isinstance(node.layer, Embed)}) > 1
        entries = with_inputs(
            model.entries(), {"token_type_ids": "token_type_ids"} if typed else {}
        )
        declared = read_net(from_python(entries), blocks, None, problems)
        problems.check()
        self._net, self._ours, self._theirs = net, graph, select_phase(declared, "test")
        # A block's layer that has kept its name is that layer, which shows where a wire was moved.
        self._namesakes = {prefix + name: name for name in self._theirs.by_name if "/" in name}
        self._pairs: dict[str, str] = {}
        self._classifier = "logits" if model.head.endswith("classification") else None
        self._ends = list(self._theirs.outputs)
        if model.head == "base":
            self._ends.append(self._theirs.resolve(model.family.body_entries()[-1]["name"]))

    def outputs(self, edges: Sequence[str]) -> None:
        """Pair each of our outputs with one of theirs, and all the layers that lead to it."""
        for edge in edges:
            mismatches = []
            for end in self._ends:
                try:
                    self._pairs = self._paired(end, edge)
                    break
                except _Mismatch as mismatch:
                    mismatches.append(mismatch)
            else:
                raise max(mismatches, key=lambda mismatch: mismatch.agreeing)

    def _paired(self, end: str, edge: str) -> dict[str, str]:
        pairs, reader = dict(self._pairs), self._ours.by_name.get(producer(edge))
        waiting = [(end, edge, reader)]
        while waiting:
            their_edge, our_edge, reader = waiting.pop()
            their_edge, our_edge = _source(self._theirs, their_edge), _source(self._ours, our_edge)
            theirs, ours = self._theirs.by_name.get(their_edge), self._ours.by_name.get(our_edge)
            if theirs is None and self._is_input(their_edge, ours):
                continue
            moved = bool(pairs) and self._namesakes.get(our_edge, their_edge) != their_edge
            if not (theirs and ours) or moved or pairs.get(their_edge, our_edge) != our_edge:
                cause = f'it reads "{our_edge}", where the model reads its "{their_edge}"'
                raise _Mismatch(reader, cause, len(pairs))
            if their_edge not in pairs:
                if unlike := _difference(theirs, ours, any_units=their_edge == self._classifier):
                    same_type = type(theirs.layer) is type(ours.layer)
                    raise _Mismatch(ours, unlike, len(pairs) + int(same_type))
                pairs[their_edge] = our_edge
                waiting += [(*both, ours) for both in zip(theirs.inputs, ours.inputs, strict=True)]
        return pairs

    def _is_input(self, field: str, ours: Node | None) -> bool:
        """Whether our layer only makes one of the model's inputs from a data field."""
        if ours is None:
            return True
        turns = field == "pixel_values" and ours.layer.type_name == "permute"
        return turns and ours.inputs[0] not in self._ours.by_name

    def arrays(self, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Our arrays, by their names in the model."""
        found: dict[str, np.ndarray] = {}
        for name, our_name in self._pairs.items():
            theirs, ours = self._theirs.by_name[name], self._ours.by_name[our_name]
            own = _own_arrays(self._net, ours, stored)
            own |= {
                k: stored[ours.stored_name(k)] for k in self._net.signatures["test"][our_name].state
            }
            if isinstance(theirs.layer, Dense) and theirs.layer.bias:
                own.setdefault("bias", np.zeros(own["weight"].shape[1], np.float32))
            for short, array in own.items():
                array = array.swapaxes(-1, -2) if theirs.options(short).transpose else array
                first = found.setdefault(theirs.stored_name(short), array)
                if first is not array and not np.array_equal(first, array):
                    cause = "the model ties its output layer to its tokens, and the net does not"
                    raise _Mismatch(ours, cause, len(self._pairs))
        return found


def _difference(theirs: Node, ours: Node, *, any_units: bool) -> str | None:
    """How our layer computes something other than theirs, if it does."""
    if type(theirs.layer) is not type(ours.layer):
        return f"the model has {theirs.layer.type_name} here"
    if len(theirs.inputs) != len(ours.inputs):
        return f"it has {len(ours.inputs)} inputs, and the model's layer has {len(theirs.inputs)}"
    if (theirs.channels, theirs.whole_batch) != (ours.channels, ours.whole_batch):
        return "its channels or whole_batch is not the model's"
    ignored = {"padding"} if isinstance(ours.layer, Embed) else {"dropout"}
    if isinstance(ours.layer, Dense) and not ours.layer.bias:
        ignored.add("bias")
    if any_units:
        ignored.add("units")
    wanted, given = (node.layer.model_dump(mode="json", exclude=ignored) for node in (theirs, ours))
    for key, value in wanted.items():
        if given[key] != value:
            return f"it has {key}: {given[key]}, and the model has {value}".lower()
    return None
