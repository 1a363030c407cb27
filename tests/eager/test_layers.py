import copy

import numpy as np
import pytest
from flax import nnx
from layers.definitions import DEFINITIONS
from layers.examples import FIRST_EXAMPLES
from pytorch import stored as pytorch
from small_jobs import refusal

from singax import autograd, layers, tensor
from singax.eager.layers.layer_calls import to_layer_layout, uses_channel_axis
from singax.eager.layers.modules import as_tensor_list
from singax.layers.layer import Spec
from singax.nnx import register_module
from singax.tensor import Tensor


def noise(*shape, seed=0):
    return tensor.from_numpy(np.random.default_rng(seed).normal(size=shape))


def test_the_examples_cover_the_registry():
    assert FIRST_EXAMPLES.keys() == {
        k for k, v in layers.LAYERS.items() if "singax." in v.__module__
    }


@pytest.mark.parametrize("example", FIRST_EXAMPLES.values(), ids=lambda example: example.type)
def test_every_layer_gives_its_definition_and_the_slope_of_that(example):
    """In evaluation, which the definitions describe; the explicit backward is tested below."""
    rng, defined = np.random.default_rng(0), example.layer
    inputs = [field.draw(rng) for field in example.inputs]
    axes = inputs[0].ndim if inputs[0].ndim > 3 and uses_channel_axis(defined) else None

    def first(x):
        return np.moveaxis(x, -1, 1) if np.ndim(x) == axes else x

    names = defined.parameters(*(Spec(x.shape, x.dtype) for x in inputs))
    layer = autograd.layer(defined, params={name: {"init": "constant"} for name in names})
    tensors = [Tensor(data=first(x), stores_grad=True) for x in inputs]
    autograd.training = example.type not in ("batch_norm", "dropout", "stochastic_depth")
    layer._build_for([x._value for x in tensors], tensors[0].device)
    for param in layer.param_values():
        param.gaussian(0, 0.5)
    held = layer.get_states()
    stored = {k: to_layer_layout(defined, k, np.array(t, np.float64)) for k, t in held.items()}

    def definition(p, xs):
        found = DEFINITIONS[example.type](defined, p, *xs)
        return first(np.atleast_1d(found[0] if isinstance(found, tuple) else found))

    y = as_tensor_list(layer(*tensors))[0]
    np.testing.assert_allclose(y, definition(stored, inputs), rtol=1e-4, atol=1e-4)
    assert y._gradient_target() or not autograd.training or example.type in ("argmax", "one_hot")
    if example.type not in ("conv", "conv_transpose", "crop", "embed", "rbm", "rnn", "hinge_loss"):
        return  # the way back is the same for all, and each one takes a program more
    dy, step = rng.normal(size=y.shape), 1e-6
    found = autograd.gradients(y, tensor.from_numpy(dy))
    dxs = [rng.normal(size=x.shape) if x.dtype.kind == "f" else 0 * x for x in inputs]
    dps = {name: rng.normal(size=held[name].shape) for name in names}
    pairs = [*zip(tensors, map(first, dxs), strict=True), *((held[k], dps[k]) for k in names)]
    ours = sum((np.array(found[t]) * direction).sum() for t, direction in pairs if t in found)

    def moved(by):
        p = stored | {k: stored[k] + by * to_layer_layout(defined, k, dps[k]) for k in names}
        xs = [x + by * dx if dx.any() else x for x, dx in zip(inputs, dxs, strict=True)]
        return (definition(p, xs) * dy).sum()

    assert ours == pytest.approx((moved(step) - moved(-step)) / (2 * step), rel=1e-3, abs=1e-3)


