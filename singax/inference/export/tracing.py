"""Tracing a model to one jaxpr for any batch size, which the ONNX and StableHLO writers take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.compiler.lower import Value
from singax.data import augment
from singax.exporters.portable import FORMAT, Portable
from singax.graph import Graph, Node
from singax.graph.node import edge
from singax.inference.export import signature
from singax.inference.heads import head_of
from singax.inference.saved_model import SavedModel
from singax.kernels import Kernels
from singax.layers import Context
from singax.layers.layer import Arrays, Spec

_TRANSFORMS_SCOPE = "data.transforms"


def trace_model(model: SavedModel, layers: Sequence[str]) -> Portable:
    """Trace what `Run.predict` does to arrays: preprocessing, the net and the target's units."""
    schema, job = model.schema, model.job
    fields = model.net.optimized_graph("test", layers).fields
    encodings = {name: schema.encoding(name) for name in fields}
    heads = {name: head_of(model.net, name) for name in layers}

    def preprocess(batch: Arrays) -> Arrays:
        encoded = {name: signature.encode_input(encodings[name], x) for name, x in batch.items()}
        return augment(job.data, schema, encoded, training=False)

    def postprocess(outputs: Arrays) -> Arrays:
        return {k: signature.restore_output(schema, heads[k], y) for k, y in outputs.items()}

    rows = {name: signature.row_spec(encoding) for name, encoding in encodings.items()}
    traced = trace_net(model.net, model.weights, layers, rows, preprocess, postprocess)
    metadata = {
        "singax_format": FORMAT,
        "step": model.step,
        "checkpoint": model.checkpoint,
        "inputs": {name: signature.describe_input(each) for name, each in encodings.items()},
        "outputs": {name: signature.describe_output(schema, head) for name, head in heads.items()},
    }
    places = {_TRANSFORMS_SCOPE: (job.at("data", "transforms"), _TRANSFORMS_SCOPE), **traced.places}
    return replace(traced, name=job.name or traced.name, metadata=metadata, places=places)


def trace_net(
    net: Net,
    weights: tuple[Arrays, Arrays],
    layers: Sequence[str],
    rows: Mapping[str, Spec],
    preprocess: Callable[[Arrays], Arrays] = dict,
    postprocess: Callable[[Arrays], Arrays] = dict,
) -> Portable:
    """Trace a net's test phase in float32, with the reference kernels and constant weights.

    Args:
        layers: The outputs.
        rows: The shape and type of one row of each input, before ``preprocess``.
    """
    if taken := [name for name in layers if name in rows]:
        raise InputError(f'"{taken[0]}" is the name of an input, so an output cannot have it')
    net = Net(net.graph, net.fields, Kernels("reference"))
    graph, weights = net.optimized_graph("test", layers), jax.device_get(weights)
    # A net that mixes examples, as along Caffe's axis 0, has weights for one batch size only.
    fixed_batch = Graph(tuple(n for n in net.phases["test"] if n.name in graph.by_name)).mixes_rows
    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {
        name: Spec((net.fields[name].shape[0] if fixed_batch else batch, *row.shape), row.dtype)
        for name, row in rows.items()
    }

    def predict(*arrays: Array) -> list[Array]:
        problems = Problems()
        with problems.gather(subject=_TRANSFORMS_SCOPE), jax.named_scope(_TRANSFORMS_SCOPE):
            fields = _call_with_symbolic_batch(preprocess, dict(zip(inputs, arrays, strict=True)))
        problems.check()
        raw = _run_graph(net, graph, weights, fields)
        outputs = postprocess(dict(zip(layers, raw, strict=True)))
        return [outputs[name] for name in layers]

    places = {node.name: (node.position, node.subject) for node in graph}
    jaxpr = jax.make_jaxpr(predict)(*inputs.values())
    return Portable("singax", jaxpr, inputs, tuple(layers), places, {})


def _run_graph(
    net: Net, graph: Graph, weights: tuple[Arrays, Arrays], fields: Arrays
) -> list[Array]:
    """Compute a graph's outputs layer by layer, so that an error can name the layer's line."""
    problems = Problems()
    values = {name: Value(array) for name, array in fields.items()}

    def run(node: Node, inputs: list[Value]) -> list[Value]:
        # A new key for each attempt, since a failed trace may have used the last one.
        call = net.call(Context("test"), jax.random.key(0))
        return call.run_node(node, *weights, inputs)[0]

    for node in graph:
        inputs = [values[name] for name in node.inputs]
        with problems.gather(node.position, node.subject), jax.named_scope(node.name):
            outputs = _call_with_symbolic_batch(functools.partial(run, node), inputs)
        problems.check()
        values.update((edge(node.name, index), value) for index, value in enumerate(outputs))
    return [values[name].array for name in graph.outputs]


def _call_with_symbolic_batch(function: Callable[..., Any], inputs: Any) -> Any:
    """Call ``function(inputs)``, or `jax.vmap` it over the rows if it needs a concrete batch size.

    Raises:
        InputError: It needs a concrete batch size, and also mixes the rows.
    """
    try:
        return function(inputs)
    except Exception as error:  # it was traced before, so only the symbolic size can be the cause
        cause = str(error).partition("\n")[0]

    def one_row(row: Any) -> Any:
        return jax.tree.map(lambda y: y[0], function(jax.tree.map(lambda x: x[None], row)))

    with jax.core.eval_context():
        independent = _agree_on_random_rows(function, jax.vmap(one_row), inputs)
    if not independent:
        raise InputError(
            "it needs to know the batch size, and a row's result depends on the other rows",
            detail=cause,
            hint="in place of len(x) write x.shape[0], which may stand for any size",
        )
    return jax.vmap(one_row)(inputs)


def _agree_on_random_rows(
    whole: Callable[..., Any], by_row: Callable[..., Any], inputs: Any
) -> bool:
    """Whether two functions give the same results on three random rows shaped like ``inputs``."""
    random = np.random.default_rng(0)

    def random_like(x: Array) -> Array:
        return jnp.asarray(random.uniform(0, 2, (3, *x.shape[1:])).astype(x.dtype))

    batch = jax.tree.map(random_like, inputs)
    ours, theirs = map(jax.tree.leaves, jax.jit(lambda b: (whole(b), by_row(b)))(batch))
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
