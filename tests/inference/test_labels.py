"""Several yes-or-no labels, and standardised quantities, from the data to results and predictions."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.special import expit
from sklearn import metrics
from small_jobs import cli, cli_json, records, train, write

import singax
from singax.inference.export.signature import describe_output
from singax.inference.prediction import predict_table
from singax.prepare.heads import main_head

NAMES = ["red", "large", "round"]
JOB = """\
data:
  train: {type: csv, path: train.csv, label: [red, large, round]}
  test: {type: csv, path: test.csv}
net:
  - {name: out, type: dense, units: 3}
  - {name: loss, type: sigmoid_loss, from: [out, y]}
  - {name: accuracy, type: accuracy, from: [out, y]}
  - {name: f1, type: f1, from: [out, y]}
  - {name: auc, type: auc, from: [out, y]}
updater: {type: sgd, lr: 1}
train: {steps: 20, batch_size: 16}
"""
ARRAYS = JOB.replace("csv", "npz").replace(", label: [red, large, round]", "")


def labelled(rows, seed):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(rows, 3)).round(3))
    return x, (x + rng.normal(0, 0.5, x.shape) > [-0.6, 0.4, 0.8]).astype(int)


def write_data(labels=lambda x, y: y):
    """The training and test rows as tables and as arrays. Returns the test rows."""
    for name, rows in (("train", 80), ("test", 37)):
        x, y = labelled(rows, rows)
        y = labels(x, y)
        np.savez(f"{name}.npz", x=x, y=y)
        lines = [["u", "v", "w", *NAMES], *([*a, *b] for a, b in zip(x, y, strict=True))]
        write(f"{name}.csv", "\n".join(",".join(map(str, line)) for line in lines))
    return x, y


def assert_scikit_learns(results, logits, truth):
    expected = {
        "accuracy": metrics.accuracy_score(truth, logits > 0),
        "f1": metrics.f1_score(truth, logits > 0, average="macro" if truth.ndim > 1 else "binary"),
        "auc": metrics.roc_auc_score(truth, logits),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected)


def assert_label_columns(run, data, names):
    logits, table = run.predict(data)["out"], predict_table(run.saved_model, data)
    assert list(table) == [*names, *(f"p_{name}" for name in names)]
    found = np.stack(list(table.values()), 1)
    np.testing.assert_allclose(found, np.hstack([logits > 0, expit(logits)]), atol=1e-6)
    return logits


def test_label_columns_get_multi_label_metrics_a_baseline_and_named_predictions():
    _, truth = write_data()
    run = train(write("job.yaml", JOB))
    assert run.schema.fields["y"].role == "labels"
    logits = assert_label_columns(run, "test.csv", NAMES)
    assert_scikit_learns(records("run", "test")[-1]["metrics"], logits, truth)
    assert run.baselines() == {"test": {"accuracy": np.mean((truth == [1, 0, 0]).all(1))}}


@pytest.mark.slow
def test_labels_in_words_are_named_in_the_export_and_the_report():
    write_data(lambda x, y: np.where(y, ["yes", "TRUE", "1"], ["no", "False", "0"]))
    run, truth = train(write("job.yaml", JOB)), labelled(37, 37)[1]
    logits = run.predict("test.csv")["out"]
    assert_scikit_learns(
        cli_json("eval", "run", "--data=test.csv")["metrics"]["test"], logits, truth
    )
    run.export("model.onnx")
    metadata = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    described = json.loads(metadata["outputs"])["out"]
    assert described == {"kind": "scores", "task": "multilabel", "labels": NAMES}
    assert cli("report", "run", "--no-timing").exit_code == 0
    page = Path("report.html").read_text()
    assert "Worst mistakes" in page and "Left out" not in page
    for name, f1 in zip(NAMES, metrics.f1_score(truth, logits > 0, average=None), strict=True):
        assert (
            f"{f1:.1%}"
            in page.partition("false positives")[2].split(f">{name}<")[1].partition("</tr>")[0]
        )


@pytest.mark.slow
def test_an_array_of_labels_is_multi_label_and_takes_the_class_names():
    x, truth = write_data()
    write("names.txt", "\n".join(NAMES))
    settings = ["data.class_names=names.txt", "data.transforms=[mixup]"]
    run = train(write("job.yaml", ARRAYS), overrides=settings)
    assert run.schema.fields["y"].role == "labels"
    assert_scikit_learns(run.evaluate()["test"], assert_label_columns(run, x, NAMES), truth)


@pytest.mark.slow
def test_a_schema_that_stores_labels_as_quantities_gives_the_same():
    _, truth = write_data()
    train(write("job.yaml", JOB))
    manifest = json.loads(Path("run/run.json").read_text())
    columns = [{"name": name} for name in NAMES]
    manifest["schema"]["encodings"]["y"] = {"kind": "features", "shape": [3], "columns": columns}
    for key in ("one_hot", "positives"):
        del manifest["schema"]["summaries"]["y"][key]
    Path("run/run.json").write_text(json.dumps(manifest))
    run = singax.load("run")
    assert run.schema.fields["y"].role == "labels"
    assert_scikit_learns(
        run.evaluate()["test"], assert_label_columns(run, "test.csv", NAMES), truth
    )


def tasks_of(job):
    net = singax.compile(write("job.yaml", job))
    return net.metrics("test")["f1"].task, net.metrics("test")["f1"].probabilities


def test_the_data_and_the_loss_decide_a_metrics_task():
    write_data()
    squashed = ARRAYS.replace("  - {name: acc", "  - {name: p, type: sigmoid}\n  - {name: acc")
    assert tasks_of(squashed.replace("f1, from: [out", "f1, from: [p")) == ("multilabel", True)
    assert tasks_of(ARRAYS.replace("sigmoid_loss", "mse_loss")) == ("multilabel", True)
    assert tasks_of(ARRAYS.replace("sigmoid_loss", "softmax_loss")) == (None, None)
    write_data(lambda x, y: np.eye(3)[x.argmax(1)])
    assert tasks_of(ARRAYS) == (None, None)


def test_the_baseline_of_one_hot_labels_is_the_majority_class():
    _, truth = write_data(lambda x, y: np.eye(3)[np.argmax(x + np.array([0, 0, 1]), 1)])
    data = singax.job.job_data(singax.load_job(write("job.yaml", ARRAYS)))
    found = singax.data.baseline(data.tests["test"], data.schema, "y", "probabilities")
    assert found == {"accuracy": truth[:, 2].mean()}


@pytest.mark.slow
@pytest.mark.parametrize("last", ["identity", "reshape, shape: [4, 5]"])
def test_each_pixel_of_a_binary_mask_is_one_example(last):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(37, 4, 5, 1)))
    truth = (x[..., 0] + rng.normal(0, 0.5, (37, 4, 5)) > 0).astype(np.int32)
    for name in ("train", "test"):
        np.savez(f"{name}.npz", x=x, y=truth)
    layers = f"{{type: conv, filters: 1, kernel: 1}}\n  - {{name: out, type: {last}}}"
    run = train(write("job.yaml", ARRAYS.replace("{name: out, type: dense, units: 3}", layers)))
    logits = run.predict(x)["out"].reshape(37, -1)
    assert_scikit_learns(run.evaluate()["test"], logits.ravel(), truth.ravel())
    table = predict_table(run.saved_model, x)
    np.testing.assert_array_equal(np.stack(list(table.values()), 1), logits > 0)


def regression(labels):
    job = JOB.replace("label: [red, large, round]", f"label: {labels}, standardise: [x, y]")
    job = job.replace("sigmoid_loss", "mse_loss").replace("accuracy", "mae").replace("f1", "rmse")
    job = job.replace("auc", "r2").replace("lr: 1", "lr: 0.1")
    return write("job.yaml", job.replace("units: 3", f"units: {len(labels)}"))


@pytest.mark.parametrize("count", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_errors_of_standardised_labels_are_also_given_in_their_units(count):
    def quantities(x, y):
        return (x + y) * [5000, 0.01, 1] + 7

    truth = write_data(quantities)[1][:, :count]
    trained = cli_json("train", regression(NAMES[:count]), "--out=run")["metrics"]
    estimates = singax.load("run").predict("test.csv")["out"]
    expected = {
        "loss_in_units": metrics.mean_squared_error(truth, estimates),
        "mae_in_units": metrics.mean_absolute_error(truth, estimates),
        "rmse_in_units": metrics.root_mean_squared_error(truth, estimates),
    }
    if count > 1:
        expected["mae_in_units[large]"] = metrics.mean_absolute_error(truth[:, 1], estimates[:, 1])
    assert {name: trained["test"][name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert trained["train"].keys() >= expected.keys()
    result = cli("eval", "run", "--json")
    assert "Standardised: loss, mae, rmse. In the label's own units" in result.stderr
    mean = quantities(*labelled(80, 80))[:, :count].mean(0)
    baseline = json.loads(result.stdout)["baselines"]["test"]
    assert baseline["mae_in_units"] == pytest.approx(np.abs(truth - mean).mean(), rel=1e-4)
    if count == 1:
        assert cli("report", "run", "--no-timing").exit_code == 0
        page = Path("report.html").read_text()
        assert "test mae_in_units" in page and "own units" in page


def test_one_hot_columns_under_a_softmax_name_the_classes():
    write_data(lambda x, y: np.eye(3)[x.argmax(1)])
    run = train(write("job.yaml", JOB.replace("sigmoid_loss", "softmax_loss")))
    table = predict_table(run.saved_model, "test.csv")
    assert list(table) == ["class", *(f"p_{name}" for name in NAMES)]
    assert list(table["class"]) == [NAMES[i] for i in run.predict("test.csv")["out"].argmax(1)]
    assert describe_output(run.schema, main_head(run.saved_model.net))["classes"] == tuple(NAMES)


@pytest.mark.slow
def test_a_resumed_run_measures_again_a_best_value_that_took_labels_for_classes(caplog):
    write_data()
    job = JOB.replace("test: {", "validation: {").replace("steps: 20", "steps: 2, monitor: f1")
    job = write("job.yaml", job)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(singax.layers.F1, "value", lambda self, sums: 1.0)
        train(job)
    truth = labelled(37, 37)[1]
    first = metrics.f1_score(
        truth, singax.load("run").predict("test.csv")["out"] > 0, average="macro"
    )
    assert train(job, overrides=["train.steps=20"]).summary.best_step > 2
    assert f'"f1" of 1, and measures {first:.4g}' in caplog.text
    caplog.clear()
    train(job, overrides=["train.steps=21"])
    assert "measures" not in caplog.text
