"""Prints a digest of the results and gradients of each native kernel. `test_threads` runs it."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from singax.kernels import Kernels, native
from singax.kernels.operations import optimizer
from singax.kernels.operations.attention.cached import KeyValueCache, cache_shapes

RANDOM = np.random.default_rng(0)
SAME = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
POOL = {"kernel": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1))}


def normal(*shapes):
    return [RANDOM.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]


def conv(groups):
    return lambda k, *x: k.conv(*x, **SAME, groups=groups, activation="gelu")


def attention(k, x):
    mask, rotation = np.arange(300) % 7 != np.arange(2)[:, None], np.cos(np.mgrid[:300, :10][0])
    options = {"mask": mask, "rotation": rotation.astype(np.float32), "causal": True}
    return k.skipping(mask).attention(x, heads=4, kv_heads=2, **options)


def loss(k, x, weight, bias):
    labels = np.arange(len(x)) * 7 % 1001 - 1
    return k.dense_softmax_loss(x, weight, bias, labels, jnp.ones(len(x)), smoothing=0.1)[0]


def lstm(k, x, weight_in, weight_hidden, bias, h):
    return k.lstm(x, weight_in, weight_hidden, bias, (h, h))


def gru(k, table, *operands):
    tokens = np.arange(37 * 5).reshape(37, 5) % 11
    return k.gru(tokens, *operands, mask=tokens != 3, table=table)


FEW_TILES = normal((2, 9, 9, 131), (3, 3, 131, 70), 70)
MANY_TILES = normal((5, 31, 29, 19), (3, 3, 19, 37), 37)
IMAGES = normal((3, 37, 35, 42), 42, 42)
CASES = {
    "dense": ("native", partial(Kernels.dense, activation="silu"), normal((517, 70), (70, 301), 301)),
    "deep dense": ("native", Kernels.dense, normal((2100, 33), (33, 19), 19)),
    "direct": ("direct", conv(1), MANY_TILES),
    "few tiles": ("winograd2", conv(1), FEW_TILES),
    "many tiles": ("winograd4", conv(1), MANY_TILES),
    "depthwise": ("depthwise", conv(42), normal((3, 37, 35, 42), (3, 3, 1, 42), 42)),
    "max_pool": ("native", partial(Kernels.max_pool, **POOL), IMAGES[:1]),
    "global_avg_pool": ("native", Kernels.global_avg_pool, IMAGES[:1]),
    "batch_norm": ("native", partial(Kernels.batch_norm, eps=1e-5), IMAGES),
    "group_norm": ("native", partial(Kernels.group_norm, groups=6, eps=1e-5), IMAGES),
    "layer_norm": ("native", partial(Kernels.layer_norm, eps=1e-5), IMAGES),
    "attention": ("flash", attention, normal((2, 300, 80))),
    "loss": ("native", loss, normal((300, 21), (21, 1000), 1000)),
    "lstm": ("native", lstm, normal((2, 3, 9), (9, 900), (225, 900), 900, (2, 225))),
    "gru": ("native", gru, normal((11, 9), (9, 57), (19, 57), 57, 19, (37, 19))),
}  # fmt: skip


def with_gradients(kernel, call, operands):
    plain = Kernels("reference")
    with plain.recording() as made:
        jax.eval_shape(partial(call, plain), *operands)
    kernels = Kernels(pinned={made[0].operation: kernel})
    with kernels.recording() as made:
        results, pullback = jax.vjp(partial(call, kernels), *operands)
    assert made[0].kernel == kernel
    return results, pullback(results)


def adam(w, g):
    settings = optimizer.Settings(0.1, True, clip_norm=1.0, eps=1e-8)
    return optimizer.step(native.library(), [[w], [w], [w * w]], [g], [(1.0, 0.1)], settings)


def generation(weight, query):
    """The kernels that have no gradient: products with one row, and attention to a cache."""
    kernels, shapes = Kernels().for_decoding(), cache_shapes(2, 20, 320)
    cache = KeyValueCache(jnp.zeros(shapes["keys"]), jnp.zeros(shapes["values"]), jnp.int32(0))
    with kernels.recording() as made:
        found = [kernels.dense(weight[:1], weight, None, transposed=True)]
        found.append(kernels.dense(found[0], weight, None, activation="silu"))
        for x in (query[:1], query[1:, :1]):
            y, cache = kernels.cached_attention(x, x[..., :40], x[..., 40:], cache)
            found.append(y)
    assert {choice.kernel for choice in made} == {"matvec", "native"}
    return found, cache


@jax.jit
def run(operands):
    results = {name: with_gradients(*CASES[name][:2], given) for name, given in operands.items()}
    wide = operands["lstm"][2]
    results["generation"] = generation(jnp.vstack([wide, -wide]), *operands["attention"])
    return results | {"adam": adam(operands["batch_norm"][0], operands["depthwise"][0])}


def digests(_=None):
    found = {}
    for name, results in run({name: case[2] for name, case in CASES.items()}).items():
        values = np.concatenate([np.ravel(array) for array in jax.tree.leaves(results)])
        assert np.isfinite(values).all(), name
        found[name] = hashlib.sha256(values).hexdigest()
    return found


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        print(json.dumps([digests(), *pool.map(digests, range(3))]))
