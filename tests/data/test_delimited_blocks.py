"""The CSV reader against the standard library's, with blocks of a few characters."""

import csv
import gzip
import io
import os
import random
import threading
import unicodedata
from pathlib import Path

import pytest
from data.shorthand import refusal, write

from singax.data.readers.delimited import blocks, open_delimited, read_delimited

CELLS = [
    *("1", "-2.5", "", "x y", "Zu\u0308rich", "\xa0wide\u2003", "\ufeffmarked", " padded ", "5'11"),
    *('say "hi"', "a,b", "two\nlines", "dos\r\nlines", "mac\rlines", "\n"),
]


def random_file(seed):
    rng = random.Random(seed)
    end, mess = rng.choice(["\n", "\r\n", "\r"]), rng.choice([0, 0.2])

    def cell():
        text = rng.choice(CELLS)
        if rng.random() < mess / 2:
            return '12" nail'
        if set(text) & set(',"\r\n') or rng.random() < 0.2:
            return " " * (rng.random() < mess) + '"' + text.replace('"', '""') + '"'
        return text

    lines = ["a,b,c"]
    for number in range(12):
        lines.append(f"{cell()},{number},{cell()}" + "," * (rng.random() < mess))
        if rng.random() < 0.2:
            lines.append(rng.choice(["", ",,", "  ", ",,,,"]))
    return end.join(lines) + rng.choice(["", end])


def by_definition(text):
    """The trimmed cells of each row of data, by the line that it starts on."""
    reader, rows, line = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True), {}, 1
    for cells in reader:
        if line > 1 and any(cells := [unicodedata.normalize("NFC", c).strip() for c in cells]):
            rows[line] = cells[:3]
        line = reader.line_num + 1
    return rows


def by_line(table, locate):
    rows = zip(*table.cells.values(), strict=True)
    return {locate(number)[0].line: list(cells) for number, cells in enumerate(rows)}


@pytest.mark.parametrize("size", [5, 60, 10_000])
def test_cells_and_lines_are_those_of_the_standard_librarys_reader(size, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", size)
    for seed in range(8):
        monkeypatch.setattr(blocks, "_MAX_LINES_TO_CLOSE", seed % 2 * 1000)
        path, expected = Path(write("t.csv", text := random_file(seed))), by_definition(text)
        assert by_line(*read_delimited(path)) == expected, text
        chunks = list(open_delimited(path).chunks(5))
        assert [len(chunk.table) for chunk in chunks] == [5, 5, 2]
        assert {k: v for c in chunks for k, v in by_line(*c[:2]).items()} == expected, text


def test_pyarrow_parses_a_file_with_quotes_line_breaks_and_empty_rows(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 7)
    monkeypatch.delattr(blocks, "_parse_irregular")
    path = Path(write("t.csv", 'a,b\r\n"x,\n""y""\n z",1,\r\n\r\n,,\r\n é ,2,'))
    assert by_line(*read_delimited(path)) == {2: ['x,\n"y"\n z', "1"], 7: ["é", "2"]}


def test_a_row_far_down_is_quoted_in_an_error(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 5)
    path = Path(write("t.csv", "a,b\n" + "1,2\n" * 9 + '"x,y",3\n'))
    assert read_delimited(path)[1](9)[0].text == '"x,y",3'
    write(path, "a,b\n" + "1,2\n" * 60 + '3,"x\n' + "1,2\n" * 9)
    assert "t.csv:62: this is not CSV: a quoted cell never ends" in refusal(read_delimited, path)


def test_the_last_row_settles_every_chunks_encoding_decimal_mark_and_columns(monkeypatch, caplog):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 100)
    text = "a;b;\n" + "1.500;x;\n\n" * 60 + "Total;2,5;é\n"
    file = open_delimited(Path(write("t.csv", text.encode("cp1252"))))
    for _ in range(2):
        first, last = file.chunks(60)
    assert list(first.table.cells) == ["a", "b", "column 3"]
    assert first.table.numbers("a").tolist() == [1500] * 60
    assert last.table.text("column 3").tolist() == ["é"]
    expected = ['"é" in line 122', "t.csv:3: empty rows skipped among the data: 60", "t.csv:122: "]
    assert all(part in found for part, found in zip(expected, caplog.messages, strict=True))


def test_chunks_hand_over_ragged_rows_and_count_them():
    file = open_delimited(Path(write("t.csv", "a,b\n1,2\n3\n4,5,6\n7\n8,9\n1,1\n2,2\n3,3\n")))
    chunks = list(file.chunks(2))
    assert file.rows == 8
    assert [chunk.lines.tolist() for chunk in chunks] == [[2], [], [6, 7], [8, 9]]
    malformed = [[(row.problem.position.line, row.cells) for row in c.malformed] for c in chunks]
    assert malformed == [[(3, ["3"])], [(4, ["4", "5", "6"]), (5, ["7"])], [], []]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_gzipped_file_reads_as_its_content(encoding):
    content = "Sales\na\tb\né\t1,5\nx\t2\n".encode(encoding)
    path = Path(write("t.tsv.gz", gzip.compress(content[:9]) + gzip.compress(content[9:])))
    assert by_line(*read_delimited(path)) == {3: ["é", "1,5"], 4: ["x", "2"]}


@pytest.mark.parametrize("read", [read_delimited, open_delimited])
def test_a_broken_archive_is_refused_before_any_row_is_used(read):
    whole = gzip.compress(b"a,b\n" + b"".join(b"%d,1\n" % i for i in range(20_000)), 1)
    for content, cause in [
        *((whole[:end], "cut off") for end in (2, 30, -1000, -1)),
        (whole[:-6] + b"??" + whole[-4:], "damaged"),
        (whole[:10] + b"\xff" * 20 + whole[30:], "damaged"),
    ]:
        message = refusal(read, Path(write("t.csv.gz", content)))
        assert message.startswith(f"t.csv.gz: this gzip archive is {cause}")


def test_a_pipe_is_read_once():
    os.mkfifo(path := Path("t.csv"))
    threading.Thread(target=path.write_bytes, args=[gzip.compress(b"a;b\n1;2\n")]).start()
    assert [by_line(*chunk[:2]) for chunk in open_delimited(path).chunks(9)] == [{2: ["1", "2"]}]
