"""Tables in memory: pandas and Polars frames, Arrow tables, records and dicts of columns."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.shorthand import everything, opened, refusal

from singax.data import Frame
from singax.data.readers.tables.frames import read_frame
from singax.inference.inputs import read_input

DAY = datetime.datetime(2024, 3, 1)
LONG = 2**62 + 1


def texts(frame):
    table = read_frame(frame)
    return {name: table.text(name).tolist() for name in table.cells}


COLUMNS = {
    "integers with a gap": (pd.Series([501, None]), ["501", ""]),
    "nullable integers": (pd.Series([LONG, None], dtype="Int64"), [str(LONG), ""]),
    "nullable booleans": (pd.Series([True, None], dtype="boolean"), ["True", ""]),
    "float32": (pd.Series([0.1, None], dtype="float32"), ["0.1", ""]),
    "strings": (pd.Series(["a", pd.NA], dtype="string"), ["a", ""]),
    "categories": (pd.Series(["b", None, "a"], dtype="category"), ["b", "", "a"]),
    "numbered categories": (pd.Series([3, None, 1], dtype="category"), ["3", "", "1"]),
    "no categories": (pd.Series([None], dtype="category"), [""]),
    "bins": (pd.cut(pd.Series([1, 9]), [0, 2]), ["(0, 2]", ""]),
    "periods": (pd.Series(["2024-03", None], dtype="period[M]"), ["2024-03", ""]),
    "sparse": (pd.Series([0, 2], dtype="Sparse[int]"), ["0", "2"]),
    "dates": (pd.Series([DAY, pd.NaT]), ["2024-03-01", ""]),
    "zone": (pd.Series([DAY]).dt.tz_localize("Europe/Zurich"), ["2024-03-01 00:00:00+01:00"]),
    "gaps": (pd.Series([1, None, np.nan, pd.NA, pd.NaT], dtype=object), ["1", "", "", "", ""]),
    "mixed": (pd.Series([7.0, "A7", True, np.float32(0.1)]), ["7", "A7", "True", "0.1"]),
    "a date, then a time": (
        pd.Series([DAY.date(), DAY.replace(hour=9)], dtype=object),
        ["2024-03-01", "2024-03-01 09:00:00"],
    ),
    "objects": ([Decimal("1.50"), Path("a.png"), LONG], ["1.5", "a.png", str(LONG)]),
    "NumPy dates": (np.array(["2024-03-01", "NaT"], "datetime64[ns]"), ["2024-03-01", ""]),
    "NumPy strings": (np.array(["a", "b"]), ["a", "b"]),
    "Polars categories": (pl.Series(["b", None], dtype=pl.Categorical), ["b", ""]),
    "Polars enum": (pl.Series(["b", None], dtype=pl.Enum(["a", "b"])), ["b", ""]),
    "Polars NaN": (pl.Series([1.5, np.nan, None]), ["1.5", "", ""]),
    "Polars times": (pl.Series([datetime.time(9, 5), None]), ["09:05:00", ""]),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_read_as_a_csv_file_would_have_it(kind):
    column, cells = COLUMNS[kind]
    library = pl if isinstance(column, pl.Series) else pd
    assert texts({"c": column}) == texts(library.DataFrame({"c": column})) == {"c": cells}


def test_an_index_is_a_column_only_if_it_has_a_name():
    frame = pd.DataFrame({"id": [9, 3], "a": [1, 2]}, [5, 5])
    columns = {"id": ["9", "3"], "a": ["1", "2"]}
    for given in (frame, frame.set_index("id"), frame.set_index("id", drop=False)):
        assert texts(given) == texts(pa.table(given)) == columns


def test_named_tuples_keep_their_names_and_masked_cells_are_gaps():
    assert texts(list(pd.DataFrame({"a": [1]}).itertuples(index=False))) == {"a": ["1"]}
    assert texts(np.ma.masked_equal([[1.0], [9.0]], 9)) == {"0": ["1", ""]}


def test_headings_of_any_type_become_text():
    assert list(texts(pd.DataFrame([[1, 2, 3, 4]], columns=[0, " a ", DAY, None]))) == [
        *("0", "a", "2024-03-01", "column 4")
    ]
    assert list(texts(pd.DataFrame({("a", "mean"): [1], ("b", ""): [2]}))) == ["a mean", "b"]
    assert texts(np.eye(2)) == {"0": ["1", "0"], "1": ["0", "1"]}


def test_records_may_lack_keys():
    assert texts([{"a": 1}, {"b": "x", "a": None}]) == {"a": ["1", ""], "b": ["", "x"]}


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), '2 columns are called "1"'),
        (pd.DataFrame({"a": []}), "there are no rows"),
        ([], "there are no rows"),
        ({"a": [1], "b": [1, 2]}, "a has 1, b has 2"),
        ({"a": np.eye(2)}, 'the column "a" cannot be read'),
        ([[1, 2], 3], "the rows differ in their number of cells"),
        ([{"a": 1}, 2], "row 1 is not a dictionary"),
        (pl.DataFrame({"a": [1]}).lazy(), "call its collect() first"),
        (pd.Series([1]), "this Series is not a table"),
    ],
)
def test_what_is_no_table_is_refused(frame, cause):
    assert cause in refusal(read_frame, frame)


def test_a_source_keeps_the_rows_that_it_was_given():
    frame = pd.DataFrame({"a": [1.0, 2.0], "y": [0, 1]})
    source = Frame(rows=frame, label="y", standardise=())
    frame.loc[0, "a"] = 9
    assert everything(opened(source).train)["x"].tolist() == [[1], [2]]


@pytest.mark.parametrize("keys", [{}, {"columns": {"a": "number", "b": "category"}}])
def test_one_row_or_many_are_input_in_any_form(keys):
    frame = pd.DataFrame({"a": [1, 2, 4], "b": list("uvu"), "y": [0, 1, 0]})
    source = Frame(rows=frame, label="y", **keys)
    data = opened(source, test=frame[1:2])
    expected = everything(data.tests["test"])
    record = {"b": "v", "y": 1, "a": 2}
    for given in (record, [record], frame.iloc[1], pl.DataFrame([record]), frame[1:2].to_records()):
        found = everything(read_input(given, data.schema, list(expected), None, source))
        np.testing.assert_equal(found, expected)
    bad = [record, record | {"a": "many"}]
    assert '<input>: row 1: "many" is not' in refusal(read_input, bad, data.schema, ["x"])
