"""Whatever a command notes, guesses or warns of is listed once in its ``--json``."""

import json
from pathlib import Path

import pytest
from caffe_files import DEPLOY
from small_jobs import cli, cli_json, process, write, write_job


def test_an_importers_notes_are_printed_as_notes_and_listed():
    net = write("net.prototxt", DEPLOY + "\ndebug_info: true\n")
    (listed,) = cli_json("check", net)["warnings"]
    assert "debug_info has no effect" in listed and f"note: {listed}\n" in cli("check", net).stdout


def test_the_guesses_of_init_are_printed_once_and_listed():
    write("rows.csv", "a,kind\n" + "".join(f"{n % 7},{'pq'[n % 2]}\n" for n in range(40)))
    result = cli("init", "new", "--data", "rows.csv", "--json")
    found = json.loads(result.stdout)
    assert found["guesses"] and set(found["guesses"]) <= set(found["warnings"])
    assert result.stderr.count(found["guesses"][0]) == 1


IN_CHILDREN = """\
import logging, os, sys
if "train" in sys.argv:
    logging.getLogger("singax").warning("said by a child")
    if not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("status, rate", [(0, 0.1), (1, 1e38)])
def test_launch_lists_its_own_warnings_and_its_childrens(status, rate):
    write_job(), write("child.py", IN_CHILDREN)
    words = f"launch job.yaml --processes 1 --plugin child.py --set updater.lr={rate} --json"
    done = process(*words.split())
    restart, child = json.loads(done.stdout)["warnings"]
    assert done.returncode == status and "SIGKILL" in restart and child == "said by a child"


@pytest.mark.slow
def test_a_sweep_gives_its_trials_warnings_once():
    write_job(), write("child.py", IN_CHILDREN), Path("killed").touch()
    words = "sweep job.yaml --vary updater.lr=0.1,0.2 --set data.validation=0.3 --plugin child.py"
    result = cli(*words.split(), "--json")
    assert json.loads(result.stdout)["warnings"].count("said by a child") == 1
    assert result.stderr.count("said by a child") == 1
