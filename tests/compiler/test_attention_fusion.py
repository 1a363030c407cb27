import pytest
from compiler.comparing import assert_same_as_the_reference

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
    assert_same_as_the_reference(net_of, "cross", [5, 3])


def test_self_attention_is_joined_and_takes_the_sum_after_it():
    found = optimized(net_of())
    assert type(found["self+sum"].first) is JoinedAttention
    assert type(found["cross"]) is Attention


@pytest.mark.parametrize(
    ("placement", "kind"), [({"partition": "model"}, Attention), ({"remat": "a"}, JoinedAttention)]
)
def test_attention_keeps_its_partition_and_its_checkpoint(placement, kind):
    assert type(optimized(net_of(**placement))["self"]) is kind
