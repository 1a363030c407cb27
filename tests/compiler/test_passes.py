import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from small_jobs import assert_close

from singax import Graph, Net, Node, ParamOptions
from singax.compiler import passes
from singax.kernels import Kernels
from singax.layers import (
    Add,
    BatchNorm,
    Context,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Eltwise,
    MaxPool,
    Relu,
    Silu,
    Tanh,
)

KEY = jax.random.key(0)
NODES = [
    Node("conv", Conv(filters=3, kernel=3, padding=1)),
    Node("norm", BatchNorm()),
    Node("skip", Add(), ("x", "norm")),
    Node("relu", Relu()),
    Node("pool", MaxPool(kernel=2)),
    Node("unused", Tanh()),
    Node("fc", Dense(units=5, bias=False), "pool"),
    Node("drop", Dropout()),
    Node("norm2", BatchNorm()),
    Node("relu2", Relu()),
    Node(
        "tied", Dense(units=3), params={"weight": ParamOptions(share="fc.weight", transpose=True)}
    ),
    Node("frozen", BatchNorm(), frozen=True),
    Node("out", Add(), ("frozen", "pool")),
]


@pytest.fixture(scope="module")
def net():
    return Net(
        Graph(NODES), {"x": jax.ShapeDtypeStruct((2, 4, 6, 3), "float32")}, Kernels("reference")
    )


def behaviour(net, graph, phase):
    """Outputs, new state and all gradients, at random parameters and statistics."""
    rng = np.random.default_rng(0)
    params = {k: rng.normal(size=p.shape).astype("f") for k, p in net.parameters.items()}
    state = {k: rng.uniform(0.5, 2, s.shape).astype("f") for k, s in net.state.items()}

    def score(variables):
        values, new = net.call(Context(phase), KEY).run(graph, variables, state, variables)
        outputs = {name: values[name].array for name in graph.outputs}
        return sum(jax.numpy.sin(y / 10).sum() for y in outputs.values()), outputs | new

    variables = params | {"x": rng.normal(size=(2, 4, 6, 3)).astype("f")}
    gradients, results = jax.jit(jax.grad(score, has_aux=True))(variables)
    return gradients | results


@pytest.fixture(scope="module")
def before_any_pass(net):
    graphs = {phase: replace(net.phases[phase], outputs=("out",)) for phase in ("train", "test")}
    return {phase: (graph, behaviour(net, graph, phase)) for phase, graph in graphs.items()}


def groups(graph):
    return " ".join("+".join(node.covers) for node in graph)


@pytest.mark.parametrize(
    ("rewrite", "phase", "expected", "gone"),
    [
        (passes.remove_dead_layers, "train", "pool fc", "unused"),
        (passes.remove_dropout, "test", "fc norm2", "drop"),
        (passes.fold_batch_norm, "test", "conv+norm", "fc+"),
        (
            functools.partial(passes.fold_batch_norm, only_frozen=True),
            "train",
            "tied+frozen",
            "conv+",
        ),
        (passes.pool_before_relu, "train", "skip pool relu", "relu pool"),
        (passes.fuse_residual, "train", "norm+skip", "norm skip"),
        (passes.fuse_activation, "train", "norm2+relu2", "norm2 relu2"),
        (
            lambda g: passes.optimize(g, "train"),
            "train",
            "conv norm+skip pool relu fc drop",
            "unused",
        ),
        (lambda g: passes.optimize(g, "test"), "test", "fc+norm2+relu2 tied+frozen+out", "drop"),
    ],
)
def test_a_pass_rewrites_the_graph_and_keeps_outputs_and_gradients(
    net, before_any_pass, rewrite, phase, expected, gone
):
    graph, unchanged = before_any_pass[phase]
    rewritten = rewrite(graph)
    assert expected in groups(rewritten) and gone not in groups(rewritten)
    assert_close(behaviour(net, rewritten, phase), unchanged, 2e-4)


@pytest.mark.parametrize(
    ("first", "expected"), [(NODES[0], "conv+relu pool"), (Node("tanh", Tanh()), "tanh pool relu")]
)
def test_outside_training_a_relu_goes_before_a_pool_only_to_be_fused(first, expected):
    fields = {"x": jax.ShapeDtypeStruct((2, 4, 6, 3), "float32")}
    net = Net(Graph([first, NODES[4], NODES[3]]), fields, Kernels("reference"))
    graph = net.phases["test"]
    rewritten = passes.optimize(graph, "test")
    assert groups(rewritten) == expected
    assert_close(behaviour(net, rewritten, "test"), behaviour(net, graph, "test"), 2e-4)


def test_a_transposed_conv_takes_in_what_follows_it():
    up = Node("up", ConvTranspose(filters=3, kernel=3, padding=1))
    net = Net(
        Graph([up, *NODES[1:4]]),
        {"x": jax.ShapeDtypeStruct((2, 4, 6, 3), "float32")},
        Kernels("reference"),
    )
    graph = net.phases["test"]
    rewritten = passes.optimize(graph, "test")
    assert groups(rewritten).endswith("up+norm+skip+relu")
    assert_close(behaviour(net, rewritten, "test"), behaviour(net, graph, "test"), 2e-4)


def test_layers_that_are_asked_for_keep_their_values(net):
    graph = replace(net.phases["test"], outputs=("conv", "relu", "drop", "norm2", "out"))
    assert_close(
        behaviour(net, passes.optimize(graph, "test"), "test"), behaviour(net, graph, "test"), 2e-4
    )


def test_a_subclass_is_not_taken_for_its_parent():
    class Clipped(Relu):
        pass

    graph = Graph([Node("fc", Dense(units=2), "x"), Node("clip", Clipped(), "fc")], ("clip",))
    assert passes.optimize(graph, "test") == graph


@pytest.mark.parametrize(
    ("operation", "factors", "expected"),
    [
        ("product", ("up", "silu"), "up gate+silu+out"),
        ("product", ("silu", "silu"), "gate+silu out"),
        ("product", ("up", "silu", "up"), "gate+silu up out"),
        ("max", ("up", "silu"), "gate+silu up out"),
    ],
)
def test_a_gated_unit_is_one_kernel(operation, factors, expected):
    nodes = [
        Node("gate", Dense(units=5)),
        Node("silu", Silu()),
        Node("up", Dense(units=5), "x"),
        Node("out", Eltwise(operation=operation), factors),
    ]
    net = Net(Graph(nodes), {"x": jax.ShapeDtypeStruct((2, 4, 6, 3), "float32")})
    plain = replace(net.phases["train"], outputs=("out",))
    fused = passes.optimize(plain, "train")
    assert groups(fused) == expected
    assert_close(behaviour(net, fused, "train"), behaviour(net, plain, "train"), 1e-4)
