import jax
import numpy as np
import optax
import pytest
from flax import nnx
from small_jobs import assert_close, blobs, refusal, train, write_job

import singax
from singax.nnx import Frozen, Model

JOB = {
    "data": {"train": {"type": "random", "shape": [8, 8, 8], "classes": 3, "rows": 16}},
    "net": [
        {
            "name": "conv",
            "type": "conv",
            "filters": 16,
            "kernel": 3,
            "params": {"bias": {"frozen": True}},
        },
        {"name": "norm", "type": "batch_norm"},
        "flatten",
        "dropout",
        {"name": "logits", "type": "dense", "units": 3},
        "softmax_loss",
    ],
    "train": {"steps": 1, "batch_size": 8},
}
BATCH = {
    "x": np.random.default_rng(0).normal(size=(8, 8, 8, 8)).astype("f4"),
    "y": np.arange(8) % 3,
}


@pytest.fixture(scope="module")
def net():
    return singax.compile(JOB)


@pytest.mark.optimized
def test_a_step_in_a_users_loop_is_the_nets_own(net):
    model = Model(net, rngs=nnx.Rngs(params=0, dropout=1))
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.add_decayed_weights(1), optax.sgd(0.1)), wrt=nnx.Param
    )
    params, state = model.weights()
    assert_close(params, net.init(nnx.Rngs(0).params())[0], 0)
    gradients, (moved, _) = jax.jit(jax.grad(net.loss, has_aux=True))(
        params, state, BATCH, nnx.clone(model).rngs()
    )

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: model.loss(batch))(model))

    step(model, optimizer, BATCH)
    expected = {name: 0.9 * params[name] - 0.1 * gradients[name] for name in params}
    assert_close(model.weights()[0], expected | {"conv.bias": params["conv.bias"]})
    assert_close(model.weights()[1], moved)
    assert type(model.params["conv.bias"]) is Frozen
    assert type(model.statistics["norm.mean"]) is nnx.BatchStat


@pytest.mark.usefixtures("instruction_sets")
def test_a_step_in_a_users_loop_runs_on_the_native_kernels(net):
    model = Model(net, rngs=nnx.Rngs(0))
    with net.kernels.recording() as choices:
        nnx.eval_shape(nnx.grad(lambda model: model.loss(BATCH)), model)
    kernels = {choice.operation.split()[0]: choice.kernel for choice in choices}
    assert "reference" not in (kernels["conv"], kernels["batch_norm"])


def test_training_mode_draws_anew_and_evaluation_changes_nothing(net):
    model, call = Model(net, rngs=nnx.Rngs(0)), nnx.jit(lambda model: model(BATCH["x"]))
    assert not np.allclose(call(model), call(model))
    expected, _ = jax.jit(net.apply)(*model.weights(), BATCH)
    assert nnx.view(model, deterministic=True).deterministic and not model.deterministic
    model.eval()
    np.testing.assert_allclose(
        jax.jit(lambda x: model(x))(BATCH["x"]), expected["logits"], atol=1e-5
    )
    model.train()
    assert not model.deterministic


def test_a_run_keeps_its_weights_and_its_transforms():
    run = train(write_job(), overrides={"data.transforms": ["normalise"], "train.steps": 2})
    model, batch = Model("run", rngs=nnx.Rngs(0)), blobs(3)
    model.eval()
    outputs = jax.jit(lambda batch: model.outputs(model.preprocess(batch), ["fc1", "logits"]))(
        batch
    )
    assert_close(outputs, run.predict(batch, ["fc1", "logits"]))
    assert '"logits" takes 1 array(s): x' in refusal(model, batch)


def test_a_job_becomes_a_part_of_a_larger_module():
    def both():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(Model(JOB, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))

    model = nnx.eval_shape(both)
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 7
    assert nnx.eval_shape(lambda model: model(BATCH["x"]), model).shape == (8, 2)


def test_a_params_stream_is_enough_and_anything_less_is_named():
    graph = singax.Graph([singax.Node("drop", singax.layers.Dropout(rate=0.5))])
    net = singax.compile(graph, fields={"x": (64,)})
    model = singax.nnx.Model(net, rngs=nnx.Rngs(params=0))
    assert set(np.unique(model(np.ones((1, 64), np.float32)))) == {0, 2}
    for rngs in (0, nnx.Rngs(dropout=0)):
        assert "no params stream" in refusal(lambda r: singax.nnx.Model(net, rngs=r), rngs)
