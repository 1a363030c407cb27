"""Large values that differ by little keep their differences from the file to the net and back."""

import csv
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from exported import Exported
from small_jobs import cli_json, refusal, write

import singax
from singax.inference.converted import save_model
from singax.job import job_data
from singax.prepare import prepare

SPREAD = np.linspace(0, 60_000, 16).round()
MILLISECONDS = 1.7e12 + SPREAD


def table(**columns):
    rows = zip(*(np.asarray(cells).tolist() for cells in columns.values()), strict=True)
    text = "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows])
    return {"type": "csv", "path": str(write("t.csv", text)), "label": "y"}


def archive(x, y=0.0):
    np.savez("t.npz", x=x, y=np.full(len(x), y), unread=MILLISECONDS)
    return {"type": "npz", "path": "t.npz"}


def job_of(source, transforms=(), **train):
    job = {
        "data": {"train": source, "transforms": list(transforms)},
        "net": [{"name": "out", "type": "dense", "units": 1}, "mse_loss"],
        "train": {"steps": 1, "batch_size": 16, **train},
    }
    return singax.load_job(job)


def linear(job, weights):
    """A model whose output is the sum of its encoded inputs times ``weights``."""
    params = {"out.weight": np.float32(weights)[:, None], "out.bias": np.zeros(1, np.float32)}
    save_model(Path("model"), job, params, job_data(job).schema)
    return singax.load("model")


