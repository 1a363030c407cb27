"""Images in folders, lists, tar shards and LMDB."""

import io
import struct
import tarfile
from contextlib import suppress
from pathlib import Path

import lmdb
import numpy as np
import pytest
from caffe_files import mutated
from data.shorthand import everything, flat, image, opened, refusal, stored, write
from PIL import Image

from singax.data import SOURCES, Schema
from singax.data.encodings import pixels as encodings
from singax.data.readers import datums
from singax.data.sources import tar as tar_source
from singax.inference.inputs import read_input

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
FOLDER = {"type": "images", "path": "f"}


def decoded(content, **options):
    write("f/a.png", content)
    return np.rint(everything(opened(FOLDER | options).train)["x"][0] * 255)


def shades(dataset):
    return np.rint(everything(dataset)["x"].mean(axis=(1, 2, 3)) * 255).tolist()


def tar(name, members):
    with tarfile.open(name, "w") as archive:
        for member, content in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return {"type": "tar", "path": name}


def datum(pixels, label):
    height, width, channels = pixels.shape
    head = bytes([8, channels, 16, height, 24, width, 34, pixels.size])
    return head + pixels.transpose(2, 0, 1).tobytes() + bytes([40, label])


def database(messages):
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        for i, message in enumerate(messages):
            transaction.put(struct.pack(">H", i * 128), message)
    return {"type": "lmdb", "path": "db"}


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_subfolders_are_classes_and_clutter_is_passed_over(kept, monkeypatch):
    monkeypatch.setattr(encodings, "IN_MEMORY_BYTES", kept)
    for shade, name in enumerate(["10/a.PNG", "10/deep/b.png", "9/c.png"]):
        write(f"f/{name}", flat(shade))
    for name in ("9/._c.png", "9/Thumbs.db", "__MACOSX/9/c.png", "README.txt"):
        write(f"f/{name}", "junk")
    Path("f/9/loop").symlink_to(Path("f").absolute())
    data = opened(FOLDER)
    assert data.schema.fields["y"].classes == ("9", "10")
    assert (shades(data.train), everything(data.train)["y"].tolist()) == ([0, 1, 2], [1, 1, 0])


def test_an_image_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    np.testing.assert_array_equal(decoded(image(PIXELS, exif=exif)), np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        (Image.new("L", (2, 2), 9), [9, 9, 9]),
        (Image.new("I;16", (2, 2), 9 * 257), [9, 9, 9]),
        (Image.new("1", (2, 2), 1), [255, 255, 255]),
        (Image.new("RGBA", (2, 2), (9, 8, 7, 255)), [9, 8, 7]),
        (Image.new("RGBA", (2, 2), (9, 8, 7, 0)), [255, 255, 255]),
        (Image.new("P", (2, 2), (9, 8, 7)), [9, 8, 7]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), [0, 255, 255]),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_colour_mode_becomes_rgb(picture, expected):
    content = image(picture, "TIFF" if picture.mode == "CMYK" else "PNG")
    assert decoded(content, channels=3)[0, 0].tolist() == expected


def test_other_proportions_are_cropped_padded_or_stretched():
    np.testing.assert_array_equal(decoded(image(PIXELS), size=4), PIXELS[:, 1:5])
    padded = np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)))
    np.testing.assert_array_equal(decoded(image(PIXELS), size=6, resize="pad"), padded)
    assert (decoded(flat(7), size=[9, 2], resize="stretch") == np.full((9, 2, 3), 7)).all()


def test_images_of_many_sizes_need_a_size_and_predictions_then_take_any():
    write("f/a/0.png", flat(10))
    write("f/b/1.jpg", image(np.full((50, 70), 20, np.uint8), "JPEG"))
    assert "`size: 64`" in refusal(opened, FOLDER)
    schema = stored(opened(FOLDER | {"size": 5}).schema)
    write("f/loose.png", flat(30, (9, 3)))
    assert shades(read_input("f", schema, ["x"])) == [10, 20, 30]
    assert "loose.png: this image has no class" in refusal(opened, FOLDER)


