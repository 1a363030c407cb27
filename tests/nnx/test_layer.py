import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import Exported, assert_agrees
from flax import nnx
from small_jobs import ROOT, StopAt, assert_close, assert_same_run, blobs, refusal, train, write_job

import singax
from singax import Graph, Node
from singax.compiler.lower import named_key
from singax.layers import LAYERS, Mask
from singax.nnx import as_layer, register_module

JOB = """\
data:
  train: {type: npz, path: train.npz}
  test: {type: npz, path: test.npz}
net:
  - {name: block, type: block, widths: [4, 4], rate: 25e-2}
  - {name: logits, type: dense, units: 3}
  - softmax_loss
updater: {type: sgd, lr: 0.1, momentum: 0.9}
train: {steps: 6, batch_size: 4, display_every: 3, steps_per_dispatch: 1}
"""
FIRST_COUNT = 2**30 + 1


def uniform(key, shape, dtype):
    """Flax's default takes several times as long to compile."""
    return jax.random.uniform(key, shape, dtype, -0.5, 0.5)


class Block(nnx.Module):
    def __init__(self, din: int, widths: list[int], rate: float = 0.0, *, rngs: nnx.Rngs):
        sizes = zip([din, *widths], widths, strict=False)
        self.layers = nnx.List(
            [nnx.Linear(*pair, kernel_init=uniform, rngs=rngs) for pair in sizes]
        )
        self.norm = nnx.BatchNorm(widths[-1], momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(float(jnp.linspace(0, rate, 3)[-1]), rngs=rngs)
        self.gain = nnx.Param(self.layers[-1].kernel[...].sum(0))
        self.offset = jax.random.uniform(rngs.params(), widths[-1:])
        self.calls = nnx.Variable(jnp.int32(FIRST_COUNT))

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        self.calls[...] += 1
        self.hidden = nnx.Intermediate(x)
        return self.dropout(self.norm(x)) * self.gain + self.offset


BlockLayer = as_layer(Block)


@pytest.fixture(autouse=True)
def _registered():
    singax.register_layer("block")(BlockLayer)


def net_of(layer, x=(4,), **settings):
    return singax.compile(Graph([Node("m", layer, **settings)]), {"x": x})


def parsed(factory, options=(), **keywords):
    register_module("module", **keywords)(factory)
    return LAYERS.parse({"type": "module", **dict(options)})


def test_it_starts_and_computes_as_in_flax():
    net, key, x = net_of(BlockLayer(widths=[4, 4])), jax.random.key(3), blobs(7)["x"]
    params, state = net.init(key)
    module = Block(4, [4, 4], rngs=nnx.Rngs(named_key(key, "m")))
    np.testing.assert_allclose(params["m.layers/0/kernel"], module.layers[0].kernel[...], 1e-5)
    for phase, mode in [("train", module.train), ("test", module.eval)]:
        mode()
        apply = jax.jit(functools.partial(net.apply, phase=phase, key=key))
        outputs, state = apply(params, state, {"x": x})
        assert_agrees(outputs["m"], nnx.jit(Block.__call__)(module, x), 1e-5)
        assert_agrees(state["m.norm/mean"], module.norm.mean[...], 1e-6)
    assert np.dot(np.int64(state["m.calls"]), [2**16, 1]) == FIRST_COUNT + 1


@pytest.mark.slow
def test_it_trains_resumes_bit_for_bit_runs_on_a_mesh_and_exports():
    job = write_job(JOB)
    run = train(job, "whole")
    train(job, "parts", callbacks=[StopAt(3)])
    train(job, "parts")
    assert_same_run("whole", "parts")
    assert np.dot(np.int64(run.state["block.calls"]), [2**16, 1]) == FIRST_COUNT + 6
    split = {"cluster.mesh": {"data": 2, "model": 2}, "net.block.partition": "model"}
    on_mesh = train(job, "mesh", split)
    assert_close(on_mesh.params | on_mesh.state, run.params | run.state)
    batch = blobs(5)
    assert_agrees(
        Exported(*run.export("model.onnx"))(batch)["logits"], run.predict(batch)["logits"]
    )


class Noisy(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.shared = nnx.Dropout(0.25, broadcast_dims=[0], rngs=rngs)

    def __call__(self, x, rngs):
        tokens = self.dropout(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        return self.shared(self.dropout(tokens)) + jax.random.normal(rngs.noise(), x.shape)


@pytest.mark.slow
def test_a_row_draws_the_same_numbers_in_any_part_of_the_batch():
    net = net_of(parsed(Noisy, {}), (3, 5))

    @jax.jit
    def drawn(rows):
        batch = {"x": jnp.ones((len(rows), 3, 5))}
        return net.apply({}, {}, batch, phase="train", key=jax.random.key(0), rows=rows)[0]["m"]

    whole = np.asarray(drawn(np.arange(6)))
    assert len(np.unique(whole)) == whole.size
    for rows in np.array([[0, 2, 4], [5, 3, 1]]):
        np.testing.assert_allclose(drawn(rows), whole[rows], atol=1e-6)


def test_each_step_and_each_accumulated_part_draws_its_own_numbers():
    net, x = net_of(parsed(nnx.Dropout, {"rate": 0.5}), (64,)), np.ones((2, 64), np.float32)

    @jax.jit
    def dropped(seed, rows):
        return net.apply({}, {}, {"x": x}, phase="train", key=jax.random.key(seed), rows=rows)[0][
            "m"
        ]

    draws = [
        dropped(seed, np.arange(2) + first) for seed, first in [(0, 0), (0, 0), (1, 0), (0, 2)]
    ]
    assert [np.array_equal(draws[0], draw) for draw in draws] == [True, True, False, False]
    assert "no key was given" in refusal(net.apply, {}, {}, {"x": x}, phase="train")


def test_a_frozen_module_uses_its_statistics_and_keeps_them():
    net = net_of(parsed(nnx.BatchNorm), frozen=True)
    params, state = net.init(jax.random.key(0))
    outputs, after = jax.jit(functools.partial(net.apply, phase="train"))(params, state, blobs(5))
    assert_agrees(outputs["m"], blobs(5)["x"])
    assert_close(after, state, 0)


def test_keys_are_typed_by_the_constructor_and_mistakes_name_their_line():
    options = {
        "out_features": "8",
        "kernel_size": ["3", "2"],
        "padding": "VALID",
        "use_bias": "false",
    }
    layer = parsed(nnx.Conv, options)
    assert (layer.out_features, layer.kernel_size, layer.use_bias) == (8, (3, 2), False)
    assert LAYERS.parse(layer.to_dict()) == layer
    assert net_of(layer, (5, 5, 3)).parameters["m.kernel"].shape == (3, 2, 3, 8)
    message = refusal(singax.load_job, write_job(JOB.replace("[4, 4], rate", "[wide], rat")))
    assert "job.yaml:5" in message and "widths" in message and 'did you mean "rate"' in message
    message = refusal(singax.compile, write_job(JOB.replace("[4, 4]", "[]")))
    assert 'job.yaml:5: layer "block" (block): the module raised IndexError' in message


def test_a_stored_job_loads_again_however_loosely_the_constructor_is_typed():
    def loose(a: int = None, b: int = 0.5, c: int | None = 3, d="1", e=(1, 2), f: "Absent" = 1): ...  # noqa: F821, RUF013

    register_module("loose")(loose)
    job = singax.load_job(write_job(), {"net": [{"type": "loose", "c": None}]})
    job.save("stored.yaml")
    (node,) = singax.load_job("stored.yaml").net
    assert dict(node.layer) == {"a": None, "b": 0.5, "c": None, "d": "1", "e": (1, 2), "f": 1}


def test_tokens_arrive_as_integers_and_their_range_is_known():
    layer = parsed(nnx.Embed, {"num_embeddings": 7, "features": 2}, tokens="num_embeddings")
    net = net_of(layer, (3,))
    assert [(name, indices.count) for name, indices in net.index_fields("train")] == [("x", 7)]
    assert net.signatures["test"]["m"].outputs[0].shape == (1, 3, 2)


class Summed(nnx.Module):
    def __init__(self, width, state="a key that is also a method's name"):
        self.width = width

    def __call__(self, x, other, padding_mask=None):
        return x.sum(1) / padding_mask.sum(1, keepdims=True), other * self.width


def test_a_module_may_take_several_inputs_and_the_mask_and_give_several_outputs():
    layer = parsed(Summed, {"state": "x"}, sizes={"width": lambda x, other: x.shape[1]})
    graph = Graph([Node("real", Mask(), ("x", "n")), Node("m", layer, ("real", "n"))])
    batch = {"x": np.float32([[[1], [3], [50]]]), "n": np.float32([2])}
    outputs, _ = singax.compile(graph, {"x": (3, 1), "n": ()}).apply(
        {}, {}, batch, layers=["m", "m:1"]
    )
    assert_close(outputs, {"m": [[2]], "m:1": [6]})


@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        (lambda: nnx.Param(jnp.arange(3)), '"odd" is of type int32'),
        (lambda: nnx.Variable(jax.random.key(0)), "random keys belong in an nnx.Rngs"),
        (lambda: nnx.Variable("text"), '"odd" holds a str'),
        (lambda: nnx.Variable(jnp.zeros(1)), '"odd", or changes its shape or type'),
        (lambda: nnx.Variable(jnp.zeros((1, 4), int)), '"odd", or changes its shape or type'),
    ],
)
def test_state_that_cannot_be_kept_is_refused(variable, cause):
    class Odd(nnx.Module):
        def __init__(self):
            self.odd = variable()

        def __call__(self, x):
            self.odd = nnx.Variable(x)
            return x

    assert cause in refusal(net_of, parsed(Odd))


def test_a_parameter_that_no_job_file_can_give_is_refused_at_registration():
    def build(inner: nnx.Module, repeat: int = 1): ...

    with pytest.raises(TypeError, match='"inner" is of a type'):
        as_layer(build)
    with pytest.raises(TypeError, match='"repeat" is a key of every layer'):
        as_layer(functools.partial(build, None))
    with pytest.raises(TypeError, match='did you mean "in_features"'):
        as_layer(nnx.Linear, sizes={"features": len})


@pytest.mark.slow
def test_the_guide_runs():
    Path("configs").symlink_to(ROOT / "configs")
    names = {"__name__": "guide"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/flax.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["accuracy"] > 0.5 and names["run"].params["first.up/kernel"].shape == (64, 64)
