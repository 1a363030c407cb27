import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from small_jobs import StopAt, cli, cli_json, records, train, write, write_job

import singax
from singax.runs.status import read_status

VALIDATED = ["data.validation=0.3", "train.validate_every=3"]


def listed(*words):
    return {run.pop("run"): run for run in cli_json("runs", *words)["runs"]}


@pytest.mark.slow
@pytest.mark.parametrize(("monitor", "choose"), [("loss", min), ("accuracy", max)])
def test_the_result_is_the_best_validation_also_after_a_resume(monitor, choose):
    job, overrides = write_job(rows=30), [*VALIDATED, f"train.monitor={monitor}"]
    train(job, "runs/a", overrides, [StopAt(7)])
    assert (listed()["runs/a"]["state"], listed()["runs/a"]["step"]) == ("stopped", 7)
    for _ in range(2):
        train(job, "runs/a", overrides)
        best = choose(records("runs/a", "validation"), key=lambda r: r["metrics"][monitor])
        found = listed()["runs/a"]
        assert (found["state"], found["step"], found["monitor"]) == ("finished", 15, monitor)
        assert found["result"] == {
            "set": "validation",
            "step": best["step"],
            "metrics": best["metrics"],
        }
    assert f"best validation: {monitor} " in cli("runs").stdout


def test_without_validation_the_result_is_the_last_test():
    train(write_job(), "run")
    assert listed()["run"]["result"]["metrics"] == records("run", "test")[-1]["metrics"]


def test_the_lock_tells_a_running_run_from_a_killed_one():
    class Look(singax.Callback):
        def on_checkpoint(self, training):
            self.state = read_status(Path("run")).state
            shutil.copyfile("run/status.json", "as_it_was")

    train(write_job(), callbacks=[look := Look()])
    shutil.copyfile("as_it_was", "run/status.json")
    assert (look.state, listed()["run"]["state"]) == ("running", "stopped")


def test_divergence_and_other_failures_are_told_apart():
    class Fail(singax.Callback):
        def on_step(self, training):
            raise RuntimeError("the cable is out\nand more")

    with pytest.raises(singax.RunError):
        train(write_job(), "a", ["updater.lr=1e38"])
    with pytest.raises(RuntimeError):
        train(write_job(), "b", callbacks=[Fail()])
    found = listed()
    assert found["a"]["state"] == "diverged" and "not finite" in found["a"]["error"]
    assert (found["b"]["state"], found["b"]["error"]) == ("failed", "the cable is out")


def test_damaged_converted_and_nested_folders_are_listed_in_order():
    train(write_job(), "runs/10-whole", {"name": "a\x1b[2J\nb"})
    for name in ("2-manifest", "3-status", "4-newer", "5-checkpoints", "6-lost", "sweep/001"):
        shutil.copytree("runs/10-whole", f"runs/{name}")
    write("runs/2-manifest/run.json", "{")
    write("runs/3-status/status.json", '{"format": 1, "state": 3}')
    write("runs/4-newer/status.json", '{"format": 2}')
    shutil.rmtree("runs/5-checkpoints/checkpoints")
    Path("runs/6-lost/run.json").unlink()
    for name in ("7-model/model.json", "7-model/job.yaml", "8-notes/text"):
        write(f"runs/{name}", "")
    found = listed()
    assert [(name[5:], run["state"]) for name, run in found.items()] == [
        ("sweep/001", "finished"),
        *(
            (name, "damaged")
            for name in ("2-manifest", "3-status", "4-newer", "5-checkpoints", "6-lost")
        ),
        ("7-model", "converted"),
        ("10-whole", "finished"),
    ]
    assert "format 2" in found["runs/4-newer"]["error"]
    assert len(cli("runs").stdout.splitlines()) == 9 and "\x1b" not in cli("runs").stdout
    assert list(listed("runs/10-whole")) == ["runs/10-whole"]


def test_a_missing_folder_is_refused_and_an_empty_one_is_not():
    assert cli("runs", "nowhere").exit_code == 2
    assert "no runs" in cli("runs").stdout


def test_listing_does_not_import_jax():
    train(write_job(), "run")
    words = [sys.executable, "-X", "importtime", "-m", "singax", "runs", "--json"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["runs"][0]["state"] == "finished"
    assert "jax" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