@pytest.mark.parametrize("content", [b"", b"<html>", image(PIXELS)[:60]], ids=len)
def test_a_corrupt_image_is_named_before_training(content):
    for i in range(70):
        write(f"f/a/{i}.png", content if i in (0, 13) else flat(i))
    message = refusal(opened, FOLDER)
    assert "f/a/0.png: " in message and "f/a/13.png: " in message


@pytest.mark.parametrize(
    "lines",
    [
        "my pics/a.png 1\nmy pics/b.png 0\n",
        "file,label\r\nmy pics\\a.png,1\r\n\r\nmy pics\\b.png,0",
        '# two\n"my pics/a.png";"1"\nmy pics/b.png\t0\n',
    ],
)
def test_a_list_names_images_and_labels(lines):
    write("d/my pics/a.png", flat(1))
    write("d/my pics/b.png", flat(2))
    dataset = opened({"type": "image_list", "path": write("d/list.txt", lines)}).train
    assert (shades(dataset), everything(dataset)["y"].tolist()) == ([1, 2], [1, 0])


@pytest.mark.parametrize(
    ("line", "expected"),
    [("gone.png 1", "cannot read"), ("a.png", "has no label"), ("a 1", "names no image")],
)
def test_a_bad_line_of_a_list_is_named(line, expected):
    write("a.png", flat(1))
    message = refusal(opened, {"type": "image_list", "path": write("l.txt", f"a.png 0\n{line}\n")})
    assert message.startswith("l.txt:2: ") and expected in message


def test_tar_shards_are_read_in_order_and_indexed_once(monkeypatch):
    tar("s-0.tar", {"a.png": flat(1), "a.cls": b"4\n", "b.cls": b"2", "b.png": flat(2)})
    tar("s-1.tar", {"./c.png": flat(3), "./c.cls": b"0", "./c.json": b"{}"})
    source = {"type": "tar", "path": "s-*.tar"}
    data = opened(source)
    monkeypatch.setattr(tar_source, "_index", None)
    resumed = opened(source, schema=data.schema)
    assert resumed.fingerprints == data.fingerprints
    assert (shades(resumed.train), everything(resumed.train)["y"].tolist()) == (
        [1, 2, 3],
        [4, 2, 0],
    )


def test_a_damaged_index_is_built_again():
    source = tar("s.tar", {"f/cat/a.png": flat(1), "f/dog/a.png": flat(2)})
    opened(source)
    (index,) = Path(".cache").rglob("*.npz")
    index.write_bytes(index.read_bytes()[:50])
    assert opened(source).schema.fields["y"].classes == ("cat", "dog")


def test_a_bad_tar_is_refused():
    source = tar("s.tar", {"a.png": flat(1), "b.png": b"junk"})
    assert "s.tar: b.png: this is not an image" in refusal(opened, source)
    for size in (1540, 1024, 10):
        write("s.tar", Path("s.tar").read_bytes()[:size])
        assert "cut off" in refusal(opened, source)
    assert "does not exist" in refusal(opened, {"type": "tar", "path": "t-*.tar"})


def test_raw_datums_become_channels_last(monkeypatch):
    source = database([datum(PIXELS + i, i % 100) for i in range(150)])
    data = opened(source | {"bgr": True}, test=source)
    monkeypatch.setattr(datums, "_index", None)
    rows = everything(opened(source, schema=data.schema).train)
    np.testing.assert_array_equal(rows["y"], np.arange(150) % 100)
    np.testing.assert_array_equal(np.rint(rows["x"][149] * 255), PIXELS + 149)
    np.testing.assert_array_equal(everything(data.train)["x"], rows["x"][..., ::-1])


def test_datums_of_floats_are_left_as_they_are():
    floats = b"".join(b"\x35" + struct.pack("<f", value) for value in (300, -2))
    minus_one = b"\x28" + b"\xff" * 9 + b"\x01"
    rows = everything(opened(database([bytes([8, 2, 16, 1, 24, 1]) + floats + minus_one])).train)
    assert (rows["x"].tolist(), rows["y"].tolist()) == ([[[[300, -2]]]], [-1])


def test_encoded_datums_are_decoded():
    source = database([bytes([34, len(flat(5))]) + flat(5) + bytes([40, 1, 56, 1])])
    assert shades(opened(source | {"size": 3}).train) == [5]


