import os
from pathlib import Path

import pytest
from small_jobs import process, write_job


def warnings_of_a_run(cache):
    result = process("bench", write_job(), "--seconds=0", env=os.environ | {"SINGAX_CACHE": cache})
    assert result.returncode == 0 and "step_ms" in result.stdout
    return [line for line in result.stderr.splitlines() if "cache" in line.lower()]


@pytest.mark.slow
def test_a_damaged_cache_warns_once_and_mends_itself():
    assert warnings_of_a_run("cache") == []
    entries = list(Path("cache/compiled").glob("*-cache"))
    assert len(entries) >= 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:50])
    assert len(warnings_of_a_run("cache")) == 1
    assert all(entry.stat().st_size > 50 for entry in entries if entry.exists())


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_warns_once():
    Path("file").touch()  # permissions would not stop root
    assert len(warnings_of_a_run("file/cache")) == 1
