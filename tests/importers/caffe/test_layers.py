"""Caffe's layers against NumPy. scripts/compare-caffe holds them to Caffe itself."""

import itertools

import numpy as np
import pytest
from importers.caffe.caffe_nets import Imported, close, dense, layer, normal, prototxt
from layers.definitions import sigmoid, softmax
from small_jobs import cli, write

import singax
from singax.importers.caffe.schema import SCHEMA

X, LIKE = normal(2, 3, 4, 5), normal(2, 2, 2, 3)
MIXED = layer("Convolution", "x", "data", more="convolution_param { num_output: 3 kernel_size: 1 }")
UNCHANGED = {"x": [np.eye(3).reshape(3, 3, 1, 1), np.zeros(3)]}
LABELS = np.arange(40).reshape(2, 1, 4, 5) % 3


def lrn(x):
    sums = np.stack([(x[:, max(c - 1, 0) : c + 2] ** 2).sum(1) for c in range(3)], 1)
    return x / (2 + sums / 3) ** 0.75


def spp(x):
    padded = np.pad(x, [(0, 0), (0, 0), (0, 0), (1, 0)], constant_values=-np.inf)
    return np.hstack([x.max((2, 3)), padded.reshape(2, 3, 2, 2, 2, 3).max((3, 5)).reshape(2, -1)])


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


V, M = normal(3), normal(4, 5)
CASES = [
    ("AbsVal", "x", "", [], abs(X)),
    ("BNLL", "x", "", [], np.log1p(np.exp(X))),
    ("ELU", "x", "elu_param { alpha: 2 }", [], np.where(X > 0, X, 2 * np.expm1(X))),
    ("ReLU", "x", "relu_param { negative_slope: 0.1 }", [], np.maximum(X, X / 10)),
    ("PReLU", "x", "", [V], np.where(X > 0, X, X * V[:, None, None])),
    ("Sigmoid", "x", "", [], sigmoid(X)),
    ("TanH", "x", "", [], np.tanh(X)),
    ("Threshold", "x", "threshold_param { threshold: 0.5 }", [], X > 0.5),
    ("Exp", "x", "exp_param { base: 2 shift: 1 }", [], 2 ** (X + 1)),
    ("Log", "x", "log_param { shift: 9 }", [], np.log(X + 9)),
    ("Power", "x", "power_param { power: 2 scale: 3 }", [], 9 * X**2),
    ("Dropout", "x", "", [], X),
    ("Split", "x", "", [], X),
    ("Softmax", "x", "", [], softmax(X, 1)),
    ("Softmax", "x", "softmax_param { axis: 0 }", [], softmax(X, 0)),
    ("Eltwise", "x data", "eltwise_param { coeff: 3 coeff: -1 }", [], 2 * X),
    ("LRN", "x", "lrn_param { local_size: 3 k: 2 }", [], lrn(X)),
    ("MVN", "x", "", [], standardised(X, (2, 3))),
    ("Pooling", "x", "pooling_param { global_pooling: true }", [], X.max((2, 3), keepdims=True)),
    ("SPP", "x", "spp_param { pyramid_height: 2 }", [], spp(X)),
    ("Scale", "x", "scale_param { bias_term: true }", [V, 2 * V], (X + 2) * V[:, None, None]),
    ("Scale", "x data", "scale_param { axis: 0 }", [], X * X),
    ("Bias", "x", "bias_param { axis: 2 num_axes: -1 }", [M], X + M),
    ("Parameter", "", "parameter_param { shape { dim: [4, 5] } }", [M], M),
    ("InnerProduct", "x", "inner_product_param { num_output: 4 axis: 3 }", [M, [1] * 4], X @ M.T + 1),
    ("Concat", "x data", "concat_param { axis: 2 }", [], np.concatenate([X, X], 2)),
    ("Concat", "x data", "concat_param { concat_dim: 0 }", [], np.concatenate([X, X])),
    ("Tile", "x", "tile_param { tiles: 2 }", [], np.concatenate([X, X], 1)),
    ("Flatten", "x", "flatten_param { axis: 0 end_axis: 1 }", [], X.reshape(6, 4, 5)),
    ("Reshape", "x", "reshape_param { shape { dim: [-1, 2] } axis: 2 }", [], X.reshape(2, 3, 10, 2)),
    ("Crop", "x like", "crop_param { offset: [1, 2] }", [], X[:, :, 1:3, 2:]),
    ("Crop", "x like", "crop_param { axis: 1 }", [], X[:, :2, :2, :3]),
    ("Reduction", "x", "reduction_param { operation: SUMSQ coeff: 2 }", [], 2 * (X**2).sum()),
    ("Reduction", "x", "reduction_param { operation: MEAN axis: 2 }", [], X.mean((2, 3))),
    ("ArgMax", "x", "argmax_param { axis: 1 }", [], X.argmax(1)[:, None]),
    ("ArgMax", "x", "", [], X.reshape(2, -1).argmax(1).reshape(2, 1, 1, 1)),
    ("BatchReindex", "x picks", "", [], X[[1, 1]]),
    ("Embed", "picks", "embed_param { num_output: 5 input_dim: 4 }", [M, M[0]], M[[1, 1]] + M[0]),
]  # fmt: skip


