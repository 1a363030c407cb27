"""The column kind ``image``."""

from pathlib import Path

import jax
import numpy as np
import pytest
from data.shorthand import everything, flat, image, opened, refusal, stored, write

from singax.data import DataSection, augment
from singax.inference.inputs import read_input

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 3), np.uint8)


def source(paths, *, alone=False, name="d/t.csv", **options):
    lines = (f"{path},{row},{'ab'[row % 2]}" for row, path in enumerate(paths))
    write(name, "\n".join(["photo,n,kind", *lines]))
    columns = {"photo": {"type": "image", **options}} | ({} if alone else {"n": "number"})
    keys = {"type": "csv", "path": name, "label": "kind", "columns": columns}
    return keys | ({"drop": "n"} if alone else {})


def save(folder="d/pics"):
    for number, pixels in enumerate(PIXELS):
        write(f"{folder}/{number}.png", image(pixels))


def as_bytes(dataset):
    return np.rint(255 * everything(dataset)["image"])


@pytest.mark.parametrize(
    "spelling", ["pics/{}.png", ".\\pics\\{}.png", "{}.png", "{cwd}/d/pics/{}.png"]
)
def test_paths_start_from_their_table_in_training_and_in_prediction(spelling):
    save()
    data = opened(source(spelling.format(n, cwd=Path.cwd()) for n in range(4)))
    assert np.array_equal(as_bytes(data.train), PIXELS) and list(data.schema.fields) == [
        "x",
        "image",
        "y",
    ]
    save("e")
    source(["3.png", "0.png"], name="e/new.csv")
    found = read_input("e/new.csv", stored(data.schema), ["x", "image"])
    assert np.array_equal(as_bytes(found), PIXELS[[3, 0]]) and found.rows.ids[0] == "photo"


def test_a_model_of_the_image_alone_also_takes_a_folder_or_an_array():
    save()
    schema = opened(source([f"pics/{n}.png" for n in range(4)], alone=True)).schema
    for given in ("d/t.csv", "d/pics", PIXELS, {"photo": [f"d/pics/{n}.png" for n in range(4)]}):
        assert np.array_equal(as_bytes(read_input(given, schema, ["image"])), PIXELS)


def test_of_several_folders_that_have_the_files_the_table_takes_its_namesake_or_its_root():
    save("d/train")
    write("d/test_images/0.png", image(PIXELS[3]))
    assert np.array_equal(
        as_bytes(opened(source(["0.png"] * 2, name="d/test.csv")).train)[0], PIXELS[3]
    )
    assert "are in d/test_images and in d/train" in refusal(opened, source(["0.png"] * 2))
    assert np.array_equal(as_bytes(opened(source(["0.png"] * 2, root="train")).train)[0], PIXELS[0])


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("pics/9.png", "cannot read"),
        ("t.csv", "this is not an image"),
        ("", 'column "photo" is empty'),
    ],
)
def test_a_missing_or_broken_file_is_refused_with_its_line(cell, cause):
    save()
    assert f"d/t.csv:3: {cause}" in refusal(opened, source(["pics/0.png", cell], alone=True))


def test_an_empty_cell_beside_other_inputs_is_a_black_image_and_is_counted(caplog):
    save()
    data = opened(source(["pics/0.png", "", "NA"]))
    assert not as_bytes(data.train)[1:].any() and 'black image: 2 in "photo"' in caplog.text
    before = data.train.fingerprint
    write("d/pics/0.png", flat(1))
    assert opened(source(["pics/0.png", "", "NA"])).train.fingerprint != before


def test_transforms_apply_to_the_image_and_not_to_the_numbers():
    save()
    keys, transforms = (
        source([f"pics/{n}.png" for n in range(4)]),
        [{"type": "scale", "factor": 255}],
    )
    data = opened(keys, transforms=transforms)
    batch, section = everything(data.train), DataSection(train=keys, transforms=transforms)
    found = augment(section, data.schema, batch, key=jax.random.key(0), training=True)
    assert np.allclose(found["image"], PIXELS) and np.array_equal(found["x"], batch["x"])
