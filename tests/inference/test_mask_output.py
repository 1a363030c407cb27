"""Predicted masks as PNG files."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score
from small_jobs import cli, write

import singax
from singax.base.errors import InputError
from singax.data.encodings.masks import fit_masks
from singax.data.sources.image_folder import ImageFolder
from singax.inference.output import masks

COLOURS = np.array([[0, 0, 0], [0, 0, 255], [255, 0, 0]], np.uint8)


def stripes(height, width):
    """Class 1 at the top left and class 2 at the bottom right, in whole quarters."""
    labels = np.zeros((height, width), np.uint8)
    labels[: height // 2, : width // 4], labels[height // 4 :, width // 2 :] = 1, 2
    return labels


def save(path, pixels, palette=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    picture.save(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose net reads each pixel's class from its colour."""
    folder = tmp_path_factory.mktemp("masks")
    save(folder / "photos/a.png", COLOURS[stripes(8, 8)])
    save(folder / "outlines/a.png", COLOURS[stripes(8, 8)])
    source = {"path": str(folder / "photos"), "masks": str(folder / "outlines"), "size": 8}
    net = [{"name": "logits", "type": "conv", "filters": 3, "kernel": 1}]
    net += [{"name": kind, "type": kind, "from": ["logits", "y"]} for kind in ("dice_loss", "iou")]
    job = {"data": {"train": {"type": "images", "resize": "stretch", **source}}, "net": net}
    job["train"] = {"steps": 1, "batch_size": 1}
    run = singax.train(singax.load_job(job), folder / "run", progress=False)
    weight = np.float32([[0, 0, 1], [0, 0, 0], [0, 1, 0]])[None, None]
    run.params = {"logits.weight": 10 * weight, "logits.bias": np.float32([5, 0, 0])}
    return run


def test_each_image_gets_a_mask_of_its_own_size_in_the_training_colours(trained, monkeypatch):
    monkeypatch.setattr(masks, "_MAX_CHUNK_ROWS", 2)
    sizes = {"a.png": (8, 8), "b.bmp": (16, 32), "deep/c.d.tif": (24, 8)}
    for name, size in sizes.items():
        save(f"new/{name}", COLOURS[stripes(*size)])
    assert trained.predict_to_file("new", "out") == 3
    for name, size in sizes.items():
        mask = np.asarray(Image.open(Path("out", name).with_suffix(".png")))
        assert mask.shape == (*size, 3)
        assert (mask != COLOURS[stripes(*size)]).any(-1).sum() <= 3  # the corners are rounded
    assert trained.predict_to_file("new/a.png", "one.png") == 1
    assert Path("one.png").read_bytes() == Path("out/a.png").read_bytes()


def test_masks_of_alike_names_stay_apart_and_inside_their_folder(trained, caplog):
    names = ["x/a.png", "x/a.bmp", "y/a.png", "x/a.png"]
    for name in names:
        save(f"pictures/{name}", COLOURS[stripes(8, 8)])
    Path("lists").mkdir()
    listed = write("lists/l.txt", "".join(f"../pictures/{name}\n" for name in names))
    assert trained.predict_to_file(listed, "out") == 4
    found = {str(path.relative_to("out")) for path in Path("out").rglob("*.png")}
    assert found == {"x/a.png", "x/a.bmp.png", "y/a.png", "x/a-2.png"}
    assert "2 masks have longer names" in caplog.text


@pytest.mark.parametrize(
    ("data", "output", "cause"),
    [
        ("new/images", "new/images", "mixed with the data in new/images"),
        ("new/images", "new/images/out", "mixed with the data"),
        ("new/images", "{training}/outlines", "mixed with the data"),
        ("new/images/a.png", "new/images", "it is an image or a mask of the data"),
        ("new", "new/masks", "it is an image or a mask of the data"),
        ("new/images", "linked", "it is an image or a mask of the data"),
        ("new/images", "file", "it is not a folder"),
        ("new/images", "one.png", "cannot write 2 masks to the one file"),
        ("new/images", "out.json", "(?s)its suffix should be.*for PNG masks"),
    ],
)
def test_no_mask_is_written_onto_or_among_the_data(trained, data, output, cause):
    for name in ("images/a", "images/b", "masks/a", "masks/b"):
        save(f"new/{name}.png", COLOURS[stripes(12, 12)])
    Path("linked").mkdir()
    os.link("new/images/a.png", "linked/b.png")
    write("file", "text")
    before = {path: path.read_bytes() for path in Path().rglob("*.png")}
    with pytest.raises(InputError, match=cause):
        trained.predict_to_file(data, output.format(training=Path(trained.path).parent))
    assert {path: path.read_bytes() for path in Path().rglob("*.png")} == before


