"""The commands that docs/performance.md opens with run."""

import re
from pathlib import Path

import pytest
from small_jobs import ROOT, cli

pytestmark = pytest.mark.slow


def test_bench_and_profile_print_what_the_page_says():
    Path("configs").symlink_to(ROOT / "configs")
    page = (ROOT / "docs/performance.md").read_text()
    commands = re.findall(r"^singax ((?:bench|profile) \S+) +#", page, re.MULTILINE)
    bench, profile = (cli(*command.split(), "--seconds", "0") for command in commands)
    assert bench.exit_code == profile.exit_code == 0
    assert bench.stdout.startswith("step_ms")
    (header,) = re.findall(r"^layer +type +kernel .*", page, re.MULTILINE)
    assert header.split() in [line.split() for line in profile.stdout.splitlines()]
