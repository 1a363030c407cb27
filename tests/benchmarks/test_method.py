"""Rounds, ratios and tables; and the command, on the smallest net."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.tables import Spread, Table, geometric_means
from benchmarks.workers import Contender, Pool, alternate, ranked
from benchmarks.workloads import MODERN, WORKLOADS, chosen

SCRIPT = Path(__file__).parents[2] / "scripts" / "benchmark"


def test_the_order_of_turns_reverses_each_round():
    turns = []
    workers = {k: SimpleNamespace(turn=lambda _, k=k: turns.append(k)) for k in "abc"}
    alternate(workers, 3, 0.1)
    assert "".join(turns) == "abccbaabc"


def test_a_setting_that_is_far_behind_leaves_the_trial():
    seconds = {"slow": [9], "unsteady": [1.1, 0.9, 1.1], "steady": [1, 1, 1]}
    workers = {k: SimpleNamespace(turn=lambda _, k=k: seconds[k].pop(0)) for k in seconds}
    assert ranked(workers, 0.1) == ["unsteady", "steady", "slow"]


def test_nets_are_chosen_by_name_by_group_or_by_job_file():
    assert chosen("gpt") == [MODERN["gpt"]]
    assert chosen("modern") == list(MODERN.values())
    assert [net.job for net in chosen(str(MODERN["gpt"].job))] == [MODERN["gpt"].job]
    with pytest.raises(ValueError, match='"gtp" is neither a job file nor one of modern'):
        chosen("gtp")


def test_ratios_are_taken_within_rounds():
    assert Spread.of_ratios([2, 30, 4], [1, 10, 4]) == Spread(median=2, low=1, high=3)


def test_a_geometric_mean_needs_every_net():
    two, eight = Spread(2, 1, 3), Spread(8, 7, 9)
    rows = [{"net": "a", "ms": 1.0, "x": two, "y": two}, {"net": "b", "ms": 2.0, "x": eight}]
    assert geometric_means("mean", rows) == {"net": "mean", "x": Spread(pytest.approx(4), 2, 8)}


def test_a_skipped_peer_leaves_empty_cells():
    rows = [{"net": "a", "ms": 1234.5}, {"net": "b", "peer": Spread(2, 1, 3), "ms": 0.01234}]
    assert Table("Title", rows).markdown().splitlines()[2:] == [
        "| net | peer | ms |",
        "| --- | --- | --- |",
        "| a |  | 1,234 |",
        "| b | **2.00** (1.00 to 3.00) | 0.0123 |",
    ]


def test_a_missing_peer_is_skipped_with_a_notice(capsys):
    with closing(Pool()) as pool:
        assert pool.start({"Peer": Contender("absent", "training", WORKLOADS["mlp"])}, "cpu") == {}
    assert "skipping Peer on mlp: No module named" in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_starts_with_its_own_environment():
    with closing(Pool()) as pool:
        workers = pool.worker("numpy", 0, {"MALLOC_ARENA_MAX": "7"}), pool.worker("numpy")
        seen = [each._process.submit(os.getenv, "MALLOC_ARENA_MAX").result() for each in workers]
    assert seen == ["7", os.getenv("MALLOC_ARENA_MAX")]


@pytest.mark.slow
def test_the_command_prints_one_json_object():
    options = ["--sections=scaling", "--nets=mlp", "--batch=2", "--seconds=0.01", "--json"]
    environment = {**os.environ, "SINGAX_PYTHON": sys.executable}
    done = subprocess.run([SCRIPT, *options], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["sections"]["scaling"]["rows"]
    assert (row["net"], row["batch"]) == ("mlp", 2)
    assert "| mlp | 2 |" in done.stderr
