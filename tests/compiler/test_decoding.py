"""The cache that the compiler derives, against the forward pass on the whole sequence."""

import itertools

import jax
import numpy as np
import pytest
from small_jobs import slow

import singax
from singax.compiler import Net
from singax.compiler.decoding import Decoder, context_limit, first_uncacheable, graph_of
from singax.kernels import Kernels
from singax.layers import Activation
from singax.layers.layer import Spec

VOCAB, WIDTH, LENGTH = 11, 8, 20
EMBED = {"name": "embed", "type": "embed", "vocab": VOCAB, "units": WIDTH}
HEAD = {"name": "logits", "type": "dense", "units": VOCAB}
TIED = HEAD | {"params": {"weight": {"share": "embed.weight", "transpose": True}}}
CAUSAL = {"type": "attention", "causal": True}
SCALING = {"factor": 4, "original_length": 16}
MIXERS = [
    [CAUSAL | {"heads": 2}],
    [CAUSAL | {"heads": 4, "kv_heads": 2, "head_units": 6, "rotary": 50, "output_bias": False}],
    [CAUSAL | {"rotary": True, "rotary_scaling": SCALING, "bias": False, "dropout": 0.5}],
    [CAUSAL | {"heads": 2, "lora": 2}],
    [{"type": "position_embed"}],
    [{"type": "position_embed", "mode": "sinusoidal"}],
    [{"type": "position_embed", "max_length": 30}],
    [{"type": "rnn", "units": WIDTH}],
    [{"type": "gru", "units": WIDTH}],
    [{"type": "lstm", "units": WIDTH}],
    [{"type": "conv", "filters": WIDTH, "kernel": 3, "dilation": 2, "padding": [[4, 0]]}],
    [{"type": "conv", "filters": WIDTH, "kernel": 2, "groups": WIDTH, "padding": [[1, 0]]}],
    [{"type": "conv", "filters": WIDTH, "kernel": 1}],
]
POSITION_WISE = [
    ["layer_norm"],
    ["rms_norm", "dropout"],
    [{"type": "dense", "units": WIDTH}, "batch_norm", "gelu"],
    [{"type": "dense", "units": WIDTH, "lora": 2}, "prelu"],
    [{"type": "scale", "bias": True}, {"type": "math", "function": "sin"}],
    [
        {"type": "reshape", "shape": [LENGTH, 2, -1]},
        "softmax",
        {"type": "reshape", "shape": [0, -1]},
    ],
    [{"type": "tile", "repeats": 2}, {"type": "slice", "start": 3, "stop": 3 + WIDTH}],
]


def net_of(entries, mode="auto", precision="f32"):
    data = {"train": {"type": "random", "shape": [LENGTH], "vocab": VOCAB, "classes": VOCAB}}
    graph = singax.load_job({"data": data, "net": entries, "train": {"steps": 1}}).net
    return Net(graph, {"x": Spec((2, LENGTH), np.int32)}, Kernels(mode), precision)


def residual_blocks(blocks, embed):
    entries, before = [embed], "embed"
    for number, block in enumerate(blocks):
        *first, last = [{"type": each} if isinstance(each, str) else each for each in block]
        add = {"name": f"sum{number}", "type": "add", "from": [f"block{number}", before]}
        entries, before = [*entries, *first, last | {"name": f"block{number}"}, add], add["name"]
    return entries


