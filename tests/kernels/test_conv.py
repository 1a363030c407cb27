from functools import partial

import jax
import numpy as np
import pytest

from singax.kernels import Kernels
from singax.kernels.operations.epilogue import ACTIVATIONS

pytestmark = pytest.mark.optimized

CHANNELS = [1, 2, 3, 7, 8, 13, 16, 23, 37, 53, 67]


def conv(kernel, stride=None, padding=None, dilation=None, groups=1, activation=None):
    ones = (1,) * len(kernel)
    padding = padding or tuple((taps // 2,) * 2 for taps in kernel)
    options = {"stride": stride or ones, "padding": padding, "dilation": dilation or ones}

    def call(kernels, x, weight, bias=None, residual=None):
        return kernels.conv(
            x, weight, bias, **options, groups=groups, residual=residual, activation=activation
        )

    return call


def conv_transpose(stride, crop, dilation, groups=1, activation=None):
    options = {"stride": stride, "crop": crop, "dilation": dilation, "groups": groups}

    def call(kernels, x, weight, bias=None, residual=None):
        return kernels.conv_transpose(
            x, weight, bias, **options, residual=residual, activation=activation
        )

    return call


def random_case(random, normal, kernel, inputs, filters, groups=1, most_step=3):
    """A convolution of random geometry and epilogue, and operands that fit it."""
    stride, dilation = (tuple(random.integers(1, most_step + 1, len(kernel))) for _ in range(2))
    padding = tuple(tuple(random.integers(0, 4, 2)) for _ in kernel)
    sizes = [
        max(random.choice([1, 2, 5, 7, 11, 13]), (taps - 1) * gap + 1 - sum(pad))
        for taps, gap, pad in zip(kernel, dilation, padding, strict=True)
    ]
    call = conv(kernel, stride, padding, dilation, groups, "relu" if random.integers(2) else None)
    x, weight = (
        normal(random.choice([1, 2, 5]), *sizes, inputs * groups),
        normal(*kernel, inputs, filters),
    )
    shape = jax.eval_shape(lambda: call(Kernels("reference"), x, weight)).shape
    extras = [normal(*each) if random.integers(2) else None for each in (shape[-1:], shape)]
    return call, (x, weight, *extras)


@pytest.mark.parametrize("seed", range(12))
def test_direct_agrees_on_any_geometry(agree, normal, seed):
    random = np.random.default_rng(seed)
    kernel, groups = tuple(random.integers(1, 5, 1 if seed % 4 == 0 else 2)), seed % 3 + 1
    inputs, filters = random.choice(CHANNELS, 2)
    agree(*random_case(random, normal, kernel, inputs, filters * groups, groups), ["direct"])


@pytest.mark.parametrize("seed", range(10))
def test_winograd_agrees(agree, normal, seed):
    random = np.random.default_rng(seed)
    kernel, names = [((3, 3), ["winograd2", "winograd4"]), ((5, 5), ["winograd4"])][seed % 2]
    agree(*random_case(random, normal, kernel, *random.choice(CHANNELS, 2), most_step=1), names)


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_agrees(agree, normal, seed):
    random = np.random.default_rng(seed)
    kernel, channels = tuple(random.integers(1, 6, 1 if seed == 0 else 2)), CHANNELS[-1 - seed]
    agree(*random_case(random, normal, kernel, 1, channels, channels), ["depthwise"])


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation"),
    [
        ((9, 21), (7, 7), 1, 1),
        ((6, 37), (5, 5), 2, 1),
        pytest.param((70,), (17,), 1, 2, marks=pytest.mark.slow),
        pytest.param((131,), (31,), 4, 2, marks=pytest.mark.slow),
        pytest.param((19, 20), (17, 17), 1, 1, marks=pytest.mark.slow),
    ],
)
def test_depthwise_agrees_on_long_rows_and_filters(agree, normal, size, kernel, stride, dilation):
    call = conv(kernel, (stride,) * len(size), None, (dilation,) * len(size), groups=19)
    agree(call, (normal(2, *size, 19), normal(*kernel, 1, 19)), ["depthwise"])


@pytest.mark.parametrize(
    "activation",
    [
        name if name == "silu" else pytest.param(name, marks=pytest.mark.slow)
        for name in ACTIVATIONS
        if name
    ],
)
@pytest.mark.parametrize("groups", [1, 19])
def test_every_kernel_applies_the_activation(agree, normal, activation, groups):
    names = ["direct", "winograd2", "winograd4"] if groups == 1 else ["direct", "depthwise"]
    x, weight = normal(2, 5, 11, 19), normal(3, 3, 19 // groups, 19) / 8
    call = conv((3, 3), groups=groups, activation=activation)
    agree(call, (x, weight, normal(19), normal(*x.shape)), names)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))]
)
def test_transposed_convolution_agrees_on_any_geometry(agree, normal, seed):
    random = np.random.default_rng(seed)
    kernel = tuple(random.integers(1, 5, 1 if seed % 5 == 0 else 2))
    stride, dilation = (tuple(random.integers(1, 4, len(kernel))) for _ in range(2))
    inputs, filters, groups, names = *random.choice(CHANNELS, 2), 1 + seed % 2, ["direct"]
    if seed % 4 == 2:
        inputs, filters, groups, names = 1, 1, inputs, ["depthwise"]
    if seed % 4 == 3:
        kernel, stride, dilation, groups, names = (3, 3), (1, 1), (1, 1), 1, ["winograd4"]
    crop = tuple((random.integers(0, 3), random.integers(-2, 3)) for _ in kernel)
    sizes = [random.choice([5, 7, 11]) if sum(cut) > 0 else random.choice([1, 6]) for cut in crop]
    call = conv_transpose(stride, crop, dilation, groups, ["tanh", "relu", None][seed % 3])
    x, weight = normal(2, *sizes, inputs * groups), normal(*kernel, inputs, filters * groups) / 8
    shape = jax.eval_shape(lambda: call(Kernels("reference"), x, weight)).shape
    agree(call, (x, weight, normal(shape[-1]), normal(*shape)), names)


