"""JAX's transformations, on a net that calls every kind of native kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from singax.base.errors import InputError
from singax.kernels import Kernels

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("instruction_sets")]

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


@pytest.mark.slow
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


def mesh(data, model=1):
    return Mesh(np.array(jax.devices()[: data * model]).reshape(data, model), ("data", "model"))


def test_a_mesh_gives_one_devices_gradients_without_gathering_the_batch():
    (params, x), kernels = example(8, 8, 8), Kernels(mesh=mesh(4))
    sharded = jax.device_put(x, NamedSharding(kernels.mesh, PartitionSpec("data")))
    with kernels.recording() as made:
        compiled = step(kernels).lower(params, sharded).compile()
    assert "reference" not in {choice.kernel for choice in made}
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params, sharded), step(Kernels("reference"))(params, x))


@pytest.mark.parametrize("mode", ["auto", "timed"])
def test_batch_norm_takes_its_statistics_over_all_devices(mode):
    x, one = np.float32([[0], [0], [10], [10]]) + 1e6, np.ones(1, "f")
    normalize = partial(Kernels(mode, mesh=mesh(2)).batch_norm, eps=0.0)
    y, mean, variance = jax.jit(normalize)(x, one, 0 * one)
    assert (mean.item(), variance.item()) == (1e6 + 5, 25)
    np.testing.assert_allclose(y.ravel(), [-1, -1, 1, 1], rtol=1e-6)


@pytest.mark.parametrize(("data", "model", "batch"), [(4, 1, 6), (2, 2, 8)])
def test_an_uneven_batch_or_a_split_model_is_left_to_xla(data, model, batch):
    kernels = Kernels().split(mesh(data, model), ("data",), by_feature=model > 1)
    with kernels.recording() as made:
        jax.eval_shape(partial(loss, kernels), *example(batch, 8, 8))
    assert {choice.kernel for choice in made} == {"reference"}
