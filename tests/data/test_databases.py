"""The fixture was written by LevelDB itself: see `written`. It was compacted once on the way, and
closed with a stale log and a table that its manifest does not name."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from caffe_files import IMAGES, LABELS, mutated, write_lmdb, write_mean
from data.shorthand import everything, opened, refusal, stored, write

from singax.base.errors import InputError
from singax.data import augment
from singax.data.readers import datums, hdf5
from singax.data.readers.mean_files import read_mean
from singax.data.section import DataSection

TURNS = int(os.environ.get("SINGAX_FUZZ_TURNS", 100))


def written():
    """The turn in which each key that is left was last put. Its pixels and label come from that."""
    turns = {turn * 37 % 101: turn for turn in range(700)}
    return np.array([turn for _, turn in sorted(turns.items()) if turn % 9])


@pytest.fixture
def leveldb():
    zipfile.ZipFile(Path(__file__).parent / "fixtures/leveldb.zip").extractall("db")
    return {"type": "datums", "path": "db"}


@pytest.mark.parametrize("kept_bytes", [0, 2**20])
def test_a_leveldb_gives_the_last_value_of_each_key(leveldb, kept_bytes, monkeypatch):
    monkeypatch.setattr(datums, "_KEPT_BYTES", kept_bytes)
    before = {file: file.read_bytes() for file in Path("db").iterdir()}
    order = np.random.default_rng(0).permutation(len(written()))
    rows = opened(leveldb).train.take(order)
    np.testing.assert_array_equal(rows["label"], written()[order] % 100)
    np.testing.assert_array_equal(rows["data"][:, 0, 19, 19], written()[order] % 256)
    assert before == {file: file.read_bytes() for file in Path("db").iterdir()}


def test_a_damaged_leveldb_names_the_file(leveldb):
    table = Path("db/000011.ldb")
    whole = table.read_bytes()
    for content in (whole[:-1], whole[:50] + b"?" + whole[51:]):
        table.write_bytes(content)
        assert "000011.ldb: this file of the LevelDB is cut off" in refusal(opened, leveldb)
    table.unlink()
    assert "000011.ldb does not exist" in refusal(opened, leveldb)
    Path("db/CURRENT").unlink()
    assert "neither an LMDB" in refusal(opened, leveldb)


def test_damage_to_a_leveldb_never_gives_rows_that_were_not_written(leveldb):
    random, files = np.random.default_rng(0), sorted(Path("db").iterdir())
    read = 0
    for _ in range(TURNS):
        file = files[random.integers(len(files))]
        whole = file.read_bytes()
        file.write_bytes(mutated(whole, random))
        with suppress(InputError):
            rows = everything(opened(leveldb).train)
            turns = {(turn % 256, turn % 100) for turn in range(700)}
            assert set(zip(rows["data"].min((1, 2, 3)), rows["label"], strict=True)) <= turns
            read += 1
        file.write_bytes(whole)
    assert 0 < read < TURNS


def test_a_damaged_page_of_an_lmdb_is_refused_instead_of_killing_the_process():
    write_lmdb("db")
    content = bytearray(Path("db/data.mdb").read_bytes())
    node = content.rindex(b"0003") - 8  # it starts with the size of its value
    content[node : node + 4] = b"\xff\xff\xff\x00"
    write("db/data.mdb", bytes(content))
    assert "damaged" in refusal(opened, {"type": "datums", "path": "db"})


def test_transforms_act_on_datums_as_caffe_does():
    write_lmdb("db")
    mean = IMAGES.mean(0, dtype=np.float32)
    transforms = [
        {"type": "mean", "path": write_mean("m.binaryproto", mean)},
        {"type": "random_crop", "size": 2},
        {"type": "scale", "factor": 0.5},
    ]
    section = DataSection(train={"type": "datums", "path": "db"}, transforms=transforms)
    data = opened(section.train, transforms=transforms)
    Path("m.binaryproto").unlink()
    batch = augment(section, stored(data.schema), everything(data.train), training=False)
    np.testing.assert_allclose(batch["data"], (IMAGES - mean)[:, :, 1:3, 1:3] / 2, rtol=1e-6)
    np.testing.assert_array_equal(batch["label"], LABELS)


def test_a_mean_that_does_not_fit_offers_its_channels_means():
    write_lmdb("db")
    np.save("mean.npy", np.full((3, 2, 2), 7.0))
    transforms = [{"type": "mean", "path": "mean.npy"}]
    message = refusal(opened, {"type": "datums", "path": "db"}, transforms=transforms)
    assert "[3, 2, 2], and the rows are [3, 4, 5]" in message and "is 7, 7, 7" in message


def test_a_damaged_mean_file_is_read_or_refused():
    random = np.random.default_rng(0)
    whole = Path(write_mean("m", np.ones((1, 2, 3)))).read_bytes()
    assert "cut off" in refusal(read_mean, Path(write("m", whole[:-2])))
    read = 0
    for _ in range(10 * TURNS):
        with suppress(InputError):
            mean = read_mean(Path(write("m", mutated(whole, random))))
            assert mean.ndim == 3 and np.isfinite(mean).all()
            read += 1
    assert 0 < read < 10 * TURNS


def write_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize("in_memory", [0, 2**20])
def test_the_hdf5_files_of_a_list_follow_each_other(in_memory, monkeypatch):
    monkeypatch.setattr(hdf5, "IN_MEMORY_BYTES", in_memory)
    x = np.arange(20.0).reshape(10, 2)
    write_hdf5("a.h5", x=x[:7], y=np.arange(7))
    write_hdf5("b.h5", x=x[7:].astype(">f4"), y=np.arange(7, 10))
    source = {"type": "hdf5", "path": write("list.txt", "\ufeffa.h5\r\n\r\nb.h5 \r\n")}
    order = np.array([9, 0, 3, 3, 7, 6])
    np.testing.assert_equal(opened(source).train.take(order), {"x": x[order], "y": order})


def test_wrong_hdf5_files_are_named():
    write_hdf5("a.h5", x=np.ones((2, 2)))
    source = {"type": "hdf5", "path": write("list.txt", "a.h5\nb.h5")}
    assert "list.txt:2: b.h5 does not exist" in refusal(opened, source)
    write_hdf5("b.h5", x=np.ones((2, 3)))
    assert "b.h5: its rows differ in shape" in refusal(opened, source)
    write_hdf5("b.h5", x=[[1, 2], [3, np.nan]])
    assert "b.h5: row 1: x holds nan" in refusal(opened, source)
    assert 'no data set "z"' in refusal(opened, source | {"fields": ["z"]})
    write("b.h5", Path("b.h5").read_bytes()[:900])
    assert "b.h5: this is not an HDF5 file, or it is cut off" in refusal(opened, source)
