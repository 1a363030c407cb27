import csv
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from filelock import FileLock
from small_jobs import (
    JOB,
    ROOT,
    SINGAX,
    assert_same_run,
    blobs,
    cli,
    cli_json,
    records,
    slow,
    train,
    write,
    write_job,
)

import singax
from singax.base.locks import is_locked
from singax.job.build import job_data
from singax.runs.status import Result, Status
from singax.sweep.folder import Sweep

SWEEP = ["sweep", "job.yaml", "--set=data.validation=0.3"]
RATES = [*SWEEP, "--vary=updater.lr=0.001,0.1,0.01", "--out=s"]


@pytest.fixture(autouse=True)
def _job_and_fake_slurm(tmp_path, monkeypatch):
    """Nothing else is on the path, so no test can reach a cluster that happens to be there."""
    write_job(rows=30)
    fakes = {
        "sbatch": 'echo >> "$HERE/submitted"; echo 4711',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "squeue": 'if [ -e "$HERE/queued" ]; then echo PENDING; else exit 1; fi',
    }
    for name, body in fakes.items():
        write(f"bin/{name}", f"#!/bin/bash\n{body}\n").chmod(0o755)
    for name in ("bash", "mkdir"):
        Path("bin", name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HERE", str(tmp_path))
    platforms = jax.config.values["jax_platforms"]
    yield
    jax.config.update("jax_platforms", platforms)


def trained(*words, folder="s"):
    """Submit the sweep, and do in this process what its tasks would."""
    cli_json(*words, "--slurm")
    for job in sorted(Path(folder, "jobs").iterdir()):
        cli("train", job, "--out", Path(folder, job.stem))


def refused(*words):
    result = cli(*words)
    assert result.exit_code == 2, result.output
    return result.stderr


@pytest.mark.slow
def test_a_sweep_goes_on_past_trials_that_diverge_or_fail():
    write(
        "crash.py",
        """\
        import os, sys
        if any(word.endswith("003.yaml") for word in sys.argv):
            os.kill(os.getpid(), 9)
        """,
    )
    words = ["--plugin=crash.py", *SWEEP, "--vary=updater.lr=1e38,0.1,0.2", "--parallel=2"]
    found = cli_json(*words)
    folder = "runs/001-job-sweep"
    assert [(t["rank"], t["run"], t["state"]) for t in found["trials"]] == [
        (1, f"{folder}/002", "finished"),
        (None, f"{folder}/001", "diverged"),
        (None, f"{folder}/003", "failed"),
    ]
    assert found["best"] == f"{folder}/002" and "signal 9" in found["trials"][2]["error"]
    train("job.yaml", "alone", ["data.validation=0.3"])
    assert_same_run(f"{folder}/002", "alone")
    assert "--array=3%2\n" in cli(*words, f"--out={folder}", "--slurm", "--dry-run").stdout


@pytest.mark.slow
def test_a_killed_sweep_takes_its_trial_along_and_resumes():
    length = ["--set=train.steps=200", "--set=train.validate_every=200"]
    words = [
        *SWEEP,
        *length,
        "--set=train.display_every=1",
        "--vary=updater.lr=0.01,0.02",
        "--out=s",
    ]
    cli_json(*words, "--slurm")
    train("s/jobs/001.yaml", "s/001")
    with subprocess.Popen([*SINGAX, *words], stdout=subprocess.DEVNULL) as sweep:
        log = Path("s/002/metrics.jsonl")
        while sweep.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        sweep.send_signal(signal.SIGKILL)
    first = Path("s/001/status.json").stat().st_mtime_ns
    assert [t["state"] for t in cli_json(*words)["trials"]] == ["finished"] * 2
    assert Path("s/001/status.json").stat().st_mtime_ns == first and not is_locked(Path("s/002"))
    assert [record["step"] for record in records("s/002", "train")] == list(range(1, 201))


@pytest.mark.parametrize(("monitor", "sign"), [("loss", 1), slow("accuracy", -1)])
def test_the_ranking_follows_validation_and_never_the_test(monitor, sign):
    wrong = blobs(30, seed=1)
    np.savez("test.npz", x=wrong["x"], y=(wrong["y"] + 1) % 3)
    trained(*(words := [*RATES, f"--set=train.monitor={monitor}"]))
    runs = [f"s/00{number}" for number in (1, 2, 3)]
    best = {r: min(sign * v["metrics"][monitor] for v in records(r, "validation")) for r in runs}
    on_test = min(runs, key=lambda run: sign * records(run, "test")[-1]["metrics"][monitor])
    found = cli_json(*words)
    assert [(t["run"], sign * t["validation"][monitor]) for t in found["trials"]] == sorted(
        best.items(), key=lambda pair: pair[1]
    )
    assert found["best"] != on_test and found["higher_is_better"] == (sign < 0)
    assert '"test"' not in json.dumps(found)


@pytest.mark.slow
def test_text_stays_text_in_the_table():
    trained(*(words := [*SWEEP, "--vary=name==1+1,-2", "--out=@s"]), folder="@s")
    assert "=1+1" in cli(*words, "--output=table.csv").stdout
    with Path("table.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(r["rank"], r["run"], r["name"]) for r in rows] == [
        ("1", "'@s/001", "'=1+1"),
        ("2", "'@s/002", "-2"),
    ]
    best = min(record["metrics"]["loss"] for record in records("@s/001", "validation"))
    assert float(rows[0]["validation loss"]) == pytest.approx(best, rel=1e-8)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep", "job.yaml", "--vary=updater.lr=1,2"], "--set data.validation=0.1"),
        ([*SWEEP, "--vary=updater.lr=0.1,-1"], "in trial 002 (updater.lr=-1)"),
        ([*SWEEP, "--vary=updater.rate=1,2"], 'unknown key "rate"'),
        ([*SWEEP, "--vary=net.logits.units=3,2"], "in trial 002 (net.logits.units=2)"),
        ([*SWEEP, "--vary=train.batch_size=2,1000"], "larger than the training set"),
        ([*SWEEP, "--vary=train.monitor=loss,accuracy"], "cannot be ranked"),
        ([*SWEEP, "--vary=predict.calibrate=true,false"], "changes neither training nor"),
        (["sweep", "job.yaml"], "--seeds N or --folds K"),
        (["sweep", "job.yaml", "--seeds=2", "--set=data.test=null"], "has no such data"),
        ([*SWEEP, "--seeds=2", "--trials=3"], "--vary KEY=VALUES"),
        ([*SWEEP, "--seeds=2", "--vary=train.seed=1,2"], "both set train.seed"),
        ([*SWEEP, "--folds=31"], "--folds 31: data.validation: 30 rows cannot"),
        ([*RATES, "--seeds=100", "--folds=4"], "1,200 trials"),
        ([*SWEEP, "--folds=2", "--set=data.validation={type: npz, path: test.npz}"], "of its own"),
        ([*RATES, "--output=table.txt"], ".csv"),
        ([*RATES, "--time=10"], "goes with --slurm"),
        ([*RATES, "--out=bin"], "not a sweep"),
        ([*RATES, "--out=job.yaml"], "job.yaml"),
        ([*RATES, "--out=gs://bucket/s"], "local path"),
    ],
)
def test_a_mistake_in_any_trial_is_refused_before_anything_is_written(words, message):
    before = sorted(Path().rglob("*"))
    assert message in refused(*words)
    assert sorted(Path().rglob("*")) == before


