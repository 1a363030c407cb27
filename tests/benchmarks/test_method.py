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
from benchmarks.workers import Contender, Pool, alternate
from benchmarks.workloads import WORKLOADS

SCRIPT = Path(__file__).parents[2] / "scripts" / "benchmark"


def test_the_order_of_turns_reverses_each_round():
    turns = []
    workers = {k: SimpleNamespace(turn=lambda _, k=k: turns.append(k)) for k in "abc"}
    alternate(workers, 3, 0.1)
    assert "".join(turns) == "abccbaabc"


def test_ratios_are_taken_within_rounds():
    assert Spread.of_ratios([2, 30, 4], [1, 10, 4]) == Spread(median=2, low=1, high=3)


def test_a_geometric_mean_needs_every_net():
    two, eight = Spread(2, 1, 3), Spread(8, 7, 9)
    rows = [{"net": "a", "ms": 1.0, "x": two, "y": two}, {"net": "b", "ms": 2.0, "x": eight}]
    assert geometric_means("mean", rows) == {"net": "mean", "x": pytest.approx(4)}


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
def test_the_command_prints_one_json_object():
    options = ["--sections=scaling", "--nets=mlp", "--batch=2", "--seconds=0.01", "--json"]
    environment = {**os.environ, "SINGAX_PYTHON": sys.executable}
    done = subprocess.run([SCRIPT, *options], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["sections"]["scaling"]["rows"]
    assert (row["net"], row["batch"]) == ("mlp", 2)
    assert "| mlp | 2 |" in done.stderr
