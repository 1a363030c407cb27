"""Any name that the file system allows may be in the path of a run, of its job or of its data."""

import os
import random
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from small_jobs import assert_same_run, blobs, cli, cli_json, slow, train, write_job

import singax
from singax.base.files import shell_word

PARTS = [
    *"[]*?{}'\"`\\ \t\n%#&;:$!~-=,()<>|",
    *["[v1]", "[!a]", "**", "{a,b}", "${x}", "$(x)", "%20", "%s", "a: b", " #", "..x", "run"],
    *["é", "e\u0301", "実験", "ר", "🙂", ".orbax-checkpoint-tmp", ".__lock"],
]


def random_name(rng):
    return "".join(rng.choices(PARTS, k=rng.randint(2, 6)))


class Interrupt(singax.Callback):
    def on_step(self, training):
        if training.step == 6:
            signal.raise_signal(signal.SIGTERM)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return train(write_job(folder=folder), folder / "run")


def trains_resumes_and_predicts(project, out, plain):
    with pytest.raises(singax.Interrupted) as stopped:
        train(write_job(folder=project), out, callbacks=[Interrupt()])
    program, *words = shlex.split(str(stopped.value).partition("to go on, run: ")[2])
    assert program == "singax" and cli_json(*words)["resumed_from"] == 6
    assert_same_run(out, plain.path)
    x = blobs(5)["x"]
    np.testing.assert_equal(singax.load(out).predict(x), plain.predict(x))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_a_run_with_a_random_name_trains_resumes_and_predicts(seed, plain):
    rng = random.Random(seed)
    project = Path(random_name(rng)).absolute()
    trains_resumes_and_predicts(project, project / random_name(rng), plain)


@pytest.mark.parametrize("out", ["proj [v1]/run", slow("-run")])
def test_brackets_are_no_pattern_and_a_dash_is_no_flag(out, plain):
    trains_resumes_and_predicts(".", out, plain)


@pytest.mark.slow
def test_a_run_whose_data_is_in_a_folder_with_a_latin_1_name_opens(plain):
    trains_resumes_and_predicts(os.fsdecode(b"caf\xe9"), "run", plain)


def test_a_parquet_file_with_a_latin_1_name_is_refused_for_that():
    (path := Path(os.fsdecode(b"caf\xe9.parquet"))).touch()
    result = cli("init", "job", "--data", path)
    assert result.exit_code == 2 and "path is not UTF-8" in result.stderr


def test_a_shell_reads_a_printed_path_as_the_same_path():
    names = [random_name(random.Random(seed)) for seed in range(300)]
    script = "printf '%s\\0' " + " ".join(map(shell_word, names))
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    words = os.fsdecode(printed).split("\0")[:-1]
    assert list(map(Path, words)) == list(map(Path, names))
    assert not any(word.startswith("-") for word in words)
