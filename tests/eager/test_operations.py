"""Each operation against NumPy, and its gradient against `jax.grad` of the same formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from singax import autograd, tensor
from singax import tensor as T

M, ROW, COLUMN, CUBE = (3, 4), (4,), (3, 1), (2, 3, 4)


def softmax(n, x, axis):
    flat = n.exp(x.reshape(int(np.prod(x.shape[:axis])), -1))
    return (flat / flat.sum(1, keepdims=True)).reshape(x.shape)


def copied(n, a, b):
    return n.concatenate([a.ravel()[:5], b[1:], a.ravel()[8:]]).reshape(M)


def in_place(a, b):
    c = a.clone()
    c += b
    c *= c
    c -= 1
    c /= b * b + 1
    return c


# The tensors' form, the formula for NumPy or jax.numpy, and the shapes of the operands.
CASES = {
    "add": (lambda a, b: a + b, lambda n, a, b: a + b, M, ROW),
    "sub": (lambda a, b: a - b, lambda n, a, b: a - b, COLUMN, ROW),
    "mul": (T.eltwise_mult, lambda n, a, b: a * b, M, ROW),
    "div": (lambda a, b: a / (b * b + 1), lambda n, a, b: a / (b * b + 1), M, ROW),
    "numbers": (lambda a: (2 - a) * 3 + 1 / 2**a - -a, lambda n, a: (2 - a) * 3 + 2**-a + a, M),
    "in place": (in_place, lambda n, a, b: ((a + b) ** 2 - 1) / (b * b + 1), M, ROW),
    "pow": (lambda a, b: T.pow(T.exp(a), b) + a**3, lambda n, a, b: n.exp(a * b) + a**3, M, M),
    "less": (lambda a, b: (a < b) + 2 * (a >= 0), lambda n, a, b: (a < b) + 2.0 * (a >= 0), M, M),
    "more": (lambda a, b: T.gt(a, b) - T.le(a, b), lambda n, a, b: n.sign(a - b), M, M),
    "equal": (lambda a: (T.relu(a) == a) - (a != a), lambda n, a: 1.0 * (a >= 0), M),
    "abs": (T.abs, lambda n, a: n.abs(a), M),
    "exp": (T.exp, lambda n, a: n.exp(a), M),
    "log": (lambda a: T.log(abs(a)), lambda n, a: n.log(n.abs(a)), M),
    "sqrt": (lambda a: T.sqrt(abs(a)), lambda n, a: n.sqrt(n.abs(a)), M),
    "relu": (T.relu, lambda n, a: n.maximum(a, 0), M),
    "sigmoid": (T.sigmoid, lambda n, a: 1 / (1 + n.exp(-a)), M),
    "sign": (T.sign, lambda n, a: n.sign(a), M),
    "square": (T.square, lambda n, a: a * a, M),
    "tanh": (T.tanh, lambda n, a: n.tanh(a), M),
    "waves": (lambda a: T.sin(a) - T.cos(a), lambda n, a: n.sin(a) - n.cos(a), M),
    "rounding": (lambda a: T.ceil(a) * T.floor(a), lambda n, a: n.ceil(a) * n.floor(a), M),
    "clamp": (lambda a: T.clamp(a, -0.5, 0.25), lambda n, a: n.clip(a, -0.5, 0.25), M),
    "softmax": (T.softmax, lambda n, a: softmax(n, a, 1), CUBE),
    "softmax 0": (lambda a: T.softmax(a, 0), lambda n, a: softmax(n, a, 0), M),
    "softmax -1": (lambda a: T.softmax(a, -1), lambda n, a: softmax(n, a, 2), CUBE),
    "softmax of a vector": (T.softmax, lambda n, a: softmax(n, a, 0), ROW),
    "sum": (T.sum, lambda n, a: a.sum().reshape(1), M),
    "sum of axes": (lambda a: T.sum(a, (0, -1)), lambda n, a: a.sum((0, 2)), CUBE),
    "average": (lambda a: T.average(a, 1), lambda n, a: a.mean(1), M),
    "sum_rows": (T.sum_rows, lambda n, a: a.sum(0, keepdims=True), M),
    "sum_columns": (T.sum_columns, lambda n, a: a.sum(1, keepdims=True), M),
    "row_max": (T.row_max, lambda n, a: a.max(1), M),
    "reshape": (lambda a: a.reshape((-1, 6)), lambda n, a: a.reshape(2, 6), M),
    "T": (lambda a: a.T(), lambda n, a: a.T, M),
    "transpose": (lambda a: a.transpose((1, 2, 0)), lambda n, a: a.transpose(1, 2, 0), CUBE),
    "repeat": (lambda a: a.repeat(2), lambda n, a: a.repeat(2), M),
    "repeats": (lambda a: a.repeat([2, 0, 1], 0), lambda n, a: a[np.array([0, 0, 2])], M),
    "index": (lambda a: a[-1, ..., 3:0:-2], lambda n, a: a[-1, ..., 3:0:-2], CUBE),
    "cat": (lambda *xs: T.concatenate(xs, 1), lambda n, *xs: n.hstack(xs), M, COLUMN),
    "copy": (lambda a, b: T.copy_data_to_from(a.clone(), b, 3, 5, 1), copied, M, ROW),
    "add_row": (lambda a, v: a.clone().add_row(v), lambda n, a, v: a + v, M, ROW),
    "add_column": (lambda a, v: a.clone().add_column(v), lambda n, a, v: (a.T + v).T, M, (3,)),
    "mult_row": (lambda a, v: a.clone().mult_row(v), lambda n, a, v: a * v, M, (1, 4)),
    "mult_column": (lambda a, v: a.clone().mult_column(v), lambda n, a, v: a * v, M, COLUMN),
    "div_row": (lambda a, v: a.clone().div_row(v), lambda n, a, v: a / v, M, ROW),
    "div_column": (lambda a, v: a.clone().div_column(v), lambda n, a, v: a / v, M, COLUMN),
    "rows": (lambda a, v: T.add_row(2, v, 3, a.clone()), lambda n, a, v: 2 * v + 3 * a, M, ROW),
    "columns": (lambda a, v: T.add_column(2, v, 1, a * 1), lambda n, a, v: 2 * v + a, M, COLUMN),
    "asum": (T.asum, lambda n, a: n.abs(a).sum().reshape(1), M),
    "axpy": (lambda x, y: T.axpy(-2, x, y.clone()), lambda n, x, y: y - 2 * x, M, M),
    "scale": (lambda x: T.scale(3, x.clone()), lambda n, x: 3 * x, M),
    "dot": (T.dot, lambda n, a, b: (a @ b).reshape(1), ROW, ROW),
    "outer": (T.outer, lambda n, a, b: a[:, None] * b, (3,), ROW),
    "gemv": (T.mult, lambda n, a, b: a @ b, M, ROW),
    "gemm": (
        lambda a, b, c: T.mult(a, b.T(), c.clone(), 2, -3),
        lambda n, a, b, c: 2 * a @ b.T - 3 * c,
        *(M, M, (3, 3)),
    ),
    "einsum": (lambda a, b: T.einsum("kij,j->ik", a, b), lambda n, a, b: (a @ b).T, CUBE, ROW),
    "tensordot": (T.tensordot, lambda n, a, b: (a * b).sum((1, 2)), CUBE, M),
    "add_bias": (lambda a, b: autograd.add_bias(a, b, 1), lambda n, a, b: a + b, M, COLUMN),
    "flatten": (lambda a: autograd.flatten(a, 2), lambda n, a: a.reshape(6, 4), CUBE),
    "mse_loss": (autograd.mse_loss, lambda n, a, b: ((a - b) ** 2).sum().reshape(1) / 6, M, M),
    "cross_entropy": (
        lambda a, b: autograd.cross_entropy(autograd.soft_max(a), T.softmax(b)),
        lambda n, a, b: -(softmax(n, b, 1) * n.log(softmax(n, a, 1))).sum().reshape(1) / 3,
        *(M, M),
    ),
    "binary_cross_entropy": (
        lambda a, b: autograd.binary_cross_entropy(T.sigmoid(a), b),
        lambda n, a, b: (n.logaddexp(0, a) - a * b).sum().reshape(1) / 3,
        *(M, M),
    ),
}


def parameters(arrays):
    return [tensor.Tensor(data=array, stores_grad=True) for array in arrays]


@pytest.mark.parametrize("name", CASES)
def test_values_follow_numpy_and_gradients_jax(name, training):
    ours, formula, *shapes = CASES[name]
    slopes = jax.jit(jax.grad(lambda xs, weights: (formula(jnp, *xs) * weights).sum()))
    for seed in range(5):
        rng = np.random.default_rng(seed)
        arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        operands, expected = parameters(arrays), formula(np, *arrays)
        y = ours(*operands)
        assert y.shape == expected.shape and y.dtype == tensor.float32
        np.testing.assert_allclose(tensor.to_numpy(y), expected, rtol=1e-4, atol=1e-5)
        weights = rng.normal(size=y.shape).astype(np.float32)
        found = autograd.gradients(y, tensor.from_numpy(weights))
        for operand, slope in zip(operands, slopes(arrays, weights), strict=True):
            np.testing.assert_allclose(found[operand], slope, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_with_fan_out_sharing_and_broadcasting(seed, training):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in (M, M, ROW, COLUMN)]
    script = [(rng.integers(4), *rng.integers(4 + line, size=2)) for line in range(15)]

    def program(values, tanh, total):
        for kind, *places in script:
            a, b = (values[place] for place in places)
            values = [*values, (a + b, a * tanh(b), tanh(a - b), a * a / (2 + tanh(b)))[kind]]
        return sum(total(value) for value in values[::2]) + total(values[1] * values[3])

    operands = parameters(arrays)
    pairs = list(autograd.backward(program(operands, tensor.tanh, tensor.sum)))
    slopes = jax.jit(jax.grad(lambda xs: program(xs, jnp.tanh, jnp.sum)))(arrays)
    assert len(pairs) == 4
    for operand, slope in zip(operands, slopes, strict=True):
        np.testing.assert_allclose(dict(pairs)[operand], slope, rtol=1e-4, atol=1e-4)


def test_an_image_is_channel_first_whichever_way_it_is_stored(training):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((2, 3, 4, 5), (3, 1, 1))]

    def formula(n, image, gain, cat):
        return cat([image * gain, image * image], 1)[:, 1:5, 2] + image[1, 2]

    x, gain = operands = parameters(arrays)
    stored_last = autograd.MaxPool2d(1)(x)
    assert stored_last._value.channels_last
    y = formula(T, stored_last, gain, T.concatenate)
    np.testing.assert_allclose(y, formula(np, *arrays, np.concatenate), rtol=1e-5)
    found = autograd.gradients(T.sum(y * y))
    slopes = jax.jit(jax.grad(lambda xs: (formula(jnp, *xs, jnp.concatenate) ** 2).sum()))(arrays)
    for operand, slope in zip(operands, slopes, strict=True):
        np.testing.assert_allclose(found[operand], slope, rtol=1e-4, atol=1e-5)


def test_amax_and_amin_give_the_index_of_a_magnitude():
    for seed in range(5):
        values = np.random.default_rng(seed).normal(size=M)
        t = tensor.from_numpy(values)
        assert (T.amax(t), T.amin(t)) == (abs(values).argmax(), abs(values).argmin())
    assert T.amax(tensor.from_numpy(np.int8([127, -128]))) == 1
