"""Writing a Slurm batch script that requeues itself, submitting it, and querying the queue."""

import logging
import math
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Interrupted, Problems, RunError
from singax.base.files import display_path, replacing, writing
from singax.base.position import Position
from singax.job.sections.slurm import SlurmSection
from singax.job.validation import validate

log = logging.getLogger("singax")

FOLDER = "slurm"
"""The subfolder of a run folder that holds the batch script and each submission's log."""

_SBATCH_SECONDS = 300
_SQUEUE_SECONDS = 60

_SCRIPT = """\
#!/bin/bash
{directives}

# Slurm would read % and \\ in the name of a log, and would not make its folder.
mkdir -p {folder} || exit
exec >>{folder}/"{job}.log" 2>&1
# Slurm signals the tasks too, and this shell must outlive them while they save.
trap : TERM USR1
export PYTHONUNBUFFERED=1
set -e
cd {working_folder}
{setup}set +e

{srun}
status=$?

# {saved}: the run saved and stopped. 138, 143: the signal came before it had begun.
case $status in
  {saved} | 138 | 143) ;;
  *) exit "$status" ;;
esac
# In any other state Slurm has decided already: the job was cancelled, or it is requeued.
if [ "$(squeue --noheader --jobs="{job}" --format=%T)" != RUNNING ]; then
  exit "$status"
elif [ "${{SLURM_RESTART_COUNT:-0}}" -ge {requeues} ]; then
  echo "singax: the limit of {requeues} requeues is reached; submit the job again to go on"
  exit "$status"
fi
echo "singax: back into the queue"
scontrol requeue "{job}"
exit "$status"
"""


@dataclass(frozen=True)
class Submission:
    """A Slurm batch script, with its job ID and the path of its log unless this was a dry run."""

    script: str
    job_id: int | None = None
    log: str | None = None

    def __str__(self) -> str:
        if self.job_id is None:
            return self.script.removesuffix("\n")
        return f"submitted Slurm job {self.job_id}; its log will be {self.log}"


def submit(
    section: SlurmSection | None,
    command: Sequence[str],
    run: str | os.PathLike[str],
    *,
    name: str,
    processes: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    array: str | None = None,
    dry_run: bool = False,
) -> Submission:
    """Submit a Slurm job in which every task runs ``command``.

    Args:
        section: The job's ``cluster.slurm``, or None for its defaults.
        run: The run folder. If it is a URL, the script and the log go under the working folder.
        name: The job's name in the queue.
        processes: The number of tasks over all nodes; by default one on each node.
        overrides: Values that replace those of ``section``.
        array: The indices of a job array, as in ``1-4,7%2``.
        dry_run: Only return the script, and write nothing.
    """
    section = _overridden(section or SlurmSection(), overrides or {})
    folder = (Path(FOLDER) if "://" in str(run) else Path(run) / FOLDER).absolute()
    script = _batch_script(section, command, folder, name, processes or section.nodes, array)
    if dry_run:
        return Submission(script)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with writing(folder / "job.sh"), replacing(folder / "job.sh") as scratch:
        scratch.write_text(script, "utf-8")
    job_id = _sbatch(folder / "job.sh")
    log_name = f"{job_id}_*.log" if array else f"{job_id}.log"
    return Submission(script, job_id, display_path(folder / log_name))


def node_count(section: SlurmSection | None, overrides: Mapping[str, Any]) -> int:
    """The number of nodes that ``cluster.slurm`` asks for once ``overrides`` are applied."""
    return overrides.get("nodes") or (section.nodes if section else 1)


def is_queued(job_id: int) -> bool:
    """Whether a Slurm job, or any task of a job array, is still pending or running."""
    argv = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%T"]
    try:
        done = subprocess.run(argv, capture_output=True, timeout=_SQUEUE_SECONDS)
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False
    # For a job that it has forgotten, squeue fails and prints nothing on standard output.
    return bool(done.stdout.strip())


