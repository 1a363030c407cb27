"""Images of more than 8 bits keep their levels."""

import base64
import struct
import zlib

import numpy as np
import pytest
from data.shorthand import everything, flat, image, opened, stored, write
from data.sources.test_images import FOLDER, database, tar
from PIL import Image

from singax.data import Schema
from singax.inference.inputs import read_input
from singax.report.row_display import black_and_white
from singax.starter.infer_config import infer_config

DEEP = {
    "uint16": ("PNG", np.array([100, 220], np.uint16), 65535),
    "big-endian": ("TIFF", np.array([100, 220], ">u2"), 65535),
    "int32": ("TIFF", np.array([-100, 220], np.int32), 65535),
    "float": ("TIFF", np.array([0.2, 0.8], np.float32), 1),
}
# Pillow cannot write these: 2 by 3 pixels of RGB with the level 600, in 16 and in 10 bits.
DEEP_COLOUR = {
    "JPEG2000": "/0//UQAvAAAAAAADAAAAAgAAAAAAAAAAAAAAAwAAAAIAAAAAAAAAAAADDwEBDwEBDwEB/1IADAAAAAEBAAQE"
    "AAH/XAAEQID/ZAAlAAFDcmVhdGVkIGJ5IE9wZW5KUEVHIHZlcnNpb24gMi41LjT/kAAKAAAAAAAgAAH/k8/8MDAIkGBvImEO"
    "CxjzCj+AgP/Z",
    "AVIF": "AAAAIGZ0eXBhdmlmAAAAAGF2aWZtaWYxbWlhZk1BMUEAAADrbWV0YQAAAAAAAAAhaGRscgAAAAAAAAAAcGljdAAA"
    "AAAAAAAAAAAAAAAAAAAOcGl0bQAAAAAAAQAAAB5pbG9jAAAAAEQAAAEAAQAAAAEAAAETAAAAIQAAAChpaW5mAAAAAAABAAAA"
    "GmluZmUCAAAAAAEAAGF2MDFDb2xvcgAAAABqaXBycAAAAEtpcGNvAAAAFGlzcGUAAAAAAAAAAwAAAAIAAAAQcGl4aQAAAAAD"
    "CgoKAAAADGF2MUOBIEAAAAAAE2NvbHJuY2x4AAIAAgAAgAAAABdpcG1hAAAAAAAAAAEAAQQBAoMEAAAAKW1kYXQSAAoIOAQv"
    "OBAQBIAyExAAAAAP+I7h98uWK5/6g55TtdA=",
}


def files(format, levels):
    return [image(np.full((2, 3), level, levels.dtype), format) for level in levels]


def in_folder(contents):
    for number, content in enumerate(contents):
        write(f"f/{number}/a.png", content)
    return FOLDER


def in_list(contents):
    in_folder(contents)
    return {"type": "image_list", "path": write("l.txt", "f/0/a.png 0\nf/1/a.png 1")}


def in_tar(contents):
    return tar("s.tar", {f"{number}/a.png": content for number, content in enumerate(contents)})


def in_lmdb(contents):
    sizes = (bytes([34, len(content) & 127 | 128, len(content) >> 7]) for content in contents)
    return database([s + c + bytes([40, 1, 56, 1]) for s, c in zip(sizes, contents, strict=True)])


def png_of_16_bits(pixels):
    """Pillow cannot write these."""
    height, width, bands = pixels.shape
    head = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + head, b"IDAT" + lines, b"IEND")
    )


def x_of(source):
    return everything(opened(source).train)["x"]


@pytest.mark.parametrize("store", [in_folder, in_list, in_tar, in_lmdb])
@pytest.mark.parametrize("kind", DEEP)
def test_levels_survive_every_source_resizing_and_prediction(kind, store):
    format, levels, white = DEEP[kind]
    source = store(files(format, levels))
    expected = np.broadcast_to(levels.reshape(2, 1, 1, 1) / white, (2, 4, 4, 1))
    for resize in ("crop", "stretch", "opencv"):
        data = opened(source | {"size": 4, "resize": resize})
        np.testing.assert_allclose(everything(data.train)["x"], expected, rtol=1e-6)
    for given in (source["path"], np.tile(levels.reshape(2, 1, 1), (1, 4, 4))):
        new = read_input(given, stored(data.schema), ["x"])
        np.testing.assert_allclose(everything(new)["x"], expected, rtol=1e-6)


