"""Text files are decoded as stated, and otherwise as Unicode or, with a warning, Windows-1252."""

import bz2
import gzip
import lzma
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from data.shorthand import csv, everything, flat, opened, refusal, write

from singax.base import text_files
from singax.base.errors import InputError
from singax.base.text_files import TextFile, decode_text
from singax.data import DataSection
from singax.inference.inputs import read_input
from singax.starter import write_starter
from singax.starter.config import Choices

WORDS = "Zürich € £5 °C µm ½ ± “q” ÉTÉ éèê Москва 東京 भारत 😀 → № a 2.5 charset=cp1252 \x1b[0m"
CITIES = {
    "cp1251": ("Казань", "Москва"),
    "Shift-JIS": ("京都", "東京"),
    "gbk": ("上海", "北京"),
}


def table(first, second):
    return f"n,city\n1,{first}\n2,{second}\n"


def test_unicode_and_windows_1252_are_read_exactly_however_short_or_odd():
    draw = random.Random(0)
    for _ in range(600):
        words = draw.sample(WORDS.split(), draw.randint(1, 4))
        text = "".join(
            draw.choice(words) + draw.choice(",\n") for _ in range(draw.choice([0, 1, 3, 40, 900]))
        )
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        raw = text.encode(encoding, "ignore")
        assert decode_text(raw, Path("t.txt")) == raw.decode(encoding)


def test_a_file_that_is_read_in_blocks_has_the_text_or_the_error_of_its_whole_content(monkeypatch):
    def outcome(read, *arguments):
        try:
            return read(*arguments)
        except InputError as error:
            return str(error)

    def streamed(path, stated):
        with TextFile(path, stated).open() as text:
            return text.read()

    monkeypatch.setattr(text_files, "_BLOCK", 16)
    draw, words, path = random.Random(0), [*WORDS.split(), "上", "😊", "ÿþ"], Path("t.csv")
    for _ in range(150):
        end = draw.choice(["\n", "\r", "\r\n"])
        text = "".join(f"1,{draw.choice(words)}{end}" for _ in range(draw.choice([1, 3, 20])))
        saved = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252", "utf-32", "gbk"])
        stated = saved if saved in ("utf-32", "gbk") else None
        stray = b"" if stated or saved == "utf-16" else draw.choice([b"", b"caf\xe9", b"\x81"])
        path.write_bytes(raw := text.encode(saved, "ignore") + stray)
        assert outcome(streamed, path, stated) == outcome(decode_text, raw, path, stated)


@pytest.mark.parametrize("encoding", CITIES)
def test_a_stated_encoding_gives_the_names_and_an_unstated_one_warns(encoding, caplog):
    source = csv(table(*CITIES[encoding]).encode(encoding), label="city")
    assert opened(source | {"encoding": encoding}).schema.fields["y"].classes == CITIES[encoding]
    assert not caplog.messages
    garbled = CITIES[encoding][0].encode(encoding).decode("cp1252")
    assert garbled in opened(source).schema.fields["y"].classes
    (warning,) = caplog.messages
    assert f'Windows-1252, with "{garbled}" in line 2' in warning and "`encoding`" in warning


def test_a_stray_byte_in_utf_8_is_reported_and_can_be_found(caplog):
    source = csv(table("Zürich", "Bern").encode() + b"3,caf\xe9\n", label="city")
    opened(source)
    (warning,) = caplog.messages
    assert "t.csv is not Unicode" in warning and '"ZÃ¼rich"' in warning
    message = refusal(opened, source | {"encoding": "utf-8"})
    assert "t.csv:4: the byte 0xe9 is not valid in utf-8" in message


def test_bytes_that_fit_no_usual_encoding_are_refused_with_their_line():
    message = refusal(opened, csv(table("a", "、").encode("shift_jis")))
    assert "t.csv:3: the byte 0x81" in message and "`encoding`" in message


@pytest.mark.parametrize("name", ["utf8", "utf-8-sig", "Latin-1", "windows-1252", "UTF-16LE"])
def test_an_encoding_has_all_of_pythons_names(name):
    assert decode_text("é,1".encode(name), Path("t.csv"), name) == "é,1"