def _batch_script(
    section: SlurmSection,
    command: Sequence[str],
    folder: Path,
    name: str,
    processes: int,
    array: str | None,
) -> str:
    """A batch script that runs ``command`` in each task, and requeues the job if a signal stops it."""
    # A task that has saved exits with a status other than 0, and the rest may still be saving.
    srun = ["srun", "--kill-on-bad-exit=0", "--export=ALL"]
    if processes > 1:
        srun.append("--label")
    if section.cpus:  # some releases of srun do not take this over from sbatch
        srun.append(f"--cpus-per-task={section.cpus}")
    options = _sbatch_options(section, name, processes)
    if array:
        options.append(f"--array={array}")
    return _SCRIPT.format(
        directives="\n".join(map(_directive, options)),
        # One job of an array has the number of the whole array, and would requeue them all.
        job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if array else "$SLURM_JOB_ID",
        folder=_shell_quote(str(folder)),
        working_folder=_shell_quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in section.setup),
        srun=" ".join(srun) + " \\\n  " + " ".join(map(_shell_quote, command)),
        saved=Interrupted.exit_status,
        requeues=section.requeues,
    )


def _overridden(section: SlurmSection, overrides: Mapping[str, Any]) -> SlurmSection:
    problems, values = Problems(), section.model_dump() | dict(overrides)
    at = Position("the command line")
    changed = validate(SlurmSection.model_validate, values, "cluster.slurm", at, problems)
    problems.check()
    assert changed
    return changed


def _sbatch_options(section: SlurmSection, name: str, processes: int) -> list[str]:
    values = {
        "job-name": "".join(letter if letter.isprintable() else " " for letter in name)[:200],
        "partition": section.partition,
        "account": section.account,
        "nodes": section.nodes,
        "ntasks-per-node": _tasks_per_node(section, processes),
        "gpus-per-node": section.gpus,
        "cpus-per-task": section.cpus,
        "mem": section.memory and f"{math.ceil(section.memory / 2**20)}M",
        "time": section.time,
        "signal": f"USR1@{section.notice}",
        "output": "/dev/null",
    }
    given = [f"--{option}={value}" for option, value in values.items() if value]
    return [*given, "--requeue" if section.requeues else "--no-requeue", *section.options]


def _tasks_per_node(section: SlurmSection, processes: int) -> int:
    tasks, left_over = divmod(processes, section.nodes)
    if left_over or tasks < 1:
        raise InputError(
            f"{processes} processes do not divide among {section.nodes} nodes",
            hint="change --processes or --nodes",
        )
    if section.gpus and (gpus := int(section.gpus.rpartition(":")[2])) % tasks:
        raise InputError(
            f"the {gpus} GPUs of a node do not divide among its {tasks} processes",
            hint="leave out --processes: one process uses all the GPUs of its node",
        )
    return tasks


def _directive(option: str) -> str:
    """The ``#SBATCH`` line for an option, quoted by sbatch's rules, which are not the shell's."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII):
        # In sbatch a backslash escapes even inside quotes.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _shell_quote(text: str) -> str:
    """Quote text for Bash on a single line, since sbatch reads ``#SBATCH`` lines even inside quotes."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(text)
    )
    return f"$'{escaped}'"


def _sbatch(script: Path) -> int:
    """Submit a batch script, and return the ID of its job."""
    try:
        done = subprocess.run(
            ["sbatch", "--parsable", str(script)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SBATCH_SECONDS,
        )
    except OSError as error:
        raise InputError(
            f"cannot run sbatch: {error.strerror}",
            hint="run this on a login node of the cluster; --dry-run prints the script anywhere",
        ) from None
    except subprocess.TimeoutExpired:
        message = (
            f"sbatch gave no answer in {_SBATCH_SECONDS} s; see with squeue if it took the job"
        )
        raise RunError(message) from None
    # Sites print notices of their own around the answer, which is `<id>` or `<id>;<cluster>`.
    answer = re.search(r"^(\d+)(;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode or not answer:
        raise InputError(
            "sbatch did not take the job",
            detail=(done.stderr + done.stdout).strip() or f"its exit status is {done.returncode}",
            hint=f"the script is {display_path(script)}",
        )
    for line in done.stderr.splitlines():
        log.warning("%s", line)
    return int(answer[1])
