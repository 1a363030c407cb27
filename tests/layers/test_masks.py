"""Masks on their way through whole nets. The contract test covers each layer on its own."""

import jax
import numpy as np
import pytest
from layers.calling import call, compiled, parse, specs, variables

from singax.base.errors import InputError
from singax.compiler import Net
from singax.graph import Graph, Node
from singax.kernels import Kernels

X = np.float32(np.random.default_rng(0).normal(size=(1, 7, 4)))
TOKENS = np.int32([[3, 1, 4, 1, 5, 0, 0, 0]])


def build(layers, batch, kernels="reference"):
    """A net from ``layer`` or ``(layer, *inputs)`` entries, which are named l0, l1 and so on."""
    entries = [(entry,) if isinstance(entry, str) else entry for entry in layers]
    nodes = [Node(f"l{i}", parse(text), inputs) for i, (text, *inputs) in enumerate(entries)]
    return Net(Graph(nodes), dict(zip(batch, specs(batch.values()), strict=True)), Kernels(kernels))


def loss(net, batch):
    rng = np.random.default_rng(1)
    params = {name: np.float32(rng.normal(0, 0.5, p.shape)) for name, p in net.parameters.items()}
    state = {name: np.ones(s.shape, "f") for name, s in net.state.items() if not s.carry}
    return float(jax.jit(lambda batch: net.loss(params, state, batch)[0])(batch))


def test_a_token_tagger_has_the_same_loss_alone_and_padded():
    layers = [
        "embed, vocab: 6, units: 4, padding: 0",
        "position_embed, max_length: 8",
        "gru, units: 2, bidirectional: true",
        "batch_norm",
        "attention, heads: 2",
        "layer_norm",
        "dense, units: 6",
        "softmax_loss",
    ]
    tokens = [TOKENS[:, :5], TOKENS, np.roll(TOKENS, 3), np.vstack([TOKENS, 0 * TOKENS])]
    net = build(layers, {"x": TOKENS, "y": TOKENS})
    alone, *padded = [loss(net, {"x": x, "y": x}) for x in tokens]
    assert padded == pytest.approx([alone] * 3, rel=1e-5)


@pytest.mark.parametrize(
    "kernels",
    ["reference", "auto"],
)
def test_a_convolutional_classifier_has_the_same_loss_alone_and_padded(kernels):
    layers = [
        ("mask", "x", "length"),
        "conv, filters: 3, kernel: 3, stride: 2, padding: 1",
        "relu",
        "avg_pool, kernel: 2, ceil: true",
        "lstm, units: 3",
        "last",
        "softmax_loss",
    ]
    batch = {"x": X, "length": np.int32([3]), "y": np.int32([1])}
    net = build(layers, batch, kernels)
    assert loss(net, batch) == pytest.approx(loss(net, batch | {"x": X[:, :3]}), rel=1e-5)


def test_a_mask_stays_on_one_value_for_each_position():
    layers = [("mask", "x", "length"), "reduction, axis: -1", "tanh", "mse_loss"]
    batch = {"x": X, "length": np.int32([3]), "y": np.ones((1, 7), "f")}
    exact = np.square(np.tanh(X[0, :3].sum(-1)) - 1).mean()
    assert loss(build(layers, batch), batch) == pytest.approx(exact, rel=1e-5)


def test_positions_are_not_taken_for_classes():
    layers = [("mask", "x", "length"), "reduction, axis: -1", "softmax_loss"]
    batch = {"x": X, "length": np.int32([3]), "y": np.int32([1])}
    with pytest.raises(InputError, match=r'layer "l2" \(softmax_loss\): its input is a padded'):
        loss(build(layers, batch), batch)


@pytest.mark.parametrize("layer", ["flatten", "dense, units: 4", "last", "global_max_pool"])
def test_the_mask_ends_with_the_time_axis_even_if_the_sizes_agree(layer):
    x = np.ones((1, 4) if layer in ("flatten", "dense, units: 4") else (1, 4, 4), "f")
    mask, layer = np.array([[True, True, False, False]]), parse(layer)
    function = jax.jit(lambda x: call(layer, *variables(layer, (x,)), (x,), masks=(mask,))[:2])
    (y,), masks = function(x)
    assert masks == [None]
    np.testing.assert_array_equal(y, function(np.where(mask.T, x.T, 9).T)[0][0])


def test_cross_attention_leaves_out_the_padding_of_its_source():
    layer, queries, source = "attention, heads: 2", X[:, :2].repeat(2, 0), X.repeat(2, 0)
    mask = np.arange(7) < np.array([[3], [0]])
    y = compiled(layer, queries, source, masks=(None, mask))
    np.testing.assert_allclose(y[0], compiled(layer, queries, source[:, :3])[0], atol=1e-5)
    bias = variables(parse(layer), (queries, source))[0]["output_bias"]
    np.testing.assert_allclose(y[1], [bias, bias], atol=1e-6)


@pytest.mark.parametrize(
    "layer", ["last", "global_avg_pool", "global_max_pool", "reduction, operation: min, axis: 1"]
)
def test_an_empty_sequence_gives_zeros(layer):
    assert not compiled(layer, X, masks=(np.zeros((1, 7), bool),)).any()


def test_a_position_is_real_where_it_is_in_all_inputs():
    masks = np.arange(7)[None] < 5, np.arange(7)[None] > 2
    _, (mask,), _ = call(parse("add"), {}, {}, (X, X), masks=masks)
    assert np.flatnonzero(mask).tolist() == [3, 4]


def test_a_carry_continues_after_the_last_real_position():
    layer = parse("lstm, units: 3")
    params, fresh = variables(layer, (X,))
    step = jax.jit(lambda state, x, mask: call(layer, params, state, (x,), masks=(mask,)))
    (whole,), _, _ = step(fresh, X, np.ones((1, 7), bool))
    _, _, carry = step(fresh, X, np.arange(7)[None] < 3)
    (rest,), _, _ = step(carry, np.roll(X, -3, 1), np.arange(7)[None] < 4)
    np.testing.assert_allclose(*jax.device_get((rest[:, :4], whole[:, 3:])), atol=1e-6)


@pytest.mark.parametrize("token", [-1, 6])
def test_a_token_out_of_range_gives_nan_and_not_another_row(token):
    assert np.isnan(compiled("embed, vocab: 6, units: 2", np.int32([token]))).all()
