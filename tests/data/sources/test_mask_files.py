"""Segmentation masks in image files."""

from pathlib import Path

import numpy as np
import pytest
from data.shorthand import everything, flat, image, opened, refusal, stored, write
from data.sources.test_images import tar
from PIL import Image, ImageFilter
from small_jobs import cli

import singax
from singax.inference.inputs import read_input
from singax.starter import write_starter
from singax.starter.infer_config import infer_config

LABELS = np.random.default_rng(0).integers(0, 3, (4, 6)).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 0, 200], [200, 0, 0]], np.uint8)
SOURCE = {"type": "images", "path": "d/images", "masks": "d/masks"}


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(colours.tobytes())
    return picture


def write_pairs(*masks):
    for number, mask in enumerate(masks):
        write(f"d/images/{number}.png", image(COLOURS[LABELS]))
        write(f"d/masks/{number}_mask.png", image(mask))


@pytest.mark.parametrize(
    ("masks", "classes"),
    [
        ([LABELS], None),
        ([LABELS.astype(np.uint16)], None),
        ([with_palette(LABELS, COLOURS[::-1])], None),
        ([LABELS * 100], ("0", "100", "200")),
        ([COLOURS[LABELS]], ("0", "#0000c8", "#c80000")),
        (
            [with_palette(2 - LABELS, COLOURS[::-1]), with_palette(LABELS, COLOURS)],
            ("0", "#0000c8", "#c80000"),
        ),
    ],
    ids=["grey", "16-bit", "palette", "spread", "colour", "two palettes"],
)
def test_a_mask_file_gives_each_pixel_a_class_through_cropping_and_resizing(masks, classes):
    write_pairs(*masks)
    schema = stored(opened(SOURCE | {"size": 8}).schema)
    found = everything(opened(SOURCE, schema=schema).train)["y"]
    assert (found == LABELS[:, 1:5].repeat(2, 0).repeat(2, 1)).all() and found.dtype == np.int32
    assert schema.fields["y"].classes == classes


def test_eval_and_predict_take_a_folder_of_images_beside_masks():
    write_pairs(LABELS)
    schema = opened(SOURCE).schema
    assert everything(read_input("d", schema, ["x", "y"]))["y"].tolist() == [LABELS.tolist()]
    assert len(read_input("d", schema, ["x"])) == 1


def test_init_takes_a_list_of_several_0s_and_1s_for_several_labels():
    write_pairs(LABELS)
    listed = write("l.txt", "d/images/0.png 1 0\nd/images/0.png 1 1\n" * 10)
    job = singax.load_job(write_starter(Path("job"), Path(listed))[0])
    assert job.net.by_name["loss"].layer.type_name == "sigmoid_loss"
    assert singax.compile(job).signatures["test"]["logits"].outputs[0].shape[1:] == (2,)


def test_a_list_names_each_images_mask():
    write_pairs(LABELS > 0)
    source = {"type": "image_list", "path": write("d/l.txt", "images/0.png masks/0_mask.png")}
    np.testing.assert_array_equal(everything(opened(source).train)["y"][0], LABELS > 0)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("images/1.png", flat(1), "d/images/1.png: row 1: this image has 0 masks in d/masks"),
        ("masks/0_mask.png", image(LABELS.T), "the mask is [6, 4], and its image [4, 6]"),
        ("masks/0_mask.png", image(LABELS, "JPEG"), "0_mask.png: row 0: the mask is a JPEG"),
        ("masks/0_mask.png", flat(0), "need 2 to 256 different labels, and have 1"),
    ],
    ids=["missing", "size", "lossy", "blank"],
)
def test_an_unusable_mask_is_named(name, content, expected):
    write_pairs(LABELS)
    write(f"d/{name}", content)
    assert expected in refusal(opened, SOURCE)


def test_a_label_that_training_lacks_is_refused():
    write_pairs(LABELS * 100)
    write("other/0.png", image(LABELS * 50))
    assert "label 50, which no training" in refusal(
        opened, SOURCE, test=SOURCE | {"masks": "other"}
    )


def test_images_beside_masks_are_no_classes_to_init_and_draw_a_warning_as_such(caplog):
    write_pairs(*[np.where(np.eye(4, 6), 255, LABELS).astype(np.uint8)] * 10)
    job = singax.load_job(write_starter(Path("job"), Path("d"))[0])
    assert job.net.by_name["loss"].layer.ignore == 255 and not caplog.text
    assert singax.compile(job).signatures["test"]["logits"].outputs[0].shape[1:] == (4, 6, 3)
    opened({"type": "images", "path": "d"})
    assert '"images" and "masks" are read as classes' in caplog.text


@pytest.mark.slow
def test_the_job_of_init_learns_the_masks():
    write_pairs(*[LABELS * 100] * 20)
    job = singax.load_job(write_starter(Path("job"), Path("d"))[0], {"train.epochs": 40})
    run = singax.train(job, "run", progress=False)
    assert (run.predict("d/images")["logits"].argmax(-1) == LABELS).all()
    assert cli("predict", "run", "d/images", "--output", "p.csv").exit_code == 0
    first = Path("p.csv").read_text().splitlines()[1]
    assert first.split(",") == ["0.png", *map(str, LABELS.ravel() * 100)]


