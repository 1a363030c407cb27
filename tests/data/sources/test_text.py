import unicodedata
from pathlib import Path

import numpy as np
import pytest
from data.shorthand import everything, opened, refusal, stored, write

from singax.data import DataSection, Schema, check_labels, open_data, train_batches
from singax.data.load import open_split
from singax.inference.export.signature import describe_input
from singax.inference.inputs import read_input

TEXT = "the cat sat.\nthe dog, naïve, didn't.\n" * 4


def text(content=TEXT, name="t.txt", **options):
    return {"type": "text", "path": write(name, content), "length": 5, **options}


@pytest.mark.parametrize("content", [TEXT, TEXT.replace("\n", "\r\n").encode("utf-16")])
def test_labels_are_the_next_characters(content):
    data = opened(text(content))
    rows, vocabulary = everything(data.train), stored(data.schema).vocabulary
    assert vocabulary.decode_text(rows["x"]) == TEXT[:145]
    assert vocabulary.decode_text(rows["y"]) == TEXT[1:146]
    np.testing.assert_array_equal(vocabulary.encode_text(TEXT[:5]), rows["x"][0], strict=True)
    np.testing.assert_equal(everything(read_input("t.txt", data.schema, ["x", "y"])), rows)


def test_continuous_batches_read_on_through_the_text():
    data = opened(text())
    batches = train_batches(data.train, ["x"], batch_size=2, seed=0, shuffle=True, continuous=True)
    second = np.concatenate([next(batches)["x"][1] for _ in range(14)])
    assert data.schema.vocabulary.decode_text(second) == TEXT[70:140]


def test_the_end_is_held_out_and_adds_nothing_to_the_vocabulary():
    source = text("ab" * 20 + "abzab" * 2 + "a")
    data = opened(source, validation=0.2)
    assert data.schema.fields["x"].classes == ("<unk>", "a", "b")
    assert everything(data.validation)["x"].tolist() == [[1, 2, 0, 1, 2]] * 2
    message = refusal(opened, source | {"unseen": "error"}, validation=0.2)
    assert 't.txt: row 8 (from line 1): the character "z"' in message


def test_a_token_file_is_known_by_its_suffix_in_any_case():
    with Path("T.NPY").open("wb") as file:
        np.save(file, np.arange(3, dtype="<u2"))
    data = opened({"type": "tokens", "path": "T.NPY", "dtype": "uint16", "length": 2})
    assert everything(data.train)["x"].tolist() == [[0, 1]]


def test_a_capped_vocabulary_keeps_the_commonest_words():
    vocabulary = opened(text("a b, a b a\nc a b d\n", unit="word", vocab=3)).schema.vocabulary
    assert vocabulary.decode_text(vocabulary.encode_text("b  zebra's a")) == "b <unk> a"


def test_too_short_a_text_is_refused():
    assert "too few" in refusal(opened, text("abcde"))


@pytest.mark.parametrize("options", [{"path": "t.npy"}, {"path": "t.bin", "dtype": "uint16"}])
def test_tokens_on_disk_are_cut_into_windows(options):
    tokens = np.arange(14, dtype="<u2")
    np.save("t.npy", tokens)
    tokens.tofile("t.bin")
    data = opened({"type": "tokens", "length": 4, **options}, validation=0.3)
    assert data.train.take(np.array([1, 0]))["y"].tolist() == [[5, 6, 7, 8], [1, 2, 3, 4]]
    message = refusal(check_labels, data.validation, "x", 10)
    assert f"{options['path']}: row 2 (tokens 8 to 11): x is 10" in message


def test_bare_tokens_need_their_type():
    source = {"type": "tokens", "path": write("t.bin", bytes(401))}
    assert "dtype" in refusal(opened, source)
    assert "cut off" in refusal(opened, source | {"dtype": "uint16"})


@pytest.mark.parametrize(
    "word",
    [
        "भारत",
        "தமிழ்",
        "ภาษาที่",
        "שָׁלוֹם",
        "می\u200cروم",
        "ශ්\u200dරී",
        "e\u0301te\u0301",
        "ọ̀rọ̀'s",
        "👩🏽\u200d🔬",
    ],
)
def test_a_word_keeps_its_marks_and_joiners(word):
    data = opened(text(f"{word}, {word} b\n" * 3, unit="word"))
    vocabulary, whole = stored(data.schema).vocabulary, unicodedata.normalize("NFC", word)
    assert set(vocabulary.tokens) == {"<unk>", "\n", ",", "b", whole}
    assert vocabulary.encode_text(word).tolist() == [vocabulary.tokens.index(whole)]
    assert len(read_input("t.txt", data.schema, ["x"])) == len(data.train) == 2


def test_a_stored_vocabulary_that_cut_words_at_marks_still_does():
    source, pieces = text("भारत " * 9, unit="word", length=3), ["भ", "ा", "रत"]
    vocabulary = {"kind": "vocabulary", "shape": [3], "unit": "word", "tokens": pieces}
    schema = Schema.model_validate({"encodings": {"x": vocabulary, "y": vocabulary}})
    assert schema.vocabulary.encode_text("भारत").tolist() == [0, 1, 2]
    assert describe_input(schema.vocabulary, np.float32)["split_marks"] is True
    assert describe_input(opened(source).schema.vocabulary, np.float32)["split_marks"] is False
    section = DataSection(train=source, test=source)
    resumed = open_data(section, seed=0, schema=schema)
    for dataset in (
        resumed.train,
        resumed.tests["test"],
        opened(
            {"type": "adapted", "source": source, "fields": {"x": "x", "y": "y"}}, schema=schema
        ).train,
        open_split(section, "test", seed=0, schema=schema),
        read_input("t.txt", schema, ["x"]),
        read_input(section.train, schema, ["x"]),
    ):
        assert everything(dataset)["x"].tolist() == [[0, 1, 2]] * 8


def test_the_end_of_a_text_that_gets_no_prediction_is_counted(caplog):
    schema = opened(text()).schema
    read_input(write("whole.txt", TEXT[:11]), schema, ["x"])
    read_input(write("new.txt", TEXT[:14]), schema, ["x"])
    assert caplog.messages == ["new.txt: the last 3 of 14 tokens are skipped: a row takes 5"]
