"""What a profile counts and writes. Nothing here depends on how long anything takes."""

import csv
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import singax
from singax.cli.app import app
from singax.profiling import peak
from singax.profiling.profile import profile, profile_writer, step_flops

JOB = {
    "data": {"train": {"type": "random", "shape": [6, 6, 2], "classes": 3, "rows": 8}},
    "net": [
        {"name": "conv", "type": "conv", "filters": 5, "kernel": 3},
        {"name": "relu", "type": "relu"},
        {"name": "flat", "type": "flatten"},
        {"name": "logits", "type": "dense", "units": 3},
        {"name": "loss", "type": "softmax_loss", "from": ["logits", "y"]},
        {"name": "accuracy", "type": "accuracy", "from": ["logits", "y"]},
    ],
    "updater": {"type": "sgd", "lr": 0.01},
    "train": {"steps": 1, "batch_size": 4},
}
CONV = 2 * (4 * 4 * 4 * 5) * (3 * 3 * 2)
DENSE = 2 * (4 * 3) * (4 * 4 * 5)


@pytest.fixture(scope="module", autouse=True)
def small_peak():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peak, "_CPU_SIZES", (32,))
        yield


@pytest.fixture(scope="module")
def found():
    return profile(singax.load_job(JOB), seconds=0)


def flops(overrides):
    return step_flops(singax.compile(singax.load_job(JOB, overrides)))


def test_fused_layers_share_a_row_with_their_kernel(found):
    names = ["conv + relu", "flat", "logits", "loss", "accuracy"]
    assert [layer.name for layer in found.layers] == names
    assert found.layers[0].type == "conv + relu"
    assert [bool(layer.kernel) for layer in found.layers] == [True, False, True, False, False]


def test_the_first_layer_has_no_input_gradient(found):
    counts = [(layer.forward_flops, layer.backward_flops) for layer in found.layers]
    assert counts == [(CONV, CONV), (0, 0), (DENSE, 2 * DENSE), (0, 0), (0, 0)]
    assert found.step_flops == flops({}) == 2 * CONV + 3 * DENSE


def test_a_metric_has_no_backward_pass_and_no_share(found):
    accuracy = found.layers[-1]
    assert (accuracy.backward_ms, accuracy.forward_share) == (0, None)


def test_frozen_layers_need_fewer_gradients():
    assert flops({"net.conv.frozen": True}) == CONV + 2 * DENSE
    assert flops({"net.logits.frozen": True}) == 2 * CONV + 2 * DENSE


def test_the_sum_is_of_the_layers_and_the_updater(found):
    layers = sum(layer.forward_ms + layer.backward_ms for layer in found.layers)
    assert found.sum_ms == pytest.approx(layers + found.update_ms)


@pytest.mark.slow
def test_accumulated_parts_count_together(found):
    parts = profile(singax.load_job(JOB, {"train.accumulate": 2}), seconds=0)
    assert parts.step_flops == found.step_flops


@pytest.mark.slow
def test_tokens_and_recurrent_layers_are_profiled():
    data = {"type": "random", "shape": [5], "vocab": 7, "classes": 3, "rows": 8}
    net = [{"type": "embed", "vocab": 7, "units": 2}, {"type": "lstm", "units": 3}, "softmax_loss"]
    lstm, _ = profile(singax.load_job(JOB, {"data.train": data, "net": net}), seconds=0).layers
    assert lstm.backward_flops == 2 * lstm.forward_flops == 2 * 2 * (4 * 5) * (2 + 3) * (4 * 3)


def test_a_csv_keeps_names_as_text(found, tmp_path):
    names = ["=1+1", 'größe, "a"']
    layers = [replace(layer, name=name) for layer, name in zip(found.layers, names, strict=False)]
    profile_writer(tmp_path / "new" / "profile.csv")(replace(found, layers=layers))
    with (tmp_path / "new" / "profile.csv").open(encoding="utf-8-sig", newline="") as file:
        conv, flat = csv.DictReader(file)
    assert [conv["name"], flat["name"]] == ["'=1+1", 'größe, "a"']
    assert (conv["forward_flops"], flat["forward_share"]) == (str(CONV), "")


def test_the_command_prints_and_writes_the_same_profile(tmp_path):
    (job := tmp_path / "job.json").write_text(json.dumps(JOB))
    output = tmp_path / "profile.json"
    options = ["--seconds=0", "--json", f"--output={output}", "--set=train.kernels=reference"]
    result = CliRunner().invoke(app, ["profile", str(job), *options])
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    assert printed == json.loads(output.read_text())
    assert (printed["layers"][0]["name"], printed["layers"][0]["kernel"]) == ("conv", "reference")
    assert "whole step of 4 rows" in result.stderr


def test_an_unknown_suffix_is_refused_before_the_job_is_read(tmp_path):
    result = CliRunner().invoke(app, ["profile", "absent.yaml", f"--output={tmp_path}/a.txt"])
    assert result.exit_code == 2
    assert "its suffix should be .json or .csv" in result.stderr
