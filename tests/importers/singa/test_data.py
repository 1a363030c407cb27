"""SINGA's stores, and what its input layers do to their rows."""

import random
from pathlib import Path

import numpy as np
import pytest
from singa_files import (
    classifier,
    field,
    layer,
    record,
    store,
    write_bytes,
    write_conf,
    write_kvfile,
    write_records,
)
from small_jobs import refusal, write

import singax
from singax.data import augment, open_data

X = np.random.default_rng(0).integers(256, size=(6, 3, 4, 4), dtype=np.uint8)
Y = np.arange(6) % 3
MEAN, STD = np.random.default_rng(1).uniform(1, 9, (2, 3, 4, 4))
SHARD = layer("data", "kShardData", more='sharddata_conf { path: "shard" batchsize: 2 }')


def rows(*layers):
    """All of them, as the net gets them in a test."""
    section = singax.load_job(write_conf(*layers, *classifier(layers[-1].split('"')[1]))).data
    data = open_data(section, seed=0)
    batch = data.train.take(np.arange(len(data.train)))
    return augment(section, data.schema, batch, training=False)


def lines(matrix, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in matrix)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", X),
        ("mean_value: 127.5 std_value: 2", (X - 127.5) / 2),
        ('mean_file: "mean.bin" mean_value: 9 std_value: 2', (X - MEAN) / 2),
        ('mean_value: 9 std_file: "std.bin"', (X - 9.0) / STD),
        ('mean_file: "mean.bin" std_file: "std.bin"', (X - MEAN) / STD),
    ],
)
def test_records_are_normalised_by_files_or_else_by_values(more, expected):
    write_records("train.bin", X, Y)
    write_records("mean.bin", [MEAN])
    write_records("std.bin", [STD])
    found = rows(store([3, 4, 4], more))
    np.testing.assert_allclose(found["data"], expected, 1e-5, 1e-5)
    np.testing.assert_equal(np.asarray(found["label"]), Y)


def test_the_stores_shape_wins_over_the_records_and_floats_pass_unchanged():
    write_records("train.bin", X / 7, Y)
    np.testing.assert_allclose(rows(store([48]))["data"], X.reshape(6, 48) / 7, 1e-6)


@pytest.mark.parametrize("wrapper", [2, 5])
def test_a_shard_of_either_age_feeds_the_mnist_parser(wrapper):
    wrapped = (field(1, 0) + field(wrapper, record(x[0], y)) for x, y in zip(X, Y, strict=True))
    write_kvfile("shard/shard.dat", wrapped)
    found = rows(SHARD, layer("mnist", "kMnist", "data", "mnist_conf { norm_a: 127.5 norm_b: 1 }"))
    np.testing.assert_allclose(found["data"], X[:, :1] / 127.5 - 1, atol=1e-6)
    np.testing.assert_equal(np.asarray(found["label"]), Y)


@pytest.mark.parametrize(
    "mean",
    [record(MEAN), field(1, 1) + field(2, 3) + field(5, MEAN.astype("<f4").tobytes())],
    ids=["record", "caffe"],
)
def test_the_image_parser_subtracts_crops_and_scales(mean):
    write_records("shard/shard.dat", X, Y)
    write_bytes("mean.bin", mean)
    conf = 'rgbimage_conf { meanfile: "mean.bin" cropsize: 2 mirror: true scale: 0.5 }'
    found = rows(SHARD, layer("rgb", "kRGBImage", "data", conf))
    np.testing.assert_allclose(found["data"], (X - MEAN)[..., 1:3, 1:3] / 2, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("separator", "start", "end"), [(",", "", "\n"), (";", "\ufeff", " \r\n\r\n")]
)
def test_lines_of_numbers_give_what_records_give(separator, start, end):
    matrix = np.column_stack([Y, X.reshape(6, -1)])
    write_bytes("train.bin", (start + lines(matrix, separator, end)).encode())
    write_bytes("mean.csv", (start + lines(MEAN.reshape(1, -1), separator, end)).encode())
    more = f'backend: "textfile" separator: "{separator}" mean_file: "mean.csv"'
    found = rows(store([3, 4, 4], more, kind="kCSVInput"))
    np.testing.assert_allclose(found["data"], X - MEAN, 1e-5, 1e-5)
    np.testing.assert_equal(np.asarray(found["label"]), Y)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1,2\n1,2\n", "train.bin:2: the line has 2 numbers, not a label and 2 values"),
        ("label,a,b\n0,1,2\n", "no heading"),
        ("0,1,2\n\n0.5,1,2\n", "train.bin:3: label holds 0.5"),
        ("0,1,2\n0,1e99,2\n", "train.bin:2: data holds inf"),
        ("\n", "there are no rows"),
    ],
)
def test_a_wrong_line_is_named(text, expected):
    write("train.bin", text)
    assert expected in refusal(rows, store([2], kind="kCSVInput"))