def test_a_large_label_is_restored_and_written_in_float64():
    run = linear(job_of(table(a=SPREAD, y=MILLISECONDS) | {"standardise": ["x", "y"]}), [1])
    run.predict_to_file("t.csv", "out.csv"), run.predict_to_file("t.csv", "out.npz")
    written = [float(row["y"]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    for found in (written, np.load("out.npz")["out"], run.predict(SPREAD[:, None])["out"]):
        np.testing.assert_allclose(np.ravel(found), MILLISECONDS, rtol=0, atol=0.01)


@pytest.mark.parametrize("large", [MILLISECONDS, np.int64(MILLISECONDS), np.int32(2e9 + SPREAD)])
def test_large_array_inputs_are_normalised_exactly(large, caplog):
    x = np.stack([large, np.arange(16, dtype=large.dtype)], axis=1)
    job = job_of(archive(x), ["normalise"])
    prepare(job)
    run, expected = linear(job, [1, 2]), (x - x.mean(0)) / x.std(0) @ [1, 2]
    for given in (x, "t.npz"):
        np.testing.assert_allclose(run.predict(given)["out"][:, 0], expected, atol=1e-5)
    assert not caplog.messages


@pytest.mark.parametrize(("values", "warnings"), [(MILLISECONDS, 1), (SPREAD, 0)])
def test_a_model_that_was_stored_without_an_offset_says_that_it_rounds(values, warnings, caplog):
    linear(job_of(archive(np.float32(values)[:, None]), ["normalise"]), [1]).predict("t.npz")
    assert not caplog.messages
    (manifest,) = Path("model").glob("*.json")
    stored = json.loads(manifest.read_text())
    del stored["schema"]["encodings"]["x"]["offset"]
    manifest.write_text(json.dumps(stored))
    singax.load("model").predict(values[:, None])
    assert caplog.text.count("rounds values of x near 1.7e+12 to steps of 131,072") == warnings
    assert len(caplog.messages) == warnings


def exported_outputs(run, x):
    """The outputs of the ONNX and the StableHLO model that take float64."""
    onnx = Exported(*run.export("m.onnx", float64=True))
    program = run.export("m.stablehlo", float64=True)[0]
    with jax.enable_x64(True):
        stablehlo = jax.export.deserialize(bytearray(program.read_bytes())).call({"x": x})
    return onnx({"x": x})["out"], np.asarray(stablehlo["out"])


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_export_warns_of_what_float32_loses_and_float64_agrees_with_predict(caplog):
    x = np.c_[1.7e9 + SPREAD, 40_000_000 + np.arange(16) % 3, np.arange(2000, 2016)]
    source = table(time=x[:, 0], code=np.int64(x[:, 1]), year=x[:, 2], y=MILLISECONDS)
    options = {"standardise": ["x", "y"], "categorical": "code", "missing": "median"}
    run = linear(job_of(source | options), [1, 0.1, 0.2, 0.3, -0.5])
    x[0, 0] = np.nan
    outputs = exported_outputs(run, x)
    assert not caplog.messages
    for output in outputs:
        np.testing.assert_allclose(output, run.predict(x)["out"], rtol=0, atol=0.05)
    (warning,) = cli_json("export", "model", "--output", "m.onnx")["warnings"]
    assert '"time": values near 1.7e+09 are rounded to steps of 128' in warning
    assert '"y": values near 1.7e+12 are rounded to steps of 131,072' in warning
    assert '"code": some codes are the same number' in warning and "year" not in warning
    assert "warnings" not in cli_json("export", "model", "--output", "m.onnx", "--float64")
    assert "only weights" in refusal(run.export, "m.safetensors", float64=True)


def test_a_large_array_is_exported_with_its_offset(caplog):
    x = np.c_[MILLISECONDS, SPREAD]
    run = linear(job_of(archive(x), ["normalise"]), [1, 2])
    for output in exported_outputs(run, x):
        np.testing.assert_allclose(output[:, 0], (x - x.mean(0)) / x.std(0) @ [1, 2], atol=1e-5)
    rounded = np.float32(x)
    output = Exported(*run.export("m.onnx"))({"x": rounded})["out"]
    np.testing.assert_allclose(output, run.predict(rounded)["out"], atol=1e-5)
    (warning,) = caplog.messages
    assert "x: values near 1.7e+12" in warning


def test_codes_too_long_for_float64_are_exported_as_indices_with_a_warning(caplog):
    source = table(code=2**62 + np.arange(16) % 2, y=SPREAD) | {"categorical": "code"}
    model = Exported(*linear(job_of(source), [3, 5]).export("m.onnx", float64=True))
    codes = json.loads(model.metadata["inputs"])["x"]["categories"]["code"]
    assert codes == {str(2**62): 0, str(2**62 + 1): 1}
    assert "pass each category's index" in caplog.text
    assert model({"x": np.array([[1.0], [0.0]])})["out"].tolist() == [[5], [3]]


def test_an_estimate_of_a_transformed_label_is_warned_of_once(caplog):
    source = archive(SPREAD[:, None], MILLISECONDS)
    run = linear(job_of(source, [{"type": "normalise", "fields": ["y"]}]), [1])
    run.predict("t.npz"), run.predict("t.npz")
    (warning,) = caplog.messages
    assert '"out" estimates y after `normalise`, and not in its original units' in warning
    std, mean = re.search(r"multiply by (\S+) and add (\S+),", warning).groups()
    expected = MILLISECONDS.std(), MILLISECONDS.mean()
    np.testing.assert_allclose((float(std), float(mean)), expected, rtol=0, atol=0.01)


YEARS = np.arange(2000.0, 2016)


@pytest.mark.parametrize(
    ("job", "dtype", "where"),
    [
        (lambda: job_of(table(a=SPREAD, y=MILLISECONDS)), "float32", 'column "y"'),
        (lambda: job_of(table(a=2**62 + np.arange(16), y=SPREAD)), "float32", 'column "a"'),
        (lambda: job_of(archive(np.c_[SPREAD, MILLISECONDS])), "float32", "x[..., 1]"),
        (
            lambda: job_of(archive(MILLISECONDS[:, None]), [{"type": "normalise", "mean": 1.7e12}]),
            "float32",
            "x",
        ),
        (lambda: job_of(archive(YEARS[:, None]), precision="bf16"), "bf16", "x"),
        (lambda: job_of(archive(YEARS[:, None] * 100), precision="f16"), "f16", "x"),
        (lambda: job_of(archive(YEARS[:, None]), ["normalise"], precision="bf16"), None, None),
        (lambda: job_of(table(a=MILLISECONDS, y=YEARS), precision="bf16"), None, None),
    ],
)
def test_a_cast_that_merges_values_is_warned_of(job, dtype, where, caplog):
    prepare(job())
    assert len(caplog.messages) == bool(dtype)
    if dtype:
        assert f" {dtype} merges" in caplog.text and f"in {where}\n" in caplog.text
