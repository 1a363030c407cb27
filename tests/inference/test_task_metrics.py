"""The usual metrics of each task, and the `predict` section, from training to eval and export."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from exported import Exported, assert_agrees
from scipy.special import expit, softmax
from sklearn import metrics
from small_jobs import StopAt, cli, cli_json, records, refusal, slow, train, write

import singax
from singax.inference.task_metrics import ranking
from singax.inference.task_metrics.tables import metric_notes, metric_tables
from singax.runs.folder import RunFolder
from singax.training.evaluation import batches

FITTED = {"calibrate": True, "threshold": "f1"}
LABELS = {"yes_no": "sick", "three": "kind", "labels": ["red", "big"], "values": ["cost", "age"]}


def write_tables():
    """Training, validation and test tables with a label for each task. Returns the test columns."""
    for name, rows in (("train", 96), ("validation", 70), ("test", 53)):
        rng = np.random.default_rng(rows)
        x = rng.normal(size=(rows, 3)).round(1)
        u, v, w = (x + rng.normal(0, 0.6, x.shape)).T
        columns = {
            **dict(zip("uvw", x.T, strict=True)),
            "sick": np.where(u > 0.7, "ill", "well"),
            "kind": np.array(list("abc"))[np.argmax([u, v, w], 0)],
            "red": (u > 0.5).astype(int),
            "big": (v > -0.3).astype(int),
            "cost": (5e4 + 900 * u).round(),
            "age": (40 + 9 * v).round(1),
        }
        lines = [columns, *zip(*columns.values(), strict=True)]
        write(f"{name}.csv", "\n".join(",".join(map(str, line)) for line in lines))
    return columns


def job(task, units, loss, *, before=(), **predict):
    label = LABELS[task]
    drop = sorted({*np.hstack(list(LABELS.values())).tolist()} - {*np.atleast_1d(label)})
    source = {"type": "csv", "path": "train.csv", "label": label, "drop": drop}
    return {
        "data": {
            "train": source | ({"standardise": ["x", "y"]} if task == "values" else {}),
            **{name: {"type": "csv", "path": f"{name}.csv"} for name in ("validation", "test")},
        },
        "net": [{"name": "out", "type": "dense", "units": units}, *before, loss],
        "updater": {"type": "sgd", "lr": 0.2},
        "train": {"steps": 12, "batch_size": 16, "eval_batch_size": 16},
        "predict": predict,
    }


def binary_metrics(true, predicted, chances):
    return {
        "accuracy": metrics.accuracy_score(true, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(true, predicted),
        "log_loss": metrics.log_loss(true, np.float64(chances)),
        "auc": metrics.roc_auc_score(true, chances),
        "average_precision": metrics.average_precision_score(true, chances),
        "precision": metrics.precision_score(true, predicted, zero_division=0),
        "recall": metrics.recall_score(true, predicted),
        "f1": metrics.f1_score(true, predicted),
    }


def assert_has(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def assert_exports_agree(run, columns):
    """Returns the metadata of the outputs."""
    x, expected = np.float32([columns[k] for k in "uvw"]).T, run.predict("test.csv")
    exported = Exported(run.export("model.onnx")[0])
    for name, found in exported({"x": x}).items():
        assert_agrees(found, expected[name])
    return json.loads(exported.metadata["outputs"])


@pytest.mark.parametrize(
    ("units", "before", "loss"),
    [(1, [], "sigmoid_loss"), slow(2, [], "softmax_loss"), slow(2, ["softmax"], "nll_loss")],
)
def test_two_classes_are_calibrated_and_decided_alike_everywhere(units, before, loss):
    columns = write_tables()
    run = train(job("yes_no", units, loss, before=before, **FITTED, positive="ill"))
    stated = run.summary.calibration
    assert (stated["positive"], stated["validation_rows"]) == ("ill", 70)
    Path("validation.csv").unlink()

    (raw,) = singax.load("run", overrides=["predict={}"]).predict("test.csv").values()
    raw = np.log(raw) if before else raw
    second = raw[:, 0] if units == 1 else raw[:, 1] - raw[:, 0]
    table = run.predict_table("test.csv")
    assert_agrees(table["p_well"], expit(second / stated["temperature"] + stated["bias"]), 1e-5)
    assert np.abs(table["p_well"] - expit(second)).max() > 0.001
    predicted, true = table["class"] == "ill", columns["sick"] == "ill"
    assert list(predicted) == list(table["p_ill"] > stated["threshold"])
    assert list(predicted) != list(table["p_ill"] > 0.5)

    result = cli_json("eval", "run")
    found = result["task_metrics"]["test"]
    assert_has(found, binary_metrics(true, predicted, table["p_ill"]))
    assert_has(found["baseline"], binary_metrics(true, 0 * true, np.full(53, true.mean())))
    assert (result["calibration"], result["metrics"]["test"]) == (
        stated,
        run.summary.metrics["test"],
    )
    assert (found, run.calibration) == (run.task_metrics()["test"], stated)
    (described,) = assert_exports_agree(run, columns).values()
    assert described["calibration"] == stated


@pytest.mark.slow
def test_the_values_are_stated_by_train_eval_the_report_and_stablehlo():
    columns = write_tables()
    write("job.json", json.dumps(job("yes_no", 1, "sigmoid_loss", **FITTED, positive="ILL")))
    printed = [cli("train", "job.json", "--out=run").stdout, cli("eval", "run").stdout]
    cli("report", "run", "--output=page.html", "--no-timing")
    run, page = singax.load("run"), Path("page.html").read_text()
    sentence = f"above a probability of {run.calibration['threshold']}, chosen for f1 on 70 valid"
    assert all(sentence in text for text in (*printed, page))
    assert 'The positive class is "ill"' in printed[1]
    wrong = (run.predict_table("test.csv")["class"] != columns["sick"]).sum()
    assert f": {wrong} wrong." in page and "balanced accuracy" in page
    program, about = run.export("model.stablehlo")
    assert json.loads(about.read_text())["outputs"]["out"]["calibration"] == run.calibration
    exported = jax.export.deserialize(bytearray(program.read_bytes()))
    found = exported.call({"x": np.float32([columns[k] for k in "uvw"]).T})
    assert_agrees(found["out"], run.predict("test.csv")["out"])
    assert "holds no calibration" in cli("export", "run", "--output=w.safetensors").stderr


@pytest.mark.slow
def test_each_checkpoint_has_the_fit_of_its_own_averaged_weights_and_a_resume_repeats_it():
    write_tables()
    keys = {"updater.average": 0.5, "train.checkpoint_every": 4, "train.keep_checkpoints": 9}
    plain = train(job("yes_no", 1, "sigmoid_loss"), "plain", keys)
    fitted = job("yes_no", 1, "sigmoid_loss", **FITTED)
    train(fitted, "run", keys, [StopAt(5)])
    train(fitted, "run", keys)
    assert [r["metrics"] for r in records("run")] == [r["metrics"] for r in records("plain")]
    assert plain.calibration is RunFolder("plain").checkpoints.newest().calibration is None
    asked = {"predict": FITTED}
    refitted = [singax.load("plain", checkpoint=n, overrides=asked).calibration for n in (4, 12)]
    assert refitted[0] != refitted[1]

    run = singax.load("run", checkpoint=12)
    run.params = singax.load("run", checkpoint=4).params
    assert run.calibration == refitted[0]

    shutil.move("validation.csv", "gone.csv")
    assert [singax.load("run", checkpoint=n).calibration for n in (4, 12)] == refitted
    other = singax.load("run", overrides=["predict.threshold=accuracy"]).calibration
    assert other["threshold_metric"] == "accuracy"
    assert "stores no calibration" in refusal(singax.load, "plain", overrides=asked)
    given = singax.load("plain", overrides=["predict.threshold=0.8"]).predict_table("test.csv")
    assert list(given["class"] == "well") == list(given["p_well"] > 0.8)


@pytest.mark.slow
def test_several_classes_of_which_one_is_absent():
    columns = write_tables()
    run = train(job("three", 3, "softmax_loss", calibrate=True))
    raw = singax.load("run", overrides=["predict={}"]).predict("test.csv")["out"]
    table, true = run.predict_table("test.csv"), columns["kind"]
    chances = np.float64([table[f"p_{name}"] for name in "abc"]).T
    assert_agrees(chances, softmax(raw / run.calibration["temperature"], 1), 1e-5)
    chances /= chances.sum(1, keepdims=True)
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(true, table["class"]),
        "log_loss": metrics.log_loss(true, chances),
        "auc": metrics.roc_auc_score(true, chances, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(true, chances),
        "f1": metrics.f1_score(true, table["class"], average="macro"),
    }
    found = run.task_metrics()["test"]
    assert_has(found, expected)
    assert found["baseline"]["accuracy"] == run.baselines()["test"]["accuracy"]

    kept = true != "b"
    lines = np.array(Path("test.csv").read_text().splitlines())[np.r_[True, kept]]
    found = run.task_metrics(write("some.csv", "\n".join(lines)))["test"]
    each = metrics.precision_recall_fscore_support(
        true[kept], table["class"][kept], labels=list("abc"), zero_division=0
    )
    for key, values in zip(("precision", "recall", "f1", "support"), each, strict=True):
        assert [found["per_class"][name][key] for name in "abc"] == pytest.approx(values)
    assert found["balanced_accuracy"] == pytest.approx(each[1][[0, 2]].mean())
    assert np.isnan(found["per_class"]["b"]["auc"]) and found["auc"] > 0.5
    assert 'These rows lack 1 of the 3 classes, such as "b".' in metric_notes(found)


def test_a_spare_output_does_not_take_the_name_of_a_class():
    write("grades.csv", "x,grade\n" + "0.5,1\n1.5,2\n2.5,3\n" * 2)
    columns = {"x": "number", "grade": "category"}
    source = {"type": "csv", "path": "grades.csv", "label": "grade", "columns": columns}
    net = [{"type": "dense", "units": 4}, "softmax_loss"]
    run = train({"data": {"train": source}, "net": net, "train": {"steps": 1, "batch_size": 6}})
    each = run.task_metrics("grades.csv")["test"]["per_class"]
    assert {name: each[name]["support"] for name in each} == {"1": 2, "2": 2, "3": 2, "unused_3": 0}


def test_each_of_several_labels_has_its_own_threshold_and_metrics(monkeypatch):
    monkeypatch.setattr(batches, "_VALUES_PER_OBSERVATION", 90)  # three batches, and then the last
    columns = write_tables()
    run = train(job("labels", 2, {"type": "sigmoid_loss", "ignore": -1}, **FITTED))
    known = {"red": np.arange(53) % 5 > 0, "big": np.ones(53, bool)}
    y = np.stack([np.where(known[name], columns[name], -1) for name in known], 1)
    data = {"x": np.stack([columns[k] for k in "uvw"], 1), "y": y}
    found, table = run.task_metrics(data)["test"], run.predict_table("test.csv")
    for name, kept in known.items():
        true, predicted, chances = columns[name], table[name], table[f"p_{name}"]
        assert list(predicted) == list(chances > run.calibration["threshold"][name])
        expected = binary_metrics(true[kept], predicted[kept], chances[kept])
        assert_has(found["per_label"][name], expected | {"support": true[kept].sum()})
    right = [(table[name] == columns[name]) | ~kept for name, kept in known.items()]
    assert found["accuracy"] == np.all(right, 0).mean()
    assert found["baseline"]["accuracy"] == run.baselines(data)["test"]["accuracy"]
    assert_exports_agree(run, columns)


def test_a_regression_has_each_labels_errors_in_its_units(monkeypatch):
    monkeypatch.setattr(batches, "_VALUES_PER_OBSERVATION", 1)
    columns = write_tables()
    run = train(job("values", 2, "mse_loss"))
    found, table = run.task_metrics()["test"], run.predict_table("test.csv")
    for name in LABELS["values"]:
        pair = columns[name], table[name]
        expected = {
            "rmse": metrics.root_mean_squared_error(*pair),
            "mae": metrics.mean_absolute_error(*pair),
            "r2": metrics.r2_score(*pair),
        }
        assert_has(found["per_label"][name], expected)
    assert_has(found["baseline"], {"mae": run.baselines()["test"]["mae_in_units"]})


@pytest.mark.parametrize(("classes", "loss"), [(3, "softmax_loss"), slow(2, "sigmoid_loss")])
def test_masks_have_iou_and_dice_without_their_ignored_pixels(classes, loss):
    rng = np.random.default_rng(0)
    y = rng.integers(0, classes, (11, 4, 5))
    x = np.float32(np.eye(3)[y] + rng.normal(0, 0.5, (11, 4, 5, 3)))
    y[:, 0] = -1
    np.savez("masks.npz", x=x, y=y)
    source, filters = {"type": "npz", "path": "masks.npz"}, 1 if classes == 2 else classes
    net = [{"name": "out", "type": "conv", "filters": filters, "kernel": 1}]
    document = {
        "data": {"train": source, "test": source},
        "net": [*net, {"type": loss, "ignore": -1}],
        "updater": {"type": "sgd", "lr": 1},
        "train": {"steps": 5, "batch_size": 4, "eval_batch_size": 4},
    }
    run = train(document)
    logits = run.predict(x)["out"]
    pair = y[y >= 0], (logits.argmax(-1) if classes > 2 else logits[..., 0] > 0)[y >= 0]
    found, average = run.task_metrics()["test"], "macro" if classes > 2 else "binary"
    for key, metric in (("iou", metrics.jaccard_score), ("dice", metrics.f1_score)):
        assert found[key] == pytest.approx(metric(*pair, average=average))
        each = [results[key] for results in found["per_class"].values()]
        assert each == pytest.approx(metric(*pair, average=None))
    assert "labels each pixel" in refusal(singax.load, "run", overrides=["predict.threshold=0.3"])


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        (("values", 2, "mse_loss"), ["predict.calibrate=true"], "estimates a quantity"),
        (("three", 3, "softmax_loss"), ["predict.threshold=0.3"], "this net has 3 classes"),
        (("labels", 2, "sigmoid_loss"), ["predict.positive=red"], "this net has 2 labels"),
        (("yes_no", 1, "sigmoid_loss"), ["predict.positive=yes"], 'are "ill" and "well"'),
        (
            ("yes_no", 1, "sigmoid_loss"),
            ["predict.threshold=f1", "data.validation=null"],
            "predict.threshold needs validation data",
        ),
    ],
)
def test_a_key_that_cannot_apply_is_refused_before_training(settings, overrides, message):
    write_tables()
    assert message in refusal(train, job(*settings), overrides=overrides)
    assert not Path("run").exists()


def test_auc_and_average_precision_are_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    for _ in range(20):
        true = np.r_[True, False, rng.random(rng.integers(40)) < rng.random()]
        chances = rng.random(len(true)).round(1)
        expected = (
            metrics.roc_auc_score(true, chances),
            metrics.average_precision_score(true, chances),
        )
        assert ranking.rank(chances, true) == pytest.approx(expected)


def test_a_large_set_is_ranked_on_a_sample_whatever_its_batches(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_PROBABILITIES", 40)
    chances, true = np.random.default_rng(0).random((2, 100, 1))
    found = ranking.Ranking(100, 1)
    for rows in np.array_split(np.arange(100)[::-1], 7):
        found.add(rows, chances[rows], true[rows] > 0.5, np.array(True))
    expected = metrics.roc_auc_score(true[found.sample] > 0.5, chances[found.sample])
    assert (found.remark(), *found.results()["auc"]) == (
        {"ranked_rows": 40},
        pytest.approx(expected),
    )


def test_of_many_classes_the_worst_are_listed():
    each = {f"c{n}": {"f1": 1 - n / 100, "support": 99 - n} for n in range(100)}
    _, table = metric_tables("test", {"task": "multiclass", "rows": 5, "per_class": each})
    assert [row[0] for row in table.rows] == [f"c{n}" for n in range(98, 68, -1)]
