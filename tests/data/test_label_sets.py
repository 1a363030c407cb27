"""The column kind ``labels``, and image lists with several labels on a line."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from data.shorthand import everything, flat, opened, refusal, stored, write
from pyarrow import parquet
from sklearn.preprocessing import MultiLabelBinarizer

from singax.inference.inputs import read_input

NAMES = ["dark red", "it's", "large", "süß"]
SETS = [
    list(np.array(NAMES)[row < 0.4].tolist()) for row in np.random.default_rng(0).random((40, 4))
]
EXPECTED = MultiLabelBinarizer().fit_transform(SETS)


def source(path, kind="csv", **options):
    columns = {"a": "number", "tags": {"type": "labels", **options}}
    return {"type": kind, "path": str(path), "label": "tags", "columns": columns}


def table(cells, name="t.csv"):
    lines = (f'{row}\t"{cell.replace(chr(34), 2 * chr(34))}"' for row, cell in enumerate(cells))
    return write(name, "\n".join(["a\ttags", *lines]))


@pytest.mark.parametrize(
    "spell",
    [
        ";".join,
        lambda labels: " | ".join(reversed(labels)).upper() or "NA",
        lambda labels: ",".join(2 * labels) + ",",
        json.dumps,
        repr,
        lambda labels: str(np.array(labels)),
    ],
    ids=["plain", "reversed capitals", "repeated", "JSON", "Python", "NumPy"],
)
def test_any_spelling_of_the_cells_gives_scikit_learns_indicators(spell):
    plain = stored(opened(source(table(map(";".join, SETS), "plain.csv"))).schema)
    assert list(plain.encodings["y"].names) == NAMES and plain.fields["y"].role == "labels"
    path = table(map(spell, SETS))
    assert np.array_equal(everything(opened(source(path)).train)["y"], EXPECTED)
    assert np.array_equal(everything(read_input(path, plain, ["x", "y"]))["y"], EXPECTED)


def test_codes_that_differ_by_a_final_zero_are_different_labels():
    data = opened(source(table(["17.1; 17.10", "17.10", "2.50;17.1", "2.50"])))
    assert data.schema.encodings["y"].names == ("17.1", "17.10", "2.50")
    assert everything(data.train)["y"].tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1]]


def test_the_lists_of_parquet_json_lines_and_records_are_labels():
    records = [{"a": row, "tags": labels or None} for row, labels in enumerate(SETS)]
    parquet.write_table(pa.Table.from_pylist(records), "t.parquet")
    write("t.jsonl", "\n".join(map(json.dumps, records)))
    for kind in ("parquet", "jsonl"):
        data = opened(source(f"t.{kind}", kind))
        assert np.array_equal(everything(data.train)["y"], EXPECTED)
    assert np.array_equal(everything(read_input(records, data.schema, ["x", "y"]))["y"], EXPECTED)


def test_unseen_and_rare_labels_are_left_out_and_counted(caplog):
    schema = opened(source(table(["a b", "a", "b c"]), separator=" ", min_count=2)).schema
    assert schema.encodings["y"].names == ("a", "b")
    found = read_input(table(["b new", "new", "A"], "new.csv"), schema, ["x", "y"])
    assert everything(found)["y"].tolist() == [[0, 1], [0, 0], [1, 0]]
    assert 'left out: 2 in "tags" (such as "new")' in caplog.text


def test_a_rare_label_is_not_taken_for_one_of_its_words():
    data = opened(source(table(["red;dry", "red;dry", "red wine"]), min_count=2))
    assert everything(data.train)["y"].tolist() == [[1, 1], [1, 1], [0, 0]]


def test_an_empty_cell_has_no_labels_unless_such_rows_are_dropped():
    keys = source(table(["a;b", "", "b"]))
    assert everything(opened(keys).train)["y"].tolist() == [[1, 1], [0, 0], [0, 1]]
    assert len(opened(keys | {"unlabelled": "drop"}).train) == 2


def test_a_wrong_separator_is_warned_of_and_a_single_label_refused(caplog):
    opened(source(table(["a/b", "a", "b"])))
    assert 'no cell of "tags" has several labels with ";"' in caplog.text
    assert '"tags" needs 2 to 10,000 different labels' in refusal(opened, source(table(["a", ""])))


def test_an_image_list_may_name_several_labels_on_a_line():
    write("a.png", flat(0))
    listed = write("l.txt", "".join(f"a.png {';'.join(labels)}\n" for labels in SETS))
    keys = {"type": "image_list", "path": listed}
    data = opened(keys | {"separator": ";"}, test=keys)
    for found in (
        data.train,
        data.tests["test"],
        read_input(Path(listed), data.schema, ["x", "y"]),
    ):
        assert np.array_equal(everything(found)["y"], EXPECTED)
