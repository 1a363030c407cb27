"""The examples of docs/kernels.md run."""

import re
import shlex
from pathlib import Path

from small_jobs import ROOT, cli

PAGE = (ROOT / "docs/kernels.md").read_text()


def example(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return code


def test_check_shows_the_native_kernels_until_they_are_turned_off(instruction_sets):
    Path("configs").symlink_to(ROOT / "configs")
    lines = example("sh").splitlines()
    on, off = (cli(*shlex.split(line, comments=True)[1:]) for line in lines)
    assert on.exit_code == off.exit_code == 0
    assert "native" in on.stdout and "native" not in off.stdout


def test_the_python_example_chooses_winograd(instruction_sets):
    names = {}
    exec(example("python"), names)
    assert names["y"].shape == (8, 16, 16, 32)
