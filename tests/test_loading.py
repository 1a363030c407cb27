import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from caffe_files import (
    BIAS,
    DEPLOY,
    IMAGES,
    LABELS,
    NET,
    SOLVER,
    WEIGHT,
    mutated,
    probabilities,
    scores,
    write_mean,
    write_model,
    write_project,
)
from data.shorthand import image
from data.shorthand import write as write_bytes
from small_jobs import ROOT, cli, cli_json, refusal, write, write_job

import singax
from singax.cli.options import JobSource

CORPUS = ROOT.parent / "shared/corpus/caffe"
RGB = IMAGES[:, ::-1].transpose(0, 2, 3, 1)
PREPARED = (IMAGES - 90.0) * 0.01
FROZEN = ("--weights", "net.caffemodel", "--set", "updater.lr=1e-30", "--out", "run")


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.is_dir(), reason="Caffe's examples are not at hand")
@pytest.mark.parametrize("path", sorted(CORPUS.glob("*.prototxt")), ids=lambda path: path.stem)
def test_each_of_caffes_examples_passes_check_without_its_data(path):
    if "--input-shape" in (result := cli("check", path)).stderr:
        shape = {"cifar": "3,32,32", "siam": "2,28,28"}
        given = next((v for k, v in shape.items() if k in path.name), "1,28,28")
        result = cli("check", path, "--input-shape", given)
    assert result.exit_code == 0 and "is sound; to train, it needs data" in result.stdout


def test_a_solver_trains_as_by_hand_resumes_and_leaves_a_run_that_stands_alone():
    words = [
        "train",
        write_project("old"),
        "--root",
        "old",
        "--weights",
        write_model(),
        "--out",
        "run",
    ]
    assert "solver_mode: a hint only" in cli(*words, "--set", "train.steps=4").stdout
    assert cli_json(*words)["resumed_from"] == 4
    shutil.rmtree("old")
    weight, bias = WEIGHT.astype(np.float64), BIAS.astype(np.float64)
    for rows in np.arange(24).reshape(6, 4) % 11:
        x, now = PREPARED[rows].reshape(4, -1), {"weight": weight, "bias": bias}
        slope = (
            (probabilities(x, **now) - np.eye(3)[LABELS[rows]]) * (1 - scores(x, **now) ** 2) / 4
        )
        weight, bias = weight - 0.1 * slope.T @ x, bias - 0.1 * slope.sum(0)
    found = singax.load("run").predict({"data": IMAGES}, ["fc"])["fc"]
    np.testing.assert_allclose(found, scores(PREPARED, weight, bias), atol=1e-4)


def test_a_net_is_found_beside_its_solver_and_whatever_its_suffix():
    write("flat/net.prototxt", NET)
    result = cli("check", write("flat/solver.txt", SOLVER), "--input-shape", "3x4x5")
    assert result.exit_code == 0 and "using net.prototxt beside solver.txt" in result.stdout


def test_missing_data_can_be_checked_but_not_trained_on():
    solver = write_project(data=False)
    assert "--input-shape" in refusal(singax.load_job, solver)
    job = singax.load_job(solver, input_shape=(3, 4, 5))
    assert "there is no data to train on" in refusal(singax.train, job)
    message = cli("train", solver).stderr
    assert "net.prototxt:2: data/train does not exist" in message and ":4: data/test" in message
    assert not Path("runs").exists()


def test_a_solvers_missing_weights_stop_training_but_not_check():
    solver = write(write_project(), SOLVER + 'weights: "gone.caffemodel"')
    assert "gone.caffemodel cannot be found" in cli("check", solver).stdout
    assert "gone.caffemodel does not exist" in refusal(singax.train, singax.load_job(solver))


def test_a_database_can_be_moved_with_set():
    solver = write_project()
    Path("data/train").rename("moved")
    assert cli_json("check", solver, "--set", "data.train.path=moved")["rows"]["train"] == 11


