from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from singax.kernels import Kernels
from singax.kernels.operations import attention

pytestmark = pytest.mark.optimized


def case(normal, batch, queries, keys, heads, kv_heads, size, flags):
    """A call of attention and its operands. ``flags`` names its options."""
    random = np.random.default_rng(queries)
    options = {"heads": heads, "kv_heads": kv_heads, "causal": "causal" in flags}
    if "mask" in flags:
        # The first example has gaps and starts with padding, and the last of several is empty.
        mask = options["mask"] = random.random((batch, keys)) < 0.8
        mask[0, :2], mask[1:][-1:] = False, False
    if "rotary" in flags:
        angles = normal(keys, size // 2)
        options["rotation"] = np.concatenate([np.cos(angles), np.sin(angles)], 1)
    if "dropout" in flags:
        seeds = random.integers(2**32, size=(batch, queries, heads), dtype=np.uint32)
        options |= {"dropout": 0.3, "seeds": seeds}
    operands = 2 * normal(batch, queries, heads * size), *normal(2, batch, keys, kv_heads * size)
    if "joined" in flags:
        operands = (np.concatenate(operands, -1),)
    if "skip" in flags:
        return (
            lambda kernels, *x: kernels.skipping(mask).attention(*x, **options) * mask[..., None]
        ), operands
    return (lambda kernels, *x: kernels.attention(*x, **options)), operands


def random_case(seed):
    random = np.random.default_rng(seed)
    flags = [f for f in ("causal", "mask", "rotary", "dropout", "joined") if random.random() < 0.5]
    queries, keys = (int(np.exp(random.uniform(0, 6.5))) for _ in range(2))
    if {"causal", "rotary", "joined"} & set(flags):
        keys = queries = max(queries, keys)
    batch, kv_heads, group, size = map(int, random.integers(1, [5, 4, 4, 42]))
    size *= 2 if "rotary" in flags else 1
    return batch, queries, keys, kv_heads * group, kv_heads, size, " ".join(flags)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 1, 2, 2, 1, "causal"),
        (3, 5, 263, 3, 3, 7, "mask"),
        (2, 341, 341, 4, 2, 18, "causal mask rotary dropout joined"),
        pytest.param(
            (2, 341, 341, 2, 1, 6, "causal mask rotary dropout skip"), marks=pytest.mark.slow
        ),
        pytest.param((9, 90, 90, 2, 2, 5, "mask joined skip"), marks=pytest.mark.slow),
        *(pytest.param(random_case(seed), marks=pytest.mark.slow) for seed in range(12)),
    ],
    ids=str,
)
def test_flash_agrees(agree, normal, shape):
    agree(*case(normal, *shape), ["flash"])


@pytest.mark.parametrize(
    "shape",
    [
        (2, 17, 5, 2, 1, 3, ""),
        pytest.param((2, 21, 21, 4, 2, 6, "causal mask rotary dropout"), marks=pytest.mark.slow),
        pytest.param((1, 16, 16, 2, 2, 3, "causal"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_blocked_agrees(agree, normal, monkeypatch, shape):
    monkeypatch.setattr(attention, "_QUERIES_IN_BLOCK", 8)
    monkeypatch.setattr(attention, "_MANY_SCORES", 0)
    agree(*case(normal, *shape), ["blocked"])


@pytest.mark.parametrize("flags", ["causal", pytest.param("mask dropout", marks=pytest.mark.slow)])
def test_nan_reaches_the_outputs_that_it_reaches_in_the_reference(forced, normal, flags):
    call, operands = case(normal, 3, 70, 70, 2, 2, 3, flags)

    @partial(jax.jit, static_argnums=0)
    def run(function, operands):
        y, pullback = jax.vjp(function, *operands)
        return y, pullback(y)

    functions = forced(call, "flash"), partial(call, Kernels("reference"))
    for spoiled in ([0], [1], [2], [0, 1, 2]):
        given = [x.copy() for x in operands]
        for index in spoiled:
            given[index][1, 40:44, 4] = np.nan
        (y, gradients), (expected, wanted) = (run(f, given) for f in functions)
        np.testing.assert_allclose(y, expected, atol=1e-5)
        assert np.isnan(y).any()
        for got, want in zip(gradients, wanted, strict=True):
            # The reference multiplies NaN by the zeros of masked blocks, which the kernel skips.
            assert np.isnan(got).any() and np.isnan(want)[np.isnan(got)].all()


@pytest.mark.slow
def test_flash_works_under_vmap_and_checkpoint_and_on_a_mesh(instruction_sets, normal):
    call, (x,) = case(normal, 4, 9, 9, 2, 1, 4, "causal mask rotary dropout joined skip")

    def gradient(kernels):
        return jax.grad(jax.checkpoint(lambda x: jnp.sin(call(kernels, x)).sum()))

    expected = jax.jit(gradient(Kernels("reference")))(x)
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    np.testing.assert_allclose(jax.jit(gradient(Kernels(mesh=mesh)))(x), expected, atol=1e-5)
    mapped = jax.jit(jax.vmap(gradient(Kernels())))(np.stack([0 * x, x]))
    np.testing.assert_allclose(mapped[1], expected, atol=1e-5)


def test_scores_far_apart_do_not_overflow(forced):
    # The last key wins by far, so what was summed in the earlier blocks must vanish.
    key = np.linspace(-1e4, 1e4, 600, dtype="f").reshape(1, -1, 1)
    call = forced(lambda kernels, *x: kernels.attention(*x, heads=1), "flash")
    y = call(np.float32([[[1e3], [-1e3]]]), key, key)
    np.testing.assert_array_equal(y, [[[1e4], [-1e4]]])


@pytest.mark.parametrize(
    ("platform", "dtype", "length", "kernel"),
    [
        ("cpu", "float32", 1, "flash"),
        ("cpu", "float32", 4096, "flash"),
        ("cpu", "bfloat16", 4096, "blocked"),
        ("gpu", "float32", 4096, "blocked"),
        ("gpu", "bfloat16", 512, "reference"),
    ],
)
def test_the_choice_follows_platform_and_length(instruction_sets, platform, dtype, length, kernel):
    kernels, x = Kernels(platform=platform), jax.ShapeDtypeStruct((2, length, 24), dtype)
    with kernels.recording() as made:
        jax.eval_shape(partial(kernels.attention, heads=2), x)
    assert made[0].kernel == kernel


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_memory_grows_linearly_with_the_length(instruction_sets, dtype):
    def scratch(length):
        def loss(x, seeds):
            y = Kernels().attention(x, heads=2, causal=True, dropout=0.1, seeds=seeds)
            return jnp.sin(y).sum()

        shapes = map(jax.ShapeDtypeStruct, [(1, length, 96), (1, length, 2)], [dtype, "uint32"])
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert scratch(40960) < 11 * scratch(4096)


def test_operands_that_belong_together_are_refused_alone(normal):
    x = normal(1, 2, 3)
    for operands, options in [((x, x), {}), ((x,), {"dropout": 0.1})]:
        with pytest.raises(TypeError, match="together with"):
            Kernels().attention(*operands, heads=1, **options)
