from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.shorthand import csv, everything, opened, refusal, stored, write
from sklearn.preprocessing import StandardScaler


def test_statistics_come_from_the_training_rows_alone():
    values = np.random.default_rng(0).normal([1e4, 0, 5], [1e-2, 3, 1], (40, 3))
    text = "id,a,b,y\n" + "".join(f"{i},{a},{b},{y}\n" for i, (a, b, y) in enumerate(values))
    data = opened(csv(text, label="y", id="id", standardise=["x", "y"]), validation=0.25)
    train, held = (
        d.rows.ids[1][np.arange(len(d))].astype(int) for d in (data.train, data.validation)
    )
    expected = StandardScaler().fit(values[train]).transform(values[held])
    rows = everything(data.validation)
    np.testing.assert_allclose(np.column_stack([rows["x"], rows["y"]]), expected, atol=1e-6)
    np.testing.assert_allclose(stored(data.schema).restore("y", rows["y"]), values[held, 2], 1e-6)


def test_categories_are_one_hot_and_a_constant_column_is_zero():
    source = csv("zip,k,region,note\n10,7,NA,p\n9,7,EU,q\n", categorical="zip", drop="note")
    assert everything(opened(source).train)["x"].tolist() == [[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]]


def test_other_sets_follow_the_training_set_by_column_name():
    train = csv("a,junk,b,y\n1,p,2,u\n3,q,4,v\n", label="y", drop="junk", standardise=[])
    rows = everything(opened(train, test=csv("Y;B;A\nv;6;5\n", "o.csv")).tests["test"])
    assert (rows["x"].tolist(), rows["y"].tolist()) == ([[5, 6]], [1])
    other = csv("y,b,a\nv,6,5\n", "o.csv", missing="mean")
    assert '"missing" differs' in refusal(opened, train, test=other)


def test_an_unseen_category_is_an_error_or_zeros():
    train, test = "c,y\nred,0\nblue,1\n", csv("c,y\nred,0\ngreen,1\n", "o.csv")
    assert 'o.csv:3: the category "green"' in refusal(opened, csv(train, label="y"), test=test)
    data = opened(csv(train, label="y", unseen="zeros"), test=test)
    assert everything(data.tests["test"])["x"].tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("drop", [[1, 1], [2, 1]]),
        ("mean", [[1, 1], [4, 1], [2, 1], [9, 0]]),
        ("median", [[1, 1], [2, 1], [2, 1], [9, 0]]),
    ],
)
def test_missing_values_follow_the_stated_rule(rule, expected):
    source = csv("a,c,y\n1,u,0\nNA,u,1\n2,u,1\n9,,0\n", label="y", missing=rule, standardise=[])
    assert everything(opened(source).train)["x"].tolist() == expected


def test_a_missing_label_is_never_filled_in():
    assert "t.csv:3:" in refusal(opened, csv("a,y\n1,0\n2,\n", label="y", missing="mean"))


def test_several_labels_make_a_vector():
    data = opened(csv("p,a,q\n1,0,2\n", label=["q", "p"]))
    assert everything(data.train)["y"].tolist() == [[2, 1]]


def test_a_column_of_names_is_not_taken_for_categories():
    text = "name,a\n" + "".join(f"n{i},{i}\n" for i in range(30))
    assert 'column "name" holds text' in refusal(opened, csv(text))


@pytest.mark.parametrize("option", ["drop", "categorical", "id"])
def test_a_misspelt_column_is_refused(option):
    assert 'did you mean "age"' in refusal(opened, csv("age,b\n1,2\n", **{option: "aeg"}))


def test_parquet_reads_like_the_same_table_in_csv():
    columns = {
        "n": [1, None, 4],
        "flag": [True, False, True],
        "c": pa.array(["u", "v", None]).dictionary_encode(),
        "day": [date(2024, 1, day) for day in (1, 3, 2)],
        "y": ["b", "a", "a"],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    text = "n,flag,c,day,y\n1,1,u,2024-01-01,b\n,0,v,2024-01-03,a\n4,1,,2024-01-02,a\n"
    options = {"label": "y", "drop": "day", "missing": "mean", "unseen": "zeros"}
    sources = [{"type": "parquet", "path": "t.parquet", **options}, csv(text, **options)]
    a, b = (opened(source, test={"fraction": 0.3, "time": "day"}) for source in sources)
    assert a.schema == b.schema
    np.testing.assert_equal(everything(a.tests["test"]), everything(b.tests["test"]))


def test_a_file_that_is_not_parquet_is_refused():
    source = {"type": "parquet", "path": write("t.parquet", "a,b\n1,2\n")}
    assert "t.parquet: this is not a Parquet file" in refusal(opened, source)
