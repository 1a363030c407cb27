"""A table's work in Arrow and on threads, against the same work cell by cell."""

import hashlib
import random
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from data.shorthand import csv, everything, opened, refusal

from singax.data.holdout import _ranks, _shuffled_by_class
from singax.data.kinds import fields
from singax.data.kinds.scaling import quantiles
from singax.data.shuffle import random_bits
from singax.data.table import MISSING_NUMBER, Table, cells, parse_number, strings, trim_cell
from singax.data.table import table as table_module

CELLS = [
    *("", "1", "+2", "-.5", "3.", "1e-3", "1e999", "0.1234567890123456789", "007", "1,5", "1,234"),
    *("1.234,5", "1 234", "1'234", "\u22122", "NA", "nAn", "#N/A", "-", "inf", "nan(1)", "1_0"),
    *(
        "+-1",
        "e5",
        "\u0661",
        "1\n",
        " 1",
        "it's",
        "a\"'",
        "a\\b",
        "\x7f",
        "e\u0301",
        "é",
        "\x1c😀 ",
    ),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(strings, "_CELLS_AT_ONCE", 3)
    monkeypatch.setattr(cells, "_SAMPLED_CELLS", 6)


def column(texts, decimal="."):
    chunks = pa.chunked_array([texts[:2], texts[2:]], pa.string())
    return Table.from_arrow({"a": chunks}, len(texts), decimal)


def random_columns(count=60):
    rng = random.Random(0)
    for _ in range(count):
        yield rng.choices(rng.sample(CELLS, rng.choice([1, 2, 8])), k=8)


@pytest.mark.parametrize("decimal", ".,")
def test_a_column_parses_as_its_cells_do(decimal):
    for texts in [*random_columns(), *([cell] for cell in CELLS)]:
        expected = [parse_number(cell, decimal) for cell in texts]
        wrong = [
            parse_number(c, decimal) is None and c.lower() not in MISSING_NUMBER for c in texts
        ]
        values, not_numbers = column(texts, decimal).parse("a")
        np.testing.assert_array_equal(values, np.array(expected, float), str(texts))
        assert not_numbers.tolist() == wrong, texts


def test_a_text_columns_fingerprint_is_that_of_stored_runs():
    for texts in [*random_columns(), *([cell] for cell in CELLS)]:
        assert column(texts).digest() == hashlib.sha256(repr(texts).encode()).digest(), texts


def test_the_distinct_cells_are_those_of_the_rows_that_were_taken():
    rows = np.array([7, 2, 2, 5, 0])
    for texts in random_columns():
        trimmed = [trim_cell(texts[row]) for row in rows[1:]]
        expected = ["" if cell in ("nAn", "#N/A") else cell for cell in trimmed]
        for table in (column(texts), Table({"a": np.array(texts, object)}, 8)):
            values, codes = table[rows][np.arange(1, 5)].distinct("a")
            assert values[codes].tolist() == expected
            assert sorted(values) == sorted(set(expected))


def test_typed_cells_are_distinct_as_text():
    stored = {"a": np.array([3, 0.5, np.nan, 3]), "b": pa.array(["x", None, "x", "x"])}
    table = Table.from_arrow(stored, 4)
    assert [np.take(*table.distinct(name)).tolist() for name in "ab"] == [
        ["3", "0.5", "", "3"],
        ["x", "", "x", "x"],
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ["", "2024-02-29", "1969-12-31 23:59", "2024-03-01T10:20:30", "1901-01-01 00:00:01.25"],
        ["", "2024-03-01 10:20:30+05:30", "2024-03-01T10:20-08:00"],
        ["2024-03-01T10:20:30.123456Z", ""],
    ],
)
def test_iso_times_are_those_of_the_standard_library(texts):
    seconds, zones = column(texts).iso_times("a")
    for text, second, zone in zip(texts, seconds, zones, strict=True):
        time = datetime.fromisoformat(text) if text else None
        expected = time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else np.nan
        offset = time.utcoffset().total_seconds() if time and time.tzinfo else np.nan
        np.testing.assert_allclose([second, zone], [expected, offset], rtol=0, atol=1e-6)


@pytest.mark.parametrize("first", ["2024-03-01 10:00", "2024-03-01 10:00:00+01:00"])
def test_one_cell_that_is_not_plain_iso_leaves_the_column_to_the_general_parser(first):
    others = [
        "2023-02-29",
        "2024-03-01 10",
        "0000-01-01",
        "1/2/2024",
        "NA",
        "2024-03-01 10:00:00+01",
    ]
    assert [column([first, other]).iso_times("a") for other in others] == [None] * len(others)


KINDS = {"a": "number", "b": "category", "c": "date", "y": "category"}


@pytest.mark.parametrize("keys", [{"missing": "median", "drop": "c"}, {"columns": KINDS}])
def test_threads_change_neither_the_data_nor_the_errors(keys, monkeypatch):
    rows = [f"{i % 7 or ''},k{i % 3},2024-0{1 + i % 9}-11 1{i % 5}:00,c{i % 2}" for i in range(40)]
    text = "\n".join(["a,b,c,y", *rows])

    def results():
        data = opened(csv(text, label="y", **keys), test=0.2)
        error = refusal(opened, csv(text + "\n1e99,k1,2024-01-01,c1", label="y", **keys))
        return data.schema.to_json(), data.fingerprints, everything(data.train), error

    expected = results()
    monkeypatch.setattr(table_module, "_ROWS_WORTH_THREADS", 1)
    monkeypatch.setattr(fields, "_ROWS_AT_ONCE", 7)
    np.testing.assert_equal(results(), expected)


def test_the_quick_sorts_agree_with_numpys_general_functions():
    rng = np.random.default_rng(0)
    for count in (1, 2, 1000):
        values, shares = rng.normal(size=count), [0, 0.25, 0.5, 0.99, 1]
        np.testing.assert_allclose(quantiles(values, *shares), np.quantile(values, shares))
        names = rng.integers(400, size=count).astype(str).astype(object)
        np.testing.assert_array_equal(_ranks(names), np.unique(names, return_inverse=True)[1])
        order = np.lexsort((random_bits(np.arange(count), 1), _ranks(names)))
        np.testing.assert_array_equal(_shuffled_by_class(_ranks(names), 1), order)
