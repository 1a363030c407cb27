"""The batch script is really run, under stand-ins for Slurm's commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from small_jobs import JOB, ROOT, cli, cli_json, refusal, write, write_job

import singax
from singax.distributed.slurm import submit
from singax.job.sections.slurm import SlurmSection
from singax.runs.folder import RunFolder

FAKES = {
    "sbatch": 'echo "$@" >> "$CALLS/sbatch"; echo "Welcome"; echo "4711;cluster"',
    "srun": 'while [[ $1 == --* ]]; do echo "$1" >> "$CALLS/srun"; shift; done; exec "$@"',
    "squeue": 'echo "${STATE:-RUNNING}"',
    "scontrol": 'echo "$@" >> "$CALLS/scontrol"',
}
AWKWARD = "a b'c\"d\\e%j $(touch ran) `touch ran`;{0}\n#SBATCH --qos=x\r\n#PBS -q y é"


@pytest.fixture(autouse=True)
def _fake_slurm(tmp_path, monkeypatch):
    """Nothing else is on the path, so no test can reach a cluster that happens to be there."""
    for name, body in FAKES.items():
        write(f"bin/{name}", f"#!/bin/bash\n{body}\n").chmod(0o755)
    for name in ("bash", "mkdir", "touch", "sleep"):
        Path("bin", name).symlink_to(shutil.which(name))
    Path("calls").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))


def calls(command):
    path = Path(os.environ["CALLS"], command)
    return path.read_text().splitlines() if path.exists() else []


def execute(run="run", **variables):
    environment = os.environ | {"SLURM_JOB_ID": "4711"} | variables
    return subprocess.run(["bash", Path(run, "slurm/job.sh").absolute()], env=environment, cwd="/")


def directives(script):
    lines = [line for line in script.split("\n") if line.startswith(("#SBATCH", "#PBS"))]
    return [word for line in lines for word in shlex.split(line)[1:]]


def test_the_keys_become_options_and_flags_replace_them():
    section = SlurmSection(
        partition="gpu", account=1234, nodes=2, gpus="a100:4", cpus=8, memory="1.5GiB", time="1-0"
    )
    flags = {"partition": "short", "notice": 300, "options": ["--comment=two words", "--exclusive"]}
    script = submit(
        section, ["x"], "run", name="n", processes=8, overrides=flags, dry_run=True
    ).script
    assert " ".join(directives(script)) == (
        "--job-name=n --partition=short --account=1234 --nodes=2 --ntasks-per-node=4 "
        "--gpus-per-node=a100:4 --cpus-per-task=8 --mem=1536M --time=1-0 --signal=USR1@300 "
        "--output=/dev/null --requeue --comment=two words --exclusive"
    )
    assert not Path("run").exists() and not calls("sbatch")


@pytest.mark.parametrize(
    ("status", "variables", "requeued"),
    [
        (0, {}, False),
        (1, {}, False),
        (2, {}, False),
        (137, {}, False),
        (75, {}, True),
        (138, {}, True),
        (75, {"STATE": "COMPLETING"}, False),
        (75, {"SLURM_RESTART_COUNT": "2"}, True),
        (75, {"SLURM_RESTART_COUNT": "3"}, False),
    ],
)
def test_only_a_run_that_stopped_to_save_is_requeued(status, variables, requeued):
    submit(SlurmSection(requeues=3), ["bash", "-c", f"exit {status}"], "run", name="n")
    assert execute(**variables).returncode == status
    assert calls("scontrol") == ["requeue 4711"] * requeued


def test_a_job_of_an_array_requeues_itself_alone():
    found = submit(None, ["bash", "-c", "exit 75"], "run", name="n", array="1-3%2")
    execute(SLURM_ARRAY_JOB_ID="4711", SLURM_ARRAY_TASK_ID="3")
    assert "--array=1-3%2" in directives(found.script) and calls("scontrol") == ["requeue 4711_3"]
    assert list(Path().glob(found.log)) == [Path("run/slurm/4711_3.log")]


def test_the_script_outlives_a_signal_to_all_while_the_task_saves():
    task = "trap 'sleep 0.2; touch saved; exit 75' TERM; kill -TERM $PPID $$; sleep 9"
    submit(None, ["bash", "-c", task], "run", name="n")
    assert execute().returncode == 75
    assert Path("saved").exists() and calls("scontrol") == ["requeue 4711"]


def test_setup_lines_reach_the_tasks_and_a_failed_one_ends_the_job():
    command = ["bash", "-c", "echo $GREETING"]
    found = submit(SlurmSection(setup="export GREETING=hello"), command, "run", name="n")
    assert execute().returncode == 0 and Path(found.log).read_text() == "hello\n"
    submit(SlurmSection(setup=["false", "export GREETING=again"]), command, "run", name="n")
    assert execute().returncode == 1 and Path(found.log).read_text() == "hello\n"


@pytest.mark.parametrize("text", [AWKWARD, AWKWARD.partition("\n")[0]])
def test_users_text_stays_text(text, monkeypatch):
    Path(text).mkdir()
    monkeypatch.chdir(text)
    command = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))", text, ""]
    found = submit(None, command, text, name=text)
    assert execute(text).returncode == 0
    assert json.loads(Path(text, "slurm/4711.log").read_text()) == [text, ""]
    name = text.replace("\n", " ").replace("\r", " ")
    assert directives(found.script)[0] == f"--job-name={name}"
    assert len(directives(found.script)) == 6 and "\r" not in found.script
    assert not list(Path("..").rglob("ran"))


def test_the_log_of_a_run_at_a_url_is_in_the_working_folder():
    assert submit(None, ["x"], "gs://bucket/run", name="n").log == "slurm/4711.log"


def test_a_missing_sbatch_and_its_refusal_are_explained():
    write("bin/sbatch", "#!/bin/bash\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
    message = refusal(submit, None, ["x"], "run", name="n")
    assert "invalid partition" in message and "run/slurm/job.sh" in message
    Path("bin/sbatch").unlink()
    assert "cannot run sbatch" in refusal(submit, None, ["x"], "run", name="n")


@pytest.mark.parametrize(
    ("flags", "processes", "cause"),
    [
        ({"nodes": 2}, 3, "3 processes do not divide among 2 nodes"),
        ({"gpus": "4"}, 3, "the 4 GPUs of a node do not divide among its 3 processes"),
        ({"gpus": "all"}, 1, "a type and a count"),
        ({"time": "4h"}, 1, "hours:minutes:seconds"),
        ({"time": "2:30"}, 1, "the time limit of 150 s leaves none"),
        ({"partition": "a\nb"}, 1, "one line"),
        ({"options": ["-q high"]}, 1, "one long option"),
        ({"options": ["--time=5"]}, 1, "written from the key time"),
        ({"options": ["--array=1-9"]}, 1, "would clash"),
    ],
)
def test_impossible_requests_are_refused_before_anything_is_written(flags, processes, cause):
    assert cause in refusal(
        submit, None, ["x"], "run", name="n", processes=processes, overrides=flags
    )
    assert not Path("run").exists()


def test_a_time_of_day_in_yaml_stays_a_time_limit():
    job = singax.load_job(write_job(JOB + "cluster: {slurm: {time: 12:00:00, gpus: 4}}\n"))
    job.save("again.yaml")
    assert singax.load_job("again.yaml").cluster.slurm == SlurmSection(time="12:00:00", gpus="4")


def test_the_manuals_example_runs_and_names_every_key():
    manual = (ROOT / "docs/slurm.md").read_text()
    command, settings = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)
    write_job(JOB + settings)
    script = cli(*command.split()[1:]).stdout
    assert {"--gpus-per-node=4", "--qos=high"} < set(directives(script))
    assert "\nmodule load cuda\n" in script
    assert all(f"`{key}`" in manual for key in SlurmSection.model_fields)


def test_launch_submits_a_script_that_trains_beside_its_log():
    words = "launch", write_job(), "--out", "my run", "--set", "train.steps=3"
    assert "--time goes with --slurm" in cli(*words, "--time", "60").stderr
    assert cli(*words, "--slurm", "--dry-run").stdout.startswith("#!/bin/bash\n#SBATCH")
    assert cli_json(*words, "--slurm", "--time", "60")["job_id"] == 4711
    assert execute("my run").returncode == 0
    assert RunFolder("my run").checkpoints.steps() == [3]
    assert "finished at step 3" in Path("my run/slurm/4711.log").read_text()