def test_different_validation_rows_are_warned_of():
    result = cli(*SWEEP, "--vary=train.seed=1,2", "--slurm", "--dry-run")
    assert "different validation rows" in result.stderr and not Path("runs").exists()


@pytest.mark.slow
def test_a_changed_sweep_is_refused_but_may_grow():
    draws = [*SWEEP, "--vary=updater.lr=log:0.01:1", "--out=s", "--slurm"]
    trained(*draws, "--trials=2")
    assert "updater.lr: " in refused(*draws, "--trials=2", "--seed=1")
    assert "it had 2 trials" in refused(*draws, "--trials=1")
    assert "train.steps: 15 -> 16" in refused(*draws, "--trials=2", "--set=train.steps=16")
    assert "--array=3-4\n" in cli_json(*draws, "--trials=4", "--set=cluster.device=cpu")["script"]
    np.savez("train.npz", **blobs(30, seed=5))
    assert "the data" in refused(*draws, "--trials=4")
    for text, message in (('{"format": 3}', "upgrade singax"), ("[", "damaged")):
        write("s/sweep.json", text)
        assert message in refused(*draws, "--trials=4")


@pytest.mark.slow
def test_a_task_of_the_array_trains_its_trial_as_it_was_submitted():
    folder = "a b'c\"$(touch ran)`touch ran`\n#SBATCH --qos=x"
    words = [*RATES, f"--out={folder}", "--slurm", "--set=cluster.slurm.time=60"]
    script = cli_json(*words, "--partition=short")["script"]
    assert {"#SBATCH --array=1-3", "#SBATCH --time=60"} < set(script.splitlines())
    assert "#SBATCH --qos=x" not in script.splitlines()
    write("job.yaml", "spoiled")
    variables = {"SLURM_ARRAY_JOB_ID": "4711", "SLURM_ARRAY_TASK_ID": "2"}
    subprocess.run(["bash", f"{folder}/slurm/job.sh"], env=os.environ | variables, check=True)
    assert records(f"{folder}/002", "train")[0]["lr"] == 0.1 and not Path("ran").exists()
    write("job.yaml", JOB)
    Path("queued").touch()
    assert [t["state"] for t in cli_json(*words)["trials"]] == ["finished", "waiting", "waiting"]
    assert Path("submitted").read_text() == "\n"
    Path("queued").unlink()
    assert "--array=1,3\n" in cli_json(*words)["script"]


