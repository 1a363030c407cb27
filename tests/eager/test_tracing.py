import inspect
import re
import runpy
import struct

import jax
import numpy as np
import onnxruntime
import pytest
from sklearn.datasets import load_digits
from small_jobs import ROOT, arrays, cli_json, records, refusal

import singax
from singax import autograd, opt, tensor
from singax.tensor import Tensor


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def parameter(*shape, seed=0):
    return Tensor(data=noise(*shape, seed=seed), stores_grad=True)


class Cnn:
    def __init__(self):
        self.conv, self.norm = autograd.Conv2d(2, 4, 3, padding=1), autograd.BatchNorm2d(4)
        self.head = [autograd.Linear(3)]

    def forward(self, x):
        y = self.norm(self.conv(x))
        y = autograd.MaxPool2d(2)(autograd.relu(autograd.cat([y, x], 1)))
        return self.head[0](autograd.flatten(y))


IMAGES, LABELS = noise(12, 2, 4, 6), np.arange(12) % 3


def test_a_traced_model_trains_to_the_eager_losses_and_predicts_alike(training):
    model, sgd, losses = Cnn(), opt.SGD(0.05, 0.9, 0.01), []
    traced = singax.trace(model, IMAGES[:4])
    assert {*traced.params, *traced.state} >= {"conv.weight", "norm.mean", "head/0.bias"}
    for rows in np.tile(np.arange(12), 2).reshape(-1, 4):
        y = model.forward(tensor.from_numpy(IMAGES[rows]))
        losses.append(autograd.softmax_cross_entropy(y, tensor.from_numpy(LABELS[rows])))
        sgd(losses[-1])

    channels_last = np.moveaxis(IMAGES, 1, -1)
    train = {"epochs": 2, "batch_size": 4, "shuffle": False, "display_every": 1}
    data = {"train": arrays(x=channels_last, y=LABELS)}
    job = traced.job(data, loss="softmax_loss", metrics=["accuracy"], updater=sgd, train=train)
    singax.train(singax.load_job(job, {"train.seed": 1}), "run", progress=False)
    logged = [record["metrics"]["loss"] for record in records("run", "train")]
    np.testing.assert_allclose(logged, list(map(float, losses)), rtol=1e-4)
    autograd.training = False
    (predicted,) = singax.load("run").predict(channels_last[:4]).values()
    np.testing.assert_allclose(predicted, model.forward(tensor.from_numpy(IMAGES[:4])), atol=1e-4)


def test_it_saves_as_a_job_file_that_predicts_exports_and_trains():
    model = Cnn()
    traced, expected = singax.trace(model, IMAGES[:1]), model.forward(Tensor(data=IMAGES[:4]))
    run = traced.save("bare")
    np.testing.assert_allclose(run.predict(IMAGES[:4])["head/0"], expected, atol=1e-5)
    run.export("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": IMAGES[:4]})
    np.testing.assert_allclose(exported, expected, atol=1e-5)

    np.savez("rows.npz", x=IMAGES[:4], y=LABELS[:4])
    data, train = {"train": {"type": "npz", "path": "rows.npz"}}, {"steps": 1, "batch_size": 4}
    traced.save("whole", data, loss="softmax_loss", train=train)
    assert cli_json("train", "whole/job.yaml", "--out", "run")["step"] == 1


def perceptron():
    w, b, gain = parameter(4, 5), parameter(1, 5, seed=1), parameter(4, seed=2)

    def model(x, t):
        hidden = tensor.tanh(autograd.add_bias(autograd.matmul(x, w), b))
        y = (hidden @ w.T()) * tensor.exp(gain) + np.float32([1, 2, 3, 4]) - 1
        return autograd.mse_loss(y, t) + 0.5 * tensor.average(abs(hidden)), y

    return model


def recurrence():
    cell, recurrent, h0 = autograd.Linear(3), parameter(3, 3, seed=1), parameter(3)

    def model(x, t):
        h, steps = Tensor((len(x), 3)) + h0, x.reshape((len(x), 2, 2))
        for time in range(2):
            h = tensor.sigmoid(cell(autograd.cat([h, steps[:, time]], 1)) + h @ recurrent)
        y = h.repeat(2, 1)[:, 1:5]
        return -tensor.sum(t * tensor.log(y)) / len(x), y

    return model


def attention():
    def model(x, t):
        rows = (x * scale).reshape((-1, 2, 2))
        mixed = tensor.softmax(rows @ rows.transpose((0, 2, 1)), 1) @ rows.detach()
        y = autograd.flatten(mixed) / (1 + tensor.row_max(x * x).reshape((-1, 1)))
        y += tensor.clamp(tensor.sin(x), -0.5, 0.5) * (x > 0)
        return sum([autograd.binary_cross_entropy(tensor.sigmoid(y), t)]), y

    scale = parameter(1, 4)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("make", [perceptron, recurrence, attention])
def test_tensor_operations_become_layers_with_the_same_gradients(make, training):
    model = make()
    traced = singax.trace(model, (noise(2, 4), noise(2, 4)))
    batch = {"x": noise(3, 4, seed=3), "y": noise(3, 4, seed=4)}
    loss, y = model(*map(tensor.from_numpy, batch.values()))

    net = singax.compile(traced.graph, traced.fields)

    def objective(params):
        outputs, _ = net.apply(params, {}, batch, layers=list(traced.outputs))
        return net.loss(params, {}, batch)[0], outputs

    (theirs, outputs), slopes = jax.jit(jax.value_and_grad(objective, has_aux=True))(traced.params)
    assert float(loss) == pytest.approx(float(theirs), rel=1e-5)
    np.testing.assert_allclose(*outputs.values(), y, rtol=1e-4, atol=1e-6)
    trained = {k: v for k, v in traced.params.items() if not net.parameters[k].frozen}
    found = autograd.gradients(loss)
    assert len(found) == len(trained)
    for param, gradient in found.items():
        (name,) = (k for k, v in trained.items() if np.array_equal(v.ravel(), np.ravel(param)))
        np.testing.assert_allclose(slopes[name].ravel(), np.ravel(gradient), rtol=1e-3, atol=1e-5)


