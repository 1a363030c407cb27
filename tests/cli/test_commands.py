import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
from small_jobs import JOB, ROOT, cli, cli_json, process, records, slow, write, write_job

import singax
from singax.cli.output import command
from singax.report.run_view import RunView


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "singax", "train", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()
    }
    assert "--out" in result.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "rich", "yaml"}


def test_the_starter_is_the_readmes_example_and_trains():
    assert cli("init", "first").exit_code == 0
    # tests/test_docs.py trains this job in full, to the accuracy that the README states.
    assert Path("first/job.yaml").read_text() == (ROOT / "configs/digits.yaml").read_text()
    result = cli_json("train", "first/job.yaml", "--set", "train.epochs=1")
    assert Path(result["run"]) == Path("runs/001-digits").absolute()
    assert cli_json("eval", result["run"])["metrics"]["test"] == result["metrics"]["test"]
    assert "already exists" in cli("init", "first").stderr


def test_a_flag_wins_over_the_file_in_the_log_and_the_stored_job():
    first = cli_json("train", write_job(), "--out", "run", "--set", "updater.lr=0.01")
    assert {record["lr"] for record in records("run", "train")} == {0.01}
    assert singax.load_job("run/job.yaml").updater.lr == 0.01
    longer = cli_json("train", "run", "--set", "train.steps=20")
    assert "resumed_from" not in first and (longer["resumed_from"], longer["step"]) == (15, 20)


def test_check_shows_shapes_parameters_flops_and_memory():
    found = cli_json("check", write_job())
    assert (found["parameters"], found["flops"]) == (4 * 8 + 8 + 8 * 3 + 3, 2 * (4 * 8 + 8 * 3))
    assert found["memory"]["updater"] == 4 * found["parameters"]
    assert [layer["shape"] for layer in found["layers"]] == [[2, 8]] * 3 + [[2, 3], None, None]
    table = cli("check", ROOT / "configs/resnet20.yaml").stdout
    assert "272,474" in table and "in stem/batch_norm" in table
    assert not Path("runs").exists()


def test_bench_reports_a_step():
    found = cli_json("bench", write_job(), "--seconds", 0)
    assert 0 < found["quartiles_ms"][0] <= found["step_ms"] <= found["quartiles_ms"][1]


def test_exit_statuses_come_without_a_traceback():
    bad = process("train", write_job(JOB.replace("units: 8", "unit: 8")))
    assert (bad.returncode, bad.stdout) == (2, "")
    assert bad.stderr.startswith("job.yaml:5: ") and len(bad.stderr.splitlines()) == 3
    failed = cli("train", write_job(), "--set", "updater.lr=1e38")
    assert failed.exit_code == 1 and "diverged" in failed.stderr


def test_check_counts_the_activations_of_a_net_without_a_loss():
    net = """\
        input: "data" input_shape { dim: 2 dim: 5 }
        layer { name: "a" type: "InnerProduct" bottom: "data" top: "a"
                inner_product_param { num_output: 70 } }
        layer { name: "b" type: "InnerProduct" bottom: "a" top: "b"
                inner_product_param { num_output: 3 } }
        layer { name: "p" type: "Softmax" bottom: "b" top: "p" }
        """
    found = cli_json("check", write("deploy.prototxt", net))
    assert found["memory"]["activations"] == 4 * 2 * (5 + 70 + 3 + 3)


def test_check_counts_one_group_of_recomputed_activations():
    def activations(remat):
        blocks = "blocks: {pair: [{type: dense, units: 8, repeat: 2}]}\n"
        job = JOB.replace("{type: tanh}", f"{{type: pair, repeat: 3, remat: {remat}}}") + blocks
        return cli_json("check", write_job(job), "--set=train.kernels=reference")["memory"]

    # Two of the three pairs drop their first output, of 2 rows of 8 floats.
    assert activations("false")["activations"] - activations("true")["activations"] == 2 * 2 * 8 * 4


@pytest.mark.parametrize("key, name", [("", "softmax_loss"), slow("name: cost, ", "cost")])
def test_a_sole_loss_is_printed_once_and_stored_under_both_names(key, name):
    job = write_job(JOB.replace("name: loss, ", key))
    printed = [cli("train", job, "--out=run"), cli("eval", "run"), cli("runs")]
    assert all("loss " in one.stdout and name not in one.stdout for one in printed)
    assert list(cli_json("eval", "run")["metrics"]["test"]) == ["loss", name, "accuracy"]
    assert list(RunView("run").history.metrics) == ["loss", "accuracy"]


PLUGIN = """
import singax

@singax.register_layer("doubled")
class Doubled(singax.layers.Activation):
    def function(self, x):
        return 2 * x
"""


def test_a_plugin_is_run_only_when_it_is_named():
    path, plugin = write_job(JOB.replace("tanh", "doubled")), write("mine.py", PLUGIN)
    assert 'unknown type "doubled"' in cli("check", path).stderr
    assert cli("--plugin", "absent.py", "check", path).exit_code == 2
    assert cli("--plugin", plugin, "check", path).exit_code == 0


def test_an_installed_package_offers_layers_through_an_entry_point(monkeypatch):
    write("site/offered.py", "import singax\nclass Offered(singax.layers.Tanh): pass")
    write("site/offered-1.dist-info/METADATA", "Name: offered\nVersion: 1")
    write("site/offered-1.dist-info/entry_points.txt", "[singax.layers]\noffered = offered:Offered")
    monkeypatch.syspath_prepend("site")
    assert (
        cli_json("check", write_job(JOB.replace("tanh", "offered")))["layers"][1]["type"]
        == "offered"
    )


def test_a_warning_is_given_once_and_in_json_too(capsys):
    with command(as_json=True) as result:
        result["step"] = 3
        for message in ["2 files were skipped", "1 cell was filled in", "2 files were skipped"]:
            logging.getLogger("singax").warning(message)
    out, err = capsys.readouterr()
    assert err == "warning: 2 files were skipped\nwarning: 1 cell was filled in\n"
    assert json.loads(out) == {
        "step": 3,
        "warnings": ["2 files were skipped", "1 cell was filled in"],
    }