def test_a_files_slurm_setup_needs_trust():
    write("job.yaml", JOB + "cluster: {slurm: {setup: echo}}\n")
    assert "--trust" in refused(*RATES, "--slurm") and not Path("submitted").exists()
    assert cli("--trust", *RATES, "--slurm").exit_code == 0


def test_a_second_process_is_refused():
    with FileLock("s/.lock"):
        assert "another process" in refused(*RATES)


@pytest.mark.slow
def test_the_manuals_sweeps_are_sound():
    shutil.copyfile(ROOT / "configs/digits.yaml", "job.yaml")
    manual = (ROOT / "docs/sweeps.md").read_text().replace("\\\n", "")
    lines = re.findall("^singax (sweep .*)", manual, re.MULTILINE)
    scripts = [cli_json(*line.split(), "--slurm", "--dry-run")["script"] for line in lines]
    assert [re.findall("--array=(.*)", script) for script in scripts] == [
        [f"1-{n}"] for n in (6, 20, 5, 12)
    ]


def submitted(*words):
    """The jobs of a sweep's trials, as their processes read them."""
    cli_json(*words, "--slurm", "--out=s")
    return [singax.load_job(path) for path in sorted(Path("s/jobs").iterdir())]


def test_seeds_change_training_but_no_held_out_row_and_may_grow():
    fixed = ["data.validation=0.3", "data.test=0.2", "train.seed=7"]
    words = ["sweep", "job.yaml", *(f"--set={one}" for one in fixed), "--vary=updater.lr=1,2"]
    submitted(*words, "--seeds=2")
    jobs = submitted(*words, "--seeds=3")
    found = [(job.updater.lr, job.train.seed) for job in jobs]
    assert found == [(1, 7), (1, 8), (2, 7), (2, 8), (1, 9), (2, 9)]
    alone = job_data(singax.load_job("job.yaml", fixed)).fingerprints
    assert all(job_data(job).fingerprints == alone for job in jobs)
    assert "it had 6 trials" in refused(*words, "--seeds=2", "--out=s")
    assert "other --seeds or --folds" in refused(*words, "--folds=3", "--out=s")