def text_source(text, vocab):
    files = {"path": write_bytes("text", text), "vocab": write_bytes("vocab", vocab)}
    return singax.data.DataSection(train={"type": "singa_text", "length": 2, **files})


def test_a_text_is_numbered_by_its_vocabulary_file():
    data = open_data(text_source(b"ab\xe9\nb", b"b\n\xe9a"), seed=0)
    batch = data.train.take(np.arange(2))
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[3, 0], [2, 1]], [[0, 2], [1, 0]])
    assert "text:2: the byte 'c'" in refusal(open_data, text_source(b"a\nc", b"a\n"), seed=0)
    assert "each character once" in refusal(open_data, text_source(b"aaa", b"aba"), seed=0)


def test_a_cut_off_last_record_is_left_out_with_a_warning(caplog):
    path = write_records("train.bin", X, Y)
    path.write_bytes(path.read_bytes()[:-5])
    assert len(rows(store([3, 4, 4]))["data"]) == 5
    assert "after row 4 are no whole record" in caplog.text


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([store([5])], "row 0: it has 48 values for the shape [5]"),
        ([store([48], 'mean_file: "short.bin"')], "has 3 numbers, and a row has 48"),
        ([store([48], 'std_file: "zeros.bin"')], "finite and not 0"),
        ([store([48], "std_value: 0")], "std_value cannot be 0"),
        ([store([48], 'backend: "hdfsfile"')], 'backend "hdfsfile" is not supported'),
        ([store([48], path="job.conf")], "not a key-value file"),
        (
            [store([48]), store([48]).replace('"data"', '"more"')],
            "reads the data of this phase already",
        ),
    ],
)
def test_data_that_does_not_fit_is_refused(layers, expected):
    write_records("train.bin", X, Y)
    write_records("short.bin", np.ones((1, 3)))
    write_records("zeros.bin", np.zeros((1, 48)))
    assert expected in refusal(rows, *layers)


def test_the_phases_must_prepare_their_rows_alike():
    stores = store([4], phase="include: kTrain"), store([4], "std_value: 2", phase="include: kTest")
    path = write_conf(*stores, *classifier(), top="test_steps: 1")
    assert "job.conf:4: " in refusal(singax.load_job, path)


def test_any_damage_to_a_store_or_a_mean_gives_rows_or_a_refusal():
    good = {"a.bin": write_records("a.bin", X[:2], Y), "b.bin": write_records("b.bin", [MEAN])}
    good = {name: path.read_bytes() for name, path in good.items()}
    section = singax.data.DataSection(
        train={"type": "singa_records", "path": "a.bin"},
        transforms=[{"type": "singa_normalise", "mean": "b.bin"}],
    )
    chance, outcomes = random.Random(0), set()
    for _ in range(200):
        for name, content in good.items():
            damaged = bytearray(content)
            for _ in range(chance.randrange(3)):
                damaged[chance.randrange(40)] = chance.randrange(256)
            Path(name).write_bytes(damaged[: chance.choice([None, None, chance.randrange(99)])])
        try:
            outcomes.add(bool(open_data(section, seed=0)))
        except singax.InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_a_crop_gives_the_shape_of_missing_records():
    cropped = layer("rgb", "kRGBImage", "data", "rgbimage_conf { cropsize: 2 }")
    job = singax.load_job(write_conf(SHARD, cropped, *classifier("rgb")))
    assert singax.compile(job).parameters["ip.weight"].shape[0] == 3 * 2 * 2


def test_a_users_own_reader_is_not_offered_a_mapping():
    path = write_conf(layer("data", "kUserLayer", more='user_type: "kMine"'), *classifier("data"))
    message = refusal(singax.load_job, path)
    assert "other data with --data" in message and "--map-layer" not in message