def assert_same_logits(entries, random, mode="auto", precision="f32", tolerance=1e-4):
    """Pieces of random sizes, and single tokens, give the logits of the whole sequence."""
    net, plain = net_of(entries, mode, precision), net_of(entries, "reference")
    params = {k: random.normal(0, 0.4, p.shape).astype("f") for k, p in net.parameters.items()}
    state = {
        k: random.uniform(1, 2, s.shape).astype("f") for k, s in net.state.items() if not s.carry
    }
    tokens = random.integers(0, VOCAB, LENGTH, np.int32)
    tokens[[0, 6]] = 3  # the padding id, where there is one
    expected = jax.jit(plain.apply)(params, state, {"x": tokens[None]})[0]["logits"][0]
    assert first_uncacheable(graph_of(net, "logits"), net.signatures["test"]) is None
    decoder = Decoder(net, "logits", LENGTH)
    prefill, decode = jax.jit(decoder.prefill), jax.jit(decoder.decode)
    cache, ends = jax.jit(decoder.empty_cache)(), [0, 2, 7, 8, 9, 12, 13, 19, 20]
    for start, end in itertools.pairwise(ends):
        if end - start == 1:
            cache, logits = decode(params, state, cache, tokens[start])
        else:
            piece = np.append(tokens[start:end], random.integers(0, VOCAB, 6, np.int32))[:6]
            cache, logits = prefill(params, state, cache, piece, np.int32(end - start))
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(logits, expected[end - 1], 0, atol, equal_nan=False)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_a_random_net_with_a_cache_gives_the_logits_of_the_whole_sequence(seed):
    """Four seeds between them use every kind of block, with each kind of kernel."""
    random = np.random.default_rng(seed)
    blocks = [*MIXERS[(seed + 1) % 3 :: 3], *POSITION_WISE[seed % 3 :: 3]]
    blocks = [blocks[index] for index in random.permutation(len(blocks))]
    embed = EMBED | ({"padding": 3} if seed < 2 else {})
    entries = [*residual_blocks(blocks, embed), HEAD if seed % 2 else TIED]
    assert_same_logits(entries, random, "reference" if seed == 3 else "auto")


@pytest.mark.slow
def test_half_precision_stays_close():
    entries = [*residual_blocks([MIXERS[1], MIXERS[4], MIXERS[8]], EMBED), HEAD]
    assert_same_logits(entries, np.random.default_rng(0), precision="bf16", tolerance=0.05)


def test_a_prompt_gets_the_head_at_its_last_position_only():
    net = net_of([EMBED, CAUSAL, HEAD], "reference")
    decoder, weights = Decoder(net, "logits", LENGTH), jax.eval_shape(net.init, jax.random.key(0))
    cache = jax.eval_shape(decoder.empty_cache)
    traced = str(jax.make_jaxpr(decoder.prefill)(*weights, cache, np.zeros(6, np.int32), 4))
    assert f"f32[1,1,{VOCAB}]" in traced and f"f32[1,6,{VOCAB}]" not in traced


class Centred(Activation):
    def function(self, x):
        return x - x.mean(1, keepdims=True)


@pytest.mark.parametrize(
    "entry",
    [
        {"type": "attention"},
        {"type": "gru", "units": 4, "bidirectional": True},
        {"type": "conv", "filters": 4, "kernel": 3, "padding": "same"},
        {"type": "conv", "filters": 4, "kernel": 3, "padding": [[1, 1]]},
        {"type": "softmax", "axis": 1},
        {"type": "scale", "axis": 1},
        {"type": "group_norm", "groups": 2},
        {"type": "batch_norm", "batch_statistics": True},
        {"type": "layer_norm", "channels": "first"},
        {"type": "centred"},
    ],
    ids=lambda entry: entry["type"],
)
def test_a_layer_that_may_mix_positions_gets_no_cache(entry):
    if entry["type"] == "centred":
        singax.register_layer("centred")(Centred)
    net = net_of([EMBED, entry | {"name": "mixer"}, HEAD])
    assert first_uncacheable(graph_of(net, "logits"), net.signatures["test"]).name == "mixer"


@pytest.mark.parametrize(
    ("blocks", "limit"), [([9, 10], None), ([9, 1], 100), ([6, 0], 30), ([4, 8], LENGTH)]
)
def test_only_attention_and_positions_limit_the_context(blocks, limit):
    net = net_of([EMBED, *(MIXERS[index][0] for index in blocks), HEAD])
    assert context_limit(graph_of(net, "logits"), net.signatures["test"], 100) == limit
