import random

from singax import Graph, Node
from singax.graph import select_phase
from singax.layers import Accuracy, Add, Dense, Dropout, Relu, SoftmaxLoss


def wires(graph, phase):
    return {node.name: node.inputs for node in select_phase(graph, phase)}


def test_the_layer_above_is_the_one_above_in_that_phase():
    graph = Graph(
        [
            Node("noise", Dropout(), phases=("train",)),
            Node("fc", Dense(units=2)),
            Node("loss", SoftmaxLoss()),
            Node("accuracy", Accuracy(), phases=("test",)),
        ]
    )
    assert wires(graph, "train") == {"noise": ("x",), "fc": ("noise",), "loss": ("fc", "y")}
    assert wires(graph, "test") == {"fc": ("x",), "loss": ("fc", "y"), "accuracy": ("fc", "y")}


def test_any_listing_of_a_dag_is_put_in_order():
    rng = random.Random(0)
    for _ in range(20):
        nodes = [Node("n0", Relu(), "x")]
        nodes += [
            Node(f"n{i}", Add(), [f"n{rng.randrange(i)}" for _ in "ab"]) for i in range(1, 30)
        ]
        rng.shuffle(nodes)
        seen = {"x"}
        for node in select_phase(Graph(nodes), "train"):
            assert set(node.inputs) <= seen
            seen.add(node.name)
        assert len(seen) == 31
