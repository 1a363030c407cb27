"""The graph interpreter. Traced by ``jax.jit``, it lowers a wired graph to one XLA program."""

import functools
import itertools
import zlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from singax.base.errors import InputError, Problems
from singax.compiler.noise import call_layer
from singax.compiler.sharding import Split
from singax.graph import Graph, Node
from singax.graph.node import edge
from singax.layers.layer import Arrays, Context, Spec, State


class Value(NamedTuple):
    """The value of a graph edge: an array, or a metric's sums, and its padding mask."""

    array: Any
    mask: Array | None = None


def named_key(key: Array, name: str) -> Array:
    """Derive a random key from a name, so that adding a layer does not change the others' keys."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


@dataclass(frozen=True)
class Call:
    """Runs a graph or a single node, with the settings that all layers of a forward pass share.

    Attributes:
        context: The phase, kernels and example weights, from which each layer's context is made.
        key: The step's random key.
        dtype: The compute dtype, for mixed precision. Losses, metrics, parameters and state stay
            float32 or wider.
        frozen: The names of the parameters that get no gradient.
        mesh: The device mesh that the layers are sharded over, or None on one device.
    """

    context: Context
    key: Array | None = None
    dtype: Any = jnp.float32
    frozen: Collection[str] = ()
    mesh: Mesh | None = None

    def run(
        self, graph: Graph, params: Arrays, state: Arrays, batch: Arrays
    ) -> tuple[dict[str, Value], dict[str, Array]]:
        """Run a wired graph on a batch, and return the value of every edge and the new state."""
        values = {name: Value(jnp.asarray(batch[name])) for name in graph.fields}
        return self.run_edges(graph, params, state, values)

    def run_edges(
        self, graph: Graph, params: Arrays, state: Arrays, given: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Array]]:
        """Run a graph, such as one pipeline stage, from the ``given`` values of its incoming edges.

        In training, each group of adjacent nodes with the same ``remat`` runs under
        ``jax.checkpoint``.
        """
        values, state = dict(given), dict(state)
        for remat, group in itertools.groupby(graph, lambda node: node.remat):
            nodes = list(group)
            run: Callable[..., Any] = functools.partial(self._run_nodes, nodes)
            if remat and self.context.training:
                run = jax.checkpoint(run)
            read = {name: values[name] for n in nodes for name in n.inputs if name in values}
            made, changed = run(params, state, read)
            values.update(made)
            state.update(changed)
        return values, state

    def _run_nodes(
        self, nodes: Iterable[Node], params: Arrays, state: Arrays, read: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Array]]:
        values, changed = dict(read), dict[str, Array]()
        state = ChainMap(changed, dict(state))  # layers that share statistics update them in turn
        for node in nodes:
            outputs, new = self.run_node(node, params, state, [values[e] for e in node.inputs])
            values.update((edge(node.name, i), value) for i, value in enumerate(outputs))
            changed.update(new)
        return {name: value for name, value in values.items() if name not in read}, changed

    def run_node(
        self, node: Node, params: Arrays, state: Arrays, inputs: list[Value]
    ) -> tuple[list[Value], dict[str, Array]]:
        """Run one node, and return its outputs and its new state by stored name."""
        layer, problems = node.layer, Problems()
        with problems.gather(node.position, node.subject), jax.named_scope(node.name):
            specs = [Spec(value.array.shape, value.array.dtype) for value in inputs]
            dtype = jnp.float32 if node.measures else self.dtype
            indices = layer.indices(*specs)
            arrays = tuple(
                value.array if i in indices or layer.moves_only else _cast(value.array, dtype)
                for i, value in enumerate(inputs)
            )
            split = Split(self.mesh, node.partition)
            own = {
                name: _cast(self._parameter(node, name, param.shape, params), dtype)
                for name, param in layer.parameters(*specs).items()
            }
            kept = {k: (node.state_name(k, v), v) for k, v in layer.state(*specs).items()}
            variables = {short: _state(state, *entry) for short, entry in kept.items()}
            context = self._context(node, inputs, split)
            if own:  # XLA propagates sharding to parameter-free layers
                own, arrays = jax.tree.map(split.parameter, own), tuple(map(split.input, arrays))
            outputs, new = call_layer(layer, own, variables, arrays, context)
            if (own or node.partition == "none") and not node.measures:
                outputs = tuple(map(split.output, outputs))
            masks = [None if node.measures else layer.mask(y, arrays, context) for y in outputs]
        problems.check()
        stored = {kept[short][0]: array for short, array in new.items()}
        changed = {k: v.astype(state[k].dtype) for k, v in stored.items() if k in state}
        return list(map(Value, outputs, masks)), changed

    def _context(self, node: Node, inputs: list[Value], split: Split) -> Context:
        rows = inputs[0].array.shape[0] if inputs and inputs[0].array.ndim else 1
        # A fused node draws the random numbers of its first layer.
        name = node.covers[0] if len(node.covers) > 1 else node.name
        return replace(
            self.context,
            kernels=split.kernels(self.context.kernels, rows),
            key=None if self.key is None else functools.partial(named_key, self.key, name),
            masks=tuple(value.mask for value in inputs),
            frozen=node.frozen,
        )

    def _parameter(self, node: Node, name: str, shape: tuple[int, ...], params: Arrays) -> Array:
        stored_name = node.stored_name(name)
        if node.options(name).transpose:
            array = _stored(params, stored_name, (*shape[:-2], shape[-1], shape[-2])).mT
        else:
            array = _stored(params, stored_name, shape)
        return jax.lax.stop_gradient(array) if stored_name in self.frozen else array


def _state(state: Arrays, name: str, spec: State) -> Array:
    if spec.carry and name not in state:
        return jnp.full(spec.shape, spec.fill, jnp.float32)
    return _stored(state, name, spec.shape)


def _stored(arrays: Arrays, name: str, shape: tuple[int, ...]) -> Array:
    """Look up a parameter or state array, raising an `InputError` if it is absent or misshapen."""
    if name not in arrays:
        raise InputError(f'"{name}" is missing', hint="pass the params and state from net.init")
    if arrays[name].shape != shape:
        raise InputError(
            f"{name} is {list(arrays[name].shape)}, and this input needs {list(shape)}",
            hint="each row of the input must have the shape that the net was compiled for",
        )
    return jnp.asarray(arrays[name])


def _cast(array: Array, dtype: Any) -> Array:
    # Keep float64, which occurs only if the user has enabled it, to check gradients for instance.
    return array if array.dtype == jnp.float64 else array.astype(dtype)
