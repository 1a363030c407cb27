"""Layers that draw noise outside training: each row gets its own, whatever the batches are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_jobs import arrays, refusal, slow, train, write

import singax
from singax import Graph, Node
from singax.data import Transform
from singax.layers import Identity, Layer, MseLoss
from singax.layers.measure import mean_of

ZEROS = np.zeros((200, 2), np.float32)
KEY = jax.random.key(0)


class Noise(Layer):
    how: str = "batch"

    def __call__(self, params, state, inputs, context):
        (x,) = inputs
        if self.how == "random":
            noise = context.random(lambda key: jax.random.normal(key, x.shape[1:]), x.shape[0])
        elif self.how == "split":
            keys = jax.random.split(context.key(), len(x))
            noise = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)
        else:
            noise = jax.random.normal(context.key(), x.shape[self.how == "common" :])
        return (x + noise,), state


class NoisyLoss(MseLoss):
    def sums(self, inputs, context):
        return mean_of(jax.random.uniform(context.key(), inputs[0].shape), context)


class Jitter(Transform):
    def apply(self, x, context):
        return x + context.uniform(x.shape[1:])


def in_parts(function, rows, size):
    return [function(np.arange(at, at + size)) for at in range(0, rows, size)]


def noisy_run(layer="noise", out="run", **sections):
    singax.register_layer("noise")(Noise)
    singax.register_transform("jitter")(Jitter)
    source = arrays(x=ZEROS, y=ZEROS)
    job = {
        "data": {"train": source, "test": source, **sections.pop("data", {})},
        "net": ["bias", {"name": "out", "type": layer, "stage": 1}, "mse_loss"],
        "updater": {"type": "sgd", "lr": 0},
        "train": {"steps": 1, "seed": 3},
    }
    return train(job | sections, out)


@pytest.mark.parametrize("how", ["batch", "split", "random"])
def test_a_rows_noise_depends_on_its_number_alone(how):
    net = singax.compile(Graph([Node("out", Noise(how=how))]), fields={"x": (2,)})
    run = jax.jit(
        lambda rows: net.apply({}, {}, {"x": jnp.zeros((len(rows), 2))}, key=KEY, rows=rows)
    )
    whole = run(np.arange(6))[0]["out"]
    assert len(np.unique(whole)) == 12
    np.testing.assert_array_equal(np.concatenate([y["out"] for y, _ in in_parts(run, 6, 2)]), whole)


def test_a_loss_that_draws_noise_adds_up_over_any_batches():
    graph = Graph([Node("loss", NoisyLoss(), ("x", "x"))])
    net = singax.compile(graph, fields={"x": (2,)})

    @jax.jit
    def loss(rows):
        return net.loss({}, {}, {"x": jnp.zeros((len(rows), 2))}, KEY, phase="test", rows=rows)[0]

    np.testing.assert_allclose(np.mean(in_parts(loss, 6, 2)), loss(np.arange(6)), rtol=1e-6)


def drawn_by(function, rows=6, first=0):
    """The test phase's output of a layer that is ``function(key, x)``, where x is the row's number."""

    class Drawing(Layer):
        def __call__(self, params, state, inputs, context):
            return function(context.key(), inputs[0]), state

    graph = Graph([Node("drawn", Drawing()), Node("out", Identity(), ("drawn",))])
    net, numbers = singax.compile(graph, fields={"x": ()}), np.arange(first, first + rows)
    return jax.jit(net.apply)({}, {}, {"x": np.float32(numbers)}, key=KEY, rows=numbers)[0]["out"]


@pytest.mark.slow
def test_a_noisy_layer_may_have_an_output_without_a_batch_axis():
    def sample_and_penalty(key, x):
        return x + jax.random.normal(key, x.shape), jnp.ones(())

    parts = [drawn_by(sample_and_penalty, 3, first) for first in (0, 3)]
    np.testing.assert_allclose(np.concatenate(parts), drawn_by(sample_and_penalty), atol=1e-6)


@pytest.mark.parametrize(
    ("mixed", "expected"),
    [
        (lambda x: x - x.mean(), np.arange(6) - 2.5),
        (lambda x: x[jnp.arange(len(x)) // 2], [0, 0, 1, 1, 2, 2]),
        slow(lambda x: x[::-1], [5, 4, 3, 2, 1, 0]),
        slow(lambda x: jnp.sort(-x), [-5, -4, -3, -2, -1, 0]),
        slow(jnp.cumsum, [0, 1, 3, 6, 10, 15]),
    ],
)
def test_a_noisy_layer_that_mixes_its_rows_sees_them_all(mixed, expected):
    found = drawn_by(lambda key, x: (mixed(x) + jax.random.uniform(key, x.shape) / 100,))
    assert len(np.unique(found - np.float32(expected))) == 6
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.slow
def test_poisson_noise_can_be_drawn_for_each_row():
    def counts(key, x):
        return jax.random.poisson(key, 1e4, x.shape).astype(float)

    alone = drawn_by(lambda key, x: (counts(key, x),))
    np.testing.assert_array_equal(drawn_by(lambda key, x: (counts(key, x),), 3, 3), alone[3:])
    np.testing.assert_allclose(drawn_by(lambda key, x: (counts(key, x), x.sum())), 1e4, rtol=0.05)


def test_the_micro_batches_of_a_training_step_differ_in_their_noise():
    net = singax.compile(Graph([Node("out", Noise())]), fields={"x": (2,)})
    run = jax.jit(
        lambda rows: net.apply({}, {}, {"x": ZEROS[:2]}, phase="train", key=KEY, rows=rows)
    )
    first, second = (y["out"] for y, _ in in_parts(run, 4, 2))
    assert len(np.unique([first, second])) == 8
    np.testing.assert_array_equal(first, run(None)[0]["out"])


def test_a_layer_that_takes_a_key_and_draws_only_in_training_runs_on_whole_batches():
    class TrainingNoise(Layer):
        def __call__(self, params, state, inputs, context):
            noise = jax.random.normal(context.key(), inputs[0].shape)
            return (inputs[0] + noise if context.training else inputs[0] - inputs[0].mean(),), state

    net = singax.compile(Graph([Node("out", TrainingNoise())]), fields={"x": ()})
    assert net.apply({}, {}, {"x": np.float32([1, 3])}, key=KEY)[0]["out"].tolist() == [-1, 1]


def test_a_draw_without_a_batch_axis_stays_common_to_all_rows():
    net = singax.compile(Graph([Node("out", Noise(how="common"))]), fields={"x": (2,)})
    run = jax.jit(lambda rows: net.apply({}, {}, {"x": ZEROS[:2]}, key=KEY, rows=rows)[0]["out"])
    noise = np.concatenate(in_parts(run, 4, 2))
    assert noise.all() and (noise == noise[0]).all()


@pytest.mark.parametrize(
    "job",
    [{}, slow({"layer": "identity", "data": {"transforms": ["jitter"]}})],
    ids=["layer", "transform"],
)
def test_prediction_and_evaluation_do_not_depend_on_the_batch_size(job):
    run = noisy_run(**job)
    noise = run.predict(ZEROS)["out"]
    assert len(np.unique(noise, axis=0)) == 200
    assert run.summary.metrics["test"]["loss"] == pytest.approx(np.mean(noise**2))
    other = singax.load("run", overrides={"train.eval_batch_size": 7})
    np.testing.assert_allclose(other.predict(arrays(x=ZEROS))["out"], noise, atol=1e-6)


@pytest.mark.slow
def test_meshes_and_exports_draw_the_same_noise():
    run = noisy_run()
    noise = run.predict(ZEROS)["out"]
    for mesh in ({"data": 2}, {"stage": 2}):
        other = singax.load("run", overrides={"cluster.mesh": mesh})
        np.testing.assert_allclose(other.predict(ZEROS)["out"], noise, atol=1e-6)
    assert 'layer "out"' in refusal(run.export, "net.onnx")
    exported = jax.export.deserialize(bytearray(run.export("net.stablehlo")[0].read_bytes()))
    np.testing.assert_allclose(jax.tree.leaves(exported.call({"x": ZEROS}))[0], noise, atol=1e-6)


@pytest.mark.slow
def test_a_flax_module_draws_by_row():
    from flax import nnx

    from singax.nnx import register_module

    @register_module("sampled")
    class Sampled(nnx.Module):
        def __call__(self, x, rngs):
            return x + jax.random.normal(rngs.noise(), x.shape)

    noise = noisy_run("sampled").predict(ZEROS)["out"]
    assert len(np.unique(noise, axis=0)) == 200
    np.testing.assert_allclose(singax.load("run").predict(ZEROS[:3])["out"], noise[:3], atol=1e-6)


@pytest.mark.slow
def test_each_generated_token_gets_other_noise():
    singax.register_layer("noise")(Noise)
    write("text.txt", "abcdefgh" * 8)
    zeros = {"weight": {"init": {"type": "constant", "value": 0}}}
    net = [{"type": "embed", "vocab": 9, "units": 9, "params": zeros}, "noise", "softmax_loss"]
    data = {"train": {"type": "text", "path": "text.txt", "length": 2}}
    settings = {"updater": {"type": "sgd", "lr": 0}, "train": {"steps": 1, "batch_size": 2}}
    run = train({"data": data, "net": net, **settings})
    text = run.generate("ab", length=20, temperature=0)  # the noise alone chooses each token
    assert len(set(text[2:])) > 3
    assert run.generate("ab", length=20, temperature=0) == text
