"""Training with LoRA: starting from a base, and what the run gives to others."""

import re

import numpy as np
import pytest
import safetensors.numpy
from small_jobs import assert_close, blobs, last_weights, smooth_job, train

import singax
from singax.job import build_net
from singax.prepare import prepare
from singax.prepare.warm_start import initial_weights
from singax.training.compiled_step import CompiledStep

RNG = np.random.default_rng(0)
BASE = {"fc.weight": RNG.normal(size=(4, 6)).astype("f"), "fc.bias": RNG.normal(size=6).astype("f")}


def job(init_from, lora, name="fc"):
    return singax.load_job(
        {
            "data": {"train": {"type": "random", "shape": [4], "classes": 3, "rows": 12}},
            "net": [
                {"name": name, "type": "dense", "units": 6, "lora": lora},
                {"name": "logits", "type": "dense", "units": 3},
                "softmax_loss",
            ],
            "updater": {"type": "adamw", "lr": 0.05, "weight_decay": 0.1, "average": 0.5},
            "train": {"steps": 6, "batch_size": 3, "init_from": init_from},
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    np.savez(folder / "base.npz", **BASE)
    return train(job(str(folder / "base.npz"), {"rank": 2, "alpha": 6}), folder / "run")


def merged(run):
    params = {name: np.asarray(array) for name, array in run.params.items()}
    change = params.pop("fc.lora_a") @ params.pop("fc.lora_b") * 3
    assert np.abs(change).max() > 0.05
    return params | {"fc.weight": BASE["fc.weight"] + change}


def loaded(job):
    return initial_weights(job, build_net(job))


def test_the_base_stays_as_it_was_and_predictions_use_the_adapters(run):
    np.testing.assert_equal({name: np.asarray(run.params[name]) for name in BASE}, BASE)
    x, p = blobs(5)["x"], merged(run)
    expected = (x @ p["fc.weight"] + p["fc.bias"]) @ p["logits.weight"] + p["logits.bias"]
    assert_close(run.predict(x), {"logits": expected})


def test_exports_hold_merged_weights(run):
    onnx = pytest.importorskip("onnx")
    assert_close(safetensors.numpy.load_file(run.export("w.safetensors")[0]), merged(run))
    shapes = [list(each.dims) for each in onnx.load(run.export("m.onnx")[0]).graph.initializer]
    assert [4, 6] in shapes
    assert [4, 2] not in shapes


@pytest.mark.parametrize("lora", [None, 2, {"rank": 3, "alpha": 9}])
def test_another_net_gets_the_adapters_merged(run, lora):
    assert_close(loaded(job(str(run.path), lora)), merged(run))


def test_fresh_adapters_start_from_the_merged_weights(run):
    source = {"path": str(run.path), "fresh": ["*lora_a", "*lora_b"]}
    assert_close(loaded(job(source, {"rank": 2, "alpha": 6})), merged(run))


def test_equal_adapters_go_on_training_also_under_another_name(run):
    source = {"path": str(run.path), "map": {"first": "fc"}}
    weights = loaded(job(source, {"rank": 2, "alpha": 6}, name="first"))
    assert_close({k.replace("first", "fc"): v for k, v in weights.items()}, dict(run.params))


def test_a_mapped_layer_needs_no_stored_adapters(run):
    source = {"path": str(run.path.parent / "base.npz"), "map": {"first": "fc"}}
    assert loaded(job(source, 2, name="first")).keys() == {"first.weight", "first.bias"}


def test_a_files_adapters_that_cannot_be_merged_are_reported(run, caplog):
    np.savez("params.npz", **run.params)
    loaded(job("params.npz", None))
    assert "WITHOUT THEIR LoRA ADAPTERS: fc.lora_b" in caplog.text


@pytest.mark.slow
def test_stages_tensor_parallelism_and_accumulation_change_only_the_rounding():
    def trained(name, overrides):
        job = smooth_job(norm=False)
        job["net"][0]["frozen"] = job["net"][2]["frozen"] = True  # all of the first stage
        job["net"][4] |= {"lora": {"rank": 3, "dropout": 0.2}, "remat": True}
        return last_weights(train(job, name, {"train.steps": 4, **overrides}).path)

    split = {"cluster.mesh": {"stage": 2, "model": 2}, "train.accumulate": 2}
    alone = trained("alone", {})
    assert np.abs(alone["wide.lora_b"]).max() > 1e-3
    assert_close(trained("split", split), alone)


def test_the_compiled_step_makes_nothing_of_a_frozen_weights_shape():
    def made(lora):
        text = CompiledStep(prepare(job(None, lora))).lowered().compile().as_text()
        return set(re.findall(r"= \(?f32\[4,6\]\S* ([\w-]+)\(", text)) - {"parameter"}

    assert not made(2)
    assert made(None)
