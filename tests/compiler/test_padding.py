import jax
import numpy as np
import pytest
from small_jobs import assert_close

from singax import Graph, Net, Node
from singax.compiler.padding import SkipsPadding
from singax.kernels import Kernels
from singax.layers import (
    Add,
    Attention,
    Dense,
    Flatten,
    Gelu,
    LayerNorm,
    Log,
    Mask,
    MseLoss,
    Slice,
)
from singax.layers.layer import Spec

FIELDS = {"x": Spec((3, 7, 4), "float32"), "valid": Spec((3, 7), "int32")}
ENCODER = [
    Node("masked", Mask(), ("x", "valid")),
    Node("self", Attention(heads=2, causal=True, rotary=True)),
    Node("sum", Add(), ("masked", "self")),
    Node("norm", LayerNorm()),
    Node("up", Dense(units=4)),
    Node("gelu", Gelu()),
]
LOSS = Node("out", MseLoss(), ("gelu", "x"))


class Subclass(Flatten):
    pass


def skipping(net):
    graph = net.optimized_graph("train", ["out"])
    return " ".join(node.covers[0] for node in graph if type(node.layer) is SkipsPadding)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ([LOSS], "self up"),
        ([Node("first", Slice(axis=1, stop=1)), Node("out", Flatten())], "self up"),
        ([Node("out", Attention(), ("x", "gelu"))], "self up"),
        ([Node("out", Attention(), ("gelu", "x"))], ""),
        ([Node("out", Dense(units=2))], ""),
        ([Node("out", Subclass())], ""),
        ([Node("log", Log()), Node("out", Flatten())], ""),
        (
            [
                Node("log", Log(), "norm"),
                Node("both", Add(), ("log", "gelu")),
                Node("out", Flatten()),
            ],
            "up",
        ),
    ],
)
def test_padding_is_skipped_only_where_nothing_reads_it(head, expected):
    assert skipping(Net(Graph([*ENCODER, *head]), FIELDS)) == expected


@pytest.mark.slow
def test_skipping_changes_neither_the_loss_nor_a_gradient():
    nets = [Net(Graph([*ENCODER, LOSS]), FIELDS, Kernels(mode)) for mode in ("auto", "reference")]
    rng = np.random.default_rng(0)
    given = {k: rng.normal(0, 0.5, p.shape).astype("f") for k, p in nets[0].parameters.items()}
    given["x"] = rng.normal(size=(3, 7, 4)).astype("f")

    def behaviour(net):
        def loss(given, valid):
            return net.loss(given, {}, {"x": given["x"], "valid": valid})[0]

        function = jax.jit(jax.value_and_grad(loss))
        for valid in ([[0, 1, 1, 0, 1, 0, 0], [1] * 7, [0] * 7], [[0] * 7] * 3):
            value, gradients = function(given, np.int32(valid))
            yield gradients | {"loss": value}

    for ours, theirs in zip(*map(behaviour, nets), strict=True):
        assert_close(ours, theirs, 1e-4)
