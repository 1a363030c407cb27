import functools
import re

import jax
import numpy as np
import pytest
from small_jobs import StopAt, arrays, assert_close, last_weights, refusal, slow, smooth_job, train

import singax
from singax.prepare import prepare
from singax.training.compiled_step import CompiledStep


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def run(norm):
        folder = tmp_path_factory.mktemp("alone")
        return train(smooth_job(norm=norm), folder, {"train.kernels": "reference"})

    return run


def assert_same_result(run, other):
    assert_close(last_weights(run.path), last_weights(other.path), 1e-4)
    for name in ("train", "test"):
        assert_close(run.summary.metrics[name], other.summary.metrics[name], 1e-4)


def program(job, overrides=()):
    return CompiledStep(prepare(singax.load_job(job, overrides)))


def bytes_on_each(state):
    held = dict.fromkeys(jax.devices("cpu"), 0)
    for leaf in jax.tree.leaves(state):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return [size for size in held.values() if size]


@pytest.mark.parametrize(
    ("cluster", "kernels"),
    [
        slow({"mesh": {"data": 8}}, "reference"),
        slow({"mesh": {"data": 4, "model": 2}}, "reference"),
        slow({"mesh": {"model": 8}}, "reference"),
        slow({"mesh": {"data": 4}, "shard_state": True}, "reference"),
        ({"mesh": {"stage": 2}}, "reference"),
        ({"mesh": {"data": -1}}, "auto"),
        ({"mesh": {"data": 2, "model": 2}, "shard_state": True}, "auto"),
        slow({"mesh": "auto"}, "auto"),
    ],
    ids=str,
)
def test_a_mesh_changes_only_the_rounding(alone, cluster, kernels):
    run = train(smooth_job(**cluster), overrides={"train.kernels": kernels})
    assert_same_result(run, alone(True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cluster", "accumulate"),
    [
        ({"mesh": {"stage": 2}}, 1),
        ({"mesh": {"stage": 2, "data": 2, "model": 2}, "micro_batches": 2, "shard_state": True}, 2),
    ],
    ids=str,
)
def test_micro_batches_change_only_the_rounding(alone, cluster, accumulate):
    run = train(smooth_job(norm=False, **cluster), overrides={"train.accumulate": accumulate})
    assert_same_result(run, alone(False))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_checkpoint_goes_from_mesh_to_mesh(alone):
    train(smooth_job(mesh={"stage": 2}), callbacks=[StopAt(6)])
    train(smooth_job(mesh={"data": 2, "model": 2}, shard_state=True), callbacks=[StopAt(13)])
    run = train(smooth_job(), overrides={"net.wide.partition": "none"})
    assert run.summary.resumed_from == 13
    assert_close(last_weights(run.path), last_weights(alone(True).path), 1e-4)


@pytest.mark.parametrize("mesh", [{"data": 4}, {"model": 4}, {"stage": 2, "data": 2}], ids=str)
def test_a_run_evaluates_and_predicts_on_any_mesh(alone, mesh):
    plain = alone(True)
    spread = singax.load(plain.path, overrides={"cluster.mesh": mesh})
    assert len({d for x in spread.params.values() for d in x.devices()}) == 4
    x = np.random.default_rng(0).normal(size=(13, 8, 8, 4)).astype(np.float32)
    logits = plain.predict(x)["logits"]
    np.testing.assert_allclose(spread.predict(x)["logits"], logits, atol=1e-5)
    y = np.where(np.arange(13) == 12, logits.argmax(1), (logits.argmax(1) + 1) % 3)
    assert spread.evaluate({"x": x, "y": y})["test"]["accuracy"] == pytest.approx(1 / 13)


@pytest.mark.optimized
@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_data_parallel_step_gathers_nothing(kernels):
    made = program(smooth_job(mesh={"data": 8}), {"train.kernels": kernels})
    text = made.lowered().compile().as_text()
    assert "all-reduce" in text and not re.search("all-gather|all-to-all|collective-permute", text)


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_devices():
    two, eight = (program(smooth_job(mesh={"data": n})).lowered().as_text() for n in (2, 8))
    assert len(eight.splitlines()) < 1.1 * len(two.splitlines())


@pytest.mark.slow
@pytest.mark.usefixtures("instruction_sets")
def test_the_tuned_kernels_keep_running_in_the_layers_that_are_split_by_batch():
    def chosen(**cluster):
        made = program(smooth_job(**cluster))
        with made.prepared.net.kernels.recording() as choices:
            made.lowered()
        split = "dense", "bernoulli"  # the tensor-parallel layer, and the dropout that follows it
        found = {c.operation for c in choices if c.kernel != "reference"}
        return {operation for operation in found if not operation.startswith(split)}

    assert chosen()
    assert chosen(mesh={"data": 4}) == chosen(mesh={"data": 2, "model": 2}) == chosen()


TEXT = {
    "data": {"train": {"type": "random", "shape": [6], "classes": 4, "rows": 16}},
    "net": [
        {"type": "dense", "units": 256, "partition": "model"},
        {"type": "dense", "units": 256, "partition": "model"},
        {"type": "dense", "units": 4, "partition": "model"},
        "softmax_loss",
    ],
    "train": {"steps": 1, "batch_size": 8},
}


@pytest.mark.parametrize(
    "cluster", [{"mesh": {"model": 4}}, {"mesh": {"data": 4}, "shard_state": True}]
)
def test_four_devices_each_hold_a_quarter_of_the_state(cluster):
    (whole,) = bytes_on_each(program(TEXT, {"cluster.device": "cpu"}).initialize({}))
    held = bytes_on_each(program(TEXT, {"cluster": {"device": "cpu", **cluster}}).initialize({}))
    assert held == pytest.approx([whole / 4] * 4, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"data": 4, "model": 2}, {"model": 8}], ids=str)