@pytest.mark.parametrize(
    ("images", "truth", "given"),
    [
        ("d/photos", "d/outlines", "d"),
        ("images/val", "masks/val", "images/val"),
        ("t", "t_masks", "t"),
    ],
)
def test_eval_finds_the_masks_of_another_folder_and_gives_their_iou(trained, images, truth, given):
    said, true = np.random.default_rng(0).integers(0, 3, (2, 3, 8, 8))
    for number in range(3):
        save(f"{images}/{number}.png", COLOURS[said[number]])
    with pytest.raises(InputError, match="these images have no masks"):
        trained.evaluate(given)
    for number in range(3):
        save(f"{truth}/{number}.png", COLOURS[true[number]])
    expected = jaccard_score(true.ravel(), said.ravel(), average="macro")
    assert trained.evaluate(given)["test"]["iou"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("levels", "palette"),
    [
        (np.uint8([0, 255]), None),
        (np.uint8([1, 2, 3]), None),
        (np.uint8([0, 1, 2, 255]), np.arange(768, dtype=np.uint8)),
        (np.uint16([0, 300, 60000]), None),
        (np.uint8([[9, 9, 9], [0, 200, 0], [200, 0, 1]]), None),
    ],
)
def test_a_mask_is_drawn_as_the_training_masks_were(levels, palette):
    save("i/a.png", np.zeros((3, 4), np.uint8))
    save("m/a.png", levels[np.arange(12).reshape(3, 4) % len(levels)], palette)
    rows = ImageFolder(path=Path("i").absolute(), masks=Path("m").absolute()).read()
    encoding = fit_masks(rows, (3, 4), "stretch")
    encoding.image(encoding.encode("y", rows.columns["y"][np.arange(1)])[0]).save("drawn.png")
    drawn, original = Image.open("drawn.png"), Image.open("m/a.png")
    assert drawn.mode == original.mode and np.array_equal(drawn, original)
    assert np.array_equal(drawn.convert("RGB"), original.convert("RGB"))


@pytest.mark.parametrize(
    ("resize", "transforms", "seen"),
    [
        ("pad", [], np.s_[:]),
        ("crop", [], np.s_[:, 8:24]),
        ({"shorter": 16}, [], np.s_[4:12, 12:20]),
        ("stretch", [{"type": "centre_crop", "size": [4, 8]}], np.s_[4:12]),
        ("pad", [{"type": "resize", "size": 16}, {"type": "random_crop", "padding": 2}], np.s_[:]),
        ("stretch", [{"type": "random_resized_crop", "size": [16, 8]}], np.s_[:, 8:24]),
    ],
)
def test_a_mask_lines_up_with_its_image_whatever_was_cropped_or_padded(resize, transforms, seen):
    labels = stripes(16, 32)
    save("i/a.png", COLOURS[labels])
    save("m/a.png", labels)
    source = {"type": "images", "path": "i", "masks": "m", "size": 8, "resize": resize}
    section = singax.data.DataSection(train=source, transforms=transforms)
    data = singax.data.open_data(section, seed=0)
    y = singax.data.augment(section, data.schema, data.train.take([0]), training=False)["y"][0]
    frame = masks._Frame.after(section.transforms, data.schema).of_image((16, 32), data.schema)
    found, whole = masks._labels(np.eye(3)[np.asarray(y)], [0, 1, 2], frame, (16, 32))
    expected = np.zeros_like(labels)
    expected[seen] = labels[seen]
    assert (found != expected).sum() <= 4 and whole == (seen == np.s_[:])


def test_init_tells_the_masks_in_two_folders_of_any_names_when_asked_to_segment():
    for number in range(10):
        save(f"d/a/{number}.png", np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8))
        save(f"d/b/{number}.png", stripes(8, 8))
    assert cli("init", "job", "--data", "d", "--task", "segmentation").exit_code == 0
    assert singax.load_job("job").data.train.masks.name == "b"
