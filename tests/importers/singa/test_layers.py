"""Imported nets against NumPy, by SINGA's definitions and with weights in SINGA's layout."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from singa_files import (
    classifier,
    dense,
    layer,
    sigmoid,
    softmax,
    store,
    write_checkpoint,
    write_conf,
)
from small_jobs import refusal

import singax
from singax.importers.singa.checkpoints import singa_weights

TEXT = layer(
    "data",
    "kCharRNN",
    more='unroll_len: 1 char_rnn_conf { path: "t" vocab_path: "v" batchsize: 2 unroll_len: 5 }',
)
ALL = "unroll_conn_type: kUnrollOneToAll"
TOKENS = [
    TEXT,
    layer("hot", "kOneHot", "data", f"{ALL} onehot_conf {{ vocab_size: 6 }}"),
    layer("label", "kRNNLabel", "data", ALL),
]
GATES = "wz wr wc uz ur uc bz br bc"


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def results(path, batch, names, stored=None):
    job = singax.load_job(path)
    net = singax.compile(job)
    params, state = net.init(jax.random.key(0))
    if stored:
        shapes = {name: array.shape for name, array in {**params, **state}.items()}
        found, unused = singa_weights(write_checkpoint("saved", stored), shapes, job.origin)
        assert not unused
        params, state = ({k: found.get(k, v) for k, v in d.items()} for d in (params, state))
    return net, net.apply(params, state, batch, layers=names)[0]


def output(x, *layers, stored=None):
    path = write_conf(store(x.shape[1:]), *layers)
    return np.asarray(results(path, {"data": x}, ["out"], stored)[1]["out"])


def windows(x, kernel, stride, padding, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    return sliding_window_view(padded, kernel, (2, 3))[:, :, :: stride[0], :: stride[1]]


def close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("kind", ["kConvolution", "kCConvolution", "kCudnnConv"])
def test_a_convolution_and_the_inner_product_after_it_keep_singas_order(kind):
    x, conf = noise(2, 3, 7, 6), "kernel_y: 3 kernel_x: 2 stride: 2 stride_x: 5 pad_y: 1"
    stored = {"w": noise(4, 18), "b": noise(4), "out_w": noise(5, 48), "out_b": noise(5)}
    conv = layer("conv", kind, "data", f"convolution_conf {{ num_filters: 4 {conf} }}", "w b")
    patches = windows(x, (3, 2), (2, 2), [(1, 1), (0, 0)])
    maps = np.einsum("nchwij,fcij->nfhw", patches, stored["w"].reshape(4, 3, 3, 2))
    flat = (maps + stored["b"][:, None, None]).reshape(2, -1)
    found = output(x, conv, dense("out", "conv", 5), stored=stored)
    close(found, flat @ stored["out_w"].T + stored["out_b"])


@pytest.mark.parametrize(
    ("kind", "method", "padding", "fill", "reduce"),
    [
        ("kCPooling", "MAX", (1, 1), -np.inf, np.max),
        ("kCPooling", "AVG", (1, 1), 0, np.mean),
        ("kPooling", "MAX", (0, 2), -np.inf, np.max),
        ("kPooling", "AVE", (0, 2), 0, np.mean),
        ("kCudnnPool", "AVG", (1, 1), np.nan, np.nanmean),
    ],
)
def test_each_pooling_layer_pads_in_its_own_way(kind, method, padding, fill, reduce):
    x, conf = noise(2, 3, 7, 6), f"pooling_conf {{ pool: {method} pad: 1 stride: 2 }}"
    expected = reduce(windows(x, (3, 3), (2, 2), [padding] * 2, fill), axis=(4, 5))
    close(output(x, layer("out", kind, "data", conf)), expected)


def test_size_32_becomes_15_7_and_3():
    names = ["data", "a", "b", "c"]
    pools = [layer(names[i + 1], "kPooling", names[i]) for i in range(3)]
    net = singax.compile(singax.load_job(write_conf(store([1, 32, 32]), *pools)))
    assert [net.signatures["test"][k].outputs[0].shape[2:] for k in "abc"] == [
        (size, size) for size in (15, 7, 3)
    ]


def test_lrn_works_across_channels_whatever_its_region():
    conf = "lrn_conf { beta: 1 knorm: 2 norm_region: WITHIN_CHANNEL }"
    found = output(np.ones((1, 5, 2, 2), np.float32), layer("out", "kLRN", "data", conf))
    np.testing.assert_allclose(found[0, :, 1, 0], [0.3846, 0.3571, 0.3333, 0.3571, 0.3846], 2e-4)


def scaled_tanh(x):
    return 1.7159047 * np.tanh(0.66666667 * x)


@pytest.mark.parametrize(
    ("kind", "more", "definition"),
    [
        ("kReLU", "relu_conf { negative_slope: 0.5 }", lambda x: x.clip(0)),
        ("kSTanh", "", scaled_tanh),
        ('"kTanh"', "", scaled_tanh),
        ("kSigmoid", "", sigmoid),
        ("kDropout", "", lambda x: x),
        ("kCudnnActivation", "share_src_blobs: true", lambda x: x.clip(0)),
        ("kCudnnActivation", "activation_conf { type: TANH }", np.tanh),
        ("kActivation", "activation_conf { type: STANH }", scaled_tanh),
        ("kCudnnSoftmax", "", lambda x: softmax(x.reshape(2, -1))),
        ("kArgSort", "argsort_conf { topk: 2 }", lambda x: (-x.reshape(2, -1)).argsort()[:, :2]),
    ],
)
def test_a_layer_without_params_matches_its_definition(kind, more, definition):
    x = noise(2, 3, 2, 4)
    close(output(x, layer("out", kind, "data", more)), definition(x))


def test_batch_norm_evaluates_with_the_statistics_of_a_checkpoint():
    x, (scale, bias, mean, var) = noise(2, 3, 2, 4), abs(noise(4, 1, 3, 1, 1))
    stored = {"s": scale, "b": bias, "m": mean, "v": var}
    found = output(x, layer("out", "kCudnnBM", "data", params="s b m v"), stored=stored)
    close(found, (x - mean) / np.sqrt(var + 1e-5) * scale + bias)


def test_a_slice_gives_its_parts_to_its_readers_in_order():
    x = noise(2, 4, 2, 3)
    found = output(
        x,
        layer("cut", "kSlice", "data", "slice_conf { slice_dim: 1 }"),
        layer("first", "kSigmoid", "cut"),
        layer("second", "kBridgeSrc", "cut"),
        layer("bridged", "kBridgeDst", "second"),
        layer("copies", "kSplit", "bridged", "split_conf { num_splits: 2 }"),
        layer("out", "kConcate", "copies first copies", "concate_conf { concate_dim: 1 }"),
    )
    close(found, np.concatenate([x[:, 2:], sigmoid(x[:, :2]), x[:, 2:]], 1))


@pytest.mark.parametrize("owner_transposes", [False, True])
def test_a_shared_weight_is_transposed_where_its_layers_differ(owner_transposes):
    x, w = noise(2, 5), noise(3, 5)
    flags = [f"transpose: {str(flag).lower()}" for flag in (owner_transposes, not owner_transposes)]
    tied = dense("out", "code", 5, flags[1], "")[:-1] + 'param { name: "t" share_from: "w" } }'
    stored = {"w": w.T if owner_transposes else w}
    close(output(x, dense("code", "data", 3, flags[0], "w"), tied, stored=stored), x @ w.T @ w)


def test_the_losses_and_accuracies_match_their_definitions():
    x, y = noise(8, 4), np.arange(8) % 4
    path = write_conf(
        store([4]),
        layer("loss", "kCudnnSoftmaxLoss", "data data", "softmaxloss_conf { topk: 2 scale: 3 }"),
        layer("right", "kAccuracy", "data data"),
        layer("squashed", "kSigmoid", "data"),
        layer("distance", "kEuclideanLoss", "squashed data"),
    )
    net, sums = results(path, {"data": x, "label": y}, ["loss", "accuracy", "right", "distance"])
    entropy = -np.log(softmax(x)[range(8), y]).mean()
    distance = ((sigmoid(x) - x) ** 2).sum() / 8 / 2
    assert net.results(sums, "test") == pytest.approx(
        {
            "total_loss": 3 * entropy + distance,
            "loss": entropy,
            "accuracy": ((-x).argsort()[:, :2] == y[:, None]).any(1).mean(),
            "right": (x.argmax(1) == y).mean(),
            "distance": distance,
        },
        1e-5,
    )


def gru_weights(features, units, names=GATES):
    shapes = {"w": (units, features), "u": (units, units), "b": (units,)}
    return {k: noise(9, *shapes[k[0]])[i] for i, k in enumerate(names.split())}


def gru(x, p):
    h, states = np.zeros((len(x), len(p["uz"]))), []
    for step in x.swapaxes(0, 1):
        z, r = (sigmoid(step @ p["w" + g].T + h @ p["u" + g].T + p.get("b" + g, 0)) for g in "zr")
        c = np.tanh(step @ p["wc"].T + r * (h @ p["uc"].T) + p.get("bc", 0))
        states.append(h := z * h + (1 - z) * c)
    return np.stack(states, 1)


def gru_layer(name, source, more="", params=GATES):
    return layer(name, "kGRU", source, f"gru_conf {{ dim_hidden: 3 }} {more}", params)


def test_an_unrolled_net_is_one_recurrent_layer_whose_losses_add_up():
    tokens = np.random.default_rng(0).integers(6, size=(2, 6))
    stored = gru_weights(6, 3) | {"ip_w": noise(6, 3), "ip_b": noise(6)}
    layers = [*TOKENS, gru_layer("gru", "hot"), dense("ip", "gru", 6)]
    path = write_conf(*layers, layer("loss", "kSoftmaxLoss", "ip label"), net="unroll_len: 5")
    net, sums = results(path, {"x": tokens[:, :-1], "y": tokens[:, 1:]}, ["loss"], stored)
    scores = gru(np.eye(6)[tokens[:, :-1]], stored) @ stored["ip_w"].T + stored["ip_b"]
    entropy = -(np.log(softmax(scores)) * np.eye(6)[tokens[:, 1:]]).sum() / 2
    close(net.objective(sums), entropy)
    assert len(net.graph.nodes) == 5
    assert [k for k, p in net.parameters.items() if p.frozen] == ["gru.hidden_bias"]


def test_a_single_layer_reads_the_last_copy_of_an_embedded_sequence():
    tokens, names = np.random.default_rng(0).integers(6, size=(2, 5)), GATES[:17]
    stored = gru_weights(4, 3, names) | {"table": noise(6, 4)}
    path = write_conf(
        TEXT,
        layer(
            "words",
            "kEmbedding",
            "data",
            "embedding_conf { vocab_size: 6 feature_dim: 4 }",
            "table",
        ),
        gru_layer("gru", "words gru", "shift: [0, 1]", names),
        layer("out", "kSigmoid", "gru", "unroll_len: 1 unroll_conn_type: kUnrollFirstToLast"),
        net="unroll_len: 5",
    )
    found = results(path, {"x": tokens}, ["out"], stored)[1]["out"]
    close(found, sigmoid(gru(stored["table"][tokens], stored)[:, -1]))


def test_all_copies_read_a_single_layer_and_a_gru_need_not_be_unrolled():
    x, stored = noise(2, 4), gru_weights(4, 3)
    unrolled = output(x, gru_layer("out", "data", f"unroll_len: 3 {ALL}"), stored=stored)
    close(unrolled, gru(np.stack([x] * 3, 1), stored))
    single = output(x, gru_layer("gru", "data"), layer("out", "kDropout", "gru"), stored=stored)
    close(single, unrolled[:, 0])


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("type: kConstant", {"type": "constant", "value": 1}),
        ("type: kGaussian value: -2 mean: 1 std: 3", {"type": "gaussian", "mean": -2, "std": 6}),
        ("type: kUniform value: -2 low: 0", {"type": "uniform", "low": -2, "high": 0}),
        ("type: kGaussianSqrtFanIn", {"type": "gaussian", "mean": 0, "std": 27**-0.5}),
        ("type: kUniformSqrtFanIn", {"type": "uniform", "low": -1 / 3, "high": 1 / 3}),
        ("type: kUniformSqrtFanInOut value: 3", {"type": "uniform", "low": -0.5, "high": 0.5}),
    ],
)
def test_an_initialiser_draws_as_singas_does(init, expected):
    more = f"convolution_conf {{ num_filters: 9 }} param {{ init {{ {init} }} lr_scale: 2 wd_scale: 0 }}"
    job = singax.load_job(write_conf(store([3, 5, 5]), layer("conv", "kConvolution", "data", more)))
    weight = singax.compile(job).parameters["conv.weight"]
    assert {k: weight.init.to_dict()[k] for k in expected} == pytest.approx(expected)
    assert (weight.lr_mult, weight.decay_mult) == (2, 0)


def test_layers_of_one_name_may_differ_by_phase():
    path = write_conf(
        store([4]),
        layer("act", "kReLU", "data", "include: kTrain"),
        layer("act", "kDummy", "data", "exclude: kTrain"),
        *classifier("act"),
        layer("file", "kCSVOutput", "ip", 'store_conf { path: "out.csv" } include: kTest'),
    )
    net = singax.compile(singax.load_job(path))
    assert [net.phases[k].by_name["ip"].inputs for k in ("train", "test")] == [("act",), ("data",)]


def test_all_that_is_not_supported_is_one_message_with_lines():
    path = write_conf(
        store([4]),
        layer("a", "kUserLayer", "data", 'user_type: "kMine" [mine.conf] { size: 3 }'),
        layer("b", "kSigmod", "a"),
        layer("c", "kRNNDummy", "b"),
        layer("d", "kReLU", "c", "colour: 3"),
        layer("e", "kSlice", "d", "slice_conf { slice_dim: 0 num_slices: 2 }"),
        layer("f", "kReLU", "nowhere"),
        layer("g", "kReLU", "f", "lrn_conf { alpha: 2 }"),
        layer("h", "kReLU", "g", "shift: 1"),
    )
    with pytest.raises(singax.InputError) as caught:
        singax.load_job(path)
    causes = [
        "own C++",
        "unknown type",
        "feeding",
        "colour",
        "by hand",
        "nowhere",
        "lrn_conf",
        "step",
    ]
    assert [problem.position.line for problem in caught.value.problems] == list(range(4, 12))
    for problem, cause in zip(caught.value.problems, causes, strict=True):
        assert cause in problem.message


def test_a_users_layer_can_be_mapped_or_cut_off():
    mine = layer("mine", "kUserLayer", "ip", 'user_type: "kMine" [mine.conf] { size: 3 }')
    path = write_conf(store([4]), dense("ip", "data", 3), mine)
    assert (
        singax.load_job(path, layers={"kMine": "elu"}).net.by_name["mine"].layer.type_name == "elu"
    )
    assert list(singax.load_job(path, until="ip").net.by_name) == ["ip"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([layer("a", "kReLU", "b"), layer("b", "kReLU", "a")], "part of a cycle"),
        ([layer("a", "kReLU", "data")] * 2, "used twice"),
        ([layer("a", "kReLU", "data data")], "takes 1 of srclayers, not 2"),
        ([layer("a", "kLRN", "data")], "needs images"),
        ([dense("a", "data", 3, params="")], "takes 1 or 2 of param, not 0"),
        ([dense("a", "data", 0)], "units"),
        ([dense("a", "data", 3)[:-1] + "param { } }"], "not 3"),
        (
            [dense("a", "data", 3, params="")[:-1] + 'param { share_from: "w" } }'],
            'no param is called "w"',
        ),
        (
            [dense("a", "data", 4, params="")[:-1] + 'param { name: "w" share_from: "w" } }'],
            "circle",
        ),
        ([gru_layer("a", "data").replace("0.1", "0.2", 1)], "differ in their settings"),
        (
            [layer("a", "kReLU", "data", "include: kTrain exclude: kTest")],
            "both include and exclude",
        ),
        ([layer("a", "kReLU", "data", "include: kTrian")], 'did you mean "kTrain"'),
        ([layer("a", "kReLU", "data", "unroll_len: 3")], "kUnrollOneToOne from the 1 copies"),
        (
            [
                layer("v", "kRBMVis", "data h", params="w b"),
                layer("h", "kRBMHid", "v", params="u c"),
            ],
            "share",
        ),
    ],
)
def test_a_mistake_in_a_net_is_named_once_at_its_line(layers, expected):
    with pytest.raises(singax.InputError) as caught:
        singax.compile(singax.load_job(write_conf(store([4]), *layers)))
    (problem,) = caught.value.problems
    assert expected in str(problem) and problem.position.line in (4, 5)


def test_a_net_without_a_known_input_takes_a_fragment():
    reader = layer("data", "kUserLayer", more='user_type: "kWords"')
    path = write_conf(reader, *classifier())
    assert "--data" in refusal(singax.load_job, path)
    fragment = path.with_name("data.yaml")
    fragment.write_text("train: {type: random, shape: [7], classes: 3}")
    assert singax.compile(singax.load_job(path, data=fragment)).parameters["ip.weight"].shape == (
        7,
        3,
    )


def test_the_shapes_are_followed_through_a_mapped_layer_with_keys_of_an_entry():
    path = write_conf(store([3, 4, 4]), layer("mine", "kMine", "data"), *classifier("mine"))
    job = singax.load_job(path, layers={"mine": "{type: max_pool, kernel: 2, channels: first}"})
    assert singax.compile(job).parameters["ip.weight"].shape == (12, 3)
