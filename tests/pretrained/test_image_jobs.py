"""Image models in a job: what they bring to its data, and what its export says of that."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from pretrained import image_cases as cases
from safetensors.numpy import load_file
from small_jobs import ROOT, cli, slow, write

import singax
from singax.inference.model_conversion import convert_model
from singax.job import job_data

FOLDER = {"type": "images", "path": "photos"}
DIGITS = {"type": "digits"}


@pytest.fixture(autouse=True)
def photos():
    Path("photos").mkdir()
    for name in ("ant", "bee"):
        cases.write_images(f"photos/{name}")


def job(case, source=FOLDER, transforms=(), **entry):
    model = {"type": "pretrained", "model": str(cases.write_model(case)), **entry}
    return {
        "data": {"train": source, "transforms": list(transforms)},
        "net": [model, {"name": "logits", "type": "dense", "units": 2}, "softmax_loss"],
        "updater": {"type": "adamw", "lr": 0.01},
        "train": {"steps": 2, "batch_size": 2},
    }


def transform_types(content):
    return [each.type_name for each in singax.load_job(content).data.transforms]


@pytest.mark.parametrize("case", cases.CASES)
def test_the_data_gets_the_librarys_pixel_values(case):
    loaded = singax.load_job(job(case, transforms=["mirror"]))
    data = job_data(loaded)
    batch = singax.data.augment(
        loaded.data, data.schema, data.train.take(np.arange(2)), training=False
    )
    expected = cases.answers(case)["pixel_values"].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(batch["x"], expected, atol=1e-5)


def test_a_size_of_the_jobs_own_keeps_the_share_that_is_cropped():
    source = singax.load_job(job("resnet", FOLDER | {"size": 32})).data.train
    assert (source.size, source.resize.shorter, source.resize.filter) == ((32, 32), 38, "bicubic")
    assert singax.load_job(job("resnet", FOLDER | {"resize": "pad"})).data.train.resize == "pad"


def test_grey_arrays_are_resized_and_given_three_channels():
    assert transform_types(job("resnet", DIGITS)) == ["grey_to_rgb", "resize", "normalise"]
    assert job_data(singax.load_job(job("resnet", DIGITS))).schema.fields["x"].shape == (16, 16, 3)
    own = [{"type": "random_resized_crop", "size": 9}]
    assert transform_types(job("resnet-base", DIGITS, own)) == ["random_resized_crop", "normalise"]


def test_the_jobs_own_scaling_is_kept_and_warned_of_if_it_differs(caplog):
    same = [
        {"type": "scale", "factor": 4, "offset": -1},
        {"type": "normalise", "mean": 1, "std": 2},
    ]
    assert transform_types(job("vit", transforms=same)) == ["scale", "normalise"]
    assert "scale them otherwise" not in caplog.text
    assert transform_types(job("vit", transforms=["normalise"])) == ["normalise"]
    assert "scale them otherwise" in caplog.text


@pytest.mark.parametrize("case", ["dinov2", slow("vit"), slow("dinov2-base"), slow("resnext")])
def test_export_gives_a_converted_models_arrays_back(case):
    convert_model(str(cases.write_model(case)), Path("converted"))
    singax.load("converted").export("back", format="transformers")
    found, original = load_file("back/model.safetensors"), cases.weights(case)
    assert found.keys() == original.keys()
    for name in original.keys() - {"embeddings.mask_token"}:
        np.testing.assert_array_equal(found[name], original[name], name)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "entry"), [("vit-base", {"lora": 2}), ("resnet", {})])
def test_an_export_has_the_runs_size_normalisation_and_classes(case, entry, caplog):
    content = job(case, FOLDER | {"size": 20}, ["normalise"], **entry)
    run = singax.train(content, out="run")
    run.export("back", format="transformers")
    assert "cannot state" not in caplog.text
    assert "bee" in json.dumps(json.loads(Path("back/config.json").read_text()))
    convert_model("back", Path("again"))
    ours, theirs = singax.load("again").predict("photos"), run.predict("photos")
    assert cases.error(ours["logits"], theirs["logits"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("key", ["resize: pad", "channels: 1"])
def test_a_converted_model_trains_on_a_folder_and_warns_of_steps_that_it_cannot_export(key):
    convert_model(str(cases.write_model("dinov2-base")), Path("converted"), size=[9])
    data = write("data.yaml", f"data: {{train: {{type: images, path: photos, {key}}}}}")
    done = cli("train", "converted", "--data", data, "--out", "run", "--set", "train.batch_size=2")
    assert done.exit_code == 0, done.output
    assert singax.load_job("run").data.train.size == (9, 9)
    assert (
        "cannot state" in cli("export", "run", "--format", "transformers", "--output", "b").output
    )


@pytest.mark.slow
def test_the_recipe_for_photos_runs_with_a_small_model_of_the_same_name():
    cases.write_model("dinov2-base", "facebook/dinov2-small")
    for name in ("ant", "bee"):
        cases.write_images(f"photos/{name}/more")
    cases.write_images("new")
    page = (ROOT / "docs/how-to/photos.md").read_text()
    for line in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        done = cli(*line.split()[1:])
        assert done.exit_code == 0, done.output
    heading, *rows = Path("classes.csv").read_text().splitlines()
    assert (heading, len(rows)) == ("file,class,p_ant,p_bee", 2)


@pytest.mark.parametrize("beside", [False, True])
def test_init_fine_tunes_on_a_table_of_paths_with_the_librarys_pixel_values(beside):
    case, files = next(iter(cases.CASES)), sorted(Path("photos/ant").iterdir())
    rows = [f"{files[n % 2]},{n % 7 if beside else 0},{'ab'[n % 2]}" for n in range(30)]
    data = write("t.csv", "\n".join(["photo,age,label", *rows]))
    assert cli("init", "job", "--data", data, "--model", cases.write_model(case)).exit_code == 0
    loaded = singax.load_job("job", {"data.validation": None, "data.test": None, "predict": {}})
    assert ("x" in singax.compile(loaded).fields) == beside
    data = job_data(loaded)
    batch = singax.data.augment(loaded.data, data.schema, data.train.take([0, 1]), training=False)
    expected = cases.answers(case)["pixel_values"].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(batch["image"], expected, atol=1e-5)
