import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from caffe_files import mutated
from google.protobuf import text_format
from small_jobs import refusal

from singax.base.errors import InputError, Problems
from singax.importers.protobuf.schema import Schema

SCHEMA = Schema(
    {
        "Net": "1 name string; 2 layer Layer[]; 3 rate float = 0.1; 4 kind word",
        "Layer": "1 name string; 2 size uint32[]; 3 on bool = true; 4 mode Mode; 5 inner Layer",
    },
    enums={"Mode": "MAX AVE SUM=7"},
)
TEXT = """\
name: "a\\tb" 'c' # joined
layer { name: "caf\\303\\251" size: 0x10, size: [2, 010]; mode: 7 }
layer: < on: f inner { mode: AVE } >
rate: -1.5e-3f
"""


def read(content):
    Path("n.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    problems = Problems()
    net = SCHEMA.read_text(Path("n.txt"), "Net", problems)
    problems.check()
    return net


def values(net):
    layers = [(x.name, tuple(x.size), x.on) for x in net.layer]
    return net.name, layers, np.float32(net.rate)


def test_text_reads_as_in_the_runtimes_own_parser():
    theirs = text_format.Parse(TEXT, SCHEMA.message_class("Net")())
    net = read(TEXT)
    assert values(net) == values(theirs)
    assert [net.layer[0].mode, net.layer[1].mode, net.layer[1].inner.mode] == ["SUM", "MAX", "AVE"]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("layer ", "layer\xa0").encode("cp1252"),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(saved):
    net = read(saved)
    assert values(net) == values(read(TEXT))
    assert (net.at("rate").line, net.at("layer", 1).line) == (4, 3)


def test_a_word_may_be_quoted_or_bare():
    assert read("kind: kReLU").kind == read('kind: "kReLU"').kind == "kReLU"


def test_all_wrong_values_are_reported_with_their_lines():
    message = refusal(
        read, 'rate: 1e99\nlayer { size: -1\n mode: AVG }\nname: a\nname: "a"\nname: "b"'
    )
    for expected in (
        ":1:",
        ':2: "size" should be a whole',
        'mean "AVE"',
        ":4:",
        ':6: "name" is given',
    ):
        assert expected in message


def test_unknown_and_unread_fields_are_reported_unless_skipped():
    net, problems = (
        read('layer { name: "a" sise: 1\n on: true }\nlayer { [x.y] { z: 1 } }'),
        Problems(),
    )
    assert net.layer[0].name == "a"
    net.layer[1].skip()
    net.report_unread(problems)
    assert [(p.position.line, p.message, p.hint) for p in problems.found] == [
        (1, 'layer "a": unknown field "sise"', 'did you mean "size"?'),
        (2, 'layer "a": "on" is not supported here', None),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('name: "a"\nlayer {\n size: 1', 'n.txt:2: the file ends inside "layer"'),
        ("layer { size:", "cut off"),
        ('name: "a', "close the quote"),
        ("name: \u201ca\u201d", "plain quotes"),
        ('name: "data\\mnist"', "write paths with /"),
        ("layer { } }", "one closing brace too many"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html><html>", "web page"),
        ("layer {" + "inner {" * 100_000, "nested more than 32"),
        ("layer { size: [" + "1," * 200_000 + "1] }", "over 200,000 fields"),
        ("#" * (5 << 20), "at most 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_named_for_what_it_is(content, cause):
    assert cause in refusal(read, content)


def test_a_binary_file_is_read_or_refused():
    whole = SCHEMA.message_class("Net")(name="x" * 50).SerializeToString()
    path = Path("n.bin")
    path.write_bytes(whole)
    assert SCHEMA.read_binary(path, "Net", "a net").name == "x" * 50
    for content, cause in [
        (whole[:-3], "cut off"),
        (b"", "empty"),
        (b"version https://git-lfs", "LFS"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(SCHEMA.read_binary, path, "Net", "a net")
    os.truncate(path, 2**31)
    assert "at most 2 GiB" in refusal(SCHEMA.read_binary, path, "Net", "a net")


def test_damaged_text_reads_as_in_the_runtime_or_is_refused():
    random, compared = np.random.default_rng(0), 0
    for _ in range(600):
        content = mutated(TEXT.encode(), random, [b"{", b"}", b'"', b"\\", b"[", b"-", b"9" * 30])
        with suppress(InputError, text_format.ParseError, UnicodeDecodeError):
            ours = values(read(content))
            theirs = text_format.Parse(content.decode(), SCHEMA.message_class("Net")())
            compared += 1
            assert b"\r" in content or ours == values(theirs), content
    assert compared > 20