@pytest.mark.parametrize("blended", [True, False])
def test_many_levels_are_warned_of_if_they_only_blend_an_edge(blended, caplog):
    disc = Image.fromarray(np.uint8(255) * (np.hypot(*np.ogrid[-40:40, -40:40]) < 30))
    squares = np.arange(25, dtype=np.uint8).reshape(5, 5).repeat(4, 0).repeat(4, 1)
    write("d/images/0.png", flat(0, (20, 20)))
    write("d/masks/0.png", image(disc.resize((20, 20), Image.BILINEAR) if blended else squares))
    opened(SOURCE)
    assert ("most lie only along edges" in caplog.text) == blended


def test_masks_may_lie_among_their_images(caplog):
    for number in range(10):
        write(f"d/{number % 2}/{number}.png", image(COLOURS[LABELS]))
        write(f"d/{number % 2}/{number}_mask.png", image(LABELS))
    data = opened(infer_config(Path("d")).data["train"])
    assert everything(data.train)["y"].tolist() == [LABELS.tolist()] * 10
    assert [len(read_input("d", data.schema, names)) for names in ("x", "xy")] == [10, 10]
    assert not caplog.text
    opened({"type": "images", "path": "d"})
    assert '"0/0_mask.png" look like masks' in caplog.text


@pytest.mark.parametrize(
    ("images", "masks"),
    [("{}/images", "{}/masks"), ("images/{}", "masks/{}"), ("{}", "{}_masks")],
)
def test_init_keeps_the_splits_of_a_segmentation_and_passes_over_one_without_masks(images, masks):
    for split in ("train", "val", "test"):
        for number in range(8):
            write(f"d/{images.format(split)}/{number}.png", image(COLOURS[LABELS]))
            if split != "test":
                write(f"d/{masks.format(split)}/{number}.png", image(LABELS))
    config = infer_config(Path("d"))
    for name, split in (("train", "train"), ("validation", "val")):
        found = config.data[name]["path"], config.data[name]["masks"]
        assert found == tuple(Path("d", each.format(split)).absolute() for each in (images, masks))
    assert config.data["test"] == 0.15
    assert "The folder test has no labels, and is not used." in config.guesses


@pytest.mark.parametrize(
    ("labels", "task", "ignore"),
    [(["1 0", "-1 1"], "multi_label", -1), (["1 -1", "-1 1"], "regression", None)],
)
def test_init_ignores_a_label_of_minus_1_unless_it_stands_for_no(labels, task, ignore):
    write_pairs(LABELS)
    listed = write("l.txt", "".join(f"d/images/0.png {label}\n" for label in labels * 10))
    config = infer_config(Path(listed))
    assert (config.task, config.ignore) == (task, ignore)


def test_a_name_with_numbers_after_it_is_warned_of_unless_rows_share_it(caplog):
    write_pairs(LABELS)
    for classes in (2, 20):
        assert not caplog.text
        lines = (f"d/images/0.png cat {number % classes}\n" for number in range(20))
        opened({"type": "image_list", "path": write("l.txt", "".join(lines))})
    assert '"cat 0" is taken as the name of a class' in caplog.text


def test_masks_in_a_tar_file_are_warned_of(caplog):
    opened(tar("s.tar", {"0.png": image(COLOURS[LABELS]), "0.mask.png": image(LABELS)}))
    assert '"0.mask.png" look like masks' in caplog.text


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (LABELS.astype(int), ("segmentation", 3, None)),
        (np.where(LABELS == 2, 255, LABELS)[..., None], ("segmentation", 2, 255)),
        (LABELS / 2, ("regression", 24, None)),
    ],
    ids=["integers", "bytes with a void", "depths"],
)
def test_init_takes_an_array_with_a_class_for_each_pixel_for_a_segmentation(mask, expected):
    np.savez("d.npz", x=[COLOURS[LABELS]] * 20, y=[mask] * 20)
    config = infer_config(Path("d.npz"))
    assert (config.task, config.outputs, config.ignore) == expected


@pytest.mark.parametrize(
    ("levels", "blur", "kind", "cut"),
    [
        ([0, 255, 255], 0, "JPEG", True),
        ([0, 255, 255], 1, "PNG", True),
        ([0, 128, 255], 0, "PNG", False),
        ([0, 128, 255], 1, "PNG", False),
        ([0, 20, 255], 0, "PNG", False),
    ],
)
def test_init_cuts_black_and_white_masks_that_are_blurred_and_no_others(levels, blur, kind, cut):
    radius = np.hypot(*np.ogrid[-20:20, -20:20])
    sharp = np.uint8(levels)[(radius < 17).astype(int) + (radius < 8)]
    mask = Image.fromarray(sharp).filter(ImageFilter.GaussianBlur(blur))
    for number in range(10):
        write(f"d/images/{number}.png", image(sharp))
        write(f"d/masks/{number}.{kind}", image(mask, kind))
    config = infer_config(Path("d"))
    assert ("mask_threshold" in config.data["train"]) == cut
    if cut:
        assert config.outputs == 2
        assert (config.train.take([0])["y"][0] != (sharp == 255)).mean() < 0.01