@pytest.mark.parametrize("bands", [2, 3, 4])
def test_colour_and_alpha_keep_16_bits(bands):
    pixels = np.random.default_rng(0).integers(0, 65536, (2, 3, bands))
    colour, alpha = np.split(pixels / 65535, [1 if bands == 2 else 3], axis=2)
    expected = colour if bands == 3 else colour * alpha + 1 - alpha
    found = x_of(in_folder([png_of_16_bits(pixels)]) | {"channels": 3})[0]
    np.testing.assert_allclose(found, np.broadcast_to(expected, (2, 3, 3)), atol=1e-6)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_deep_image_is_turned_upright(format):
    exif, levels = Image.Exif(), np.arange(6, dtype=np.uint16).reshape(2, 3)
    exif[0x0112] = 6
    found = x_of(in_folder([image(levels, format, exif=exif)]) | {"white": 1})
    np.testing.assert_array_equal(found[0, ..., 0], np.rot90(levels, -1))


def test_dim_images_are_warned_of_until_white_is_stated_as_init_does(caplog, tmp_path):
    source = in_folder(files("PNG", np.array([100, 220], np.uint16)))
    shown = black_and_white(x_of(source))
    assert shown == pytest.approx((0, 220 / 65535))
    assert "levels up to 220" in caplog.text and "`white: 255`" in caplog.text
    caplog.clear()
    np.testing.assert_allclose(x_of(source | {"white": 1000})[:, 0, 0, 0], [0.1, 0.22])
    for number in range(20):
        write(f"f/0/{number}.png", image(np.full((2, 3), number, np.uint16)))
    assert infer_config(tmp_path / "f").data["train"]["white"] == 255
    assert not caplog.text


def test_floats_up_to_255_are_scaled_as_bytes_are(caplog):
    found = x_of(in_folder(files("TIFF", np.array([25.5, 204], np.float32))))
    np.testing.assert_allclose(found[:, 0, 0, 0], [0.1, 0.8])
    assert "255 is taken for white" in caplog.text


def test_mixed_depths_are_each_scaled_by_their_own_white_and_counted(caplog):
    source = in_folder([*files("PNG", np.array([13107, 100], np.uint16)), flat(51, (2, 3))])
    np.testing.assert_allclose(x_of(source)[:, 0, 0, 0], [0.2, 100 / 65535, 0.2])
    (message,) = caplog.messages
    assert message.startswith('1 of 3 images, such as "2/a.png", are not 16- or 32-bit')


def test_lost_pages_and_merged_levels_are_counted(caplog):
    page = Image.new("I", (3, 2), 2**24 + 1)
    x_of(in_folder([image(page, "TIFF", save_all=True, append_images=[page])]))
    assert "several pages" in caplog.text and "float32 merges" in caplog.text


def test_a_run_stored_without_a_depth_reads_8_bits_unless_they_are_black(caplog):
    source = in_folder(files("PNG", np.array([40000, 220], np.uint16)))
    pixels = {"kind": "pixels", "shape": [2, 3, 1], "white": 255, "resize": "crop"}
    schema = Schema.from_json({"format": 1, "encodings": {"x": pixels}})
    found = everything(read_input(source["path"], schema, ["x"]))["x"]
    np.testing.assert_allclose(found[:, 0, 0, 0], [(40000 >> 8) / 255, 220 / 65535])
    assert "only 8 are read" in caplog.text


@pytest.mark.parametrize("format", [*DEEP_COLOUR, "SGI"])
def test_colour_that_pillow_cuts_to_8_bits_is_counted(format, caplog):
    if format not in Image.registered_extensions().values():  # Older Pillows have no AVIF.
        format = "SGI"
    black = np.zeros((2, 3, 3), np.uint8)
    deep = base64.b64decode(DEEP_COLOUR.get(format, "")) or image(black, format, bpc=2)
    x_of(in_folder([image(black, format), deep]))
    (message,) = caplog.messages
    assert message.startswith('1 of 2 images, such as "1/a.png", have more than 8 bits')


def test_a_tiff_in_lab_is_read_as_colour():
    content = image(Image.new("RGB", (3, 2), (200, 40, 90)).convert("LAB"), "TIFF")
    np.testing.assert_allclose(x_of(in_folder([content]))[0, 0, 0] * 255, [200, 40, 90], atol=3)