def test_a_bad_database_is_refused():
    source = database([datum(PIXELS, 0), datum(PIXELS[1:], 0)])
    assert "db: row 1 (key '\\x00\\x80'): the datum is unusable" in refusal(opened, source)
    assert "not a Caffe datum" in refusal(opened, database([b"\x22\x7f"]))
    write("db/data.mdb", Path("db/data.mdb").read_bytes()[:-4096])
    assert "cut off" in refusal(opened, source)
    write("db/data.mdb", bytes(20000))
    assert "not an LMDB database" in refusal(opened, source)


def test_random_bytes_are_a_datum_or_a_value_error():
    rng, whole, read = np.random.default_rng(0), datum(PIXELS, 0), 0
    for _ in range(2000):
        for content in (rng.integers(64, size=12, dtype=np.uint8).tobytes(), mutated(whole, rng)):
            with suppress(ValueError):
                datums.Datum.parse(content).values()
                read += 1
    assert 0 < read < 2000


@pytest.mark.parametrize(
    ("suffix", "format"),
    [("jfif", "JPEG"), ("JPE", "JPEG"), ("pnm", "PPM"), ("tga", "TGA"), ("jp2", "JPEG2000")],
)
def test_any_suffix_that_pillow_decodes_is_read(suffix, format, caplog):
    content = image(np.full((4, 6), 80, np.uint8), format)
    name = write(f"f/a.{suffix}", content)
    listed = {"type": "image_list", "path": write("l.txt", f"{name} 1")}
    for source in (FOLDER, listed, tar("s.tar", {name: content})):
        assert shades((data := opened(source)).train) == [80]
    assert shades(read_input(name, data.schema, ["x"])) == [80]
    assert not caplog.text


def test_files_that_are_passed_over_are_counted_in_one_warning(caplog):
    members = {"a/0.png": flat(1), "a/1.dcm": b"", "notes": b"", "a/Thumbs.db": b"", "a/.x": b""}
    for name, content in members.items():
        write(f"f/{name}", content)
    for source in (FOLDER, tar("s.tar", members)):
        caplog.clear()
        read_input(source["path"], opened(source).schema, ["x"])
        expected = '{path}: 2 files are passed over, such as "a/1.dcm", which is no image file'
        assert caplog.messages == 2 * [expected.format(**source)]


def test_several_numbers_after_a_path_are_a_vector():
    write("a.png", flat(1))
    listed = {"type": "image_list", "path": write("l.txt", "a.png 1 0\na.png,0,1\n")}
    members = {"a.png": flat(1), "a.cls": b"1 0", "b.png": flat(1), "b.cls": b"0 1"}
    for source in (listed, tar("s.tar", members)):
        assert everything(opened(source).train)["y"].tolist() == [[1, 0], [0, 1]]
    write("l.txt", "a.png 1 0\na.png 3\n")
    assert refusal(opened, listed).startswith('l.txt:2: the label of row 2 is "3"')
    write("l.txt", "a.png tabby cat\na.png route 66\n")
    assert opened(listed).schema.fields["y"].classes == ("route 66", "tabby cat")


def test_a_run_stored_with_fewer_suffixes_keeps_its_rows():
    members = {"a/0.png": flat(1), "a/1.jfif": image(PIXELS, "JPEG"), "b/2.png": flat(2)}
    for name, content in members.items():
        write(f"f/{name}", content)
    for source in (FOLDER, tar("s.tar", members)):
        schema = opened(source).schema.to_json()
        assert len(opened(source, schema=Schema.from_json(schema)).train) == 3
        del schema["every_suffix"]
        assert shades(opened(source, schema=Schema.from_json(schema)).train) == [1, 2]


def test_a_size_or_colour_that_the_sample_missed_is_counted(caplog):
    for number in range(130):
        write(f"f/{number:03}.png", flat(9, (5, 5, 3) if number == 1 else (4, 6)))
    opened(FOLDER | {"size": [4, 6], "channels": 1})
    assert not caplog.text
    opened(FOLDER)
    size, colour = caplog.messages
    assert size.startswith('1 of 130 images, such as "001.png", have another size')
    assert "are in colour" in colour