def test_a_fragments_images_are_prepared_as_the_file_says():
    write_model()
    for number, pixels in enumerate(RGB):
        write_bytes(f"pictures/{LABELS[number]}/{number:02}.png", image(pixels))
    fragment = write("mine/data.yaml", "data: {train: {type: images, path: ../pictures}}")
    result = cli("train", write_project(data=False), "--data", fragment, *FROZEN)
    assert "no test data" in result.stdout and "shuffled" in result.stdout
    run, order = singax.load("run"), np.argsort(LABELS, kind="stable")
    for given in ("pictures", {"data": IMAGES[order]}, {"x": RGB[order]}):
        np.testing.assert_allclose(
            run.predict(given, ["fc"])["fc"], scores(PREPARED[order]), atol=1e-5
        )
    accuracy = (scores(PREPARED).argmax(1) == LABELS).mean()
    assert run.evaluate("pictures")["test"]["accuracy"] == pytest.approx(accuracy)


def test_a_fragments_images_take_the_size_of_the_nets_input():
    for number in range(6):
        pixels = np.full((9 + number, 20, 3), number, np.uint8)
        write_bytes(f"pictures/{number % 2}/{number}.png", image(pixels))
    fragment = write("mine.yaml", "data: {train: {type: images, path: pictures}}")
    found = cli_json("check", write("deploy.prototxt", DEPLOY), "--data", fragment)
    assert found["fields"]["data"][1:] == list(IMAGES.shape[1:])


@pytest.mark.parametrize(
    "arrays",
    [
        {"data": PREPARED, "label": LABELS},
        {"x": PREPARED.transpose(0, 2, 3, 1), "y": LABELS},
        {"x": PREPARED, "y": LABELS},
    ],
)
def test_a_fragments_floats_are_taken_as_they_are(arrays):
    write_model()
    np.savez("a.npz", **arrays)
    fragment = write("data.yaml", "train: {type: npz, path: a.npz}\ntest: {type: npz, path: a.npz}")
    found = cli_json("train", write_project(data=False), "--data", fragment, *FROZEN)
    loss = -np.log(probabilities(PREPARED)[np.arange(11), LABELS]).mean()
    assert found["metrics"]["test"]["loss"] == pytest.approx(loss, 1e-5)
    assert cli_json("eval", "run", "--data", "a.npz")["metrics"]["test"]["loss"] == pytest.approx(
        loss, 1e-5
    )


def test_a_mean_file_that_is_gone_is_computed_from_the_fragment():
    solver = write_project(net=NET.replace("mean_value: 90", 'mean_file: "gone"'), data=False)
    np.savez("a.npz", x=RGB, y=LABELS)
    job = singax.load_job(solver, data=write("data.yaml", "train: {type: npz, path: a.npz}"))
    (mean, _) = singax.data.open_data(job.data, seed=0).schema.statistics
    np.testing.assert_allclose(mean["mean"], IMAGES.mean(0).transpose(1, 2, 0).ravel(), 1e-6)


def test_a_fragment_replaces_the_data_of_our_own_job():
    job = write_job()
    fragment = write("f.yaml", "data: {train: {type: npz, path: test.npz}}\ntrain: {steps: 3}")
    found = cli_json("check", job, "--data", fragment)
    assert (found["rows"], found["steps"]) == ({"train": 7}, 3)


def test_a_forks_layer_is_mapped_or_cut_off():
    net = write("net.prototxt", DEPLOY.replace('"TanH"', '"Squash"').replace('"Softmax"', '"Mine"'))
    assert cli("check", net).exit_code == 2
    found = cli_json("check", net, "--map-layer", "Squash=sigmoid", "--until", "fc")
    assert [layer["type"] for layer in found["layers"]] == ["flatten", "dense", "sigmoid"]
    assert '"sigmod", which is no layer' in cli("check", net, "--map-layer", "Squash=sigmod").stderr


def test_what_cannot_be_used_is_refused_by_name():
    solver = write_project()
    write("big.caffemodel", "version https://git-lfs.github.com/spec/v1\n")
    for words, cause in [
        ([solver, "--weights", write("a.solverstate", "")], "is a .solverstate"),
        ([solver, "--weights", "big.caffemodel"], "Git LFS pointer"),
        ([solver, "--weights", write_model(weight=WEIGHT[:, :50])], '"fc"'),
        (["big.caffemodel"], "with --weights"),
        ([solver, "--cluster", "c.conf"], "--cluster cannot be used with a caffe job"),
        ([write_job(), "--until", "fc1"], "--until cannot be used with a singax job"),
        ([solver, "--input-shape", "3,4,4"], "the data's rows are [3, 4, 5]"),
        ([solver, "--input-shape", "3,0"], "whole numbers above 0"),
        ([solver, "--stage", "val"], 'names the stage "val"'),
        ([solver, "--root", "nowhere"], "no such folder"),
        ([write("empty.prototxt", "# nothing")], "the file is empty"),
        ([write("huge.prototxt", DEPLOY.replace("4, 5", "99999999, 99999999"))], "too many values"),
    ]:
        result = cli("check", *words)
        assert result.exit_code == 2 and cause in result.stderr, result.stderr


