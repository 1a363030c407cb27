import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from caffe_files import (
    DEPLOY,
    IMAGES,
    LABELS,
    WEIGHT,
    probabilities,
    scores,
    write_mean,
    write_model,
    write_project,
)
from data.shorthand import image
from data.shorthand import write as write_bytes
from small_jobs import arrays, cli, cli_json, refusal, write

import singax
from singax.job.sections.train import InitFrom

RGB = IMAGES[:, ::-1].transpose(0, 2, 3, 1)
MEAN = np.array([10, 20, 30]).reshape(3, 1, 1)


def converted(*words, out="model"):
    net = write("deploy.prototxt", DEPLOY)
    cli_json("convert", net, "--weights", write_model(), "--out", out, *words)
    return singax.load(out)


def pictures(images=RGB):
    for number, pixels in enumerate(images):
        write_bytes(f"pictures/{number:02}.png", image(pixels))
    return "pictures"


def test_arrays_go_in_as_they_are_and_a_blobs_name_means_its_last_value():
    run, x = converted(), IMAGES / 255
    assert list(run.predict(x)) == ["prob"]
    np.testing.assert_allclose(run.predict({"data": x})["prob"], probabilities(x), atol=1e-5)
    np.testing.assert_allclose(run.predict(x, ["fc"])["fc"], scores(x), atol=1e-5)
    assert "[channels, height, width]" in refusal(run.predict, RGB)


def test_images_are_refused_until_their_preparation_is_given():
    assert "--channel-order, --mean, --scale" in refusal(converted().predict, pictures())
    run = converted("--mean", "10,20,30", "--scale", "1/128", out="bgr")
    expected = probabilities((IMAGES - MEAN) / 128)
    np.testing.assert_allclose(run.predict("pictures")["prob"], expected, atol=1e-5)
    run = converted("--channel-order", "RGB", "--scale", "1e-2", out="rgb")
    expected = probabilities(IMAGES[:, ::-1] / 100)
    np.testing.assert_allclose(run.predict("pictures")["prob"], expected, atol=1e-5)


def test_a_larger_mean_image_sets_the_size_and_the_folder_stands_alone():
    mean = np.random.default_rng(0).uniform(0, 200, (3, 6, 9))
    write("names.txt", "\ufeffcrane\r\n=cat, small\r\ncrane\r\n\r\n")
    converted(
        "--mean", write_mean("m.binaryproto", mean), "--scale", "0.01", "--classes", "names.txt"
    )
    for name in ("m.binaryproto", "names.txt", "deploy.prototxt", "net.caffemodel"):
        Path(name).unlink()
    Path("model").rename("moved")
    cli_json(
        "predict",
        "moved",
        pictures(np.pad(RGB, [(0, 0), (1, 1), (2, 2), (0, 0)])),
        "--output",
        "p.csv",
    )
    heading, *rows = csv.reader(Path("p.csv").read_text().splitlines())
    assert heading == ["file", "class", "p_crane (0)", "p_=cat, small", "p_crane (2)"]
    expected = probabilities((IMAGES - mean[:, 1:5, 2:7]) * 0.01)
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, atol=1e-5)


def test_the_job_is_short_and_an_edit_takes_effect():
    converted("--scale", "0.5")
    text = Path("model/job.yaml").read_text()
    assert (
        len(text.splitlines()) < 22
        and yaml.safe_load(text)["train"]["init_from"] == "weights.safetensors"
    )
    write(
        "model/job.yaml",
        text.replace(
            "- {type: scale, factor: 0.5}",
            "- {type: mean, value: 3}\n  - {type: scale, factor: 0.01}",
        ),
    )
    found = singax.load("model").predict(IMAGES)["prob"]
    np.testing.assert_allclose(found, probabilities((IMAGES - 3.0) / 100), atol=1e-5)


def test_exports_hold_the_preparation_and_the_weights():
    run = converted("--mean", "10,20,30", "--scale", "0.01")
    run.export("model.onnx")
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": np.float32(IMAGES)})
    np.testing.assert_allclose(found, probabilities((IMAGES - MEAN) / 100), atol=1e-5)
    run.export("back.caffemodel")
    cli_json("convert", "deploy.prototxt", "--weights", "back.caffemodel", "--out", "again")
    np.testing.assert_array_equal(singax.load("again").params["fc.weight"], WEIGHT.T)


