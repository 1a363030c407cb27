import jax
import pytest
from small_jobs import assert_close, refusal, train

import singax
from singax.job import prepare
from singax.training.program import Program

JOB = {
    "data": {
        "train": {"type": "random", "shape": [8, 8, 3], "classes": 3, "rows": 32},
        "test": {"type": "random", "shape": [8, 8, 3], "classes": 3, "rows": 13, "seed": 1},
        "transforms": ["mirror"],
    },
    "net": [
        {"type": "conv", "filters": 8, "kernel": 3},
        "batch_norm",
        "tanh",
        "flatten",
        {"name": "wide", "type": "dense", "units": 8, "partition": "model"},
        "dropout",
        {"type": "dense", "units": 3},
        {"name": "loss", "type": "softmax_loss"},
    ],
    "updater": {"type": "sgd", "momentum": 0.9},
    "train": {"steps": 10, "batch_size": 8},
    "cluster": {"device": "cpu"},
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(JOB, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("mesh", [{"data": -1}, {"data": 2, "model": 2}])
def test_a_mesh_changes_only_the_rounding(alone, mesh):
    run = train(JOB, overrides={"cluster.mesh": mesh})
    assert_close(run.params | run.state, alone.params | alone.state, 1e-4)
    assert_close(run.summary.metrics["test"], alone.summary.metrics["test"], 1e-4)


def test_a_model_partition_splits_the_weight_and_its_momentum():
    state = Program(prepare(singax.load_job(JOB, {"cluster.mesh.model": 4}))).initial({})
    wide = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == (288, 8)]
    assert [leaf.addressable_shards[0].data.shape for leaf in wide] == [(288, 2)] * 2
    message = refusal(prepare, singax.load_job(JOB, {"cluster.mesh.model": 3}))
    assert "its 8 features do not divide among 3 model devices" in message
