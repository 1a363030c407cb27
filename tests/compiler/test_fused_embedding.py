import jax
import numpy as np
import pytest
from small_jobs import assert_close, last_weights, slow, train

from singax import Graph, Net, Node
from singax.kernels import Kernels
from singax.layers import Embed, Gru, Lstm, SoftmaxLoss
from singax.profiling.profile import step_flops


@pytest.mark.parametrize(
    ("embed", "recurrent"),
    [
        (Embed(vocab=5, units=3, padding=-1, bias=True), Gru(units=6)),
        slow(Embed(vocab=50, units=3, padding=2), Lstm(units=3, bidirectional=True)),
    ],
)
def test_fusion_keeps_the_loss_the_state_and_the_gradients(embed, recurrent):
    graph = Graph([Node("embed", embed), Node("rnn", recurrent), Node("loss", SoftmaxLoss())])
    random = np.random.default_rng(0)
    batch = {"x": random.integers(5, size=(3, 7)), "y": random.integers(6, size=(3, 7))}
    batch["x"][0, 4:] = embed.padding
    fields = dict.fromkeys(batch, jax.ShapeDtypeStruct((3, 7), "int32"))
    fused, plain = (Net(graph, fields, Kernels(mode)) for mode in ("auto", "reference"))
    assert fused.optimized_graph("train").nodes[0].covers == ("embed", "rnn")
    params = {k: random.normal(size=p.shape).astype("f") for k, p in plain.parameters.items()}
    carry = {k: random.normal(size=s.shape).astype("f") for k, s in plain.state.items()}

    def behaviour(net):
        gradients, (state, sums) = jax.jit(jax.grad(net.loss, has_aux=True))(params, carry, batch)
        return gradients | state | sums["loss"]

    assert_close(behaviour(fused), behaviour(plain))
    assert step_flops(fused) == step_flops(plain)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"data": 2}, {"stage": 2}])
def test_a_mesh_trains_as_the_reference_does(mesh):
    job = {
        "data": {"train": {"type": "random", "shape": [9], "vocab": 5, "classes": 5, "rows": 16}},
        "net": [
            {"type": "embed", "vocab": 5, "units": 3, "padding": 0},
            {"type": "gru", "units": 4},
            {"type": "gru", "units": 5, "stage": 1},
            "softmax_loss",
        ],
        "updater": {"type": "sgd", "lr": 0.5},
        "train": {"steps": 3, "batch_size": 8},
        "cluster": {"device": "cpu"},
    }
    train(job, "plain", {"train.kernels": "reference"})
    train(job, "fused", {"cluster.mesh": mesh})
    assert_close(last_weights("fused"), last_weights("plain"))
