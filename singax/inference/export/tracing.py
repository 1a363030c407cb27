"""Tracing a model to one jaxpr for any batch size, which the ONNX and StableHLO writers take."""

import functools
import logging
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
from singax.exporters.portable import FORMAT, Portable, allowing_float64
from singax.graph import Graph, Node
from singax.graph.node import edge
from singax.graph.tasks import FieldSpecs
from singax.inference.export import signature
from singax.inference.export.columns import ColumnInputs
from singax.inference.saved_model import SavedModel
from singax.inference.token_arrays import MASK
from singax.kernels import Kernels
from singax.layers import Context
from singax.layers.layer import Arrays, Spec
from singax.layers.masks import PADDING

log = logging.getLogger("singax")

_TRANSFORMS_SCOPE = "data.transforms"


def trace_model(model: SavedModel, layers: Sequence[str], *, float64: bool = False) -> Portable:
    """Trace what `Run.predict` does to arrays: preprocessing, the net, calibration and the units.

    Args:
        float64: Take a table, or an array with an offset, as float64, and give a table's target so.
            A table with ``columns`` always has it.
    """
    schema, job = model.schema, model.job
    _, heads, fields, _ = model.output_set(layers)
    if MASK in schema.encodings and any(schema.raw[name].padded for name in fields):
        fields = tuple(name for name in schema.encodings if name in (*fields, MASK))
    encodings = {name: schema.encoding(name) for name in fields}
    columns = ColumnInputs(encodings, getattr(job.data.train, "columns", None) or ())
    encodings = {name: each for name, each in encodings.items() if name not in columns.fields}
    asked, float64 = float64, float64 or bool(columns.fields)
    dtype = np.float64 if float64 else np.float32

    def preprocess(batch: Arrays) -> Arrays:
        with allowing_float64(float64):
            encoded = {k: signature.encode_input(each, batch[k]) for k, each in encodings.items()}
            encoded |= columns.encode(batch)
        if MASK in encoded and schema.raw[MASK].padded:
            real = encoded[MASK] != 0
            encoded |= {
                k: jnp.where(real, x, PADDING) for k, x in encoded.items() if schema.raw[k].padded
            }
        return augment(job.data, schema, encoded, training=False)

    def postprocess(outputs: Arrays) -> Arrays:
        if model.calibration.temperature and (main := model.supervised):
            resolve = model.net.phases["test"].resolve
            outputs = {
                k: main.calibrated(model.calibration, resolve(k), y) for k, y in outputs.items()
            }
        with allowing_float64(float64):
            return {
                k: signature.restore_output(schema, heads[k], y, dtype) for k, y in outputs.items()
            }

    rows = {name: signature.row_spec(encoding, dtype) for name, encoding in encodings.items()}
    traced = trace_net(
        model.net, model.weights, layers, columns.rows | rows, preprocess, postprocess
    )
    if asked and not traced.has_float64:
        log.warning(
            "float64 changes nothing: the model has no table, and no large values to centre"
        )
    if model.net.precision != "f32":
        message = (
            "the export computes in float32 and predict in %s, so their results differ a little"
        )
        log.warning(message, model.net.precision)
    _warn_of_losses(signature.precision_losses(schema, fields, heads.values(), dtype), float64)
    inputs = {name: signature.describe_input(each, dtype) for name, each in encodings.items()}
    metadata: dict[str, Any] = {
        "singax_format": FORMAT,
        "step": model.step,
        "checkpoint": model.checkpoint,
        "inputs": columns.describe() | inputs,
        "outputs": {name: signature.describe_output(schema, head) for name, head in heads.items()},
    }
    if stated := model.stated_calibration:
        for name in filter(model.is_calibrated, heads):
            metadata["outputs"][name]["calibration"] = stated
    metadata |= signature.describe_tokenizer(encodings.values())
    places = {_TRANSFORMS_SCOPE: (job.at("data", "transforms"), _TRANSFORMS_SCOPE), **traced.places}
    return replace(traced, name=job.name or traced.name, metadata=metadata, places=places)


def _warn_of_losses(losses: list[str], float64: bool) -> None:
    if losses:
        dtype = "float64" if float64 else "float32"
        cause = f"the exported model can differ from predict, since its numbers are {dtype}"
        hint = [] if float64 else ["hint: export with --float64, or float64=True in Python"]
        log.warning("%s", "\n  ".join([cause, *losses, *hint]))


def trace_net(
    net: Net,
    weights: tuple[Arrays, Arrays],
    layers: Sequence[str],
    rows: Mapping[str, Spec],
    preprocess: Callable[[Arrays], Arrays] = dict,
    postprocess: Callable[[Arrays], Arrays] = dict,
) -> Portable:
    """Trace a net's test phase in float32, with the reference kernels and constant weights.

    The batch size is left open, and so is the length of padded fields if the layers allow it.

    Args:
        layers: The outputs.
        rows: The shape and type of one row of each input, before ``preprocess``.
    """
    if taken := [name for name in layers if name in rows]:
        raise InputError(f'"{taken[0]}" is the name of an input, so an output cannot have it')
    net = Net(net.graph, FieldSpecs(net.lengths.fields, net.targets), Kernels("reference"))
    trace = functools.partial(_trace, net, jax.device_get(weights), layers, preprocess, postprocess)
    lengths = net.lengths
    if not (padded := [name for name in lengths.padded if name in rows]):
        return trace(rows)
    if obstacle := lengths.cut(1).obstacle:
        cause = f"{obstacle.subject} needs"
    else:
        (length,) = jax.export.symbolic_shape("length", constraints=[f"length <= {lengths.limit}"])
        try:
            return trace({**rows, **{k: Spec((length,), rows[k].dtype) for k in padded}}, length)
        except Exception:  # If the length is not the cause, it is raised again below.
            cause = "a layer is exported only for"
    message = "%s a fixed length, so the exported model takes rows that are padded to %s tokens"
    log.warning(message, cause, f"{lengths.limit:,}")
    return trace(rows)


def _trace(
    net: Net,
    weights: tuple[Arrays, Arrays],
    layers: Sequence[str],
    preprocess: Callable[[Arrays], Arrays],
    postprocess: Callable[[Arrays], Arrays],
    rows: Mapping[str, Spec],
    length: Any = None,
) -> Portable:
    """`trace_net` for inputs with these ``rows``, which may have a symbolic ``length``."""
    graph = net.optimized_graph("test", layers)
    # A net that mixes examples, as along Caffe's axis 0, has weights for one batch size only.
    fixed_batch = Graph(tuple(n for n in net.phases["test"] if n.name in graph.by_name)).mixes_rows
    (batch,) = jax.export.symbolic_shape("batch", scope=getattr(length, "scope", None))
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
    # The net keeps its types, whatever those of the inputs.
    unwidened = jax.enable_x64(jax.enable_x64.value)(predict)
    with allowing_float64(any(spec.dtype == np.float64 for spec in inputs.values())):
        jaxpr = jax.make_jaxpr(unwidened)(*inputs.values())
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
    return [net.output(values[name]) for name in graph.outputs]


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
        row = (2 if jax.export.is_symbolic_dim(size) else size for size in x.shape[1:])
        return jnp.asarray(random.uniform(0, 2, (3, *row)).astype(x.dtype))

    batch = jax.tree.map(random_like, inputs)
    ours, theirs = map(jax.tree.leaves, jax.jit(lambda b: (whole(b), by_row(b)))(batch))
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
