"""Every registered layer exports, for any batch size."""

import jax
import numpy as np
import pytest
from exported import assert_agrees, written
from layers.calling import specs
from layers.definitions import DEFINITIONS
from layers.examples import EXAMPLES, TIME

from singax import Graph, Net, Node
from singax.graph.node import edge
from singax.inference.export.tracing import trace_net
from singax.kernels import Kernels
from singax.layers import Mask, Metric
from singax.layers.layer import Spec

PREDICTING = [e for e in EXAMPLES if not e.training and not isinstance(e.layer, Metric)]
# Between them, these have each way of reading a mask.
READS_THE_MASK = "attention avg_pool conv global_max_pool group_norm gru last lstm position_embed"
PADDED = {
    e.type: e
    for e in PREDICTING
    if e.is_sequence and e.padded == "alone" and e.type in READS_THE_MASK.split()
}

PADDED["rotary"] = next(e for e in PREDICTING if getattr(e.layer, "rotary", False))


def exported_with(example, *first):
    """The file, the net and its weights, and a batch. ``first`` goes between x0 and the layer."""
    rng = np.random.default_rng(0)
    drawn = [field.draw(rng) for field in example.inputs]
    batch = {
        f"x{i}": x.astype(np.float32) if x.dtype.kind == "f" else x for i, x in enumerate(drawn)
    }
    reads = [first[0].name if first else "x0", *list(batch)[1:]]
    batch |= {"length": np.int32([4, TIME, 0])} if first else {}
    fields = dict(zip(batch, specs(batch.values()), strict=True))
    net = Net(Graph([*first, Node("layer", example.layer, reads)]), fields, Kernels("reference"))
    params = {k: np.float32(rng.normal(0, 0.5, p.shape)) for k, p in net.parameters.items()}
    state = {k: np.float32(rng.uniform(1, 2, s.shape)) for k, s in net.state.items() if not s.carry}
    names = [edge("layer", i) for i in range(len(net.signatures["test"]["layer"].outputs))]
    rows = {name: Spec(x.shape[1:], x.dtype) for name, x in batch.items()}
    return written(trace_net(net, (params, state), names, rows)), net, (params, state), batch


@pytest.mark.parametrize("example", PREDICTING, ids=repr)
def test_a_layer_gives_its_definition(example):
    model, net, (params, state), batch = exported_with(example)
    own = {name.removeprefix("layer."): array for name, array in (params | state).items()}
    count = len(batch["x0"])
    for rows in [np.arange(count)] if net.graph.mixes_rows else [[1], np.arange(5) % count]:
        part = {name: x[rows] for name, x in batch.items()}
        expected = DEFINITIONS[example.type](example.layer, own, *part.values())
        expected = expected if isinstance(expected, tuple) else (expected,)
        for actual, wanted in zip(model(part).values(), expected, strict=True):
            assert_agrees(actual, wanted)


@pytest.mark.parametrize("example", PADDED.values(), ids=repr)
def test_a_layer_leaves_padding_out_as_the_net_does(example):
    model, net, weights, batch = exported_with(example, Node("masked", Mask(), ("x0", "length")))
    actual = model(batch)
    expected, _ = jax.jit(lambda *given: net.apply(*given, layers=list(actual)))(*weights, batch)
    for name in actual:
        assert_agrees(actual[name], expected[name])
