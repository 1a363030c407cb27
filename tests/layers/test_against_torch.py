"""The layers whose conventions are PyTorch's, against PyTorch's stored results."""

import numpy as np
import pytest
from layers.calling import compiled, parse
from pytorch.stored import stored


def assert_same_output(layer):
    params = stored(parse(layer).type_name)
    x, expected = params.pop("x"), params.pop("y")
    masks = (params.pop("mask"),) if "mask" in params else ()
    np.testing.assert_allclose(compiled(layer, x, params=params, masks=masks), expected, atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        "conv_transpose, filters: 6, kernel: 3, stride: 2, padding: 1, output_padding: 1, groups: 2",
        "avg_pool, kernel: 3, stride: 2, padding: 1, ceil: true",
        "upsample, scale: 3, mode: bilinear",
        "group_norm, groups: 2",
        "lrn, size: 3, alpha: 0.5, k: 2",
    ],
)
def test_image_layers(layer):
    assert_same_output(layer)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_recurrent_layers(kind):
    assert_same_output(f"{kind}, units: 2, bidirectional: true")


def test_attention():
    assert_same_output("attention, heads: 2")


def test_cross_entropy_with_smoothing_weights_and_an_ignored_label():
    layer = "softmax_loss, label_smoothing: 0.1, class_weights: [1, 2, 0.5, 3], ignore: 2"
    case = stored("softmax_loss")
    value = parse(layer).value(compiled(layer, case["x"], case["labels"]))
    assert value == pytest.approx(case["y"], rel=1e-5)
