"""Each type of Parquet column is read exactly, or refused by name."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.shorthand import everything, opened, refusal, write

from singax.data.readers.tables.parquet import read_parquet
from singax.inference.inputs import read_input
from singax.starter.infer_config import infer_config


def saved(column, name="t.parquet"):
    rows = range(len(column))
    pq.write_table(pa.table({"c": column, "n": list(rows), "y": [i % 2 for i in rows]}), name)
    return {"type": "parquet", "path": name, "label": "y"}


SECOND = 1_709_251_200 * 10**9
READ = {
    "nanoseconds": (
        pa.array([SECOND, SECOND + 7, SECOND + 123_456_789, -1, None], pa.timestamp("ns")),
        [
            "2024-03-01 00:00:00",
            "2024-03-01 00:00:00.000000007",
            "2024-03-01 00:00:00.123456789",
            "1969-12-31 23:59:59.999999999",
            "",
        ],
    ),
    "zone": (
        pa.array([SECOND + 7], pa.timestamp("ns", "+01:00")),
        ["2024-03-01 01:00:00.000000007+01:00"],
    ),
    "time": (pa.array([61 * 10**9 + 1], pa.time64("ns")), ["00:01:01.000000001"]),
    "date": (pa.array([datetime.date(2024, 3, 1), None]), ["2024-03-01", ""]),
    "int64": (pa.array([2**62, 2**62 + 1, None]), [str(2**62), str(2**62 + 1), ""]),
    "uint64": (pa.array([2**64 - 1, None], pa.uint64()), [str(2**64 - 1), ""]),
    "decimal": (pa.array([decimal.Decimal("-1.50"), None]), ["-1.50", ""]),
    "dictionary": (pa.array(["b", None, "a"]).dictionary_encode(), ["b", "", "a"]),
}


@pytest.mark.parametrize("kind", READ)
def test_a_column_is_read_exactly(kind):
    column, cells = READ[kind]
    table, _ = read_parquet(Path(saved(column)["path"]))
    assert table.text("c").tolist() == cells


def test_a_value_that_cannot_be_read_is_refused_with_its_column():
    message = refusal(opened, saved(pa.array([10**17], pa.timestamp("ms"))))
    assert 't.parquet: the column "c", of type timestamp[ms], cannot be' in message


def test_columns_of_one_name_and_stray_files_are_refused():
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), "t.parquet")
    assert '2 columns are called "a"' in refusal(read_parquet, Path("t.parquet"))
    write("parts/b.txt", "notes")
    saved([1], "parts/a.parquet")
    assert "not all whole Parquet files" in refusal(read_parquet, Path("parts"))


TIMES = pa.array([1, 2], pa.timestamp("ns"))
UNUSABLE = [
    ("lists", pa.array([[1.0, 2.0], [3.0, 4.0]])),
    ("lists", pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2))),
    ("structs", pa.StructArray.from_arrays([TIMES], ["at"])),
    ("maps", pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8()))),
    ("binary data", pa.array([b"\xff", b"a"])),
    ("binary data", pa.array([b"\xff", b"a"]).dictionary_encode()),
    ("durations", pa.array([1, 10**9], pa.duration("ns"))),
]


@pytest.mark.parametrize(("kind", "column"), UNUSABLE)
def test_other_columns_are_refused_by_name_unless_they_are_left_out(kind, column):
    source = saved(column)
    for used in (source, source | {"label": "c"}):
        assert f't.parquet: column "c" holds {kind}' in refusal(opened, used)
    schema = opened(source | {"drop": "c"}).schema
    assert everything(read_input("t.parquet", schema, ["x"]))["x"].tolist() == [[-1], [1]]


def test_a_run_that_took_lists_as_categories_keeps_them():
    source = saved(pa.array([[1], [2]]))
    schema = opened(source | {"categorical": "c"}).schema
    assert everything(opened(source, schema=schema).train)["x"].tolist() == [[1, 0, -1], [0, 1, 1]]


def test_init_drops_a_column_of_lists_and_says_why():
    found = infer_config(Path(saved([[i % 3] for i in range(40)])["path"]))
    assert found.data["train"]["drop"] == ["c"]
    assert "it holds lists" in [column.reason for column in found.columns]


def test_columns_that_only_later_files_have_are_reported(caplog):
    Path("parts").mkdir()
    pq.write_table(pa.table({"n": [5], "y": [1]}), "parts/a.parquet")
    saved([1], "parts/b.parquet")
    assert len(read_parquet(Path("parts"))[0]) == 2
    assert caplog.messages == ["parts: columns that the first file lacks are skipped: c"]


def test_long_integers_with_nulls_have_the_fingerprint_that_stored_runs_know():
    def fingerprint(values, dtype):
        return opened(saved(pa.array(values, dtype)) | {"missing": "mean"}).train.fingerprint

    values = [2**62, None, 2**61]
    floats = [value and float(value) for value in values]
    assert fingerprint(values, pa.int64()) == fingerprint(floats, pa.float64())
    assert fingerprint(values, pa.int64()) != fingerprint(values[::-1], pa.int64())
