"""JAX's transformations, on a net that calls every kind of native kernel."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from singax.base.errors import InputError
from singax.kernels import Kernels

pytestmark = pytest.mark.usefixtures("instruction_sets")

SAME = {"padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
WINDOW = {"kernel": (2, 2), "stride": (2, 2), "padding": ((0, 1), (0, 1))}
SHAPES = [(3, 3, 16, 16), (3, 3, 1, 16), (3, 3, 8, 16), (16,), (16, 16), (4, 16)]


def loss(kernels, params, x):
    full, depthwise, grouped, vector, matrix, hidden = params
    x = kernels.conv(x, full, None, stride=(1, 1), groups=1, **SAME)
    x, mean, variance = kernels.batch_norm(x, vector, vector, eps=1e-5, residual=x)
    x = kernels.conv(x, depthwise, vector, stride=(1, 1), groups=16, **SAME)
    x = kernels.conv(x, grouped, vector, stride=(2, 2), groups=2, **SAME)
    x = kernels.avg_pool(x, **WINDOW, counted=((0, 0), (0, 0)))
    x = kernels.dense(kernels.max_pool(x, **WINDOW), matrix, vector).reshape(len(x), -1, 16)
    y, _ = kernels.lstm(
        x, matrix, hidden, vector, (x[:, 0, :4],) * 2, mask=jnp.ones(x.shape[:2], bool)
    )
    return jnp.square(y).sum() + mean.sum() + variance.sum()


def example(*shape):
    random = np.random.default_rng(0)
    *params, x = (random.normal(size=each).astype("f") for each in [*SHAPES, (*shape, 16)])
    return [param / 4 for param in params], x


def step(kernels):
    return jax.jit(jax.value_and_grad(partial(loss, kernels)))


def assert_close(found, expected):
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_vmap_works_inside_and_outside_grad():
    params, xs = example(2, 3, 8, 8)
    function, single = partial(loss, Kernels()), step(Kernels())
    gradients = jax.tree.map(lambda *x: np.stack(x), *(single(params, x)[1] for x in xs))
    assert_close(jax.jit(jax.vmap(jax.grad(function), (None, 0)))(params, xs), gradients)
    total = jax.jit(jax.grad(lambda params: jax.vmap(function, (None, 0))(params, xs).sum()))
    assert_close(total(params), [gradient.sum(0) for gradient in gradients])


def test_gradients_pass_through_scan_and_checkpoint():
    params, xs = example(1, 3, 8, 8)
    body = jax.checkpoint(partial(loss, Kernels()))

    def total(params):
        return jax.lax.scan(lambda total, x: (total + body(params, x), None), 0.0, xs)[0]

    assert_close(jax.jit(jax.value_and_grad(total))(params), step(Kernels())(params, xs[0]))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transform", [jax.jacfwd, jax.hessian, lambda f: jax.grad(lambda x: jax.grad(f)(x).sum())]
)
def test_other_derivatives_name_the_way_out(normal, transform, wrap):
    def function(kernels, x):
        return jnp.square(kernels.dense(x, x, None)).sum()

    with pytest.raises(InputError, match="kernels=reference"):
        wrap(transform(partial(function, Kernels())))(normal(8, 8))
    jax.eval_shape(transform(partial(function, Kernels("reference"))), normal(8, 8))


def test_repeats_are_equal_bit_for_bit():
    run, operands = step(Kernels()), example(24, 24, 24)
    first = run(*operands)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, run(*operands), first)


def test_a_mesh_gives_one_devices_gradients_without_gathering_the_batch():
    # The number of devices is fixed when JAX starts, so this runs in a process of its own.
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=600)


def check_meshes():
    params, x = example(8, 8, 8)
    mesh = Mesh(np.array(jax.devices()).reshape(4, 1), ("data", "model"))
    kernels, rows = Kernels(mesh=mesh), NamedSharding(mesh, PartitionSpec("data"))
    with kernels.recording() as made:
        compiled = step(kernels).lower(params, jax.device_put(x, rows)).compile()
    assert "reference" not in {choice.kernel for choice in made}
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params, jax.device_put(x, rows)), step(Kernels("reference"))(params, x))

    offset, one = np.float32([[0], [0], [10], [10]]) + 1e6, np.ones(1, "f")
    timed = Kernels("timed", mesh=mesh)
    for each in (kernels, timed):
        y, mean, variance = jax.jit(partial(each.batch_norm, eps=0.0))(offset, one, 0 * one)
        assert (y.ravel().tolist(), mean.item(), variance.item()) == ([-1, -1, 1, 1], 1e6 + 5, 25)

    split_model = Kernels(mesh=Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")))
    for each, batch in [(kernels, x[:6]), (split_model, x)]:
        with each.recording() as made:
            jax.eval_shape(partial(loss, each), params, batch)
        assert {choice.kernel for choice in made} == {"reference"}


if __name__ == "__main__":
    check_meshes()
