"""The manual's recipe for image files, with an export's metadata, reproduces `predict`."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from inference.test_export import model_of
from PIL import Image
from small_jobs import ROOT


@pytest.fixture
def prepare():
    recipe = re.search(
        r"from io .*?def prepare.*?\n\n\n", (ROOT / "docs/export.md").read_text(), re.DOTALL
    )
    exec(recipe[0], names := {"np": np})
    return names["prepare"]


def write_images():
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    noise = rng.integers(0, 256, (75, 131, 4), np.uint8)
    Path("f/a").mkdir(parents=True)
    Image.fromarray(noise[..., :3]).save("f/a/plain.jpg")
    Image.fromarray(noise[..., :3]).save("f/a/turned.jfif", "JPEG", exif=exif)
    Image.fromarray(noise[:9, :7, 0]).save("f/a/small.jpg")
    Image.fromarray(noise).save("f/a/clear.png")
    Image.fromarray(noise[..., 0].astype(np.uint16) * 200).save("f/a/deep.png")
    Image.fromarray(noise[..., 0] / np.float32(300)).save("f/a/float.tif")
    Image.fromarray(noise[..., 0]).save("f/a/turned.tif", exif=exif)
    return sorted(Path("f/a").iterdir())


@pytest.mark.parametrize(
    ("resize", "channels"),
    [
        ("crop", 3),
        ("pad", 1),
        ("stretch", 3),
        ("opencv", 3),
        ({"shorter": 11, "filter": "bicubic", "centre": "round"}, 3),
    ],
)
def test_the_recipe_gives_the_model_what_predict_gives_it(prepare, resize, channels):
    paths = write_images()
    source = {
        "type": "images",
        "path": "f",
        "size": [8, 10],
        "resize": resize,
        "channels": channels,
    }
    if resize == "opencv":
        source = {"type": "adapted", "source": source, "fields": {"x": "x"}, "pixels": "bgr"}
    data = {"train": source, "transforms": [{"type": "centre_crop", "size": 6}]}
    run = model_of(
        {"data": data, "net": [{"name": "out", "type": "flatten"}], "train": {"steps": 1}}
    )
    run.export("m.onnx", ["out"])
    session = onnxruntime.InferenceSession("m.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])["x"]
    rows = np.stack([prepare(path, about, session.get_inputs()[0].shape[1:]) for path in paths])
    (found,) = session.run(["out"], {"x": rows})
    tolerance = 1.001 if resize == "opencv" else 1e-6  # A half level may be rounded either way.
    np.testing.assert_allclose(found, run.predict("f", ["out"])["out"], atol=tolerance)