def test_a_cnn_agrees_with_pytorch_in_its_own_layouts(training):
    case = pytorch.stored("cnn")
    conv, norm = autograd.Conv2D(2, 4, (3, 2), 1, 1, group=2), autograd.BatchNorm2d(4)
    linear, x = autograd.Linear(36, 3), tensor.from_numpy(case["x"])
    params = {
        f"{prefix}.{name}": param
        for prefix, layer in {"conv": conv, "norm": norm, "linear": linear}.items()
        for name, param in layer.get_params().items()
    }
    assert len(params) == 6
    for name, param in params.items():
        param.copy_from_numpy(case[name])
    y = autograd.max_pool_2d(autograd.relu(norm(conv(x))))
    y = linear(autograd.flatten(autograd.AvgPool2d(2)(y)))
    one_hot = np.eye(3, dtype=int)[case["labels"]]
    loss = autograd.softmax_cross_entropy(y, tensor.from_numpy(one_hot))

    assert tensor.to_numpy(loss)[0] == pytest.approx(case["loss"], rel=1e-5)
    found = autograd.gradients(loss)
    for name, param in params.items():
        np.testing.assert_allclose(found[param], case[f"{name}.grad"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(norm.running_var, case["running_var"], rtol=1e-5)


def test_forwards_are_undone_last_in_first_out_as_an_unrolled_rnn_needs(training):
    dense, tanh, h = autograd.layer("dense", units=4), autograd.layer("tanh"), noise(3, 4)
    dense.setup((4,))
    assert dense.param_names() == ["weight", "bias"] and dense.get_output_sample_shape() == (4,)
    h.stores_grad, taped, explicit = True, h, h
    for _ in range(3):
        taped, explicit = tanh(dense(taped)), tanh.forward(True, dense.forward(True, explicit))
    dense.forward(False, h)  # leaves nothing to undo
    expected, dy, total = autograd.gradients(taped, 1), tensor.ones_like(explicit), 0
    for _ in range(3):
        dy, (dweight, _) = dense.backward(True, tanh.backward(True, dy)[0])
        total = total + dweight
    np.testing.assert_allclose(dy, expected[h], rtol=1e-5)
    np.testing.assert_allclose(total, expected[dense.weight], rtol=1e-5)
    assert "no forward" in refusal(dense.backward, True, dy)


def test_lists_go_in_and_out():
    split, loss, x = autograd.layer("split", parts=2), autograd.layer("softmax_loss"), noise(3, 4)
    a, b = split.forward(True, x)
    assert "1 gradients for 2 outputs" in refusal(split.backward, True, a)
    assert "[3, 2], and its gradient float32 [3, 4]" in refusal(split.backward, True, [a, x])
    dx, no_parameters = split.backward(True, [a, b])
    assert no_parameters == [] and np.array_equal(dx, x)
    loss.forward("train", [Tensor((3, 4)), Tensor(3, dtype="int")])
    (dscores, dlabels), _ = loss.backward("train")
    np.testing.assert_allclose(dscores, [[-1 / 4, 1 / 12, 1 / 12, 1 / 12]] * 3, rtol=1e-6)
    assert not np.array(dlabels).any()


def test_dropout_shows_its_mask_and_follows_the_seed():
    dropout, x = autograd.layer("dropout", rate=0.25), noise(4, 3, 5, 6)
    x.device.SetRandSeed(1)
    y, mask = dropout.forward(True, x), np.array(dropout.mask)
    assert np.unique(mask) == pytest.approx([0, 4 / 3])
    np.testing.assert_allclose(y, np.array(x) * mask, rtol=1e-6)
    np.testing.assert_allclose(dropout.backward(True, x)[0], y, rtol=1e-6)
    assert np.array_equal(dropout.forward(False, x), x)
    assert not np.array_equal(dropout.forward(True, x), y)
    x.device.SetRandSeed(1)
    assert np.array_equal(dropout.forward(True, x), y)


def test_padding_stays_masked_through_arithmetic():
    embed, last = autograd.layer("embed", vocab=4, units=2, padding=0), autograd.layer("last")
    vectors = embed(tensor.from_numpy(np.int32([[1, 2, 0], [3, 0, 0]]))) + 1
    np.testing.assert_allclose(last(vectors), np.array(embed.weight)[[2, 3]] + 1)
    assert "padding" in refusal(tensor.sum, vectors, 1)


class Block(autograd.Layer):
    def __init__(self):
        self.dense = [autograd.Linear(4, 3), autograd.Linear(2)]
        self.gain = Tensor(data=np.ones(1), stores_grad=True)

    def forward(self, x):
        return self.dense[1](self.dense[0](x)) * self.gain


def test_a_group_of_layers_lists_sets_copies_and_moves_its_parameters(other_device):
    block = Block()
    block.setup((4,))
    assert block.param_names() == ["dense.0.W", "dense.0.b", "dense.1.W", "dense.1.b", "gain"]
    assert [spec.lr_mult for spec in block.param_specs()] == [1] * 5
    twin = copy.deepcopy(block)
    block.set_params(gain=np.float32([2]), dense={"1": {"b": np.ones(2)}})
    assert np.array(block(Tensor((5, 4)))).tolist() == [[2, 2]] * 5 and float(twin.gain) == 1
    message = refusal(block.set_params, {"gain": np.ones(3), "dense.0.w": 0})
    assert "gain is [1], and the new value is [3]" in message and '"dense.0.W"?' in message
    assert "is on cpu:0" in refusal(block, Tensor((5, 4), other_device))
    assert block.to_device(other_device)(Tensor((5, 4), other_device)).device is other_device


def test_a_layer_goes_to_its_first_input_and_computes_in_its_type(other_device):
    linear, half = autograd.Linear(4, 3), Tensor((3, 4), other_device, tensor.bfloat16)
    assert "cannot mix bfloat16 and float32" in refusal(linear, half)
    assert linear.as_type(tensor.bfloat16)(half).dtype == tensor.bfloat16
    assert linear.W.device is other_device


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: autograd.Linear(4, 3)(Tensor((2, 5))), "is [4, 3], and this input needs [5, 3]"),
        (lambda: autograd.Conv2d(1, 2)(Tensor((2, 3, 5, 5))), "needs [2, 3, 3, 3]"),
        (lambda: autograd.MaxPool2d(2)(Tensor((2, 4, 4))), "[batch, channels, height, width]"),
        (lambda: autograd.layer("dense", unit=3), 'did you mean "units"?'),
        (lambda: autograd.layer("lstn"), 'did you mean "lstm"?'),
        (lambda: autograd.layer("add")(Tensor(2)), "2 or more input(s), not 1"),
        (lambda: autograd.relu(np.ones(2)), "takes a tensor, not ndarray"),
        (
            lambda: autograd.softmax_cross_entropy(Tensor((3, 4)), Tensor(2)),
            "[3, 4] and float32 [2]",
        ),
        (lambda: autograd.softmax_cross_entropy(Tensor((3, 4)), Tensor(3) + 4), "from 0 to 3"),
    ],
)
def test_mistakes_are_named(action, words):
    assert words in refusal(action)


