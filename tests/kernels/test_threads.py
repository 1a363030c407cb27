import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from singax import kernels

HERE = Path(__file__).parent


def digests(threads):
    # With MALLOC_PERTURB_, glibc fills new memory with the complement: here floats of about -1e38.
    settings = {"PJRT_NPROC": str(threads), "MALLOC_PERTURB_": "1" if threads > 1 else "0"}
    command = [sys.executable, HERE / "every_kernel.py"]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


@pytest.mark.slow
def test_the_bits_depend_on_neither_threads_nor_other_callers_nor_stale_memory(instruction_sets):
    expected = digests(1)[0]
    for threads in (3, 64):
        for found in digests(threads):
            assert found == expected


@pytest.mark.slow
def test_a_team_works_on_any_pool(instruction_sets, tmp_path):
    csrc, program = Path(kernels.__file__).with_name("csrc"), tmp_path / "team_checks"
    sources = HERE / "team_checks.cc", csrc / "core/team.cc"
    subprocess.check_call(["c++", "-std=c++17", "-pthread", f"-I{csrc}", *sources, "-o", program])
    subprocess.check_call([program], timeout=60)
