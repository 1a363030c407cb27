"""Parquet and JSON Lines under ``columns``, whole and in chunks."""

import datetime
import gzip
import json
import random
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.shorthand import opened, refusal, write

from singax.data.readers.tables import json_lines
from singax.data.readers.tables.by_suffix import TypedFile
from singax.data.readers.tables.cells import arrow_cells


def texts(*tables):
    return {name: [c for table in tables for c in table.text(name)] for name in tables[0].cells}


def read(name, typed=True):
    return texts(TypedFile(Path(name), typed).read()[0])


TYPED = {
    "boolean": (pa.array([True, None, False]), ["True", "", "False"]),
    "float32": (pa.array([0.1, None, 1e20], pa.float32()), ["0.1", "", "1e+20"]),
    "decimal": (pa.array([Decimal("-1.50"), None]), ["-1.5", ""]),
    "long decimal": (pa.array([Decimal(10**30 + 1), None]), [str(10**30 + 1), ""]),
    "integers": (pa.array([7, None]), ["7", ""]),
    "midnights": (pa.array([86_400_000, None], pa.timestamp("ms")), ["1970-01-02", ""]),
    "zone": (pa.array([0], pa.timestamp("ms", "Asia/Kolkata")), ["1970-01-01 05:30:00+05:30"]),
    "time": (pa.array([datetime.time(0), datetime.time(9, 5)]), ["00:00:00", "09:05:00"]),
    "duration": (pa.array([1500, None], pa.duration("ms")), ["1.5", ""]),
    "dictionary": (pa.array(["b", None, "a"]).dictionary_encode(), ["b", "", "a"]),
    "nulls": (pa.nulls(2), ["", ""]),
}


@pytest.mark.parametrize("kind", TYPED)
def test_a_parquet_column_is_read_by_its_type(kind):
    column, cells = TYPED[kind]
    pq.write_table(pa.table({"c": column}), "t.parquet")
    assert read("t.parquet") == {"c": cells}


@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York", "-03:30"])
@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_timestamps_are_spelled_as_python_spells_them(unit, zone):
    draw, per_second = random.Random(0), {"s": 1, "ms": 10**3, "us": 10**6}[unit]
    counts = [draw.randrange(-(10**8), 2 * 10**9) * per_second for _ in range(60)]
    counts = [count + draw.choice([0, 1, 100, 1000, 123_000]) for count in counts]
    column = pa.array(counts, pa.timestamp(unit, zone))
    assert arrow_cells(column).to_pylist() == list(map(str, column.to_pylist()))


def test_a_named_index_that_pandas_keeps_in_the_metadata_is_a_column():
    pd.DataFrame({"a": [5, 6, 7]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet("t.parquet")
    chunks = TypedFile(Path("t.parquet"), typed=True).open().chunks(2)
    assert texts(*(chunk.table for chunk in chunks))["id"] == ["10", "12", "14"]
    assert list(read("t.parquet", typed=False)) == ["a"]


def test_nested_columns_are_refused_as_inputs():
    pq.write_table(pa.table({"c": [[1], [2]], "y": [0, 1]}), "t.parquet")
    source = {"type": "parquet", "path": "t.parquet", "label": "y", "columns": {"c": "category"}}
    assert 'column "c" holds lists' in refusal(opened, source)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("name", ["t.parquet", "parts", "t.jsonl.gz"])
def test_chunks_are_slices_of_the_whole_table(name, typed):
    rows = [{"n": n if n % 7 else None, "s": f"s{n}", "part": n // 9} for n in range(23)]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet", row_group_size=3)
    pq.write_to_dataset(pa.Table.from_pylist(rows), "parts", ["part"])
    rows[20]["late"] = True
    write("t.jsonl.gz", gzip.compress("\n\n".join(map(json.dumps, rows)).encode()))
    file = TypedFile(Path(name), typed)
    (whole, locate), chunks = file.read(), list(file.open().chunks(5))
    assert [len(chunk.table) for chunk in chunks] == [5, 5, 5, 5, 3]
    assert file.open().rows == 23
    assert texts(*(chunk.table for chunk in chunks)) == texts(whole)
    assert texts(whole)["s"] == [row["s"] for row in rows]
    assert chunks[2].locate(1) == locate(11)


def test_a_bad_line_is_an_error_or_is_set_aside_in_its_chunk():
    path = Path(write("t.jsonl", '{"a": 1}\n\n{"a": 2\nnull\n{"a": 1, "a": 2}\n{"a": 4}\n'))
    message = refusal(read, path)
    assert all(f"t.jsonl:{line}: " in message for line in (3, 4, 5))
    (chunk,) = TypedFile(path, typed=True).open().chunks(9)
    assert (texts(chunk.table), chunk.lines.tolist()) == ({"a": ["1", "4"]}, [1, 6])
    assert [row.problem.position.line for row in chunk.malformed] == [3, 4, 5]
    document = Path(write("d.json", json.dumps([{"a": 1}], indent=1)))
    assert "one JSON document" in refusal(TypedFile(document, typed=True).open)


def test_arrow_and_python_parse_json_lines_alike(monkeypatch):
    draw = random.Random(0)
    pools = [
        [1, -2, 0.1, 1e300, 1 / 3, None, float("nan")],
        [True, False, None],
        ["2024-03-01T10:00:00Z", "2024-03-01", None],
        ["007", "é\u2028", "", " a "],
        [2**53 + 1, 3],
        [1, "x", True, "\ud83d"],
    ]
    by_arrow = 0
    for _ in range(40):
        chosen = draw.sample(pools, 2)
        rows = [dict(zip("ab", map(draw.choice, chosen), strict=True)) for _ in range(8)]
        write("t.jsonl", "\n".join(map(json.dumps, rows)))
        by_arrow += bool(json_lines._uniform_columns(list(enumerate(map(json.dumps, rows)))))
        fast = read("t.jsonl")
        with monkeypatch.context() as patch:
            patch.setattr(json_lines, "_uniform_columns", lambda lines: None)
            assert fast == read("t.jsonl")
    assert 5 < by_arrow < 40


def test_two_objects_on_a_line_that_the_sample_skips_are_refused():
    lines = ['{"a": 1}'] * 300
    lines[1] = '{"a": 1} {"a": 2}'
    assert "t.jsonl:2: this line is not JSON" in refusal(read, write("t.jsonl", "\n".join(lines)))


def test_without_columns_zones_and_durations_keep_the_text_that_runs_have_hashed():
    summer = pa.array([2_316_000_000], pa.timestamp("s", "America/New_York"))
    pq.write_table(pa.table({"at": summer, "for": pa.array([1500], pa.duration("ns"))}), "t.pq")
    expected = {"at": ["2043-05-23 09:20:00-04:00"], "for": ["0:00:00.000001500"]}
    assert read("t.pq", typed=False) == expected


def test_a_parquet_file_has_tidy_headings_and_needs_a_row():
    pq.write_table(table := pa.table({" a ": [1], "": [2]}), "t.parquet")
    assert read("t.parquet") == {"a": ["1"], "column 2": ["2"]}
    pq.write_table(table[:0], "t.parquet")
    assert "t.parquet: there are no rows" in refusal(read, "t.parquet")
