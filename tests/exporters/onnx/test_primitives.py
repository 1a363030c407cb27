"""What a user's own layer may compute, beyond what the built-in ones do. JAX is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import assert_agrees, traced, written
from jax import lax
from small_jobs import refusal

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(3, 7, 6, 4)).astype(np.float32)
WEIGHT = RNG.normal(size=(3, 2, 4, 4)).astype(np.float32)
PLACES = np.int32([[0, 6], [5, 2], [9, -8]])


def conv(x, weight=WEIGHT, stride=(1, 1), padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, weight, stride, padding, dimension_numbers=numbers, **options
    )


def joined(*arrays):
    return jnp.concatenate([y.reshape(y.shape[0], -1).astype(np.float32) for y in arrays], 1)


def window(x, start, operation, sizes, padding, **options):
    return lax.reduce_window(x, start, operation, sizes, (1,) * x.ndim, padding, **options)


def nested_loops(x):
    def row(total, line):
        inner, _ = lax.scan(
            lambda c, cell: (c * 0.5 + cell * total, None), total, line, reverse=True
        )
        return jnp.tanh(inner), total

    last, each = lax.scan(row, x[:, 0, 0], x.transpose(1, 2, 0, 3), reverse=True)
    return joined(last, each.swapaxes(0, 1))


NONE = (0, 0)
CASES = {
    "functions": lambda x, i: joined(
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.arcsinh, jnp.cbrt, jnp.exp2)),
        *(f(x) for f in (jnp.expm1, jnp.floor, jnp.ceil, jnp.round, lax.round, lax.erf, lax.erfc)),
        *(jnp.arctan2(x, x[::-1]), x % 0.7, x**5, 2**x, lax.clamp(-0.5, x, 0.5), jnp.isfinite(1 / x)),
    ),
    "integers": lambda x, i: joined(i // 4, i % 4, -i, i**2, i & 3, ~i, abs(i), i.sum(1), i @ i.T[:, 0]),
    "logic": lambda x, i: joined(
        jnp.where(x > 0, x > 1, x < -1) ^ (x != 0), (x > 1).any(2), (x > -1).all((1, 3))
    ),
    "half precision": lambda x, i: jnp.tanh(i.astype(jnp.bfloat16) * 0).astype(np.float32) + i,
    "reductions": lambda x, i: joined(
        x.prod(3), x.min((1, 3)), x.argmin(1), x.std(2), jax.nn.logsumexp(x, (1, 2)), x.cumsum(2),
        lax.cumsum(x, 1, reverse=True),
    ),
    "across rows": lambda x, i: x - x.mean(0) + jnp.arange(x.shape[0])[:, None, None, None],
    "all pairs": lambda x, i: jnp.einsum("ahwc,bhwc->ab", x, x).reshape(-1, 1),
    "sorting": lambda x, i: joined(jnp.sort(x, 1), jnp.argsort(x, 2), jnp.median(x, 3)),
    "products": lambda x, i: joined(
        jnp.einsum("nhwc,nhvc->nvhw", x, x), jnp.einsum("nhwc,abcd->ndahb", x, WEIGHT),
        x @ WEIGHT[0, 0, 0], jnp.einsum("nc,nw->ncw", x[:, 0, 0], x[:, 0, :, 0]),
    ),
    "joining": lambda x, i: joined(
        jnp.stack([x, -x], 2), *jnp.unstack(x, axis=3), jnp.tile(x, (1, 2, 1, 3)), jnp.roll(x, 2, 1),
        jnp.tril(x), x[:, ::-2, 1::3],
    ),
    "padding": lambda x, i: joined(
        lax.pad(x, 2.0, [(0, 0, 0), (-1, 2, 1), (1, -2, 0), (0, 0, 2)]),
        jnp.pad(x, [NONE, (1, 2), NONE, NONE], "wrap"),
    ),
    "gathers": lambda x, i: joined(
        jnp.take_along_axis(x, i[:, :, None, None], 1), x[:, i[0], i[1]], x[..., np.array([3, 0])],
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (*at, 1), (2, 3, 2)))(x, i),
        jax.vmap(lambda row, at: row[at])(x, i), lax.dynamic_slice_in_dim(x, i[0, 1], 3, 2),
    ),
    "updates": lambda x, i: joined(
        x.at[:, 2].set(1), x.at[:, i[0]].add(x[:, :2]), x.at[:, :, 1:3].max(0.5),
        jax.vmap(lambda row, at: row.at[at].mul(3))(x, i),
        lax.dynamic_update_slice(x, -x[:, :2, :3], (0, i[0, 1], 1, 0)),
    ),
    "convolutions": lambda x, i: joined(
        conv(x, padding=[(-1, 2), (3, -1)], rhs_dilation=(2, 1)),
        conv(x, WEIGHT[:, :, :2], (2, 1), [(4, 6), (-1, 0)], lhs_dilation=(2, 3), feature_group_count=2),
        conv(x, WEIGHT * x[0, 0, 0, 0]),
    ),
    "pools": lambda x, i: joined(
        window(x, np.inf, lax.min, (1, 2, 3, 1), "SAME"),
        window(x, -np.inf, lax.max, (1, 2, 1, 2), "VALID", window_dilation=(1, 3, 1, 1)),
        window(x, 0.0, lax.add, (1, 2, 2, 1), [NONE, (3, 0), (-1, 1), NONE]),
        window(jnp.pad(x, [NONE, (1, 1), (1, 1), NONE]), -np.inf, lax.max, (1, 2, 2, 1), "VALID"),
    ),
    "loops": lambda x, i: joined(
        nested_loops(x), lax.fori_loop(0, 3, lambda n, y: y * 0.5 + n, x),
        lax.while_loop(lambda y: abs(y).max() > 0.3, lambda y: y / 2, x),
    ),
    "branches": lambda x, i: joined(
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), lax.switch(i[0, 0], [jnp.exp, jnp.abs, jnp.tanh], x),
        jax.checkpoint(jnp.tanh)(x), lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_primitives_give_what_they_give_in_jax(name):
    def function(x, i):  # after a convolution the tensor lies channels first
        return CASES[name](conv(x) / 4, i)

    actual = written(traced(function, x=IMAGES, i=PLACES))({"x": IMAGES, "i": PLACES})["y"]
    assert_agrees(actual, jax.jit(function)(IMAGES, PLACES))


def rearranged(x, numpy, seed):
    """A random chain of the steps that a view puts off, and of those that end the putting off."""
    rng = np.random.default_rng(seed)
    for _ in range(8):
        axis, step = int(rng.integers(1, x.ndim)), rng.integers(7)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if step < 2:
            x = x.transpose(0, *(1 + rng.permutation(x.ndim - 1)))
        elif step == 2:
            factor = next((n for n in (2, 3) if size % n == 0), 1)
            x = x.reshape(*before, factor, size // factor, *after)
        elif step == 3 and after:
            x = x.reshape(*before, size * after[0], *after[1:])
        elif step == 4:
            x = numpy.broadcast_to(numpy.expand_dims(x, axis), (*before, 2, size, *after))
        elif step == 5:
            x = x - numpy.flip(x, axis).max(int(rng.integers(1, x.ndim)), keepdims=True)
        else:
            x = numpy.concatenate([x, x * np.arange(x.shape[-1], dtype=np.float32)], axis)
    return x


@pytest.mark.parametrize("seed", range(25))
def test_any_rearrangement_gives_what_numpy_gives(seed):
    model = written(traced(lambda x: rearranged(x, jnp, seed), x=IMAGES))
    assert_agrees(model({"x": IMAGES})["y"], rearranged(IMAGES, np, seed))


def test_what_has_no_onnx_form_matters_only_if_the_output_needs_it():
    assert written(traced(lambda x: (jnp.fft.fft(x), -x)[1], x=IMAGES)).ops == {"Neg": 1}
    assert '"cummax"' in refusal(written, traced(lambda x: lax.cummax(x, 1), x=IMAGES))


def test_constants_are_worked_out_beforehand_whatever_computes_them():
    def function(x):
        return x + lax.cummax(jnp.sort(jnp.asarray(WEIGHT[0, 0, 0]) * 2), 0)

    model = written(traced(function, x=IMAGES))
    assert model.ops == {"Add": 1}
    assert_agrees(model({"x": IMAGES})["y"], IMAGES + np.sort(WEIGHT[0, 0, 0] * 2))
