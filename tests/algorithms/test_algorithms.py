import jax
import numpy as np
import pytest
from small_jobs import StopAt, arrays, assert_close, assert_same_run, records, refusal, train

import singax
from singax.algorithms import ContrastiveDivergence, Step
from singax.algorithms.contrastive import divergence
from singax.layers import Rbm

RNG = np.random.default_rng(0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
@pytest.mark.parametrize("hidden", ["binary", "gaussian"])
def test_cd_matches_the_formula_row_by_row(visible, hidden):
    w, b, c = (0.3 * RNG.normal(size=shape) for shape in [(5, 3), 3, 5])
    data, noise = RNG.uniform(size=(4, 5)), RNG.uniform(size=(4, 2, 3))
    up = (lambda v: sigmoid(v @ w + b)) if hidden == "binary" else (lambda v: v @ w + b)
    down = (lambda h: sigmoid(w @ h + c)) if visible == "binary" else (lambda h: w @ h + c)
    expected = dict.fromkeys(["weight", "bias", "visible_bias"], 0)
    for v0, rounds in zip(data, noise, strict=True):
        v = v0
        for numbers in rounds:
            v = down(1.0 * (numbers < up(v)) if hidden == "binary" else up(v) + numbers)
        expected["weight"] += (np.outer(v, up(v)) - np.outer(v0, up(v0))) / 4
        expected["bias"] += (up(v) - up(v0)) / 4
        expected["visible_bias"] += (v - v0) / 4
    rbm, params = (
        Rbm(units=3, visible=visible, hidden=hidden),
        {"weight": w, "bias": b, "visible_bias": c},
    )
    assert_close(jax.jit(divergence, static_argnums=0)(rbm, params, data, noise), expected)


def test_cd_samples_the_hidden_units_by_their_probabilities():
    """Over many copies of a row, the gradient nears its expectation over both hidden states."""
    nodes = [singax.Node("rbm", Rbm(units=1))]
    net, v0 = singax.compile(singax.Graph(nodes), {"x": (2,)}), np.array([1.0, 0.0])
    w = np.array([[1.0], [-2.0]])
    params = {"rbm.weight": w, "rbm.bias": np.zeros(1), "rbm.visible_bias": np.zeros(2)}
    step = Step(jax.random.key(0), np.arange(20_000))
    found, _ = ContrastiveDivergence().gradients(
        net, params, {}, {"x": np.tile(v0, (20_000, 1))}, step
    )
    on = sigmoid(1.0)
    expected = on * sigmoid(w[:, 0]) + (1 - on) * 0.5 - v0
    np.testing.assert_allclose(found["rbm.visible_bias"], expected, atol=0.005)


@pytest.mark.slow
@pytest.mark.optimized
def test_rbms_stack_greedily_and_unroll_into_an_autoencoder():
    patterns = RNG.uniform(size=(4, 12)) < 0.5
    source = arrays(x=patterns[RNG.integers(4, size=200)].astype("f"))

    def job(net, **settings):
        train = {"epochs": 10, "batch_size": 20, "display_every": 10, **settings}
        return {
            "data": {"train": source, "test": source},
            "net": net,
            "updater": {"type": "sgd", "lr": 0.5},
            "train": train,
        }

    def rbm(number, units, source, **more):
        loss = {"name": "loss", "type": "mse_loss", "from": [f"rbm{number}:1", source]}
        return [{"name": f"rbm{number}", "type": "rbm", "units": units, **more}, loss]

    first = train(job(rbm(1, 8, "x"), algorithm="cd"), "first")
    losses = [record["metrics"]["loss"] for record in records("first", "train")]
    assert losses[-1] < losses[0] / 2
    stacked = [rbm(1, 8, "x", frozen=True)[0], *rbm(2, 6, "rbm1")]
    second = train(job(stacked, algorithm="cd", init_from="first"), "second")
    np.testing.assert_array_equal(second.params["rbm1.weight"], first.params["rbm1.weight"])
    sizes = {"rbm1": 8, "rbm2": 6, "decode2": 8, "decode1": 12}
    net = [
        e for k, n in sizes.items() for e in ({"name": k, "type": "dense", "units": n}, "sigmoid")
    ]
    names = {
        "decode*.weight": {"name": "rbm*.weight", "transpose": True},
        "decode*.bias": "rbm*.visible_bias",
    }
    net.append({"name": "loss", "type": "mse_loss", "from": ["sigmoid_4", "x"]})
    train(job(net, init_from={"path": "second", "map": names}, test_first=0), "tuned")
    p, x = jax.device_get(second.params), source.fields["x"]
    code = sigmoid(
        sigmoid(x @ p["rbm1.weight"] + p["rbm1.bias"]) @ p["rbm2.weight"] + p["rbm2.bias"]
    )
    back = sigmoid(
        sigmoid(code @ p["rbm2.weight"].T + p["rbm2.visible_bias"]) @ p["rbm1.weight"].T
        + p["rbm1.visible_bias"]
    )
    before, after = (record["metrics"]["loss"] for record in records("tuned", "test"))
    assert before == pytest.approx(np.square(back - x).mean(), 1e-4) and after < before
    dense_too = [{"type": "dense", "units": 3}, *rbm(1, 2, "dense")]
    assert "cd cannot train dense.weight" in refusal(train, job(dense_too, algorithm="cd"), "no")


def sequence_job(**updater):
    tokens = np.random.default_rng(1).integers(5, size=8 * 3 + 1)
    x, y = tokens[:-1].reshape(8, 3), tokens[1:].reshape(8, 3)
    layers = [
        {"type": "embed", "vocab": 5, "units": 4},
        {"type": "lstm", "units": 6},
        {"type": "gru", "units": 3},
    ]
    return {
        "data": {"train": arrays(x=x, y=y)},
        "net": [*layers, {"type": "dense", "units": 5}, {"name": "loss", "type": "softmax_loss"}],
        "updater": {"type": "sgd", **updater},
        "train": {"algorithm": "bptt", "epochs": 2, "batch_size": 2, "display_every": 4},
    }


def test_bptt_sees_each_stretch_as_one_long_sequence_and_starts_each_epoch_afresh():
    job = sequence_job(lr=0)
    run = train(job)
    whole = {name: rows.reshape(2, 12) for name, rows in job["data"]["train"].fields.items()}
    expected, _ = jax.jit(run.net.loss)(run.params, run.state, whole)
    assert [r["metrics"]["loss"] for r in records("run")] == pytest.approx(
        [float(expected)] * 2, 1e-5
    )


@pytest.mark.slow
@pytest.mark.optimized
def test_the_carried_state_goes_into_checkpoints():
    train(sequence_job(lr=0.5), "straight")
    train(sequence_job(lr=0.5), "broken", callbacks=[StopAt(2)])
    train(sequence_job(lr=0.5), "broken")
    assert_same_run("straight", "broken")
