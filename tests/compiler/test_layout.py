import jax
import numpy as np
import pytest
import yaml
from small_jobs import assert_close, refusal

import singax
from singax.kernels import Kernels

BODY = """
- {name: a, type: conv, filters: 4, kernel: 3, padding: 1, channels: first}
- {type: batch_norm, scale: false, bias: false, channels: first}
- {name: scaled, type: scale, axis: 1, bias: true}
- {name: b, type: relu}
- {name: c, type: conv, filters: 4, kernel: 1, channels: first}
- {type: add, from: [c, b]}
- {name: d, type: relu}
- {type: concat, axis: 1, from: [d, b]}
- {name: cut, type: split, axis: 1, points: [3]}
- {name: pool, type: max_pool, kernel: 2, from: "cut:1", channels: first}
- {name: out, type: softmax, axis: 1}
- {name: loss, type: softmax_loss, from: [cut, y], channels: first}
"""
X = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype(np.float32)
Y = np.arange(48).reshape(2, 4, 6) % 3


def compiled(text, x=X, kernels="auto"):
    job = {"data": {"train": "digits"}, "net": yaml.safe_load(text), "train": {"steps": 1}}
    fields = {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in {"x": x, "y": Y}.items()}
    return singax.Net(singax.load_job(job).net, fields, Kernels(kernels))


def behaviour(net, x):
    rng = np.random.default_rng(1)
    params = {k: rng.normal(size=p.shape).astype("f") for k, p in net.parameters.items()}
    state = {k: rng.uniform(1, 2, s.shape).astype("f") for k, s in net.state.items()}

    def run(params):
        gradients, (moved, _) = jax.grad(net.loss, has_aux=True)(params, state, {"x": x, "y": Y})
        return gradients | moved, net.apply(params, state, {"x": x}, layers=["scaled", "out"])[0]

    return jax.jit(run)(params)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_channel_first_net_is_its_channel_last_twin_transposed(kernels):
    twin, last = (
        BODY.replace(", channels: first", "").replace("axis: 1", "axis: -1"),
        X.transpose(0, 2, 3, 1),
    )
    learned, outputs = behaviour(compiled(BODY, X, kernels), X)
    expected, transposed = behaviour(compiled(twin, last, "reference"), last)
    assert_close(learned, expected, 2e-4)
    assert_close(outputs, {k: y.transpose(0, 3, 1, 2) for k, y in transposed.items()}, 2e-4)


def test_only_the_input_and_the_output_are_permuted_and_the_layers_still_fuse():
    net = compiled(BODY)
    testing, training = net.optimized_graph("test", ["out"]), net.optimized_graph("train")
    assert [node.name for node in testing if "^" in node.name] == ["x^last", "out^plain"]
    assert [node.name for node in training if "^" in node.name] == ["x^last"]
    assert testing.by_name["b"].covers == ("a", "batch_norm", "scaled", "b")
    assert training.by_name["b"].covers == ("batch_norm", "scaled", "b")
    assert training.by_name["d"].covers == ("c", "add", "d")
    assert net.signatures["test"]["pool"].outputs[0].shape == (2, 5, 2, 3)


def test_whole_batch_lets_rows_meet():
    net = compiled("""
    - {name: pool, type: max_pool, kernel: 1, channels: first}
    - {name: twice, type: concat, axis: 1, from: [pool, x], whole_batch: true}
    - {name: total, type: reduction, whole_batch: true}
    """)
    outputs, _ = net.apply({}, {}, {"x": X}, layers=["twice", "total"])
    assert_close(outputs, {"twice": np.concatenate([X, X]), "total": 2 * X.sum()})
    assert net.graph.mixes_rows and outputs["total"].shape == ()


def test_views_that_have_no_meaning_are_refused():
    assert "whole_batch goes neither" in refusal(compiled, "- {type: mse_loss, whole_batch: true}")
    padded = "[{type: embed, vocab: 3, units: 2, padding: 0}, {type: prelu, channels: first}]"
    assert "padded sequence" in refusal(compiled, padded, Y[0])
