import jax
import numpy as np
import pytest
from small_jobs import assert_close

from singax import Graph, Net, Node, ParamOptions
from singax.compiler.fusion.attention import JoinedAttention
from singax.kernels import Kernels
from singax.layers import Add, Attention, Mask
from singax.layers.layer import Spec

FIELDS = {"x": Spec((2, 5, 8), "float32"), "length": Spec((2,), "int32")}
SELF = Attention(heads=4, kv_heads=2, causal=True, rotary=True, dropout=0.2, output_bias=False)
TIED = {"output_weight": ParamOptions(share="self.query_weight", transpose=True)}


def net_of(mode="auto", **placement):
    nodes = [
        Node("masked", Mask(), ("x", "length")),
        Node("self", SELF, params=TIED, **placement),
        Node("sum", Add(), ("masked", "self")),
        Node("cross", Attention(heads=2), ("x", "sum")),
    ]
    return Net(Graph(nodes), FIELDS, Kernels(mode))


def optimized(net):
    # As an output, the sum is computed in the padding too.
    graph = net.optimized_graph("train", ["cross", "sum"])
    return {"+".join(node.covers): node.layer for node in graph}


@pytest.mark.slow
def test_joined_and_fused_attention_computes_the_same():
    rng, plain = np.random.default_rng(0), net_of("reference")
    given = {k: rng.normal(0, 0.5, p.shape).astype("f") for k, p in plain.parameters.items()}
    given["x"] = rng.normal(size=(2, 5, 8)).astype("f")

    def behaviour(net):
        def score(given):
            batch = {"x": given["x"], "length": np.int32([5, 3])}
            outputs, _ = net.apply(given, {}, batch, phase="train", key=jax.random.key(0))
            return jax.numpy.sin(outputs["cross"]).sum(), outputs

        gradients, outputs = jax.jit(jax.grad(score, has_aux=True))(given)
        return gradients | outputs

    assert_close(behaviour(net_of()), behaviour(plain), 1e-4)


def test_self_attention_is_joined_and_takes_the_sum_after_it():
    found = optimized(net_of())
    assert type(found["self+sum"].first) is JoinedAttention
    assert type(found["cross"]) is Attention


@pytest.mark.parametrize(
    ("placement", "kind"), [({"partition": "model"}, Attention), ({"remat": "a"}, JoinedAttention)]
)
def test_attention_keeps_its_partition_and_its_checkpoint(placement, kind):
    assert type(optimized(net_of(**placement))["self"]) is kind
