"""A stranger's job file or run folder runs no code, unless a flag says that it may."""

import json
import pickle
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from small_jobs import JOB, cli, cli_json, refusal, train, write, write_job

import singax
from singax.job.trust import check_slurm_trusted
from singax.prepare.checks import check_groups_can_start
from singax.processes import children

PLUGIN = """\
import pathlib, singax
pathlib.Path("ran").touch()

@singax.register_layer("theirs")
class Theirs(singax.layers.Tanh):
    pass
"""


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ("{worker_groups: 2, scheduler: 'tcp://127.0.0.1:PORT'}", ["train"]),
        ("{slurm: {setup: [touch ran]}}", ["launch", "--slurm"]),
        ("{slurm: {options: [--comment=x]}}", ["launch", "--slurm"]),
    ],
)
def test_a_file_cannot_set_the_keys_that_run_code(cluster, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with socket.socket() as deaf:  # were the check to fail, the run could reach nothing else
        deaf.bind(("127.0.0.1", 0))
        cluster = cluster.replace("PORT", str(deaf.getsockname()[1]))
        result = cli(*words, write_job(f"{JOB}cluster: {cluster}\n"))
    assert result.exit_code == 2 and "job.yaml:13: cluster." in result.stderr
    assert "--trust" in result.stderr


def test_changing_a_job_in_python_does_not_make_its_file_trusted():
    cluster = "cluster: {worker_groups: 2, scheduler: 'tcp://127.0.0.1:1', slurm: {setup: [a]}}"
    job = replace(singax.load_job(write_job(f"{JOB}{cluster}\n")), name="changed")
    for changed in (job, singax.load_job(job, {"train.steps": 3})):
        assert "job.yaml:13: cluster.scheduler" in refusal(check_groups_can_start, changed, 1)
        assert "job.yaml:13: cluster.slurm.setup" in refusal(check_slurm_trusted, changed)
    own = job.cluster.model_copy(update={"scheduler": "tcp://127.0.0.1:2"})
    check_groups_can_start(replace(job, cluster=own), 1)
    check_groups_can_start(singax.load_job(job, {"cluster.scheduler": "tcp://127.0.0.1:1"}), 1)


def test_a_run_that_names_a_plugin_needs_the_flag():
    train(write_job())
    write("run/theirs.py", PLUGIN)
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["job"]["net"][1]["type"] = "theirs"
    write("run/run.json", json.dumps(manifest))
    Path("run/job.yaml").unlink()
    result = cli("eval", "run")
    assert 'unknown type "theirs"' in result.stderr and not Path("ran").exists()
    assert (
        cli_json("--plugin", "run/theirs.py", "eval", "run")["step"] == 15 and Path("ran").exists()
    )


@pytest.mark.parametrize("key", ["data.train.path", "train.init_from"])
def test_pickles_are_not_opened(key):
    np.savez("objects.npz", x=np.array([Payload()]))
    Path("weights.pkl").write_bytes(pickle.dumps(Payload()))
    for name in ("objects.npz", "weights.pkl"):
        assert cli("check", write_job(), "--set", f"{key}={name}").exit_code == 2
    assert not Path("ran").exists()


def test_started_processes_do_not_import_from_the_working_folder(monkeypatch):
    monkeypatch.setattr("singax.base.plugins._plugins", [])
    write("typer.py", PLUGIN)
    subprocess.run([*children.singax_argv(), "--version"], check=True)
    assert not Path("ran").exists()