def test_the_options_can_be_spelled_again_for_another_process():
    source = JobSource(
        "a.conf", ["x=1"], weights=[Path("a"), Path("b")], input_shape="1,2", level=0
    )
    expected = [
        "a.conf",
        "--set=x=1",
        "--weights=a",
        "--weights=b",
        "--input-shape=1,2",
        "--level=0",
    ]
    assert source.argv() == expected


@pytest.mark.slow
def test_our_own_jobs_load_without_protobuf():
    program = (
        "import singax, sys; singax.load_job('job.yaml'); print('google.protobuf' in sys.modules)"
    )
    write_job()
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.slow
def test_damaged_files_give_a_job_or_an_input_error():
    solver = write_project(net=NET.replace("mean_value: 90", 'mean_file: "mean"'))
    write_mean("mean", np.zeros((3, 4, 5)))
    random, jobs = np.random.default_rng(0), 0
    words = [
        b"0",
        b"-1",
        b"4294967295",
        b'""',
        b'"\\0"',
        b"}",
        b'top: "data"',
        b"crop_size: 9",
        b"\n",
    ]
    turns = int(os.environ.get("SINGAX_FUZZ_TURNS", 100))
    for _ in range(turns):
        file = [solver, Path("models/net.prototxt")][random.integers(2)]
        whole = file.read_bytes()
        file.write_bytes(mutated(whole, random, words))
        with suppress(singax.InputError):
            jobs += bool(singax.load_job(solver))
        file.write_bytes(whole)
    assert 0 < jobs < turns


@pytest.mark.slow
@pytest.mark.parametrize("x", [IMAGES, RGB], ids=["first", "last"])
def test_a_fragments_bytes_are_cropped_and_scaled_in_either_layout(x):
    solver = write_project(net=NET.replace("mean_value", "crop_size: 2 mean_value"), data=False)
    np.savez("a.npz", x=x, y=LABELS)
    write_model(weight=WEIGHT[:, :12])
    fragment = write("data.yaml", "train: {type: npz, path: a.npz}\ntest: {type: npz, path: a.npz}")
    found = cli_json("train", solver, "--data", fragment, *FROZEN)["metrics"]["test"]["loss"]
    chances = probabilities(PREPARED[:, :, 1:3, 1:3], weight=WEIGHT[:, :12])
    assert found == pytest.approx(-np.log(chances[np.arange(11), LABELS]).mean(), 1e-5)


def test_a_crop_gives_the_shape_of_missing_data():
    solver = write_project(net=NET.replace("mean_value: 90", "crop_size: 2"), data=False)
    assert "in rows of [3, 2, 2]" in cli("check", solver).stdout
    assert "in rows of [1, 4, 4]" in cli("check", solver, "--input-shape", "1,4,4").stdout


def test_the_markers_of_a_merge_are_recognised():
    net = write("net.prototxt", f"<<<<<<< HEAD\n{DEPLOY}")
    assert "resolve the conflict" in refusal(singax.load_job, net)


@pytest.mark.slow
def test_a_plain_job_loads_and_trains_without_the_importers():
    write_job()
    write("other.yaml", "data: {train: {type: npz, path: test.npz}}")
    assert cli("train", "job.yaml", "--out", "first").exit_code == 0
    singax.load("first").export("first.safetensors")
    program = textwrap.dedent("""
        import sys, singax
        from singax.cli.app import app

        singax.load_job("job.yaml", ["updater.lr=0.2"], data="other.yaml")
        options = "--data other.yaml --weights first.safetensors --set train.steps=1".split()
        app(["check", "job.yaml", *options], standalone_mode=False)
        app(["train", "job.yaml", *options, "--out", "second"], standalone_mode=False)
        print([name for name in sys.modules if name.startswith("singax.importers")])
    """)
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "starting from first.safetensors" in output and Path("second/run.json").exists()
    assert output.splitlines()[-1] == "[]"