def test_float_pixels_that_were_not_divided_are_refused():
    write("f/a.png", flat(1))
    assert "run from 0 to 1" in refusal(
        read_input, PIXELS[None] * 0.9, opened(FOLDER).schema, ["x"]
    )


def test_a_database_is_predicted_in_the_training_order_and_doubts_are_voiced(caplog):
    source = database([datum(PIXELS, 0)])
    write("f/a.png", flat(1))
    schema = opened(source).schema
    found = read_input("db", schema, ["x"], trained=SOURCES.parse(source | {"bgr": True}))
    np.testing.assert_array_equal(np.rint(everything(found)["x"][0] * 255), PIXELS[..., ::-1])
    assert not caplog.text
    read_input("f", schema, ["x"], trained=SOURCES.parse(source))
    read_input("db", schema, ["x"], trained=SOURCES.parse(FOLDER))
    opened(source | {"bgr": True}, test=source)
    assert ["`bgr" in message for message in caplog.messages] == 3 * [True]


@pytest.mark.parametrize(("listed", "saved"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_a_list_finds_files_whose_accents_are_in_another_unicode_form(listed, saved):
    write(f"{saved}.png", flat(51))
    data = opened({"type": "image_list", "path": write("l.txt", f"{listed}.png 0\n")})
    np.testing.assert_allclose(everything(data.train)["x"], 0.2)
    assert data.train.rows.ids[1].tolist() == [f"{listed}.png"]


@pytest.mark.parametrize(
    ("resize", "before_crop", "corner"),
    [
        ({"shorter": 11, "filter": "bicubic"}, (16, 11), (4, 1)),
        ({"shorter": 11, "filter": "lanczos", "centre": "round"}, (16, 11), (4, 2)),
        ({"stretch": [9, 14], "filter": "nearest"}, (14, 9), (3, 0)),
        ({"stretch": 5, "filter": "box"}, (5, 5), (-2, -2)),
    ],
)
def test_a_stated_resize_decodes_a_jpeg_in_full_and_then_crops(resize, before_crop, corner):
    content = image(np.random.default_rng(0).integers(0, 256, (101, 151, 3), np.uint8), "JPEG")
    whole = Image.open(io.BytesIO(content))
    whole = whole.resize(before_crop, Image.Resampling[resize["filter"].upper()])
    left, top = np.add(corner, 2)
    expected = np.pad(whole, ((2, 2), (2, 2), (0, 0)))[top : top + 8, left : left + 8]
    np.testing.assert_array_equal(decoded(content, size=8, resize=resize), expected)
    schema = opened(FOLDER | {"size": 8, "resize": resize}).schema
    assert stored(schema) == schema


def test_a_stated_resize_drops_transparency_and_refuses_a_sliver():
    options = {"size": [4, 6], "resize": {"shorter": 4}}
    clear = np.dstack([PIXELS, np.zeros((4, 6), np.uint8)])
    np.testing.assert_array_equal(decoded(image(clear), **options), PIXELS)
    assert "over 1000 times as long" in refusal(decoded, flat(0, (1, 1001, 3)), **options)


def test_declared_images_are_normalised_and_their_arrays_are_not():
    images = {"resize": {"stretch": [4, 6]}, "mean": [0.1, 0.2, 0.3], "std": [0.5, 1, 2]}
    source = {"type": "declared", "fields": {"pixel_values": [3, 4, 6]}, "images": images}
    schema = stored(opened(source).schema)
    expected = ((PIXELS / 255 - images["mean"]) / images["std"]).transpose(2, 0, 1)[None]
    for given in (write("a.png", image(PIXELS)), expected):
        found = everything(read_input(given, schema, ["pixel_values"]))["pixel_values"]
        np.testing.assert_allclose(found, expected, atol=1e-6)
    for array, cause in (
        (PIXELS.T[None].swapaxes(2, 3), "not normalised"),
        (expected[..., :5], "--size 4,5"),
    ):
        assert cause in refusal(read_input, array, schema, ["pixel_values"])
    assert "each of the 3 channels" in refusal(
        opened, source | {"images": images | {"std": [1, 2]}}
    )