def test_each_layer_gives_what_caffe_defines():
    """All in one net, since each program takes longer to compile than to check."""
    names = [f"{kind}{index}" for index, (kind, *_) in enumerate(CASES)]
    text = "".join(layer(c[0], name, c[1], more=c[2]) for name, c in zip(names, CASES, strict=True))
    blobs = {name: case[3] for name, case in zip(names, CASES, strict=True) if case[3]}
    net = Imported(MIXED + text, UNCHANGED | blobs, data=X, like=LIKE, picks=[1, 1])
    for name, ours, case in zip(names, net.outputs(*names), CASES, strict=True):
        assert ours.shape == case[4].shape, name
        np.testing.assert_allclose(ours, case[4], 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_grouped_convolution_and_deconvolution_read_their_blobs_as_caffe_does(kernels):
    x, down, up = normal(2, 4, 3, 4), normal(6, 2, 2, 3), normal(4, 3, 2, 3)
    sizes = "convolution_param { num_output: 6 group: 2 kernel_h: 2 kernel_w: 3 bias_term: false }"
    text = layer("Convolution", "down", "data", more=sizes) + layer(
        "Deconvolution", "up", "data", more=sizes
    )
    small, large = np.zeros((2, 6, 2, 2)), np.zeros((2, 6, 4, 6))
    for out, c, i, j in itertools.product(range(6), range(2), range(2), range(3)):
        channel = out // 3 * 2 + c
        small[:, out] += down[out, c, i, j] * x[:, channel, i : i + 2, j : j + 2]
        large[:, out, i : i + 3, j : j + 4] += up[channel, out % 3, i, j] * x[:, channel]
    ours = Imported(text, {"down": [down], "up": [up]}, kernels, data=x).outputs("down", "up")
    close(ours[0], small)
    close(ours[1], large)


def pool(name, bottom, sizes):
    return layer("Pooling", name, bottom, more=f"pooling_param {{ {sizes} }}")


def test_three_pools_take_32_to_16_8_and_4():
    text = "".join(pool(b, a, "kernel_size: 3 stride: 2") for a, b in ("xa", "ab", "bc"))
    outputs = Imported(text, x=normal(1, 1, 32, 32)).outputs("a", "b", "c")
    assert [y.shape[2:] for y in outputs] == [(16, 16), (8, 8), (4, 4)]


def test_a_window_that_starts_in_the_padding_is_dropped():
    x = normal(1, 1, 2, 2)
    net = Imported(pool("p", "x", "kernel_size: 3 stride: 3 pad: 1"), x=x)
    close(net.outputs("p"), x.max(keepdims=True))


def test_values_keep_caffes_order_through_rearranging_layers():
    x, weight = np.arange(24).reshape(1, 2, 3, 4) / 24, normal(24, 24)
    text = (
        pool("p", "x", "kernel_size: 1") + layer("Flatten", "flat", "p") + dense("ip", "flat", 24)
    )
    text += layer("Reshape", "back", "ip", more="reshape_param { shape { dim: [0, 2, 3, 4] } }")
    text += layer("Concat", "both", "back p") + layer("Softmax", "prob", "both")
    flat, prob = Imported(text, {"ip": [weight, np.zeros(24)]}, x=x).outputs("flat", "prob")
    close(flat, x.reshape(1, 24))
    close(prob, softmax(np.hstack([(weight @ x.ravel()).reshape(x.shape), x]), 1))


@pytest.mark.parametrize(("count", "expected"), [(1000, 1), (0, 4 / 1e-5**0.5)])
def test_batch_norm_divides_its_blobs_by_the_third(count, expected):
    net = Imported(layer("BatchNorm", "bn", "x"), {"bn": [[2000], [4000], [count]]}, x=[[4]])
    close(net.outputs("bn"), [[expected]])


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_batch_norm_keeps_caffes_sums_in_training(kernels):
    text = layer("BatchNorm", "bn", "x", more="batch_norm_param { moving_average_fraction: 0.5 }")
    text += layer("Scale", "s", "bn", "bn", "loss_weight: 1")
    net = Imported(text, {"bn": [V, V**2, [4]], "s": [V]}, kernels, x=X)
    close(net.outputs("bn", phase="train"), standardised(X, (0, 2, 3)) * V[:, None, None])
    state = net.training()[2]
    close(state["bn.count"], [3])
    close(state["bn.mean"] * 3, V / 2 + X.mean((0, 2, 3)))
    close(state["bn.var"] * 3, V**2 / 2 + X.var((0, 2, 3), ddof=1))


def test_use_global_stats_overrides_the_phase():
    text = "".join(
        layer(
            "BatchNorm",
            flag,
            "x",
            more=f"batch_norm_param {{ use_global_stats: {flag} eps: 1e-9 }}",
        )
        for flag in ("true", "false")
    )
    net = Imported(text, dict.fromkeys(("true", "false"), (V, [4, 4, 4], [1])), x=X)
    for phase in ("train", "test"):
        stored, own = net.outputs("true", "false", phase=phase)
        close(stored, (X - V[:, None, None]) / 2)
        close(own, standardised(X, (0, 2, 3)))


def test_lstm_has_time_first_caffes_gate_order_and_restarts_where_cont_is_zero():
    x, cont = normal(4, 2, 3), np.array([[0, 0], [1, 1], [0, 1], [1, 1]])
    blobs = [normal(8, 3), normal(8), normal(8, 2)]
    text = layer("LSTM", "lstm", "x cont", more="recurrent_param { num_output: 2 }")
    h, c, expected = np.zeros((2, 2)), 0, []
    for step, keep in zip(x, cont[..., None], strict=True):
        i, f, o, g = np.split(step @ blobs[0].T + blobs[1] + (keep * h) @ blobs[2].T, 4, -1)
        c = keep * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        expected.append(h := sigmoid(o) * np.tanh(c))
    close(Imported(text, {"lstm": blobs}, x=x, cont=cont).outputs("lstm"), expected)


def test_rnn_has_an_output_layer():
    x, blobs = normal(2, 1, 3), [normal(2, 3), normal(2), normal(2, 2), -normal(2, 2), normal(2)]
    text = layer("RNN", "rnn", "x cont", more="recurrent_param { num_output: 2 }")
    first = np.tanh(x[0] @ blobs[0].T + blobs[1])
    hidden = np.stack([first, np.tanh(x[1] @ blobs[0].T + blobs[1] + first @ blobs[2].T)])
    net = Imported(text, {"rnn": blobs}, x=x, cont=[[0], [1]])
    close(net.outputs("rnn"), np.tanh(hidden @ blobs[3].T + blobs[4]))


@pytest.mark.parametrize(
    ("rule", "divisor"),
    [("", 27), ("normalization: FULL", 40), ("normalize: false", 2), ("normalization: NONE", 1)],
)
def test_softmax_loss_divides_as_loss_param_says(rule, divisor):
    more = f"loss_weight: 3 loss_param {{ ignore_label: 1 {rule} }}"
    net = Imported(layer("SoftmaxWithLoss", "loss", "x y", "loss", more), x=X, y=LABELS)
    value, gradients, _ = net.training()
    own, counts = np.arange(3)[:, None, None] == LABELS, LABELS != 1
    close(value, -3 * (np.log(softmax(X, 1)) * own * counts).sum() / divisor)
    close(gradients["x"], 3 * (softmax(X, 1) - own) * counts / divisor)


def test_the_other_losses_and_accuracy():
    x, other, y, matrix = (
        normal(4, 3, 1, 1),
        normal(4, 3),
        np.array([0, 1, 1, 0]),
        abs(normal(3, 3)),
    )
    blob = SCHEMA.message_class("BlobProto")(
        data=matrix.ravel(), num=1, channels=1, height=3, width=3
    )
    write("h", "").write_bytes(blob.SerializeToString())
    flat = x.reshape(4, 3)
    p, d = softmax(flat), np.linalg.norm(flat - other, axis=1)
    source, margin = 'infogain_loss_param { source: "h" }', "contrastive_loss_param { margin: 9 }"
    cases = [
        ("SoftmaxWithLoss", "x y", 'top: "p"', -np.log(p[range(4), y]).mean()),
        ("MultinomialLogisticLoss", "p y", "", -np.log(p[range(4), y]).mean()),
        ("InfogainLoss", "x y", source, -(matrix[y] * np.log(p)).sum() / 4),
        ("HingeLoss", "x y", "", np.maximum(1 - flat * (2 * np.eye(3)[y] - 1), 0).sum() / 4),
        ("EuclideanLoss", "x other", "", (d**2).sum() / 8),
        ("SigmoidCrossEntropyLoss", "other p", "", (np.log1p(np.exp(other)) - p * other).sum() / 4),
        ("ContrastiveLoss", "flat other y", margin, (np.where(y, d, 9 - d) ** 2).sum() / 8),
        ("Accuracy", "x y", "", (flat.argmax(1) == y).mean()),
    ]  # fmt: skip
    text = "".join(layer(kind, kind, bottoms, more=more) for kind, bottoms, more, _ in cases)
    net = Imported(layer("Flatten", "flat", "x") + text, x=x, other=other, y=y)
    sums = net.outputs(*(case[0] for case in cases))
    close([s["total"] / s["count"] for s in sums], [case[3] for case in cases])


def test_any_top_can_be_a_loss_and_propagate_down_stops_a_gradient():
    more = "loss_weight: 0.5 propagate_down: [true, false] eltwise_param { operation: PROD }"
    text = layer("TanH", "t", "x") + layer("Eltwise", "product", "x t", more=more)
    value, gradients, _ = Imported(text, x=X).training()
    close(value, (X * np.tanh(X)).sum() / 2)
    close(gradients["x"], np.tanh(X) / 2)


def test_inputs_that_differ_in_their_first_size_are_predicted_on_whole():
    inputs = {"data": X, "picks": np.array([1, 0, 1])}
    path = prototxt(layer("BatchReindex", "picked", "data picks"), data=X.shape, picks=(3,))
    assert cli("convert", path, "--out", "model").exit_code == 0
    close(singax.load("model").predict(inputs)["picked"], X[[1, 0, 1]])


def test_among_equal_scores_the_last_class_wins():
    text = layer("ArgMax", "best", "x", more="argmax_param { axis: 1 top_k: 2 }")
    net = Imported(text + layer("Accuracy", "right", "x y"), x=[[1, 0, 1], [0, 0, 0]], y=[2, 2])
    best, right = net.outputs("best", "right")
    close(best, [[2, 0], [2, 1]])
    assert right["total"] == 2
