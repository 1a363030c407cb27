"""The passes that fuse norms, and squeeze-and-excitation, with their neighbours."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from small_jobs import assert_close

from singax import Graph, Net, Node
from singax.compiler import passes
from singax.compiler.lower import Value
from singax.kernels import Kernels
from singax.layers import (
    Add,
    BatchNorm,
    Context,
    Dense,
    Dropout,
    Embed,
    GlobalAvgPool,
    GroupNorm,
    LayerNorm,
    RmsNorm,
    Scale,
    Sigmoid,
    Silu,
    Tanh,
)

NODES = [
    Node("pre", LayerNorm()),
    Node("fc", Dense(units=6)),
    Node("drop", Dropout(rate=0.3)),
    Node("sum", Add(), ("x", "drop")),
    Node("rms", RmsNorm()),
    Node("tanh", Tanh()),
    Node("sum2", Add(), ("tanh", "sum")),
    Node("post", LayerNorm(bias=False)),
    Node("group", GroupNorm(groups=2)),
    Node("sum3", Add(), ("group", "fc")),
    Node("out", Silu()),
]
EXCITED = [
    Node("norm", BatchNorm()),
    Node("silu", Silu()),
    Node("pool", GlobalAvgPool(keep_dims=True)),
    Node("fc", Dense(units=6)),
    Node("gate", Sigmoid()),
    Node("gated", Scale(), ("silu", "gate")),
    Node("out", Scale()),
]


def wired(nodes, shape=(2, 5, 6), outputs=("out",), mode="reference", mesh=None):
    fields = {"x": jax.ShapeDtypeStruct(shape, "float32")}
    net = Net(Graph(nodes), fields, Kernels(mode, mesh=mesh))
    return net, replace(net.phases["train"], outputs=outputs)


def groups(graph):
    return " ".join("+".join(node.covers) for node in graph)


def behaviour(net, graph, mask=None):
    """The outputs, the new state and all gradients, at random parameters."""
    rng = np.random.default_rng(0)
    shapes = {name: each.shape for name, each in (net.parameters | net.fields).items()}
    state = {k: rng.uniform(0.5, 2, s.shape).astype("f") for k, s in net.state.items()}

    def score(variables):
        call = net.call(Context("train"), jax.random.key(0))
        values, new = call.run_edges(graph, variables, state, {"x": Value(variables["x"], mask)})
        outputs = {name: values[name].array for name in graph.outputs}
        return sum(jnp.sin(y).sum() for y in outputs.values()), outputs | new

    variables = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    gradients, results = jax.jit(jax.grad(score, has_aux=True))(variables)
    return gradients | results


@pytest.mark.parametrize(
    ("shape", "padded"),
    [
        ((2, 5, 6), False),
        pytest.param((2, 5, 6), True, marks=pytest.mark.slow),
        pytest.param((2, 6), True, marks=pytest.mark.slow),
    ],
)
def test_fused_norms_keep_the_outputs_the_gradients_and_the_dropout_masks(shape, padded):
    plain, graph = wired(NODES, shape)
    fused = passes.optimize(graph, "train")
    assert groups(fused) == "pre fc drop+sum+rms tanh sum2+post group+sum3+out"
    assert fused.by_name["rms"].inputs == ("fc", "pre:1")
    assert fused.by_name["post"].inputs == ("tanh", "rms:1")
    mask = np.arange(shape[1]) < np.array([[3], [5]]) if padded else None
    native, _ = wired(NODES, shape, mode="auto")
    assert_close(behaviour(native, fused, mask), behaviour(plain, graph, mask), 2e-4)


@pytest.mark.parametrize(
    ("changed", "outputs", "expected"),
    [
        ({}, ("out", "sum"), "drop sum rms"),
        ({}, ("out", "drop"), "drop sum+rms"),
        ({"drop": {"remat": "a"}}, ("out",), "drop sum+rms"),
        ({"drop": {"remat": "a"}, "sum": {"remat": "a"}}, ("out",), "drop sum rms"),
        ({"sum2": {"stage": 1}}, ("out",), "drop sum rms"),
    ],
)
def test_a_value_that_is_needed_elsewhere_is_not_fused_away(changed, outputs, expected):
    _, graph = wired(NODES, outputs=outputs)
    nodes = tuple(replace(node, **changed.get(node.name, {})) for node in graph)
    assert expected in groups(passes.optimize(replace(graph, nodes=nodes), "train"))


def test_token_ids_do_not_pass_through_a_norm():
    nodes = [Node("norm", LayerNorm(), "x"), Node("embed", Embed(vocab=9, units=2), "x")]
    graph = Graph(nodes, ("norm", "embed"))
    assert passes.optimize(graph, "train") == graph


@pytest.mark.slow
def test_a_fused_excitation_keeps_the_outputs_and_the_gradients():
    plain, graph = wired(EXCITED)
    fused = passes.optimize(graph, "train")
    assert groups(fused) == "norm+silu pool fc gate+gated out"
    assert_close(behaviour(wired(EXCITED, mode="auto")[0], fused), behaviour(plain, graph), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [NODES, EXCITED])
@pytest.mark.parametrize("remat", [None, "all"])
def test_the_native_kernels_give_the_same_on_a_mesh_and_recomputed(instruction_sets, nodes, remat):
    shape, mesh = (4, 5, 6), Mesh(np.array(jax.devices()[:2]).reshape(2, 1), ("data", "model"))
    plain, graph = wired(nodes, shape)
    net, split = wired([replace(n, remat=remat) for n in nodes], shape, mode="auto", mesh=mesh)
    with net.kernels.recording() as made:
        found = behaviour(net, passes.optimize(split, "train"))
    assert {choice.kernel for choice in made} == {"native"}
    assert_close(found, behaviour(plain, graph), 2e-4)


@pytest.mark.parametrize("bias", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_scale_is_folded_outside_training(bias):
    nodes = [
        Node("fc", Dense(units=6, bias=bias)),
        Node("scale", Scale(bias=bias)),
        Node("out", Add(), ("scale", "x")),
    ]
    net, graph = wired(nodes)
    folded = passes.optimize(graph, "test")
    assert groups(folded) == "fc+scale+out"
    assert_close(behaviour(net, folded), behaviour(net, graph), 2e-4)


def test_a_renamed_copy_of_a_dropout_node_draws_its_own_mask_when_fused():
    nodes = [
        replace(Node("original", Dropout()), name="copy"),
        Node("sum", Add(), ("copy", "x")),
        Node("out", LayerNorm()),
    ]
    net, graph = wired(nodes, shape=(2, 6))
    assert_close(behaviour(net, passes.optimize(graph, "train")), behaviour(net, graph), 1e-4)
