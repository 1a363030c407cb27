"""Nets that load PyTorch's weights, against NumPy written by PyTorch's definitions."""

import jax
import numpy as np
import pytest

import singax
from singax.prepare.warm_start import initial_weights

RANDOM = np.random.default_rng(0)
NCHW = RANDOM.normal(size=(2, 3, 2, 4))
NHWC = NCHW.transpose(0, 2, 3, 1)
CONV = {"name": "conv", "type": "conv", "filters": 3, "kernel": 1, "bias": False}
FC = {"name": "fc", "type": "dense", "units": 5, "bias": False}
NORM = {"name": "norm", "type": "batch_norm", "eps": 1e-12}


def drawn(**shapes):
    return {k.replace("__", "."): RANDOM.uniform(0.5, 2, shape) for k, shape in shapes.items()}


def norm_arrays(size):
    return drawn(**{f"norm__{k}": size for k in ("weight", "bias", "running_mean", "running_var")})


def normalised(x, w):
    x = (x - w["norm.running_mean"]) / np.sqrt(w["norm.running_var"])
    return x * w["norm.weight"] + w["norm.bias"]


def convolved(w):
    return np.einsum("nihw,oi->nohw", NCHW, w["conv.weight"][..., 0, 0])


def load(layers, arrays, x, **options):
    start = {"arrays": arrays, "layout": "torch", **options}
    train = {"steps": 1, "init_from": start, "kernels": "reference"}
    job = singax.load_job({"data": {"train": "digits"}, "net": layers, "train": train})
    net = singax.compile(job, {"x": x.shape[1:]})
    return net, initial_weights(job, net)


def output(layers, arrays, x=NHWC, **options):
    net, weights = load(layers, arrays, x, **options)
    (y,) = jax.jit(net.apply)(weights, weights, {"x": x})[0].values()
    return y


@pytest.mark.parametrize(
    "between",
    [
        ["flatten"],
        [{"type": "reshape", "shape": [-1]}, "dropout"],
        [{"type": "reshape", "shape": [8, 3]}, "flatten"],
        [{"type": "permute", "order": [3, 1, 2]}, "flatten"],
    ],
)
def test_a_dense_layer_gets_a_flattened_image_in_pytorchs_order(between, caplog):
    w = drawn(conv__weight=(3, 3, 1, 1), fc__weight=(5, 24)) | norm_arrays(24)
    expected = np.maximum(normalised(convolved(w).reshape(2, -1), w), 0) @ w["fc.weight"].T
    np.testing.assert_allclose(output([CONV, *between, NORM, "relu", FC], w), expected, rtol=1e-4)
    assert not caplog.messages


def test_joined_features_keep_their_places():
    w = drawn(conv__weight=(3, 3, 1, 1), fc__weight=(5, 27))
    joined = np.concatenate([convolved(w).mean((2, 3)), NCHW.reshape(2, -1)], 1)
    layers = [
        CONV,
        {"name": "mean", "type": "global_avg_pool"},
        {"name": "pixels", "type": "flatten", "from": "x"},
        {"type": "concat", "from": ["mean", "pixels"]},
        FC,
    ]
    np.testing.assert_allclose(output(layers, w), joined @ w["fc.weight"].T, atol=1e-4)


