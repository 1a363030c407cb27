"""Arrays in NumPy, IDX and CIFAR files, and from Python."""

import gzip
import io
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from data.shorthand import arrays, everything, opened, refusal, write

from singax.base.errors import InputError
from singax.data import Batches, DataSection, columns, open_data, train_batches
from singax.data.readers import numpy_files
from singax.data.readers.idx import read_idx

X = np.random.default_rng(0).integers(0, 256, (9, 4, 5), np.uint8)
ROWS = np.array([8, 2, 3, 4, 0, 0, 7])


@pytest.fixture(params=["in memory", "streamed"])
def _both_ways(request, monkeypatch):
    for module in (columns, numpy_files) if request.param == "streamed" else ():
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 0)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def saved(save, *args, **kwargs):
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("x", [X, X.astype(">f8"), np.asfortranarray(X), X.astype(np.float16)])
def test_numpy_files_of_any_layout_give_their_values(x):
    sources = [
        {"type": "npy", "path": write("x.npy", saved(np.save, x))},
        {"type": "npz", "path": write("a.npz", saved(np.savez, y=np.arange(9), x=x))},
        {"type": "npz", "path": write("b.npz", saved(np.savez_compressed, x=x))},
        {"type": "npz", "path": write("c.npz", saved(np.savez, a=x, b=1)), "fields": {"x": "a"}},
    ]
    for source in sources:
        taken = opened(source).train.take(ROWS)["x"]
        np.testing.assert_array_equal(taken, X[ROWS].astype(np.float32), strict=True)


def test_a_gzipped_idx_file_is_unzipped_again_only_if_it_or_its_cache_has_changed(monkeypatch):
    monkeypatch.setenv("SINGAX_CACHE", "cache")
    unzipped, decompress = [], gzip.decompress
    monkeypatch.setattr(gzip, "decompress", lambda data: unzipped.append(1) or decompress(data))
    values = np.arange(9, dtype=np.uint8)
    path = Path(write("y.gz", gzip.compress(idx(values))))
    for _ in range(2):
        np.testing.assert_array_equal(read_idx(path), values)
    assert len(unzipped) == 1
    (entry,) = Path("cache").rglob("*.npz")
    entry.write_bytes(entry.read_bytes().replace(values.tobytes(), bytes(9)))
    np.testing.assert_array_equal(read_idx(path), values)
    write("y.gz", gzip.compress(idx(values[::-1])))
    np.testing.assert_array_equal(read_idx(path), values[::-1])
    assert len(unzipped) == 3


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_images_are_scaled_and_get_a_channel(pack):
    labels = write("y", pack(idx(np.arange(9, dtype=np.uint8))))
    rows = opened({"type": "idx", "path": write("x", pack(idx(X))), "labels": labels}).train.take(
        ROWS
    )
    np.testing.assert_allclose(rows["x"], X[ROWS, ..., None] / 255, rtol=1e-6)
    np.testing.assert_array_equal(rows["y"], ROWS.astype(np.int32), strict=True)


@pytest.mark.usefixtures("_both_ways")
def test_cifar_records_are_a_label_and_three_planes():
    images = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    records = [bytes([i]) + image.transpose(2, 0, 1).tobytes() for i, image in enumerate(images)]
    write("c/bin/data_batch_1.bin", b"".join(records[:3]))
    write("c/bin/data_batch_2.bin", b"".join(records[3:]))
    dataset = opened({"type": "cifar10", "path": "c"}).train
    np.testing.assert_allclose(dataset.take(ROWS)["x"], images[ROWS] / 255, rtol=1e-6)
    np.testing.assert_array_equal(dataset.take(ROWS)["y"], ROWS)
    assert [str(part) for part in dataset.position(4)] == ["c/bin/data_batch_2.bin", "row 1"]
    write("c/bin/test_batch.bin", records[0][:-1])
    assert "cut off" in refusal(opened, {"type": "cifar10", "path": "c", "split": "test"})


