"""No output overwrites a file that is read, and an existing output keeps its link and its mode."""

import os
import shutil
import stat
import threading
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from caffe_files import DEPLOY
from PIL import Image
from small_jobs import blobs, cli, cli_json, refusal, train, write

import singax
from singax.base.files import check_output, write_file
from singax.data.input_files import input_files
from singax.data.sources.array_files import Hdf5
from singax.data.sources.tables import Csv

TABLE = "a,b,kind\n" + "".join(f"{n},{n % 3},{'pq'[n % 2]}\n" for n in range(8))
BASE = """{
  "data": {
    "train": {"type": "csv", "path": "train.csv", "label": "kind"},
    "validation": {"type": "csv", "path": "held.csv", "label": "kind"}
  },
  "net": [{"name": "fc", "type": "dense", "units": 2}, "softmax_loss"],
  "train": {"steps": 1, "batch_size": 4, "init_from": "start.npz"}
}"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("outputs")):
        for name in ("train.csv", "held.csv", "few.csv", "other.csv"):
            write(name, TABLE)
        write("base.json", BASE)
        write("job.json", '{"extends": "base.json"}')
        write("data.json", '{"data": {"train": {"type": "random", "shape": [2], "classes": 2}}}')
        write("deploy.prototxt", DEPLOY)
        write("mine.py", "")
        np.savez("start.npz", **{"fc.weight": np.eye(2), "fc.bias": np.zeros(2)})
        train("job.json")
    return folder


@pytest.fixture
def project(trained):
    with chdir(trained):
        before = contents()
        yield
        after = contents()
        for path in after.keys() - before.keys():
            path.unlink()
        assert {path: after.get(path) for path in before} == before


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line, role",
    [
        ("predict run few.csv --output train.csv", "data that the run was trained with"),
        ("predict run few.csv --output new/../held.csv", "data that the run was trained with"),
        ("predict run few.csv --output train.csv --set data.train.path=other.csv", "trained with"),
        ("predict run few.csv --output other.csv --set data.train.path=other.csv", "training data"),
        ("predict run few.csv --output start.npz", "the weights that the job starts from"),
        ("draw job.json --output base.json", "a file that the job reads"),
        ("draw job.json --data data.json --output data.json", "a file that the job reads"),
        ("draw job.json --output run/run.json", "a part of run"),
        ("profile job.json --output train.csv", "the training data"),
        ("profile job.json --output job.json", "the job itself"),
        ("sweep job.json --vary updater.lr=1,2 --output held.csv", "a part of the job's data"),
    ],
)
def test_an_output_onto_a_file_that_is_read_is_refused(project, line, role):
    result = cli(*line.split())
    assert result.exit_code == 2 and role in result.stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "line, output, target",
    [
        ("predict run few.csv", "link.csv", "few.csv"),
        ("predict run few.csv", "link.npz", "run/metrics.jsonl"),
        ("export run", "link.safetensors", "start.npz"),
        ("export run", "link.onnx", "run/checkpoints/1/_CHECKPOINT_METADATA"),
        ("report run", "link.html", "train.csv"),
        ("report run", "link.html", "run/job.yaml"),
        ("draw deploy.prototxt", "link.svg", "deploy.prototxt"),
        ("--plugin mine.py draw job.json", "link.svg", "mine.py"),
    ],
)
def test_an_output_that_links_to_a_file_that_is_read_is_refused(
    project, link, line, output, target
):
    link(target, output)
    result = cli(*line.split(), "--output", output)
    assert result.exit_code == 2 and f"cannot write {output}: it is" in result.stderr
    assert f"({target})" in result.stderr


def test_the_second_file_of_an_export_is_checked_too(project):
    Path("model.stablehlo.json").symlink_to("train.csv")
    assert "(train.csv)" in refusal(singax.load("run").export, "model.stablehlo")


def test_the_library_refuses_as_the_commands_do(project):
    job = replace(singax.load_job(singax.load_job("job.json"), ["train.seed=1"]), name="changed")
    assert "a file that the job reads" in refusal(job.save, "base.json")
    assert "the training data" in refusal(job.save, "train.csv")
    assert "the job itself" in refusal(singax.draw(job).save, "job.json")
    source = Csv(path="few.csv")
    assert "also the input" in refusal(singax.load("run").predict_to_file, source, "few.csv")


def test_a_job_can_be_saved_over_its_own_file(project):
    shutil.copy("job.json", "copy.json")
    singax.load_job("copy.json", ["train.seed=7"]).save("copy.json")
    assert singax.load_job("copy.json").train.seed == 7


def test_files_that_a_list_or_a_folder_names_are_inputs_and_earlier_outputs_are_not():
    with h5py.File("rows.npz", "w") as file:
        file.update(blobs(3))
    listed = Hdf5(path=write("files.txt", "rows.npz\n"))
    assert Path("rows.npz").absolute() in input_files(listed, Path("rows.npz"))
    earlier = write("images/earlier.csv", "")
    Image.new("L", (2, 2)).save("images/a.png")
    os.link("images/a.png", "link.csv")
    assert list(input_files(Path("images"), Path("link.csv"))) == [Path("images/a.png")]
    assert not list(input_files(Path("images"), earlier))


@pytest.mark.parametrize(
    "line, name",
    [
        ("predict run few.csv", "run/out.csv"),
        ("predict run few.csv", "out.npz"),
        ("export run", "out.safetensors"),
        ("draw job.json", "out.svg"),
    ],
)
def test_a_link_is_written_through_and_the_mode_is_kept(project, line, name):
    (target := write("target", "old")).chmod(0o600)
    Path(name).symlink_to(target.absolute())
    assert "warnings" not in cli_json(*line.split(), "--output", name)
    assert Path(name).is_symlink() and target.read_bytes() != b"old"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_link_to_a_new_file_creates_it_with_the_usual_mode():
    Path("link").symlink_to("new")
    write_file(Path("link"), "text")
    assert Path("new").read_text() == "text"
    assert Path("new").stat().st_mode == write("usual", "").stat().st_mode


def test_a_pipe_gets_the_content_and_stays_a_pipe():
    os.mkfifo(pipe := Path("pipe.csv"))
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    write_file(pipe, "text")
    reader.join(30)
    assert received == ["text"] and pipe.is_fifo()


def test_what_is_printed_later_does_not_overwrite_an_output_to_standard_output(capfd):
    Path("out.csv").symlink_to("/dev/stdout")
    write_file(Path("out.csv"), "a,b\n")
    os.write(1, b"done\n")
    assert capfd.readouterr().out == "a,b\ndone\n"


def test_a_read_only_output_is_refused():
    (path := write("kept.csv", "old")).chmod(0o444)
    assert "it is read-only" in refusal(check_output, path, ())