@pytest.mark.parametrize("name", ["cp1521", "rot13", "", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match=r"train\.encoding\n.*there is no encoding"):
        DataSection(train=csv("a\n1\n", encoding=name))


@pytest.mark.parametrize("saved", ["cp1251", "utf-8", "utf-16"])
def test_other_files_may_be_unicode_or_like_the_training_file(saved, caplog):
    content = table(*CITIES["cp1251"])
    train = csv(content.encode("cp1251"), label="city", encoding="cp1251")
    names = write("names.txt", "\n".join(CITIES["cp1251"]).encode(saved))
    data = opened(train, test=csv(content.encode(saved), "new.csv"), class_names=names)
    new = read_input("new.csv", data.schema, ["x", "y"], trained=DataSection(train=train).train)
    assert everything(data.tests["test"])["y"].tolist() == [0, 1]
    assert data.schema.class_names == CITIES["cp1251"]
    assert len(new) == 2 and not caplog.messages


def test_lists_texts_and_class_names_take_an_encoding(caplog):
    def saved(name, text):
        return {"path": write(name, text.encode("gbk")), "encoding": "gbk"}

    write("猫.png", flat(0))
    images = opened({"type": "image_list", **saved("l.txt", "猫.png 猫\n")})
    assert images.schema.fields["y"].classes == ("猫",)
    text = opened({"type": "text", "length": 2, **saved("t.txt", "猫狗猫")})
    assert text.schema.fields["y"].classes == ("<unk>", "狗", "猫")
    with h5py.File("猫.h5", "w") as file:
        file["x"] = np.ones((3, 2))
    assert len(opened({"type": "hdf5", **saved("h.txt", "猫.h5\n")}).train) == 3
    names = {"class_names": saved("n.txt", "猫\n狗\n")["path"], "class_names_encoding": "gbk"}
    assert opened(csv("a\n1\n"), **names).schema.class_names == ("猫", "狗")
    assert not caplog.messages


def test_init_writes_a_stated_encoding_into_the_job():
    rows = "".join(f"{i},{CITIES['gbk'][i % 2]}\n" for i in range(40))
    data = Path(write("t.csv", f"量,城市\n{rows}".encode("gbk")))
    job, _ = write_starter(Path("job"), data, Choices(encoding="gbk"))
    source = yaml.safe_load(job.read_bytes())["data"]["train"]
    assert (source["label"], source["encoding"]) == ("城市", "gbk")
    assert "no encoding" in refusal(write_starter, Path("other"), data, Choices(encoding="gkb"))


def test_an_encoding_for_what_is_not_text_is_refused():
    np.savez("t.npz", x=np.ones((20, 2)))
    schema = opened({"type": "npz", "path": "t.npz"}).schema
    assert "only for a .csv" in refusal(read_input, "t.npz", schema, ["x"], "gbk")
    assert "for a text file" in refusal(
        write_starter, Path("job"), Path("t.npz"), Choices(encoding="gbk")
    )


OTHER_FORMATS = {
    "t.jsonl": (b'{"a": 1, "y": 0}\n{"a": 2, "y": 1}\n', "JSON Lines"),
    "wide.jsonl": ('{"a": 1}\r\n{"a": 2}\r\n'.encode("utf-16"), "JSON Lines"),
    "arrays.jsonl": (b"[1, 0]\n[2, 1]\n", "JSON Lines"),
    "t.json": (b'[\n  {\n    "a": 1\n  }\n]', "JSON"),
    "t.xlsx": (b"PK\x03\x04....", "Excel"),
    "t.csv.gz": (gzip.compress(b"PK\x03\x04...."), "Excel"),
    "t.csv.bz2": (bz2.compress(b"a,y\n1,0\n"), "bzip2"),
    "t.csv.xz": (lzma.compress(b"a,y\n1,0\n"), "xz"),
    "t.xml": (b'<?xml version="1.0"?>\n<a>1</a>\n', "XML"),
    "t.html": (b"<!DOCTYPE html>\n<p>Sign in, please\n", "web page"),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_is_refused_by_name_whatever_the_file_is_called(name):
    content, kind = OTHER_FORMATS[name]
    schema = opened(csv("a,y\n1,0\n", "good.csv", label="y")).schema
    for path in (Path(write(name, content)), Path(write("t.csv", content))):
        assert kind in refusal(opened, {"type": "csv", "path": path}).partition(": ")[2]
        if path.suffix != ".jsonl":
            assert kind in refusal(write_starter, Path("job"), path).partition(": ")[2]
            assert kind in refusal(read_input, path, schema, ["x"]).partition(": ")[2]


@pytest.mark.parametrize("heading", ["[a],[b]", "{a},b", "PAR1,PAR2", "<a>,b"])
def test_headings_that_resemble_another_format_are_read(heading):
    assert len(opened(csv(f"{heading}\n1,2\n")).train) == 1


def test_new_data_with_an_ambiguous_number_has_the_jobs_decimal_mark():
    train = csv("a;b\n1,5;2\n", decimal=",", standardise=[])
    new = write("new.csv", "a;b\n2,500;1\n")
    rows = read_input(new, opened(train).schema, ["x"], trained=DataSection(train=train).train)
    assert everything(rows)["x"].tolist() == [[2.5, 1]]


def test_a_byte_order_mark_is_no_part_of_the_first_heading():
    assert decode_text("\ufeffa,b".encode("utf-16le"), Path("t.csv"), "utf-16le") == "a,b"
    assert decode_text("a,b".encode("utf-16le"), Path("t.csv"), ("utf-8", "utf-16le")) == "a,b"


def test_a_list_of_encodings_that_look_alike_is_refused():
    with pytest.raises(ValueError, match="can name only one"):
        DataSection(train=csv("a\n1\n", encoding=["cp1251", "cp1252"]))


def test_a_zero_byte_is_refused_with_its_line():
    assert "t.csv:3: this is not a text file" in refusal(opened, csv(table("a", "b\0")))


def test_labels_whose_bytes_are_not_utf_8_are_reported(caplog):
    np.savez("t.npz", x=np.ones((2, 1)), y=[city.encode("cp1251") for city in CITIES["cp1251"]])
    opened({"type": "npz", "path": "t.npz"})
    (warning,) = caplog.messages
    assert "classes may have merged" in warning


@pytest.mark.parametrize(
    ("content", "warnings"),
    [
        ("# made today\nfile,label\na.png,0\n\na.png,1\n", []),
        ("a.png tench, a fish\na.png kite, a bird\n", []),
        (
            "b 0\nc.pmg cat\na.png 1\n#1.png 0\n",
            ["l.txt:1: lines skipped as comments or headings: 3"],
        ),
        (
            "a.png,cat,train\na.png,cat,test\n",
            ['l.txt:1: "cat,train" is taken as the name of a class'],
        ),
        ("a.png 0\n" * 10 + "a.png O\n", ['l.txt:11: "O" is taken as the name of a class']),
    ],
)
def test_doubtful_lines_of_an_image_list_are_reported(content, warnings, caplog):
    write("a.png", flat(0))
    opened({"type": "image_list", "path": write("l.txt", content)})
    assert [message.partition(";")[0] for message in caplog.messages] == warnings
