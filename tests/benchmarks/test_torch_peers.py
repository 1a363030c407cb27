"""The PyTorch nets compute what singax does, or their times would mean nothing."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import singax
from benchmarks.contenders import with_singax
from benchmarks.contenders.describe import describe
from benchmarks.workloads import CLASSIC, MODERN, OTHERS, WORKLOADS
from singax.layers import Dropout

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from benchmarks.contenders.torch_layers import Unsupported  # noqa: E402
from benchmarks.contenders.torch_net import build, updater  # noqa: E402
from benchmarks.contenders.with_torch import as_tensor, model_of  # noqa: E402

pytestmark = pytest.mark.slow

SMALLER = {
    "gpt": {"data.train.shape": [9]},
    "llama": {"data.train.shape": [9]},
    "bert": {"data.train.shape": [9], "data.train.min_length": 2},
    "vit": {"data.train.shape": [32, 48, 3]},
    "resnet50": {"data.train.shape": [64, 64, 3]},
    "efficientnet": {"data.train.shape": [64, 64, 3]},
    "convnext": {"data.train.shape": [32, 32, 3]},
    "unet": {"data.train.shape": [16, 8, 3]},
    # On odd sizes, a strided `same` conv pads both sides, as PyTorch does.
    "resnet20": {"data.train.shape": [13, 13, 3]},
}
NAMES = [name for name in MODERN | CLASSIC | OTHERS if not name.startswith("gpt_")]


def small(name):
    workload = WORKLOADS[name]
    return replace(workload, changes={**workload.changes, **SMALLER.get(name, {})}, batch=3)


def without_dropout(job):
    nodes = [replace(n, layer=Dropout(rate=0)) if type(n.layer) is Dropout else n for n in job.net]
    return replace(job, net=singax.Graph(nodes))


def both(name, folder):
    """A job, singax's loss and gradients, and a peer that has made the same backward pass."""
    job, random = without_dropout(with_singax.load(small(name))), np.random.default_rng(0)
    net, described = singax.compile(job), describe(job, folder)
    weights, batch = dict(described.weights()), described.batch(3)
    # Zero biases and unit scales would hide mistakes.
    params = {
        k: weights[k] + np.float32(random.normal(0, 0.1 * (p.shape == p.shape[-1:]), p.shape))
        for k, p in net.parameters.items()
    }
    state = {k: v for k, v in weights.items() if k not in params}
    step = jax.jit(jax.value_and_grad(net.loss, has_aux=True))
    (loss, _), gradients = step(params, state, batch, jax.random.key(0))
    peer = build(described, params | state, loss=True)
    theirs = peer(as_tensor(batch["x"]), as_tensor(batch["y"]))
    theirs.backward()
    assert theirs.item() == pytest.approx(float(loss), rel=1e-4)

    def laid_out(arrays):
        """Arrays with the names of singax's parameters, as the peer holds them."""
        return dict(build(described, arrays | state, loss=True).named_parameters())

    return job, described, params, gradients, peer, laid_out


@pytest.mark.parametrize("name", NAMES)
def test_the_same_weights_give_the_same_loss_and_gradients(name, tmp_path):
    *_, gradients, peer, laid_out = both(name, tmp_path)
    expected = laid_out(gradients)
    largest = max(gradient.norm() for gradient in expected.values())
    # A ReLU that rounding puts on the other side of 0 changes the gradients of all layers before it.
    tolerance = 0.05 if name == "resnet50" else 0.005
    for key, parameter in peer.named_parameters():
        ours, theirs = expected[key].detach(), parameter.grad
        if "bias_hh" in key:  # Most of PyTorch's second bias duplicates the first.
            theirs = theirs * (ours != 0)
        assert (ours - theirs).norm() <= tolerance * ours.norm() + 1e-5 * largest, key


@pytest.mark.parametrize("name", ["llama", "mlp"])
def test_the_update_is_the_same(name, tmp_path):
    job, described, params, gradients, peer, laid_out = both(name, tmp_path)
    chain = job.updater.chain(job.updater.lr, singax.compile(job).parameters)

    @jax.jit
    def two_steps(params, gradients):
        state = chain.init(params)
        for factor in (100, -0.001):  # Only the first is clipped.
            scaled = jax.tree.map(lambda g, factor=factor: factor * g, gradients)
            updates, state = chain.update(scaled, state, params)
            params = optax.apply_updates(params, updates)
        return params

    update, given = updater(described, peer), laid_out(gradients)
    for factor in (100, -0.001):
        for key, parameter in peer.named_parameters():
            parameter.grad = factor * given[key].detach()
        update()
    torch.testing.assert_close(
        dict(peer.named_parameters()), laid_out(two_steps(params, gradients)), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(
    "name", ["gpt", "llama", "bert", "vit", "unet", "separable", "gru", "lstm"]
)
def test_onnx_runtime_predicts_what_singax_does(name, tmp_path):
    from benchmarks.contenders.with_onnxruntime import session_for

    workload = small(name)
    net = with_singax.description(workload, tmp_path)
    x = net.batch(3)["x"]
    (ours,) = with_singax.loaded(workload, net).predict({"x": x}).values()
    (theirs,) = session_for(net, 3, "cpu").run(None, {"x": as_tensor(x).numpy()})
    theirs = theirs.transpose(0, 2, 3, 1) if theirs.ndim == 4 else theirs
    valid = x != 0 if name == "bert" else ...
    np.testing.assert_allclose(ours[valid], theirs[valid], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("elu", "has no elu layer"),
        ({"type": "scale", "bias": True}, "scale has no option bias"),
        ({"type": "dense", "units": 10, "frozen": True}, "dense has no option frozen"),
    ],
)
def test_what_the_peer_cannot_follow_is_refused(layer, message, tmp_path):
    changes = {"net": ["flatten", {"type": "dense", "units": 10}, layer, "softmax_loss"]}
    net = describe(with_singax.load(small("mlp"), changes), tmp_path)
    with pytest.raises(Unsupported, match=message):
        model_of(net, loss=True)
