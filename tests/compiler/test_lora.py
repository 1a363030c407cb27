"""Nets with LoRA adapters, against the definition: the plain net with ``W + A @ B * scale``."""

import jax
import numpy as np
import pytest
from small_jobs import assert_close, slow

import singax
from singax.compiler import Net
from singax.compiler.net import merge_adapters
from singax.compiler.padding import SkipsPadding
from singax.kernels import Kernels
from singax.layers.layer import Spec

SCALE = 1.5
LORA = {"rank": 2, "alpha": 3}
BODY = [
    {"name": "embed", "type": "embed", "vocab": 9, "units": 8, "padding": 0},
    {"name": "attention", "type": "attention", "heads": 2, "kv_heads": 1},
    {"name": "sum", "type": "add", "from": ["attention", "embed"]},
    {"name": "up", "type": "dense", "units": 8},
    {"name": "gate", "type": "dense", "units": 8, "from": "sum"},
    {"name": "silu", "type": "silu"},
    {"name": "gated", "type": "eltwise", "operation": "product", "from": ["silu", "up"]},
    {"name": "cross", "type": "attention", "heads": 2, "from": ["gated", "sum"]},
    {"type": "add", "from": ["cross", "gated"]},
    {"type": "global_avg_pool"},
]
BATCH = {
    "x": np.int32([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2], [5, 0, 0, 0, 0]]),
    "y": np.int32([0, 2, 1]),
}


def build(lora, kernels="auto"):
    job = singax.load_job(
        {
            "data": {"train": {"type": "random", "shape": [5], "classes": 3}},
            "train": {"steps": 1},
            "blocks": {"body": {"layers": BODY}},
            "net": [
                {"name": "b", "type": "body", "lora": lora},
                {"name": "logits", "type": "dense", "units": 3},
                "softmax_loss",
            ],
        }
    )
    return Net(job.net, {k: Spec(v.shape, v.dtype) for k, v in BATCH.items()}, Kernels(kernels))


def random_params(net):
    rng = np.random.default_rng(0)
    return {k: rng.normal(0, 0.4, p.shape).astype("f") for k, p in net.parameters.items()}


def by_definition(params):
    plain = {k: v for k, v in params.items() if "lora" not in k}
    for start in (k.removesuffix("lora_a") for k in params if k.endswith("lora_a")):
        change = params[f"{start}lora_a"] @ params[f"{start}lora_b"] * SCALE
        plain[f"{start}weight"] = params[f"{start}weight"] + change
    return plain


def loss_and_gradients(net, params):
    def loss(params):
        return net.loss(params, {}, BATCH, jax.random.key(1))[0]

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(params))


@pytest.mark.parametrize(
    ("targets", "kernels"),
    [(None, "auto"), slow(["value", "gate"], "auto"), slow(None, "reference")],
)
def test_the_loss_and_the_gradients_are_those_of_the_merged_weights(targets, kernels):
    net = build(LORA | {"targets": targets}, kernels)
    params = random_params(net)
    loss, grads = loss_and_gradients(net, params)
    expected_loss, plain = loss_and_gradients(build(None, "reference"), by_definition(params))
    expected = {k: plain[k] if k.startswith("logits") else 0 * v for k, v in params.items()}
    for start in (k.removesuffix("lora_a") for k in params if k.endswith("lora_a")):
        a, b, whole = params[f"{start}lora_a"], params[f"{start}lora_b"], plain[f"{start}weight"]
        expected |= {f"{start}lora_a": SCALE * whole @ b.T, f"{start}lora_b": SCALE * a.T @ whole}
    assert_close(grads | {"loss": loss}, expected | {"loss": expected_loss}, 1e-4)


def test_merging_gives_the_plain_net():
    net, plain = build(LORA), build(None)
    params = random_params(net)
    merged_net, merged = merge_adapters(net, params)
    assert_close(merged, by_definition(params))
    assert merged_net.signatures == plain.signatures
    assert merged_net.parameters.keys() == plain.parameters.keys()


def test_adapters_start_as_a_no_op_and_alone_train():
    parameters = build(LORA).parameters
    trained = [k for k, p in parameters.items() if not p.frozen and k.startswith("b/")]
    assert len(trained) == 2 * (4 + 2 + 4)
    assert all("lora" in name for name in trained)
    assert parameters["b/up.lora_b"].init == singax.layers.Constant(value=0)


def test_adapters_undo_no_fusion_and_no_skipping_of_padding():
    def fused(net):
        return [(n.covers, type(n.layer) is SkipsPadding) for n in net.optimized_graph("train")]

    assert fused(build(LORA)) == fused(build(None))


def test_dropout_acts_on_the_adapters_input_alone_and_only_in_training():
    lora = singax.layers.lora.Lora(rank=64, dropout=0.25)
    node = singax.Node("fc", singax.layers.Dense(units=64), lora=lora, frozen=True)
    net = Net(singax.Graph((node,)), {"x": Spec((50, 64), np.float32)})
    eye, x = np.eye(64, dtype="f"), np.ones((50, 64), "f")
    params = {"fc.weight": 2 * eye, "fc.bias": 0 * x[0], "fc.lora_a": eye, "fc.lora_b": eye}

    def output(phase):
        return net.apply(params, {}, {"x": x}, phase=phase, key=jax.random.key(0))[0]["fc"]

    y, kept = jax.device_get(jax.jit(lambda: (output("train"), output("test")))())
    np.testing.assert_allclose(np.unique(y), [2, 2 + 4 / 3], 1e-6)
    assert (y == 2).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(kept, 3 * x)