def test_a_flax_module_is_a_layer_with_its_own_first_values_and_statistics(training):
    register_module("flax_norm")(nnx.BatchNorm)
    norm, x = autograd.layer("flax_norm", momentum=0.5), noise(3, 4)
    centred = np.array(x) - np.mean(np.array(x), 0)
    np.testing.assert_allclose(norm(x), centred / centred.std(0), rtol=1e-3)
    np.testing.assert_allclose(norm.mean, np.mean(np.array(x), 0) / 2, rtol=1e-5)
    assert sorted(norm.param_names()) == ["bias", "scale"]


def test_the_explicit_backward_follows_changes_of_the_input_in_place():
    class Triple(autograd.Layer):
        def __call__(self, x):
            x *= 3
            return autograd.ReLU()(x)

    layer, x = Triple(), tensor.from_numpy(np.float32([[1, -1]]))
    layer.forward(True, x)
    dx, _ = layer.backward(True, tensor.ones_like(x))
    assert [tensor.to_numpy(t).tolist() for t in (dx, x)] == [[[3, 0]], [[1, -1]]]


@pytest.mark.parametrize(
    ("kind", "options", "row", "result"),
    [
        ("flatten", {}, (2, 3, 4), (24,)),
        ("spp", {"levels": 2}, (2, 4, 4), (10,)),
        ("dropout", {}, (3,), (3,)),
        ("attention", {"heads": 2}, (3, 4), (3, 4)),
    ],
)
def test_an_empty_batch_gives_an_empty_result_and_gradient(kind, options, row, result, training):
    x = Tensor((0, *row), stores_grad=True)
    y = autograd.layer(kind, **options)(x)
    assert y.shape == (0, *result)
    slopes = autograd.gradients(tensor.sum(y))
    assert slopes[x].shape == x.shape and not any(tensor.to_numpy(g).any() for g in slopes.values())


def test_an_empty_batch_leaves_statistics_and_losses_finite(training):
    norm, x = autograd.layer("batch_norm"), Tensor((0, 2))
    norm(x)
    assert (tensor.to_numpy(norm.mean).tolist(), tensor.to_numpy(norm.var).tolist()) == (
        [0, 0],
        [1, 1],
    )
    assert tensor.to_numpy(autograd.binary_cross_entropy(x, x)) == 0