def test_channels_first_layers_and_reorder_false_keep_the_stored_order():
    w = drawn(conv__weight=(3, 3, 1, 1), fc__weight=(5, 24))
    for _, weights in (
        load([CONV | {"channels": "first"}, "flatten", FC], w, NCHW),
        load([CONV, "flatten", FC], w, NHWC, reorder=False),
    ):
        np.testing.assert_allclose(weights["fc.weight"], w["fc.weight"].T, rtol=1e-6)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_decoder_unflattens_and_upsamples_as_in_pytorch(groups):
    w = drawn(fc__weight=(24, 5), up__weight=(4, 4 // groups, 2, 2)) | norm_arrays(24)
    z = RANDOM.normal(size=(2, 5))
    image = normalised(z @ w["fc.weight"].T, w).reshape(2, groups, -1, 2, 3)
    filters = w["up.weight"].reshape(groups, 4 // groups, -1, 2, 2)
    expected = np.einsum("ngihw,gioab->nhawbgo", image, filters).reshape(2, 4, 6, 4)
    up = {"name": "up", "type": "conv_transpose", "filters": 4, "kernel": 2, "stride": 2}
    layers = [
        FC | {"units": 24},
        NORM,
        {"type": "reshape", "shape": [2, 3, 4]},
        up | {"groups": groups, "bias": False},
    ]
    np.testing.assert_allclose(output(layers, w, z), expected, atol=1e-4)


@pytest.mark.parametrize("convolves", [True, False])
def test_features_become_an_image_though_no_convolution_follows_at_once(convolves, caplog):
    w, z = drawn(fc__weight=(24, 5), conv__weight=(3, 3, 1, 1)), RANDOM.normal(size=(2, 5))
    expected = (z @ w["fc.weight"].T).reshape(2, 3, 2, 4).repeat(2, 2).repeat(2, 3)
    reshape, upsample = {"type": "reshape", "shape": [2, 4, 3]}, {"type": "upsample", "scale": 2}
    layers = [FC | {"units": 24}, reshape, upsample]
    if convolves:
        layers.append(CONV)
        expected = np.einsum("nihw,oi->nohw", expected, w["conv.weight"][..., 0, 0])
    np.testing.assert_allclose(output(layers, w, z), expected.transpose(0, 2, 3, 1), atol=1e-4)
    assert not caplog.messages


def test_features_that_are_permuted_into_an_image_keep_the_stored_order():
    w = drawn(fc__weight=(24, 5))
    image = [{"type": "reshape", "shape": [3, 2, 4]}, {"type": "permute", "order": [2, 3, 1]}]
    _, weights = load([FC | {"units": 24}, *image, CONV], w, np.zeros((1, 5)))
    np.testing.assert_allclose(weights["fc.weight"], w["fc.weight"].T, rtol=1e-6)


def test_each_level_of_a_pyramid_is_reordered():
    w = drawn(fc__weight=(5, 15))
    levels = NCHW.max((2, 3)), NCHW.reshape(2, 3, 2, 2, 2).max(-1).reshape(2, -1)
    found = output([{"type": "spp", "levels": 2}, FC], w)
    np.testing.assert_allclose(found, np.concatenate(levels, 1) @ w["fc.weight"].T, atol=1e-4)


def test_an_input_with_many_channels_is_reordered_with_a_note_of_how_not_to(caplog):
    caplog.set_level("INFO", "singax")
    w, x = drawn(fc__weight=(5, 180)), RANDOM.normal(size=(2, 5, 6, 6))
    found = output(["flatten", FC], w, x.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(found, x.reshape(2, -1) @ w["fc.weight"].T, atol=1e-4)
    (listed,) = (record.listed for record in caplog.records if hasattr(record, "listed"))
    assert "fc.weight" in listed and "reorder: false" in listed


@pytest.mark.parametrize(
    ("layers", "arrays", "options", "expected"),
    [
        (
            [CONV, "flatten", {"type": "slice", "stop": 6}, FC],
            drawn(fc__weight=(5, 6)),
            {},
            'layer "fc" (dense): PyTorch may order its features otherwise',
        ),
        (
            [{"type": "reshape", "shape": [6, 4]}, {"name": "r", "type": "rnn", "units": 4}],
            drawn(r__weight=(4, 4)),
            {"reorder": False},
            "has no rule for this type of layer",
        ),
        ([NORM], norm_arrays(3), {"layout": "singax"}, "add layout: torch"),
    ],
)
def test_weights_that_may_mean_something_else_are_reported(
    layers, arrays, options, expected, caplog
):
    load(layers, arrays, NHWC, **options)
    (message,) = caplog.messages
    assert expected in message
