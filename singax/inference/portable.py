"""A model as one function of any number of rows: preprocessing, the net, and the target's units."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
from singax.inference import interface
from singax.inference.readout import readout
from singax.kernels import Kernels
from singax.layers import Context
from singax.layers.layer import Arrays, Spec

if TYPE_CHECKING:
    from singax.inference.run import Run

_BEFORE = "data.transforms"


def portable_run(run: "Run", layers: Sequence[str]) -> Portable:
    """What `Run.predict` does with arrays."""
    schema, section = run.schema, run.job.data
    encodings = {
        name: schema.encoding(name) for name in run.net.optimized_graph("test", layers).fields
    }
    meanings = {name: readout(run.net, name) for name in layers}

    def before(batch: Arrays) -> Arrays:
        encoded = {name: interface.encoded(encodings[name], x) for name, x in batch.items()}
        return augment(section, schema, encoded, training=False)

    def after(outputs: Arrays) -> Arrays:
        return {k: interface.restored(schema, meanings[k], y) for k, y in outputs.items()}

    rows = {name: interface.row_spec(encoding) for name, encoding in encodings.items()}
    model = portable_net(run.net, (run.params, run.state), layers, rows, before, after)
    metadata = {
        "singax_format": FORMAT,
        "step": run.step,
        "checkpoint": run.checkpoint,
        "inputs": {name: interface.describe_input(each) for name, each in encodings.items()},
        "outputs": {name: interface.describe_output(schema, m) for name, m in meanings.items()},
    }
    places = {_BEFORE: (run.job.at("data", "transforms"), _BEFORE), **model.places}
    return replace(model, name=run.job.name or model.name, metadata=metadata, places=places)


def portable_net(
    net: Net,
    weights: tuple[Arrays, Arrays],
    layers: Sequence[str],
    rows: Mapping[str, Spec],
    before: Callable[[Arrays], Arrays] = dict,
    after: Callable[[Arrays], Arrays] = dict,
) -> Portable:
    """The test phase in float32 and in the reference forms. ``rows`` has one row of each input."""
    if taken := [name for name in layers if name in rows]:
        raise InputError(f'"{taken[0]}" is the name of an input, so an output cannot have it')
    net = Net(net.graph, net.fields, Kernels("reference"))
    graph, weights = net.optimized_graph("test", layers), jax.device_get(weights)
    # Where rows meet, as along Caffe's axis 0, the weights are made for one batch size.
    fixed = Graph(tuple(n for n in net.phases["test"] if n.name in graph.by_name)).mixes_rows
    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {
        name: Spec((net.fields[name].shape[0] if fixed else batch, *row.shape), row.dtype)
        for name, row in rows.items()
    }

    def predict(*arrays: Array) -> list[Array]:
        problems = Problems()
        with problems.gather(subject=_BEFORE), jax.named_scope(_BEFORE):
            fields = _for_any_batch(before, dict(zip(inputs, arrays, strict=True)))
        problems.check()
        outputs = after(dict(zip(layers, _outputs(net, graph, weights, fields), strict=True)))
        return [outputs[name] for name in layers]

    places = {node.name: (node.position, node.subject) for node in graph}
    jaxpr = jax.make_jaxpr(predict)(*inputs.values())
    return Portable("singax", jaxpr, inputs, tuple(layers), places, {})


def _outputs(net: Net, graph: Graph, weights: tuple[Arrays, Arrays], fields: Arrays) -> list[Array]:
    problems = Problems()
    values = {name: Value(array) for name, array in fields.items()}

    def run(node: Node, inputs: list[Value]) -> list[Value]:
        call = net.call(Context("test"), jax.random.key(0))  # a trace may be given up, key and all
        return call.run_node(node, *weights, inputs)[0]

    for node in graph:
        with problems.gather(node.position, node.subject), jax.named_scope(node.name):
            made = _for_any_batch(functools.partial(run, node), [values[e] for e in node.inputs])
        problems.check()
        values.update((edge(node.name, index), value) for index, value in enumerate(made))
    return [values[name].array for name in graph.outputs]


def _for_any_batch(function: Callable[..., Any], inputs: Any) -> Any:
    """``function(inputs)``. One that needs the batch size as a number is applied row by row."""
    try:
        return function(inputs)
    except Exception as error:  # it was traced before, so only the symbolic size can be the cause
        cause = str(error).partition("\n")[0]

    def one_row(row: Any) -> Any:
        return jax.tree.map(lambda y: y[0], function(jax.tree.map(lambda x: x[None], row)))

    with jax.core.eval_context():
        independent = _agree(function, jax.vmap(one_row), inputs)
    if not independent:
        raise InputError(
            "it needs to know the batch size, and a row's result depends on the other rows",
            detail=cause,
            hint="in place of len(x) write x.shape[0], which may stand for any size",
        )
    return jax.vmap(one_row)(inputs)


def _agree(whole: Callable[..., Any], by_row: Callable[..., Any], inputs: Any) -> bool:
    """Whether two functions give the same on three random rows."""
    random = np.random.default_rng(0)

    def drawn(x: Array) -> Array:
        return jnp.asarray(random.uniform(0, 2, (3, *x.shape[1:])).astype(x.dtype))

    batch = jax.tree.map(drawn, inputs)
    ours, theirs = map(jax.tree.leaves, jax.jit(lambda b: (whole(b), by_row(b)))(batch))
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