def test_grouped_and_strided_convs_split_by_feature(alone, mesh):
    split = {f"net.{name}.partition": "model" for name in ("conv", "batch_norm", "grouped")}
    assert_same_result(train(smooth_job(mesh=mesh), overrides=split), alone(True))


@pytest.mark.slow
def test_embedding_and_attention_split_by_feature():
    tokens = np.random.default_rng(0).integers(1, 11, (16, 6)) * (np.arange(6) < 5)
    job = {
        "data": {"train": arrays(x=tokens, y=np.roll(tokens, 1, 1))},
        "net": [
            {"type": "embed", "vocab": 11, "units": 8, "padding": 0, "partition": "model"},
            {"type": "attention", "heads": 4, "causal": True, "partition": "model"},
            {"type": "layer_norm", "partition": "none"},
            {"type": "dense", "units": 11},
            "softmax_loss",
        ],
        "updater": {"type": "sgd", "lr": 0.1},
        "train": {"steps": 20, "batch_size": 6},
        "cluster": {"device": "cpu"},
    }
    split = train(job, "split", {"cluster.mesh": {"data": 2, "model": 4}})
    assert_close(split.params, train(job).params, 1e-4)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_batch_norm_uses_the_global_batch(kernels):
    x = np.array([[0.0], [0], [10], [10]], np.float32)
    job = {
        "data": {"train": arrays(x=x, y=x)},
        "net": [{"name": "norm", "type": "batch_norm", "eps": 1e-9}, {"type": "mse_loss"}],
        "train": {"steps": 1, "batch_size": 4, "shuffle": False, "kernels": kernels},
        "cluster": {"device": "cpu", "mesh": {"data": 2}},
    }
    # With mean 5 and variance 25 the outputs are -1, -1, 1, 1; each device's own would give zeros.
    assert train(job).summary.metrics["train"]["loss"] == pytest.approx((1 + 81) / 2)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            {"cluster.mesh.data": 4, "train.batch_size": 6},
            "batch of 6 rows does not divide among 4",
        ),
        ({"cluster.mesh.model": 3}, "its 16 features do not divide among 3 model devices"),
        ({"cluster.mesh": {"data": 4, "model": 4}}, "needs 16 devices, and there are 8"),
        (
            {"cluster.mesh": {"data": -1, "model": 3}},
            "needs a multiple of 3 devices, and there are 8",
        ),
        ({"cluster.mesh": {"data": -1, "stage": -1}}, "only one axis can be -1"),
        ({"cluster.mesh": "all"}, "should be auto, or axes"),
        ({"cluster.mesh.stage": 4}, "the mesh has 4 stages, and the layers name 2"),
        ({"cluster.micro_batches": 2}, "micro_batches needs mesh.stage"),
        ({"cluster.mesh.stage": 2, "cluster.micro_batches": 3}, "16 rows does not divide into 3"),
        ({"cluster.mesh": "auto", "cluster.worker_groups": 2}, "plans synchronous training"),
        ({"cluster.memory": "1GiB"}, "needs mesh: auto"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(overrides, words):
    assert words in refusal(program, smooth_job(), overrides)
