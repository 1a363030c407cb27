"""Runs that start their own processes."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from small_jobs import JOB, SINGAX, assert_close, train, write, write_job

import singax

pytestmark = pytest.mark.slow

PLUGIN = """\
import singax
from singax.layers import Layer

@singax.register_layer("double")
class Double(Layer):
    def __call__(self, params, state, inputs, context):
        return [2 * inputs[0]], state
"""


def groups_of(driver):
    found = {child: child.cmdline() for child in driver.children()}
    return {argv[-1]: child for child, argv in found.items() if ".dask_worker" in str(argv)}


def living(processes, seconds):
    """Those that have not ended after so long. Nothing may be there to reap an orphan."""

    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def test_a_killed_worker_costs_the_run_nothing_and_no_process_stays(caplog):
    class Killer(singax.Callback):
        def on_start(self, training):
            self.groups = groups_of(psutil.Process())

        def on_record(self, training, record):
            if record.step == 4:
                self.groups["worker-0"].kill()
                self.groups["server-0"].terminate()  # only the driver decides when a server stops

    job, killer = write_job(), Killer()
    run = train(job, "apart", {"cluster": {"worker_groups": 2, "max_staleness": 0}}, [killer])
    assert_close(run.params, train(job, "together").params)
    assert "worker group 0 at tcp://127.0.0.1" in caplog.text and "1 go on" in caplog.text
    assert len(killer.groups) == 3 and not living(killer.groups.values(), 0)


def test_a_run_with_a_plugin_keeps_to_loopback_and_its_processes_end_with_a_killed_driver():
    write("double.py", PLUGIN)
    write_job(
        JOB.replace("tanh", "double").replace("steps: 15", "steps: 1e6").replace("0.1,", "0.001,")
    )
    argv = [
        *SINGAX,
        "--plugin",
        "double.py",
        "train",
        "job.yaml",
        "--set",
        "cluster.worker_groups=2",
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step ") for line in process.stdout)
            driver = psutil.Process(process.pid)
            everyone = [driver, *driver.children(recursive=True)]
            sockets = [one for member in everyone for one in member.net_connections("inet")]
        finally:
            os.kill(process.pid, signal.SIGKILL)
    assert len(everyone) == 4 and sum(one.status == psutil.CONN_LISTEN for one in sockets) >= 4
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}
    assert not living(everyone, 30)
