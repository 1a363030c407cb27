"""The writers of columns, against Python's csv module and NumPy's reader."""

import csv
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from singax.data import write_csv
from singax.data.writers.binary import npz_writer, parquet_writer
from singax.data.writers.delimited import csv_writer


def by_the_csv_module(columns):
    text = io.StringIO()
    csv.writer(text).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return text.getvalue()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numbers_are_spelled_as_the_csv_module_spells_them(dtype):
    rng = np.random.default_rng(0)
    edges = 10.0 ** np.arange(-12, 18)
    values = [
        rng.choice([-1, 1], 4000) * 10 ** rng.uniform(-14, 18, 4000),
        rng.integers(1, 2**24, 2000) / 2.0 ** rng.integers(0, 30, 2000),  # Their digits may tie.
        *(edges * factor for factor in (1 - 1e-7, 1, 1 + 1e-7)),
        [0, -0.0, np.nan, np.inf, -np.inf, 1e-45],
    ]
    with np.errstate(over="ignore"):
        x = np.concatenate(values).astype(dtype)
    columns = {"a": x, "b": x[::-1], "n": np.arange(len(x)) - 9, "yes": x > 1}
    write_csv(Path("t.csv"), columns)
    assert Path("t.csv").read_bytes().decode() == by_the_csv_module(columns)


@pytest.mark.parametrize("headings", [["a"], ['a "b"', "c,d"]])
def test_text_is_quoted_as_the_csv_module_quotes_it(headings):
    rng = np.random.default_rng(0)
    cells = ["", *("a" + "".join(rng.choice(list(',;" \n\rx'), size)) for size in range(40))]
    columns = dict.fromkeys(headings, np.array(cells, object))
    write_csv(Path("t.csv"), columns)
    assert Path("t.csv").read_bytes().decode() == by_the_csv_module(columns)


def test_a_late_accent_gives_the_file_a_byte_order_mark():
    with csv_writer(Path("t.csv")) as write:
        for name in ("=1+1", "Zürich", "-3", "é\udce9"):
            write({"name": np.array([name], object)})
    expected = "\ufeffname\r\n'=1+1\r\nZürich\r\n-3\r\né\\udce9\r\n"
    assert Path("t.csv").read_bytes().decode() == expected


def test_pieces_become_whole_arrays_and_columns():
    x = np.arange(24, dtype=np.float32).reshape(6, 2, 2).transpose(0, 2, 1)
    with npz_writer(Path("t.npz")) as arrays, parquet_writer(Path("t.parquet")) as columns:
        for rows in (slice(0, 1), slice(1, 6)):
            arrays({"file": x[rows], "n": np.arange(6)[rows]})
            columns({"x": x[rows, 0, 1], "id": np.array(list("abcdef"), object)[rows]})
    np.testing.assert_equal(dict(np.load("t.npz")), {"file": x, "n": np.arange(6)})
    assert pq.read_table("t.parquet").to_pydict() == {"x": list(x[:, 0, 1]), "id": list("abcdef")}


@pytest.mark.parametrize("writer", [csv_writer, npz_writer, parquet_writer])
def test_ctrl_c_leaves_an_earlier_file_and_nothing_else(writer):
    Path("out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), writer(Path("out")) as write:
        write({"x": np.ones(3)})
        raise KeyboardInterrupt
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]