def test_a_deploy_net_can_be_evaluated_and_fine_tuned():
    converted("--mean", "90", "--scale", "0.01")
    np.savez("a.npz", x=RGB, y=LABELS)
    before = cli_json("eval", "model", "--data", "a.npz")["metrics"]["test"]["accuracy"]
    assert before == pytest.approx((scores((IMAGES - 90.0) / 100).argmax(1) == LABELS).mean())
    assert "there is no data to train on" in cli("train", "model").stderr
    fragment = write("f.yaml", "train: {type: npz, path: a.npz}\ntest: {type: npz, path: a.npz}")
    found = cli_json(
        "train", "model", "--data", fragment, "--set", "updater.lr=0.02", "--out", "run"
    )
    assert found["metrics"]["test"]["accuracy"] == 1 > before


def test_a_converted_solver_is_the_same_job():
    solver = write_project()
    cli_json("convert", solver, "--weights", write_model(), "--out", "model")
    ours, theirs = (singax.load_job(job, {"train.init_from": None}) for job in ("model", solver))
    assert ours.to_dict() == theirs.to_dict()
    accuracy = (scores((IMAGES[:6] - 90.0) / 100).argmax(1) == LABELS[:6]).mean()
    assert singax.load("model").evaluate()["test"]["accuracy"] == pytest.approx(accuracy)
    assert "for a net without data" in cli("convert", solver, "--mean", "1", "--out", "m").stderr


def test_a_model_without_weights_says_so():
    cli("convert", write("deploy.prototxt", DEPLOY), "--out", "model")
    np.save("x.npy", IMAGES)
    assert "they are untrained" in cli("predict", "model", "x.npy", "--output", "p.npz").stderr


def test_mistakes_write_nothing():
    net = write("deploy.prototxt", DEPLOY)
    for words, cause in [
        (["--mean", "1,2"], "2 numbers, but there are 3 channels"),
        (["--mean", "gone.npy"], "gone.npy does not exist"),
        (["--scale", "1/0"], "--scale takes a number"),
        (["--size", "3"], "is less than"),
        (["--channel-order", "gbr"], "bgr or rgb"),
        (["--classes", write("names.txt", "a\nb")], "names 2 classes, and the net gives 3"),
    ]:
        result = cli("convert", net, "--out", "model", *words)
        assert result.exit_code == 2 and cause in result.stderr, result.stderr
    assert not Path("model").exists()
    assert "is not empty" in cli("convert", net, "--out", ".").stderr


def test_a_newer_or_damaged_folder_is_refused():
    converted()
    stored = json.loads(Path("model/model.json").read_text())
    write("model/model.json", json.dumps(stored | {"format": 99}))
    assert "upgrade singax" in refusal(singax.load, "model")
    write("model/model.json", "[]")
    assert "damaged" in refusal(singax.load, "model")


def test_training_starts_from_arrays_and_resumes():
    start = InitFrom(arrays={"fc.weight": WEIGHT.T})
    job = {
        "data": {"train": arrays(x=IMAGES.reshape(11, -1) / 255, y=LABELS)},
        "net": [{"name": "fc", "type": "dense", "units": 3}, "softmax_loss"],
        "updater": {"type": "sgd", "lr": 1e-30},
    }
    for steps in (1, 2):
        train = {"steps": steps, "batch_size": 4, "init_from": start}
        singax.train(job | {"train": train}, "run", progress=False)
    np.testing.assert_allclose(singax.load("run").params["fc.weight"], WEIGHT.T)


def test_scores_on_a_map_of_one_cell_are_classes():
    pool = 'type: "Pooling" pooling_param { pool: AVE global_pooling: true }'
    net = (
        DEPLOY[: DEPLOY.index("layer")] + f'layer {{ name: "fc" bottom: "data" top: "fc" {pool} }}'
    )
    cli_json(
        "convert", write("d.prototxt", net + DEPLOY[DEPLOY.rindex("layer") :]), "--out", "model"
    )
    run = singax.load("model")
    assert run.predict(IMAGES)["prob"].shape == (11, 3, 1, 1)
    np.testing.assert_array_equal(run.predict_table(IMAGES)["class"], LABELS)


def test_inputs_without_a_common_first_size_are_given_whole():
    inputs = 'top: "a" top: "b" input_param { shape { dim: [3, 2] } shape { dim: [1, 2] } }'
    joined = 'bottom: "a" bottom: "b" top: "c" concat_param { axis: 0 }'
    net = f'layer {{ type: "Input" {inputs} }} layer {{ name: "c" type: "Concat" {joined} }}'
    cli_json("convert", write("d.prototxt", net), "--out", "model")
    rows = np.arange(8.0).reshape(4, 2)
    found = singax.load("model").predict({"a": rows[:3], "b": rows[3:]})
    np.testing.assert_array_equal(found["c"], rows, strict=False)
    assert found["c"].shape == (4, 2)
