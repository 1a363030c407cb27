"""``init`` with several label columns, and other flags that are given twice."""

import numpy as np
import pytest
from small_jobs import cli, cli_json, write, write_job

import singax
from singax.cli.options import JobSource


def init(*labels):
    rng = np.random.default_rng(0)
    lines = [
        f"{u:.3f},{int(u > 0)},{'yes' if v > 0 else 'no'},{v:.3f},{'ab'[int(u > v)]},{u * v:.3f}"
        for u, v in rng.normal(size=(60, 2))
    ]
    write("rows.csv", "\n".join(["u,red,large,v,kind,w", *lines]))
    return cli("init", "new", "--data=rows.csv", *(f"--label={label}" for label in labels))


@pytest.mark.parametrize(
    ("labels", "loss", "result"),
    [(("red", "large"), "sigmoid_loss", "f1"), (("v", "w"), "mse_loss", "mae_in_units[w]")],
)
def test_every_label_is_predicted_and_none_is_an_input(labels, loss, result):
    assert init(*labels).exit_code == 0
    job = singax.load_job("new/job.yaml")
    encodings, net = singax.job.job_data(job).schema.encodings, singax.compile(job)
    assert encodings["y"].headings == labels and not set(labels) & set(encodings["x"].headings)
    assert net.metrics("test")["loss"].type_name == loss and result in net.result_names("test")


def test_a_column_of_classes_cannot_be_one_of_several_labels():
    result = init("red", "kind")
    assert result.exit_code == 2 and 'column "kind" holds classes' in result.stderr


def test_only_one_array_can_be_the_label():
    write_job()
    result = cli("init", "new", "--data=train.npz", "--label=x", "--label=y")
    assert result.exit_code == 2 and "only one array" in result.stderr


def test_a_repeated_flag_that_takes_one_value_gets_a_warning():
    job, twice = write_job(), ["--data=absent.yaml", "--data", "data.yaml"]
    write("data.yaml", "data: {train: {type: npz, path: train.npz}}")
    (warning,) = cli_json("check", job, *twice)["warnings"]
    assert (
        '--data takes one value and is given 2 times; only the last is used, "data.yaml"' in warning
    )
    repeatable = ["--set=train.steps=1", "--set=train.seed=1", "--json"]
    assert "warnings" not in cli_json("check", job, *repeatable)


def test_a_layer_that_is_mapped_twice_gets_a_warning(caplog):
    assert JobSource("net", map_layer=["A=relu", "A=tanh"]).options()["layers"] == {"A": "tanh"}
    assert "--map-layer maps A twice" in caplog.text
