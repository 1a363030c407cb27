import logging
from pathlib import Path

import jax
import numpy as np
import pytest
from pytorch.stored import resnet18_images, resnet18_weights, stored
from safetensors.numpy import save_file
from small_jobs import ROOT, assert_close, cli, refusal, train, write_job

import singax
from singax.prepare.warm_start import initial_weights

STILL = {"updater.lr": 0, "train.steps": 1}
HEAD = {"logits.weight": np.ones((8, 3)), "logits.bias": np.ones(3)}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    return train(write_job(folder=folder), folder / "run")


@pytest.mark.slow
def test_a_run_and_its_export_are_both_starting_points(earlier):
    earlier.export("weights.safetensors")
    np.savez("weights.npz", **earlier.params)
    for number, source in enumerate([earlier.path, "weights.safetensors", "weights.npz"]):
        run = train(write_job(), f"run{number}", STILL | {"train.init_from": source})
        assert_close(run.params, earlier.params, 0)


def test_what_was_loaded_skipped_and_left_fresh_is_listed(earlier, caplog):
    changes = {
        "train.init_from": {"path": earlier.path, "fresh": ["logits"]},
        "net.logits.units": 5,
    }
    with caplog.at_level(logging.INFO, "singax"):
        train(write_job(), overrides=STILL | changes)
    assert "loaded: fc1.{weight,bias}" in caplog.text
    assert "left fresh: logits.{weight,bias}" in caplog.text
    assert "skipped in the file: logits." in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"net.logits.units": 5},
            "logits.weight is [8, 5], and the stored logits.weight is [8, 3]",
        ),
        ({"train.init_from.fresh": ["logit"]}, '"logit" matches nothing in the net'),
        ({"train.init_from.map": {"fc1": "fc2"}}, 'mapped to "fc2.weight", which the file lacks'),
        ({"train.init_from.path": "train.npz"}, "no name in the file is a name in the net"),
        ({"train.init_from.path": "job.yaml"}, "not a whole .safetensors or .npz file"),
        ({"train.init_from.path": "."}, "is not a run folder"),
    ],
)
def test_a_mismatch_is_an_error(earlier, changes, expected):
    assert expected in refusal(
        train, write_job(), "run", {"train.init_from.path": earlier.path} | changes
    )
    assert not Path("run").exists()


def test_resnet18_gives_pytorchs_logits():
    save_file(resnet18_weights(), "random.safetensors")
    changes = {"train.init_from.path": "random.safetensors"}
    job = singax.load_job(ROOT / "tests/pytorch/resnet18.yaml", changes)
    weights = initial_weights(job, net := singax.compile(job))
    logits = jax.jit(net.apply)(weights, weights, {"x": resnet18_images()})[0]["fc"]
    np.testing.assert_allclose(logits, stored("resnet18")["y"], atol=1e-3, rtol=0)


def test_the_torch_layout_renames_and_reorders():
    rng = np.random.default_rng(0)
    shapes = {"b.0.weight": (5, 3, 1, 2), "n.weight": 5, "n.running_var": 5, "e.weight": (7, 2)}
    saved = {name: rng.uniform(size=shape).astype("f") for name, shape in shapes.items()}
    save_file(saved, "weights.safetensors")
    layers = [
        {"name": "b/0", "type": "conv", "filters": 5, "kernel": [1, 2]},
        {"name": "n", "type": "batch_norm"},
        {"name": "e", "type": "embed", "vocab": 7, "units": 2, "from": "tokens"},
    ]
    start = {"path": "weights.safetensors", "layout": "torch"}
    job = singax.load_job(
        {"data": {"train": "digits"}, "net": layers, "train": {"steps": 1, "init_from": start}}
    )
    expected = {
        "b/0.weight": np.einsum("oihw->hwio", saved["b.0.weight"]),
        "n.scale": saved["n.weight"],
        "n.var": saved["n.running_var"],
        "e.weight": saved["e.weight"],
    }
    assert_close(
        initial_weights(job, singax.compile(job, {"x": (4, 4, 3), "tokens": (3,)})), expected, 0
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"net.fc1.frozen": True}, "fc1.{weight,bias}"),
        ({"net.fc1.params": {"weight": {"lr_mult": 0}}}, "fc1.weight"),
        ({"net.fc1.frozen": True, "train.init_from": None}, "fc1.weight"),
        ({"net.fc1.frozen": True, "train.init_from.fresh": ["fc1"]}, None),
        ({"net.fc1.params": {"bias": {"frozen": True, "init": "constant"}}}, None),
        ({"net.logits.frozen": True}, None),
        ({"net.tanh.type": "stop_gradient"}, "fc1.{weight,bias}"),
    ],
)
def test_a_frozen_layer_that_is_not_loaded_is_reported(changes, expected, caplog):
    start = {"train.init_from": {"arrays": HEAD}}
    job = singax.load_job(write_job(), start | changes)
    initial_weights(job, singax.compile(job))
    assert len(caplog.messages) == bool(expected)
    assert not expected or f"initial values for good: {expected}\n" in caplog.text


@pytest.mark.slow
def test_check_and_train_both_warn_of_a_frozen_layer_that_is_not_loaded():
    np.savez("head.npz", **HEAD)
    job = [write_job(), "--set", "train.init_from=head.npz", "--set", "net.fc1.frozen=true"]
    checked, trained = cli("check", *job), cli("train", *job)
    assert "FROZEN BUT NOT LOADED" in checked.stderr and "FROZEN BUT NOT LOADED" in trained.stderr
    assert "ready to train" not in checked.stdout


def test_a_saved_job_keeps_initial_weights_that_were_in_memory():
    weights = {
        name: np.asarray(array) for name, array in train(write_job(), "first").params.items()
    }
    still = {"train.init_from": {"arrays": weights}, "updater.lr": 0}
    singax.load_job("job.yaml", still).save("saved.yaml")
    np.testing.assert_equal(dict(train("saved.yaml").params), weights)