@pytest.mark.parametrize(
    ("kind", "content", "expected"),
    [
        ("npz", saved(np.savez, x=X)[:-30], "cut off"),
        ("npz", saved(np.save, X), "`type: npy`"),
        ("npz", saved(np.savez, x=np.array([{}, {}])), "pickled"),
        ("npz", saved(np.savez, x=X, y=np.ones(4)), "x has 9, y has 4"),
        ("npz", saved(np.savez), "no rows"),
        ("npz", saved(np.savez, x=np.ones(3, complex)), "complex128"),
        ("npz", saved(np.savez, x=[1, 2**40]), "row 1: x holds 1099511627776"),
        ("npz", saved(np.savez, x=[1, 1e300]), "row 1: x holds 1e+300"),
        ("npy", saved(np.save, X)[:-1], "cut off"),
        ("npy", saved(np.save, X).replace(b"(9, 4, 5), }      ", b"(999999999999,), }"), "cut off"),
        ("npy", b"a,b\n1,2\n", "not a NumPy array"),
        ("idx", idx(X)[:-1], "cut off"),
        ("idx", gzip.compress(idx(X))[:-9], "cut off"),
        ("idx", struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "cut off"),
        ("idx", idx(X[:, 0, 0]), "`labels`"),
        ("idx", b"<html>", "not an IDX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(kind, content, expected):
    message = refusal(opened, {"type": kind, "path": write("bad", content)})
    assert message.startswith("bad: ") and expected in message


def damaged_copies(kind, content):
    """200 copies with three random bytes each: the copy, and its values or None if it is refused."""
    rng = np.random.default_rng(0)
    for _ in range(200):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(damaged), size=3)] = rng.integers(256, size=3)
        try:
            rows = everything(opened({"type": kind, "path": write("bad", damaged.tobytes())}).train)
        except InputError as error:
            assert "bad: " in str(error)
            yield damaged, None
        else:
            yield damaged, rows["x"]


@pytest.mark.filterwarnings("ignore")
def test_damage_to_an_archive_is_refused_unless_the_values_are_intact():
    read = [x for _, x in damaged_copies("npz", saved(np.savez_compressed, x=X)) if x is not None]
    assert 0 < len(read) < 200
    for x in read:
        np.testing.assert_array_equal(x, X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "content", "scale"),
    [("npy", saved(np.save, X), 1), ("idx", idx(X), 255)],
    ids=["npy", "idx"],
)
def test_a_file_without_a_checksum_is_refused_only_for_damage_to_its_header(kind, content, scale):
    header, refused = content[: -X.size], 0
    for damaged, x in damaged_copies(kind, content):
        if damaged.tobytes().startswith(header):
            assert x is not None
            np.testing.assert_allclose(x.ravel() * scale, damaged[-X.size :], rtol=1e-6)
        refused += x is None
    assert refused > 10


def test_a_large_file_is_checked_and_batched_without_being_loaded():
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (4096, 4096)).flush()
    tracemalloc.start()
    try:
        data = opened({"type": "npy", "path": "x.npy"}, validation=0.1)
        next(train_batches(data.train, ["x"], batch_size=64, seed=0, shuffle=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path("x.npy").stat().st_size / 8


def test_a_folder_in_place_of_a_file_is_refused():
    Path("d").mkdir()
    for kind in ("npz", "npy", "idx", "csv", "text", "image_list"):
        assert "cannot read d" in refusal(opened, {"type": kind, "path": "d"})


@pytest.mark.parametrize("source", [arrays(x=X), Batches(batches=[{"x": X}])])
def test_data_from_python_leaves_a_stub_that_says_what_it_was(source):
    written = DataSection(train=source).model_dump(mode="json")
    assert written["train"] == {"type": source.type_name}
    assert "Python program" in refusal(open_data, DataSection(**written), seed=0)


def test_an_iterator_is_drawn_once_and_then_read_in_any_order():
    names = ["a", "bb", "ccc"] * 3
    source = Batches(batches=({"x": X[i : i + 2], "y": names[i : i + 2]} for i in range(0, 9, 2)))
    for _ in range(2):
        rows = opened(source).train.take(ROWS)
        np.testing.assert_array_equal(rows["x"], X[ROWS])
        np.testing.assert_array_equal(rows["y"], ROWS % 3)


def test_batches_that_differ_in_shape_are_refused():
    assert "batch 1" in refusal(opened, Batches(batches=[{"x": X}, {"x": X[:, 1:]}]))


def test_random_data_is_seeded_and_in_range():
    source = {"type": "random", "shape": [6], "vocab": 5, "classes": 3}
    rows = everything(opened(source).train)
    assert rows["x"].shape == rows["y"].shape == (1024, 6)
    assert (set(rows["x"].flat), set(rows["y"].flat)) == (set(range(5)), set(range(3)))
    assert opened(source).fingerprints != opened(source | {"seed": 1}).fingerprints
    assert "too many" in refusal(opened, {"type": "random", "shape": [10**6, 10**6]})


def test_random_tokens_are_padded_at_the_end_to_every_allowed_length():
    source = {"type": "random", "shape": [6], "vocab": 5, "min_length": 2}
    x = everything(opened(source).train)["x"]
    lengths = np.count_nonzero(x, axis=1)
    assert (set(lengths), set(x.flat)) == ({2, 3, 4, 5, 6}, set(range(5)))
    np.testing.assert_array_equal(x > 0, np.arange(6) < lengths[:, None])
    assert "only 6 tokens" in refusal(opened, source | {"min_length": 7})
    assert "needs a shape of one axis" in refusal(opened, source | {"vocab": None})


def test_arrays_that_were_appended_to_an_npy_file_are_reported(caplog):
    np.save("x.npy", X)
    once = Path("x.npy").read_bytes()
    assert len(opened({"type": "npy", "path": write("x.npy", once * 2)}).train) == len(X)
    (warning,) = caplog.messages
    assert warning == f"x.npy: only the first array is read, and not the {len(once)} bytes after it"
