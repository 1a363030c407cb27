"""The kernels of generation: products with one row, and attention to a key-value cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_jobs import slow

from singax.kernels import Kernels
from singax.kernels.operations.attention.cached import KeyValueCache, cache_shapes
from singax.layers import Attention


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_with_one_row_is_numpys(transposed, instruction_sets, monkeypatch, normal):
    sizes = [(1, 1), (7, 19), (301, 530), (37, 9001)]
    cases = [
        (normal(1, 1, a), normal(a, b) / a**0.5, normal(b), *normal(2, 1, 1, b)) for a, b in sizes
    ]

    def products(cases):
        for name in instruction_sets:
            monkeypatch.setenv("SINGAX_ISA", name)
            kernels = Kernels().for_decoding()
            for x, w, bias, residual, gate in cases:
                w, after = w.T if transposed else w, {"residual": residual, "gate": gate}
                with kernels.recording() as made:
                    yield kernels.dense(
                        x, w, bias, activation="tanh", transposed=transposed, **after
                    )
                    yield kernels.dense(x, w, None, activation="relu", transposed=transposed)
                assert {choice.kernel for choice in made} == {"matvec"}

    found = iter(jax.jit(lambda cases: list(products(cases)))(cases))
    for x, w, bias, residual, gate in cases * len(instruction_sets):
        y = x.astype(float) @ w
        np.testing.assert_allclose(next(found), np.tanh(y + bias + residual) * gate, atol=2e-5)
        np.testing.assert_allclose(next(found), y.clip(0), atol=2e-5)


def empty_cache(kv_heads, size, capacity):
    shapes = cache_shapes(kv_heads, size, capacity)
    return KeyValueCache(jnp.zeros(shapes["keys"]), jnp.zeros(shapes["values"]), jnp.int32(0))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotary", "piece"),
    [(6, 2, 10, True, 75), slow(2, 2, 64, False, 1), slow(1, 1, 3, False, 150)],
)
def test_attention_piece_by_piece_is_causal_attention(
    heads, kv_heads, size, rotary, piece, instruction_sets, monkeypatch, normal
):
    query, key, value = (normal(1, 300, n * size) for n in (heads, kv_heads, kv_heads))
    mask = np.arange(300)[None] % 17 > 1  # the first queries see no key
    table = Attention(rotary=rotary).rotation
    options = {"heads": heads, "kv_heads": kv_heads, "mask": mask, "rotation": table(300, size)}
    plain = Kernels("reference")
    expected = jax.jit(lambda *x: plain.attention(*x, causal=True, **options))(query, key, value)
    for name in ["reference", *instruction_sets]:
        monkeypatch.setenv("SINGAX_ISA", name)
        kernels = plain if name == "reference" else Kernels()

        def step(cache, query, key, value, mask, kernels=kernels):
            rotation = table(320, size)
            return kernels.cached_attention(query, key, value, cache, mask=mask, rotation=rotation)

        step, cache, found = jax.jit(step), empty_cache(kv_heads, size, 320), []
        with kernels.recording() as made:
            for at in range(0, 300, piece):
                y, cache = step(cache, *(x[:, at : at + piece] for x in (query, key, value, mask)))
                found.append(y)
        assert made[0].kernel == ("reference" if name == "reference" else "native")
        assert cache.length == mask.sum()
        np.testing.assert_allclose(np.hstack(found), expected, atol=2e-5, err_msg=name)


@pytest.mark.optimized
@pytest.mark.parametrize("mode", ["auto", "reference"])
def test_a_donated_cache_is_not_copied(mode):
    kernels, x = Kernels(mode), jax.ShapeDtypeStruct((1, 1, 32), np.float32)
    cache = jax.eval_shape(lambda: empty_cache(2, 16, 1 << 16))
    step = jax.jit(lambda cache, x: kernels.cached_attention(x, x, x, cache), donate_argnums=0)
    memory = step.lower(cache, x).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 8 * cache.keys.size > 50 * memory.temp_size_in_bytes
