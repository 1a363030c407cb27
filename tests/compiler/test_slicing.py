import pytest
from compiler.comparing import assert_same_as_the_reference

from singax import Graph, Net, Node
from singax.compiler.slicing import FirstPosition
from singax.kernels import Kernels
from singax.layers import (
    Add,
    Attention,
    Dense,
    Dropout,
    First,
    Flatten,
    LayerNorm,
    Mask,
    Slice,
    Softmax,
)
from singax.layers.layer import Spec

FIELDS = {"x": Spec((3, 7, 4), "float32"), "length": Spec((3,), "int32")}


def net_of(mode="auto", **changed):
    nodes = [
        Node("masked", Mask(), ("x", "length")),
        Node("self", Attention(heads=2, dropout=0.3)),
        Node("drop", Dropout()),
        Node("sum", Add(), ("drop", "masked")),
        Node("norm", LayerNorm()),
        Node("up", Dense(units=5)),
        Node("first", Slice(axis=1, stop=2)),
        Node("out", Flatten()),
    ]
    nodes = [Node(n.name, changed.get(n.name, n.layer), n.inputs) for n in nodes]
    return Net(Graph(nodes), FIELDS, Kernels(mode))


def cut_from(net, *outputs):
    """The edges that the optimized graph slices."""
    graph = net.optimized_graph("train", ["out", *outputs])
    return [node.inputs[0] for node in graph if type(node.layer) in (Slice, FirstPosition)]


@pytest.mark.parametrize(
    ("changed", "outputs", "edges"),
    [
        ({}, [], ["masked"]),
        ({"first": First()}, [], ["masked"]),
        ({"self": Attention(rotary=True)}, [], ["self", "masked"]),
        ({}, ["self"], ["self", "masked"]),
        ({}, ["norm"], ["up"]),
        ({"norm": Softmax(axis=1)}, [], ["up"]),
        ({"first": Slice(axis=1, start=1, stop=2)}, [], ["up"]),
        ({"first": Slice(axis=2, stop=2)}, [], ["up"]),
    ],
)
def test_a_slice_moves_up_while_no_other_position_is_needed(changed, outputs, edges):
    assert cut_from(net_of(**changed), *outputs) == edges


def test_first_stays_below_a_sum_of_sequences_with_different_masks():
    nodes = [
        Node("masked", Mask(), ("x", "length")),
        Node("self", Attention()),
        Node("sum", Add(), ("self", "x")),
        Node("out", First()),
    ]
    assert cut_from(Net(Graph(nodes), FIELDS)) == []


def test_a_slice_of_features_stays():
    nodes = [
        Node("flat", Flatten()),
        Node("up", Dense(units=5)),
        Node("out", Slice(axis=1, stop=2)),
    ]
    assert cut_from(Net(Graph(nodes), FIELDS)) == ["up"]


@pytest.mark.slow
@pytest.mark.parametrize("first", [Slice(axis=1, stop=2), First()])
def test_slicing_early_keeps_outputs_gradients_and_dropout_masks(first):
    assert_same_as_the_reference(lambda mode: net_of(mode, first=first), "out", [7, 1, 0])
