import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from small_jobs import assert_close, blobs, cli, cli_json, refusal, train, write, write_job

import singax


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A run folder whose job file and data no longer exist."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new") / "run"
    train(write_job(folder=old, rows=30), old / "run", {"cluster.mesh.data": 2})
    (old / "run").rename(new)
    shutil.rmtree(old)
    return new


def forward(weights, x):
    hidden = np.tanh(x @ weights["fc1.weight"] + weights["fc1.bias"])
    return hidden, hidden @ weights["logits.weight"] + weights["logits.bias"]


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_moved_folder_exports_the_weights_that_it_predicts_with(moved):
    assert "using the last checkpoint" in cli("export", moved, "--output", "w.safetensors").stdout
    assert safe_open("w.safetensors", "np").metadata()["singax_format"] == "1"
    for rows in (1, 5):
        x = blobs(rows)["x"]
        assert_close(
            singax.load(moved).predict({"x": x}),
            {"logits": forward(load_file("w.safetensors"), x)[1]},
        )


def test_parameters_that_are_assigned_to_a_run_are_predicted_with_and_exported(moved):
    run, x = singax.load(moved), blobs(5)["x"]
    run.params = doubled = {name: 2 * np.asarray(array) for name, array in run.params.items()}
    assert_close(run.predict(x), {"logits": forward(doubled, x)[1]})
    assert_close(load_file(*run.export("w.safetensors")), doubled)


def test_a_csv_has_the_class_and_probabilities_and_an_npz_has_layers(moved):
    np.save("x.npy", x := blobs(5)["x"])
    hidden, logits = forward(singax.load(moved).params, x)
    assert cli_json("predict", moved, "x.npy", "--output", "new/p.csv")["rows"] == 5
    rows = read_csv("new/p.csv")
    assert [int(row["class"]) for row in rows] == list(logits.argmax(1))
    found = [[float(row[f"p_{k}"]) for k in range(3)] for row in rows]
    np.testing.assert_allclose(found, np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1e-4)
    cli_json("predict", moved, "x.npy", "--output", "p.npz", "--layer", "tanh", "--layer", "logits")
    assert_close(dict(np.load("p.npz")), {"tanh": hidden, "logits": logits})


def test_eval_on_other_data_shows_the_baseline(moved):
    np.savez("other.npz", **(rows := blobs(8, seed=3)))
    found = cli_json("eval", moved, "--data", "other.npz", "--set", "train.eval_batch_size=3")
    _, logits = forward(singax.load(moved).params, rows["x"])
    assert found["step"] == 15
    assert found["metrics"]["test"]["accuracy"] == (logits.argmax(1) == rows["y"]).mean()
    assert found["baselines"] == {"test": {"accuracy": 3 / 8}}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("eval", "test.npz does not exist"),
        ("eval --data bad.npz", "y is 7"),
        ("eval --set cluster.mesh=auto", "spell out cluster.mesh"),
        ("eval --checkpoint 3", "choose from best, last, 15"),
        ("eval --checkpoint best", "has not been validated"),
        ("eval --set net.fc1.units=3", "net.fc1.units: 8 -> 3"),
        ("predict bad.npz --output bad.npz", "is also the input"),
        ("predict bad.npz --output p.txt", "should be .csv, .parquet or .npz"),
        ("predict bad.npz --output p.csv --layer fc", 'did you mean "fc1"'),
        ("predict bad.npz --output p.csv --layer loss", "no value for each row"),
        ("predict wide.npy --output p.csv", "[9], but [4]"),
        ("export --output w.pt", ".safetensors"),
        ("generate --prompt a", "not trained on text"),
    ],
)
def test_bad_requests_exit_with_2(moved, words, expected):
    np.savez("bad.npz", x=np.ones((1, 4)), y=[7])
    np.save("wide.npy", np.ones((1, 9)))
    command, *rest = words.split()
    result = cli(command, moved, *rest)
    assert result.exit_code == 2 and expected in result.stderr


def test_a_softmax_layer_stands_for_its_logits():
    run = train(
        write_job(), overrides={"net.accuracy": {"name": "probabilities", "type": "softmax"}}
    )
    table, outputs = run.predict_table(blobs(3)["x"]), run.predict(blobs(3)["x"])
    assert list(table) == ["class", "p_0", "p_1", "p_2"]
    np.testing.assert_array_equal(table["p_1"], outputs["probabilities"][:, 1])


def test_a_regression_predicts_in_the_original_units_with_the_ids():
    sizes = np.random.default_rng(0).uniform(20, 90, 40)
    write(
        "flats.csv",
        "id,size,price\n" + "".join(f"f{i},{s},{1000 * s + 5e4}\n" for i, s in enumerate(sizes)),
    )
    source = {
        "type": "csv",
        "path": "flats.csv",
        "label": "price",
        "id": "id",
        "standardise": ["x", "y"],
    }
    net = [{"name": "price", "type": "dense", "units": 1}, "mse_loss"]
    run = train(
        {
            "data": {"train": source},
            "net": net,
            "updater": {"type": "sgd", "lr": 0.3},
            "train": {"steps": 40, "batch_size": 40},
        }
    )
    new = write("new.csv", "size,id\n50,=a\n")
    assert run.predict(new)["price"].item() == pytest.approx(1e5, 1e-4)
    run.predict_to_file(new, "p.csv")
    ((identity, price),) = [row.values() for row in read_csv("p.csv")]
    assert (identity, float(price)) == ("'=a", pytest.approx(1e5, 1e-4))
    assert "no test data" in refusal(run.evaluate)


def test_generate_continues_a_text_that_was_learned():
    write("text.txt", "the cat sat. " * 60)
    net = [
        {"type": "embed", "vocab": 9, "units": 8},
        {"type": "gru", "units": 24},
        {"type": "dense", "units": 9},
        "softmax_loss",
    ]
    data = {"train": {"type": "text", "path": "text.txt", "length": 10}}
    run = train(
        {
            "data": data,
            "net": net,
            "updater": {"type": "adam", "lr": 0.03},
            "train": {"steps": 100, "batch_size": 8},
        }
    )
    result = cli("generate", "run", "--prompt", "the c", "--length", 20, "--temperature", 0)
    assert result.stdout == "the cat sat. the cat sat.\n"
    assert run.generate("the c", length=20, temperature=50, top_k=1) + "\n" == result.stdout
    wild = [run.generate("t", temperature=50, seed=seed) for seed in (1, 1, 2)]
    assert wild[0] == wild[1] != wild[2] and "<unk>" not in wild[0]


def test_eval_never_passes_off_other_rows_as_the_held_out_ones(caplog):
    train(write_job(rows=30), overrides={"data.validation": 0.2})
    assert "cannot be found again" in refusal(
        singax.load("run", overrides={"data.test": 0.5}).evaluate
    )
    np.savez("train.npz", **{name: rows[::-1] for name, rows in blobs(30).items()})
    np.savez("test.npz", **blobs(7, seed=9))
    assert "cannot be found again" in refusal(singax.load("run").evaluate, split="validation")
    assert singax.load("run").evaluate() and "the test data has changed" in caplog.text
