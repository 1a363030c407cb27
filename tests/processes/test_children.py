import signal
import subprocess
import sys

import pytest
from small_jobs import ROOT

from singax.processes.children import Supervisor
from singax.processes.signals import StopSignals

WAITS = """
import signal, sys, time
from singax.processes.lifeline import watch_lifeline
signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(76))
print(watch_lifeline(save_first=sys.argv[1] == "True"), "jax" in sys.modules)
while True:
    time.sleep(0.01)
"""


def waiting_child(supervisor, save_first=True):
    argv = [sys.executable, "-c", WAITS, str(save_first)]
    child = supervisor.start(argv, stdout=subprocess.PIPE, environment={"PYTHONPATH": str(ROOT)})
    with child.stdout:
        assert child.stdout.readline() == b"True False\n"
    return child


def next_exit(supervisor):
    for _ in range(2000):
        if child := supervisor.wait():
            return child
    supervisor.kill()
    pytest.fail("no child has exited")


@pytest.mark.parametrize(("forward_as", "status"), [(None, 76), (signal.SIGTERM, 75)])
def test_a_stop_signal_is_forwarded_to_every_child(forward_as, status):
    with StopSignals() as signals:
        supervisor = Supervisor(signals, forward_as)
        children = {waiting_child(supervisor), waiting_child(supervisor)}
        assert supervisor.wait() is None and not supervisor.stopping
        signal.raise_signal(signal.SIGUSR1)
        assert {next_exit(supervisor), next_exit(supervisor)} == children
    assert supervisor.stopping and {child.returncode for child in children} == {status}


@pytest.mark.parametrize(("save_first", "status"), [(True, 75), (False, 1)])
def test_a_released_child_ends_by_itself(save_first, status):
    supervisor = Supervisor()
    waiting_child(supervisor, save_first)
    supervisor.release()
    assert next_exit(supervisor).returncode == status


@pytest.mark.parametrize("signals", [None, StopSignals()])
def test_killed_children_are_gone_when_kill_returns(signals):
    supervisor = Supervisor(signals)
    child = waiting_child(supervisor)
    supervisor.kill()
    assert child.returncode == -signal.SIGKILL
