import numpy as np
import pytest
from data.shorthand import everything, opened, refusal, stored, write

from singax.data import check_labels, train_batches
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