@pytest.mark.parametrize("rule", ["group", "time"])
def test_folds_follow_the_rule_of_the_jobs_split(rule):
    np.savez("train.npz", **blobs(30), key=np.arange(30) // 2)
    test = f"--set=data.test={{fraction: 0.2, {rule}: key}}"
    splits = [job.data.validation for job in submitted("sweep", "job.yaml", test, "--folds=2")]
    assert [(s.folds, s.fold, getattr(s, rule)) for s in splits] == [(2, 1, "key"), (2, 2, "key")]


def test_settings_are_ranked_by_their_mean_and_one_that_failed_has_no_rank(monkeypatch):
    words = [*RATES, "--seeds=2"]
    statuses = {
        f"00{n}": Status(
            "finished" if loss else "diverged",
            result=Result("validation", 5, {"loss": loss}),
            tests={"test": {"loss": 1.0}},
        )
        for n, loss in enumerate([0.1, 0.9, 0.3, 0.5, 0.01, None], 1)
    }
    submitted(*words)
    monkeypatch.setattr(Sweep, "statuses", lambda _: statuses)
    found = cli_json(*words)
    assert [(s["rank"], s["values"]["updater.lr"], s["n"]) for s in found["settings"]] == [
        (1, "0.1", 2),
        (2, "0.001", 2),
        (None, "0.01", 1),
    ]
    spread = {"mean": 0.4, "std": np.std([0.3, 0.5], ddof=1), "n": 2}
    assert found["settings"][0]["validation"]["loss"] == pytest.approx(spread)
    assert found["best"] == "s/003"
    assert json.loads(Path("s/results.json").read_text())["settings"] == found["settings"]
    printed = cli(*words, "--output=table.csv").stdout
    assert "0.4 ± 0.14" in printed and "1 of 2" in printed and "diverged: 006" in printed
    with Path("table.csv").open(newline="") as file:
        best = next(csv.DictReader(file))
    assert float(best["validation loss std"]) == pytest.approx(spread["std"])
    assert "test" not in printed.replace("to test its", "") and not found["settings"][0]["tests"]


@pytest.mark.slow
@pytest.mark.parametrize("validation", ["0.3", "null"])
def test_seeds_alone_give_the_test_results_of_the_checkpoints_that_are_used(validation):
    words = ["sweep", "job.yaml", "--seeds=2", f"--set=data.validation={validation}", "--out=s"]
    if validation != "null":  # Make the best checkpoint an early one, which the log never tests.
        words += ["--set=train.monitor_mode=max", "--set=train.validate_every=1"]
    trained(*words)
    losses = [singax.load(run).evaluate()["test"]["loss"] for run in ("s/001", "s/002")]
    assert (losses[0] == pytest.approx(records("s/001", "test")[-1]["metrics"]["loss"])) == (
        validation == "null"
    )
    (setting,) = cli_json(*words)["settings"]
    expected = {"mean": np.mean(losses), "std": np.std(losses, ddof=1), "n": 2}
    assert setting["tests"]["test"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert bool(setting["validation"]) == (validation != "null")
    assert re.search(rf"^test +2 +{np.mean(losses):.4g} ±", cli(*words).stdout, re.MULTILINE)


@pytest.mark.slow
def test_cross_validation_gives_the_errors_of_each_folds_predictions_in_the_labels_units():
    x = np.random.default_rng(0).normal(size=24)
    write("t.csv", "x,y\n" + "".join(f"{v},{1000 * v**3}\n" for v in x))
    job = """\
        data:
          train: {type: csv, path: t.csv, label: y, standardise: [x, y]}
        net: [{name: out, type: dense, units: 1}, mse_loss]
        train: {epochs: 2, batch_size: 4}
        """
    write("job.yaml", job)
    trained(*(words := ["sweep", "job.yaml", "--folds=2", "--out=s"]))
    errors = []
    for run in map(singax.load, ("s/001", "s/002")):
        held = job_data(run.job).validation
        rows = np.array([held.position(row)[0].line - 2 for row in range(len(held))])
        estimates = run.predict({"x": x[rows]})["out"].ravel()
        errors.append(np.mean((estimates - 1000 * x[rows] ** 3) ** 2))
    found = cli_json(*words)
    assert found["metric"] == "mse_loss_in_units" and found["optimistic"]
    expected = {"mean": np.mean(errors), "std": np.std(errors, ddof=1), "n": 2}
    assert found["settings"][0]["validation"][found["metric"]] == pytest.approx(expected, rel=1e-3)
