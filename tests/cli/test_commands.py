import subprocess
import sys
from pathlib import Path

from small_jobs import JOB, ROOT, cli, cli_json, process, records, write, write_job

import singax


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
