import codecs

import numpy as np
import pytest
from data.shorthand import csv, everything, opened, refusal

PLAIN = "größe,n,kind\n1.5,1200,café\n-0.25,3,tea\n2,4,café\n"
GERMAN = "größe;n;kind\n1,5;1200;café\n-0,25;3;tea\n2;4;café\n"

SAVED = {
    "plain": PLAIN,
    "mark": codecs.BOM_UTF8 + PLAIN.encode(),
    "utf-16": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": GERMAN.encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "bars": PLAIN.replace(",", "|"),
    "semicolons, points": PLAIN.replace(",", ";"),
    "declared": "sep=;\r\n" + GERMAN,
    "title": "Sales, by size\nExported today\n\n" + PLAIN,
    "padded title": "Sales;;\n;;\n" + GERMAN,
    "empty rows": PLAIN.replace("tea\n", "tea\n\n,,\n") + ",,\n\n",
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "spaces": PLAIN.replace(",", " , "),
    "upper case": PLAIN.replace("kind", "KIND"),
    "decomposed accents": PLAIN.replace("é", "e\u0301", 1),
    "thousands": PLAIN.replace("1200", '"1,200"'),
    "thousands by points": GERMAN.replace("1200", "1.200"),
    "thousands by spaces": GERMAN.replace("1200", "1\u00a0200"),
    "quoted decimal commas": PLAIN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'),
    "exponents and minus": PLAIN.replace("1200", "1.2E+03").replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(form):
    data = opened(csv(SAVED[form], label="kind", standardise=[]))
    rows = everything(data.train)
    np.testing.assert_array_equal(rows["x"], [[1.5, 1200], [-0.25, 3], [2, 4]])
    assert data.schema.restore("y", rows["y"]).tolist() == ["café", "tea", "café"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b,y\n1,2,0\n3,1\n4,5,1\n", "t.csv:3: this row has 2 cells, but line 1 has 3"),
        ("a,b,y\n1,2,0\n3,1,0,7\n4,5,1\n", "t.csv:3: this row has 4 cells"),
        ("a,b,y\n1,2,0\n\n3,,1\n", 't.csv:4: column "b" is empty'),
        ("a,b,y\n1,2,0\n3,NaN,1\n", 't.csv:3: column "b" is empty or NaN'),
        ("a,b,y\n1,2,u\n3,4,\n", 't.csv:3: column "y" is empty'),
        ("a,b,y\n1,2,0\n3,inf,1\n", 't.csv:3: "inf" is not a number, in column "b"'),
        ("a,b,y\n1,2,0\n3,1e99,1\n", "t.csv:3: 1e99 is too large"),
        ("a,b,y\n1,2,0\n3,4,1\n5,6o,1\n", 't.csv:4: "6o" is not a number'),
        ('a,b,y\n1,2,"u\nv"\n3,x,w\n5,6,w\n', 't.csv:4: "x" is not a number'),
        ('a,b,y\n1,2,u\n3,4,"v\n5,6,u\n', "t.csv:3: "),
        ("a;b;y\n1;2,500;0\n3;4;1\n", 't.csv:2: "2,500" is ambiguous'),
        ("a;b;y\n1,5;2,5;0\n3,5;4.5;1\n", 't.csv:3: "4.5" is not a number'),
        ("a,a,y\n1,2,0\n", 't.csv:1: 2 columns are called "a"'),
        ("a,b,yy\n1,2,0\n", 'no column "y"\n  hint: did you mean "yy"?'),
        ("a,y\n1,Cat\n2,cat\n", 'column "y" has both "Cat" and "cat"'),
        ("a,y\nOslo,0\nOslo.,1\n", 'column "a" has both'),
        ("a,b,y\n", "there are no rows"),
        ("", "there are no rows"),
        (b"PK\x03\x04....", "Excel workbook"),
        (b"\x00\x01\x02", "not a text file"),
    ],
)
def test_a_flaw_is_refused_with_its_line(content, expected):
    assert expected in refusal(opened, csv(content, label="y"))


@pytest.mark.parametrize(("decimal", "value"), [(",", 2.5), (".", 2500)])
def test_an_option_settles_an_ambiguous_number(decimal, value):
    source = csv("a;y\n2,500;0\n", label="y", decimal=decimal, standardise=[])
    assert everything(opened(source).train)["x"] == value


def test_columns_without_a_header_are_numbered_from_one():
    source = csv("5,u\n7,v\n", header=False, label="2", standardise=[])
    assert everything(opened(source).train)["x"].tolist() == [[5], [7]]


def test_flaws_in_several_columns_are_reported_together():
    message = refusal(opened, csv("a,b,y\n1,2,0\n,4,1\n5,x,1\n7,8,\n", label="y"))
    assert all(f"t.csv:{line}:" in message for line in (3, 4, 5))


@pytest.mark.parametrize(
    ("content", "warnings"),
    [
        (PLAIN + "\n,,\n", []),
        ('a,b\n1,"u\n\nv"\n2,w\n', []),
        ("2019,2020,kind\n1,2,total\n", []),
        ("part,n\ntotal,1\nhalf,2\ntotal,3\n", []),
        (SAVED["title"], ["t.csv:1: rows skipped as a title above the header: 2"]),
        (SAVED["empty rows"], ["t.csv:4: empty rows skipped among the data: 2"]),
        ("a\n1\n\n3\n", ["t.csv:3: empty rows skipped among the data: 1"]),
        ("5.1,3.5,setosa\n4.9,3,setosa\n", ["t.csv:1: this row is taken as the header"]),
        ("shop,n\nu,1\nv,2\nTotal,3\n", ['t.csv:4: the row "Total" is read as data']),
    ],
)
def test_rows_that_are_skipped_or_out_of_place_are_reported(content, warnings, caplog):
    opened(csv(content))
    assert [message.partition(";")[0] for message in caplog.messages] == warnings
