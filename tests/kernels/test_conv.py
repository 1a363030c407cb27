import jax
import numpy as np
import pytest

from singax.kernels import Kernels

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


def random_case(random, normal, kernel, inputs, filters, groups=1, most_step=3):
    """A convolution of random geometry and epilogue, and operands that fit it."""
    stride, dilation = (tuple(random.integers(1, most_step + 1, len(kernel))) for _ in range(2))
    padding = tuple(tuple(random.integers(0, 4, 2)) for _ in kernel)
    sizes = [
        max(random.choice([1, 2, 5, 7, 11, 13]), (taps - 1) * gap + 1 - sum(pad))
        for taps, gap, pad in zip(kernel, dilation, padding, strict=True)
    ]
    call = conv(
        kernel, stride, padding, dilation, groups, activation="relu" if random.integers(2) else None
    )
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
    ("x", "weight", "names"),
    [
        ((17, 23, 19, 5), (3, 3, 5, 19), ["direct", "winograd2", "winograd4"]),
        ((9, 17, 15, 67), (3, 3, 67, 71), ["direct", "winograd4"]),
        ((7, 19, 23, 37), (3, 3, 1, 37), ["depthwise"]),
    ],
)
def test_work_that_is_split_among_threads_agrees(agree, normal, x, weight, names):
    call = conv((3, 3), groups=x[-1] // weight[2], activation="relu")
    agree(call, (normal(*x), normal(*weight), normal(weight[-1])), names)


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