def test_the_graph_reads_as_one_would_write_it():
    traced = singax.trace(perceptron(), (noise(2, 4), noise(2, 4)))
    first, _, tied, *_ = traced.graph
    assert (first.name, first.layer) == ("w", singax.layers.Dense(units=5))
    assert tied.params["weight"] == singax.ParamOptions(share="w.weight", transpose=True)
    assert "autograd.matmul(x, w)" in first.position.text


def test_a_branch_on_training_becomes_phases_and_a_layer_used_twice_is_shared():
    dense, norm = autograd.Linear(4), autograd.layer("batch_norm")

    def model(x):
        y = norm(dense(x * 2 if autograd.training else x))
        return norm(dense(y))

    traced = singax.trace(model, noise(3, 4))
    assert [(node.name, node.phases[0], node.share) for node in traced.graph] == [
        ("power", "train", None),
        ("dense", "train", None),
        ("dense", "validation", None),
        ("norm", "train", None),
        ("dense_2", "train", None),
        ("norm_2", "train", "norm"),
    ]
    net = singax.compile(traced.graph, traced.fields)
    assert (net.parameters.keys(), net.state.keys()) == (traced.params.keys(), traced.state.keys())
    assert not np.array(norm.mean).any() and not autograd.training


KEPT = Tensor((3, 4))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: x * 2 if tensor.sum(x) > 0 else x * 3, "depend on the data"),
        (lambda x: x * np.mean(tensor.to_numpy(x)), "depend on the data"),
        (lambda x: x * float(parameter(1)), "depend on a parameter"),
        (lambda x: x + Tensor(4).gaussian(0, 1), "gaussian would be drawn once"),
        (lambda x: tensor.add(KEPT, x, KEPT), "outlives the call"),
        (lambda x: tensor.einsum("ij,ij->i", x, x), "einsum cannot be traced here"),
        (lambda x: x - tensor.average(x), "subtract cannot be traced here"),
        (lambda x: tensor.softmax(x, 0), "mixes the rows"),
        (lambda x: x.reshape((2, 6)), "mixes the rows"),
        (lambda x: x + noise(3, 4), "mixes the rows"),
        (lambda x: x + Tensor(5), "[3, 4] and float32 [5]"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_with_the_users_line(model, words):
    message = refusal(singax.trace, model, noise(3, 4))
    lines, number = inspect.getsourcelines(model)
    assert words in message and f"test_tracing.py:{number}: " in message
    assert lines[0].strip() in message
    assert not np.array(KEPT).any()


def test_a_job_needs_a_loss():
    traced = singax.trace(autograd.Linear(2), noise(3, 4))
    data = {"train": arrays(x=noise(3, 4), y=LABELS[:3])}
    assert 'loss="softmax_loss"' in refusal(traced.job, data)
    assert "neither a loss nor a metric" in refusal(traced.job, data, loss="relu")


@pytest.fixture
def _digits_as_fashion_mnist(tmp_path, monkeypatch):
    """Enlarged digits in the cache, where the source looks first."""
    monkeypatch.setenv("SINGAX_CACHE", str(tmp_path))
    folder, digits = tmp_path / "datasets/fashion-mnist", load_digits()
    folder.mkdir(parents=True)
    images = np.pad(np.kron(15 * digits.images[:110], np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    for split in ("train", "t10k"):
        for name, array in {"images": images, "labels": digits.target[:110]}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            path = folder / f"{split}-{name}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.astype(np.uint8).tobytes())


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.usefixtures("_digits_as_fashion_mnist")
def test_the_example_trains_and_saves_its_job(capsys):
    main = runpy.run_path(str(ROOT / "examples/mnist_cnn.py"))["main"]
    main(["--rows", "110", "--epochs", "3", "--trace", "cnn"])
    first, _, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 0.2
    assert singax.load_job("cnn").net.by_name["conv2"].layer.filters == 32


def test_parameters_that_each_call_makes_anew_are_refused():
    message = refusal(singax.trace, lambda x: x @ parameter(3, 2), noise(4, 3))
    assert "new parameters in each call" in message and "x @ parameter(3, 2)" in message


def test_a_counter_is_refused_and_left_alone_but_a_buffer_may_be_cleared():
    calls, zeros = Tensor(1), Tensor(3)

    def counting(x):
        return x * tensor.add(calls, 1, calls)

    assert "outlives the call" in refusal(singax.trace, counting, noise(4, 3))
    assert float(calls) == 0
    assert singax.trace(lambda x: x + zeros.set_value(0), noise(4, 3)).fields == {"x": (3,)}


def test_an_example_that_the_model_cannot_take_is_named():
    assert "cannot take x: missing" in refusal(singax.trace, lambda x, y: x + y, noise(4, 3))


def test_no_layer_takes_the_name_of_the_labels():
    y = autograd.Linear(3, 2)
    assert "y" not in singax.trace(lambda x: y(x), noise(4, 3)).graph.by_name


def test_any_key_of_a_dictionary_gives_a_valid_name():
    heads = {"a head:1": autograd.Linear(3, 2)}
    traced = singax.trace(lambda x: heads["a head:1"](x), noise(4, 3))
    assert list(traced.params) == ["heads/a_head_1.weight", "heads/a_head_1.bias"]
