import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from small_jobs import assert_close, blobs, refusal

import singax
from singax import Graph, Node, ParamOptions
from singax.layers import (
    BatchNorm,
    Concat,
    Conv,
    Dense,
    Dropout,
    Embed,
    Flatten,
    Lstm,
    MseLoss,
    SoftmaxLoss,
    Tanh,
)

KEY = jax.random.key(0)


@functools.cache
def two_headed():
    nodes = [
        Node("both", Concat(), ("x", "extra")),
        Node("fc", Dense(units=5)),
        Node("hidden", Tanh()),
        Node("logits", Dense(units=3)),
        Node("class_loss", SoftmaxLoss()),
        Node(
            "back",
            Dense(units=6),
            "hidden",
            params={"weight": ParamOptions(share="fc.weight", transpose=True)},
        ),
        Node("rebuild_loss", MseLoss(weight=0.5), ("back", "both")),
    ]
    net = singax.compile(Graph(nodes), {"x": (4,), "extra": (2,), "y": ()})
    return net, *net.init(KEY), blobs(7) | {"extra": blobs(7, 1)["x"][:, :2]}


def test_a_dag_with_two_weighted_losses_and_a_tied_weight_matches_numpy():
    net, params, state, batch = two_headed()
    p = {name: np.asarray(array, np.float64) for name, array in params.items()}
    both = np.concatenate([batch["x"], batch["extra"]], 1)
    hidden = np.tanh(both @ p["fc.weight"] + p["fc.bias"])
    logits, back = (
        hidden @ p["logits.weight"] + p["logits.bias"],
        hidden @ p["fc.weight"].T + p["back.bias"],
    )
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(7), batch["y"]]
    loss, _ = jax.jit(net.loss)(params, state, batch)
    assert loss == pytest.approx(entropy.mean() + 0.5 * np.square(back - both).mean(), 1e-5)
    assert "back.weight" not in params
    outputs, _ = jax.jit(net.apply)(params, state, {"x": batch["x"], "extra": batch["extra"]})
    assert_close(outputs, {"logits": logits, "back": back})


def test_gradients_match_finite_differences():
    net, params, state, batch = two_headed()
    check_grads(jax.jit(lambda p: net.loss(p, state, batch)[0]), (params,), 1, ["rev"], eps=1e-2)


def test_an_ensemble_is_a_vmap_of_init_and_grad():
    net, _, _, batch = two_headed()

    def gradients(key):
        return jax.grad(net.loss, has_aux=True)(*net.init(key), batch)[0]

    keys = jax.random.split(KEY, 2)
    together = jax.jit(jax.vmap(gradients))(keys)
    assert_close({k: v[1] for k, v in together.items()}, jax.jit(gradients)(keys[1]))


def test_namesakes_in_different_phases_share_their_parameters():
    nodes = [
        Node("fc", Dense(units=2), "x", phases=("train",)),
        Node("fc", Dense(units=2), "clean", phases=("validation", "test")),
    ]
    net = singax.compile(Graph(nodes), {"x": (3,), "clean": (3,)})
    params, state = net.init(KEY)
    for phase, field in (("train", "x"), ("test", "clean")):
        outputs, _ = net.apply(params, state, {field: np.eye(3)}, phase=phase)
        assert_close(outputs, {"fc": params["fc.weight"]})
    assert "in one phase" in refusal(singax.compile, Graph(nodes), {"x": (3,), "clean": (4,)})


def test_initial_values_depend_on_the_name_and_not_on_the_other_layers():
    fc = Node(
        "fc",
        Dense(units=2),
        "x",
        params={"bias": ParamOptions(init={"type": "constant", "value": 3})},
    )
    alone, _ = singax.compile(Graph([fc]), {"x": (3,)}).init(KEY)
    among, _ = singax.compile(Graph([Node("a", Dense(units=2)), fc]), {"x": (3,)}).init(KEY)
    np.testing.assert_array_equal(alone["fc.weight"], among["fc.weight"])
    assert not np.allclose(among["a.weight"], among["fc.weight"])
    np.testing.assert_array_equal(alone["fc.bias"], [3, 3])


def test_a_rows_dropout_depends_on_its_place_in_the_global_batch():
    net = singax.compile(Graph([Node("out", Dropout())]), {"x": (50,)})
    run = jax.jit(
        lambda rows: net.apply(
            {}, {}, {"x": jnp.ones((len(rows), 50))}, phase="train", key=KEY, rows=rows
        )[0]["out"]
    )
    np.testing.assert_array_equal(run(np.arange(4, 6)), run(np.arange(6))[4:])
    assert "pass key=" in refusal(net.apply, {}, {}, {"x": np.ones((1, 50))}, phase="train")


def test_flops_count_the_products():
    nodes = [
        Node("conv", Conv(filters=6, kernel=3, groups=2)),
        Node("flat", Flatten()),
        Node("lstm", Lstm(units=5), "s"),
    ]
    signatures = singax.compile(Graph(nodes), {"x": (7, 9, 4), "s": (11, 3)}).signatures["train"]
    assert signatures["conv"].flops == 2 * 5 * 7 * 6 * 3 * 3 * 2
    assert signatures["lstm"].flops == 2 * 11 * (3 + 5) * 4 * 5


def test_remat_changes_what_is_kept_and_not_the_gradients():
    def gradients(remat):
        layers = [Dense(units=6), BatchNorm(), Dropout(), Tanh(), Dense(units=3)]
        nodes = [Node(f"n{i}", layer, remat=remat) for i, layer in enumerate(layers)]
        net = singax.compile(Graph([*nodes, Node("loss", SoftmaxLoss())]), {"x": (4,), "y": ()})
        params, state = net.init(KEY)

        @jax.jit
        def run(params):
            _, pull_back, (moved, _) = jax.vjp(
                lambda p: net.loss(p, state, blobs(64), KEY), params, has_aux=True
            )
            return pull_back(1.0)[0] | moved, sum(leaf.size for leaf in jax.tree.leaves(pull_back))

        return run(params)

    (plain, kept), (recomputed, kept_less) = gradients(None), gradients("block")
    assert_close(plain, recomputed)
    assert kept_less < kept / 1.5


def test_a_wrong_call_says_what_is_wrong():
    net, params, state, batch = two_headed()
    assert "the batch lacks extra" in refusal(net.apply, params, state, {"x": batch["x"]})
    assert 'did you mean "hidden"' in refusal(net.apply, params, state, batch, layers=["hiden"])
    narrow = batch | {"x": batch["x"][:, :3]}
    assert "fc.weight is [6, 5], and this input needs [5, 5]" in refusal(
        net.apply, params, state, narrow
    )


def test_large_tokens_survive_half_precision_and_are_checked_through_a_reshape():
    nodes = [Node("flat", Flatten()), Node("vectors", Embed(vocab=1000, units=2))]
    net = singax.Net(
        Graph(nodes), {"x": jax.ShapeDtypeStruct((1, 1, 1), "int32")}, precision="bf16"
    )
    table = jnp.zeros((1000, 2)).at[999].set(1)
    outputs, _ = net.apply({"vectors.weight": table}, {}, {"x": np.full((1, 1, 1), 999)})
    np.testing.assert_array_equal(outputs["vectors"], [[[1, 1]]])
    assert [(name, indices.count) for name, indices in net.index_fields("train")] == [("x", 1000)]
