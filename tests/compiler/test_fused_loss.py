import jax
import numpy as np
import pytest
from small_jobs import assert_close, last_weights, records, slow, train

import singax
from singax import Graph, Net, Node, ParamOptions
from singax.kernels import Kernels
from singax.layers import F1, Accuracy, Auc, Dense, Embed, Perplexity, SoftmaxLoss, Tanh
from singax.profiling.profile import profile, step_flops

CLASSES = 1031
TIED = {"weight": ParamOptions(share="embed.weight", transpose=True)}
METRICS = [
    Node("accuracy", Accuracy(top_k=400, ignore=2)),
    Node("perplexity", Perplexity()),
    Node("f1", F1()),
]
OPTIONS = {
    "ignore": 1,
    "label_smoothing": 0.1,
    "class_weights": tuple(np.arange(CLASSES) % 3),
    "scale": 2,
    "average_over": "rows",
}


def language_model(loss, metrics=(), mode="auto", precision="f32", **logits):
    nodes = [
        Node("embed", Embed(vocab=CLASSES, units=5, padding=0)),
        Node("tanh", Tanh()),
        Node("logits", Dense(units=CLASSES), **logits),
        Node("loss", SoftmaxLoss(**loss)),
        *metrics,
    ]
    fields = dict.fromkeys("xy", jax.ShapeDtypeStruct((3, 7), "int32"))
    return Net(Graph(nodes), fields, Kernels(mode), precision)


def last_group(net, *layers):
    return "+".join(net.optimized_graph("train", layers or None).nodes[-1].covers)


@pytest.mark.parametrize(
    ("loss", "metrics", "logits", "soft"),
    [
        (OPTIONS, METRICS, {"params": TIED}, False),
        slow({"class_weights": OPTIONS["class_weights"]}, [], {"remat": "head"}, False),
        slow(OPTIONS, METRICS, {"params": TIED}, True),
    ],
)
def test_fusion_keeps_every_sum_and_gradient(loss, metrics, logits, soft):
    fused, plain = (language_model(loss, metrics, mode, **logits) for mode in ("auto", "reference"))
    assert last_group(fused) == "+".join(["logits", "loss", *(node.name for node in metrics)])
    random = np.random.default_rng(0)
    params = {k: random.normal(size=p.shape).astype("f") for k, p in plain.parameters.items()}
    batch = {"x": random.integers(4, size=(3, 7)), "y": random.integers(6, size=(3, 7))}
    if soft:
        batch["y"] = random.dirichlet(np.ones(CLASSES), (3, 7)).astype("f")

    def behaviour(net):
        def score(params):
            loss, (_, sums) = net.loss(params, {}, batch, weights=np.float32([1, 0.5, 0]))
            flat = {f"{name} {k}": v for name, own in sums.items() for k, v in own.items()}
            return loss + flat.get("perplexity total", 0), flat

        gradients, sums = jax.jit(jax.grad(score, has_aux=True))(params)
        return gradients | sums

    assert_close(behaviour(fused), behaviour(plain), 1e-4)


def test_logits_that_are_needed_or_placed_apart_are_not_fused():
    assert last_group(language_model({}), "loss", "logits") == "loss"
    assert last_group(language_model({}, [Node("auc", Auc())])) == "auc"
    assert last_group(language_model({}, [Node("other", Accuracy(), ("logits", "x"))])) == "other"
    assert last_group(language_model({}, partition="model")) == "loss"
    assert last_group(language_model({}, precision="bf16")) == "loss"


@pytest.mark.parametrize("fused", [True, False])
def test_a_tied_weight_is_not_transposed(instruction_sets, fused):
    net = language_model({}, [] if fused else [Node("auc", Auc())], params=TIED)
    params = {k: jax.ShapeDtypeStruct(p.shape, "float32") for k, p in net.parameters.items()}
    program = str(jax.make_jaxpr(jax.grad(net.loss, has_aux=True))(params, {}, net.fields))
    assert f"f32[5,{CLASSES}]" not in program
    assert (f"f32[3,7,{CLASSES}]" not in program) == fused
    assert step_flops(net) == 3 * 2 * 21 * 5 * CLASSES


def job(**cluster):
    tokens = {"type": "random", "shape": [6], "vocab": CLASSES, "classes": CLASSES}
    tied = {"weight": {"share": "embed.weight", "transpose": True}}
    return {
        "data": {"train": {**tokens, "rows": 32}, "test": {**tokens, "rows": 7}},
        "net": [
            {"name": "embed", "type": "embed", "vocab": CLASSES, "units": 8},
            {"name": "logits", "type": "dense", "units": CLASSES, "params": tied, "stage": 1},
            {"name": "loss", "type": "softmax_loss"},
            {"name": "accuracy", "type": "accuracy", "top_k": 300},
        ],
        "updater": {"type": "sgd", "lr": 0.5},
        "train": {"steps": 4, "batch_size": 8, "accumulate": 2, "display_every": 2},
        "cluster": {"device": "cpu", **cluster},
    }


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"data": 2}, {"stage": 2}])
def test_a_mesh_trains_as_the_reference_does(mesh):
    train(job(), "plain", {"train.kernels": "reference"})
    train(job(mesh=mesh), "fused")
    assert_close(last_weights("fused"), last_weights("plain"), 1e-4)
    for ours, theirs in zip(records("fused"), records("plain"), strict=True):
        assert_close(ours["metrics"], theirs["metrics"], 1e-4)


@pytest.mark.slow
def test_the_profile_has_one_row_for_the_group(instruction_sets):
    row = profile(singax.load_job(job()), seconds=0).layers[-1]
    assert (row.name, row.kernel) == ("logits + loss + accuracy", "native")
    assert row.backward_flops == 2 * row.forward_flops > 0