@pytest.mark.parametrize(
    ("x", "weight", "names"),
    [
        ((17, 23, 19, 5), (3, 3, 5, 19), ["direct", "winograd2", "winograd4"]),
        ((9, 17, 15, 67), (3, 3, 67, 71), ["direct", "winograd4"]),
        ((7, 19, 23, 37), (3, 3, 1, 37), ["depthwise"]),
        ((2, 5, 4, 131), (3, 3, 1, 131), ["depthwise"]),
        ((1, 7, 6, 131), (3, 3, 131, 67), ["winograd4"]),
        pytest.param((3, 31, 30, 259), (3, 3, 259, 227), ["winograd4"], marks=pytest.mark.slow),
    ],
)
def test_work_that_is_split_among_threads_agrees(agree, normal, x, weight, names):
    call = conv((3, 3), groups=x[-1] // weight[2], activation="relu")
    agree(call, (normal(*x), normal(*weight), normal(weight[-1])), names)


@pytest.mark.slow
def test_a_batch_that_is_padded_in_parts_agrees(agree, normal):
    x = normal(5, 170, 171, 9)
    call = conv((3, 3), activation="silu")
    agree(call, (x, normal(3, 3, 9, 9) / 8, normal(9), normal(*x.shape)), ["direct"])
    call = conv_transpose((1, 1), ((1, 1), (1, 1)), (1, 1), activation="silu")
    agree(call, (x, normal(3, 3, 9, 9) / 8, normal(9), normal(*x.shape)), ["direct"])


@pytest.mark.parametrize("name", ["direct", "depthwise", "winograd2", "winograd4"])
def test_nan_passes_through_relu_and_stays_in_its_image(forced, normal, name):
    x = normal(2, 6, 6, 1)
    x[1, 2, 3] = np.nan
    y = forced(conv((3, 3), activation="relu"), name)(x, normal(3, 3, 1, 1))
    assert np.isnan(y[1, 1:4, 2:5]).all()
    assert np.isfinite(y[0]).all()


def test_a_first_layer_computes_no_input_gradient(forced, normal):
    call, x = forced(conv((3, 3)), "direct"), normal(2, 5, 5, 3)
    step = jax.jit(jax.grad(lambda weight, x: call(x, weight).sum()))
    program = step.lower(normal(3, 3, 3, 4), x).compile().as_text()
    assert "singax_direct_weight_gradient" in program
    assert "singax_direct_input_gradient" not in program


@pytest.mark.parametrize(("kernel", "channels"), [(1, 37), (3, 2), (3, 131)])
def test_fixed_weights_are_packed_apart_and_give_the_same_result(normal, kernel, channels):
    call = conv((kernel, kernel), activation="relu")
    operands = normal(1, 13, 14, channels), normal(kernel, kernel, channels, 53), normal(53)
    fixed = jax.jit(partial(call, Kernels().with_fixed_weights())).lower(*operands)
    assert "singax_pack_matrix" in fixed.as_text()
    expected = call(Kernels("reference"), *operands)
    np.testing.assert_allclose(fixed.compile()(*operands), expected, 0, 2e-5 * expected.max())
