"""Excel workbooks are read as the spreadsheet shows them."""

import datetime
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter
from data.shorthand import everything, opened, refusal, write

from singax.data.readers.tables.xlsx import Worksheet, open_xlsx, read_xlsx
from singax.data.sources.tables import Xlsx
from singax.inference.inputs import read_input

BOOK = Path("book.xlsx")


def saved(rows=None, formats=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in (sheets or {"Data": rows}).items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in cells:
            sheet.append(row)
    for cell, number_format in dict(formats).items():
        sheet[cell].number_format = number_format
    book.active = len(hidden)
    book.save(BOOK)
    return BOOK


def texts(table):
    return {name: table.text(name).tolist() for name in table.cells}


def test_typed_cells_are_read_as_a_csv_file_would_have_them():
    day, time = datetime.datetime(2024, 3, 1), datetime.time(14, 30)
    rows = [
        ["day", "at", "time", "share", "ok", "zip", "plus4", "mixed", 2024, "took"],
        [day, day, time, 0.125, True, 501, 5010001, 7, 1, datetime.timedelta(hours=30)],
        [None, day.replace(hour=9), None, 1, False, 90210, None, "A7", 2.5, None],
    ]
    formats = {"D2": "0.0%", "D3": "0%", "F2": "00000", "F3": "00000", "G2": r"00000\-0000"}
    assert texts(read_xlsx(saved(rows, formats))[0]) == {
        "day": ["2024-03-01", ""],
        "at": ["2024-03-01 00:00:00", "2024-03-01 09:00:00"],
        "time": ["14:30:00", ""],
        "share": ["0.125", "1"],
        "ok": ["True", "False"],
        "zip": ["00501", "90210"],
        "plus4": ["00501-0001", ""],
        "mixed": ["7", "A7"],
        "2024": ["1", "2.5"],
        "took": ["108000", ""],
    }


def test_titles_margins_empty_rows_and_totals_are_treated_as_in_a_csv_file(caplog):
    rows = [
        [],
        ["Sales"],
        [],
        ["town", "n", "y"],
        ["Bern", 1, 2],
        [" "],
        ["Sion", 3],
        ["Total", 4, 2],
    ]
    table, locate = read_xlsx(saved([[None, *row] for row in rows]))
    assert texts(table) == {
        "town": ["Bern", "Sion", "Total"],
        "n": list("134"),
        "y": ["2", "", "2"],
    }
    assert locate(1)[1] == "row 7"
    assert [message.removeprefix('book.xlsx, sheet "Data", ') for message in caplog.messages] == [
        "row 2: rows skipped as a title above the header: 1",
        "row 6: empty rows skipped among the data: 1",
        'row 8: the row "Total" is read as data; if it sums up the others, delete it',
    ]


def test_mistakes_name_the_sheet_and_the_row():
    source = {"type": "xlsx", "path": saved([["a", "y"], [1, 0], [2, 1], ["x", 1]]), "label": "y"}
    assert 'book.xlsx, sheet "Data": row 4: "x" is not a number' in refusal(opened, source)
    assert 'row 1: 2 columns are called "a"' in refusal(read_xlsx, saved([["a", "a"], [1, 2]]))
    assert "there are no rows" in refusal(read_xlsx, saved([["a", "y"]]))
    assert "there are no rows" in refusal(read_xlsx, saved([]))


def test_cells_that_show_an_error_are_empty_and_counted(caplog):
    table, _ = read_xlsx(saved([["a", "b"], ["#DIV/0!", 1], [2, 2], ["#REF!", 3]]))
    np.testing.assert_array_equal(table.cells["a"], [np.nan, 2, np.nan])
    assert 'error are read as empty: 2 in "a" (such as "#DIV/0!")' in caplog.text


def test_formulas_give_their_stored_values_and_need_them(caplog):
    def computed(*values):
        with xlsxwriter.Workbook(BOOK) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["a", "b"])
            for row, value in enumerate(values, 1):
                sheet.write(row, 0, row)
                sheet.write_formula(row, 1, "=A2*2", value=value)
        return read_xlsx(BOOK)[0].text("b").tolist()

    assert computed(2, "two", 0) == ["2", "two", "0"]
    assert not caplog.messages
    assert computed(0, 0) == ["0", "0"]
    assert "all 2 formulas give 0" in caplog.text
    message = refusal(read_xlsx, saved([["a", "b"], [1, 2], [2, "=A3*2"]]))
    assert 'sheet "Data", row 3: the formula in cell B3 has no stored value' in message


def test_the_first_visible_table_is_read_unless_a_sheet_is_named(caplog):
    def table(number):
        return [["a", "y"], [number, 0], [number + 1, 1]]

    saved(hidden=["Old"], Old=table(1), Notes=[["Read me"]], Empty=[], New=table(3), Fit=table(5))
    assert read_xlsx(BOOK)[0].cells["a"][0] == 3
    assert 'the sheet "New" is read, and not "Notes", "Fit"' in caplog.text
    assert read_xlsx(BOOK, "old")[0].cells["a"][0] == 1
    assert 'did you mean "Fit"?' in refusal(read_xlsx, BOOK, "Fitt")

    source = Xlsx(path=BOOK, sheet="Fit", label=("y",), standardise=())
    schema = opened(source).schema
    for given, first in ((BOOK, 5), (Worksheet(BOOK, "New"), 3)):
        assert everything(read_input(given, schema, ["x"], None, source))["x"][0] == first
    other = Worksheet(Path(write("t.csv", "a\n1\n")), "New")
    assert "--sheet is for an Excel workbook" in refusal(read_input, other, schema, ["x"])


def test_a_sheet_that_understates_its_size_is_read_whole():
    with zipfile.ZipFile(saved([["a", "b"], [1, 2], [3, 4]])) as book:
        parts = {name: book.read(name).replace(b'"A1:B3"', b'"A1:A1"') for name in book.namelist()}
    with zipfile.ZipFile(BOOK, "w") as book:
        for name, content in parts.items():
            book.writestr(name, content)
    assert texts(read_xlsx(BOOK)[0]) == {"a": ["1", "3"], "b": ["2", "4"]}


def test_chunks_and_a_sheet_without_a_header_have_every_row():
    file = open_xlsx(saved([[n, -n] for n in range(5)]), header=False)
    chunks = list(file.chunks(2))
    assert [chunk.table.cells["1"].tolist() for chunk in chunks] == [[0, 1], [2, 3], [4]]
    assert (file.rows, chunks[1].locate(1)[1]) == (5, "row 4")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[: len(content) // 2], "it is damaged"),
        (lambda content: content.replace(b"worksheets", b"worksheetz"), "it is damaged"),
        (lambda content: b"a,y\n1,2\n", "not an Excel workbook"),
        (lambda content: b"\xd0\xcf\x11\xe0" + bytes(600), "old .xls format, or it has a password"),
    ],
)
def test_old_and_damaged_files_are_refused(damage, cause):
    write(BOOK, damage(saved([["a", "y"], [1, 2]]).read_bytes()))
    assert cause in refusal(read_xlsx, BOOK)
