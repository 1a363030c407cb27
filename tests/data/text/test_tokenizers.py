"""Tokenizers from a model's files, against ids that are worked out by hand, and trained ones."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from data.shorthand import csv, everything, opened, refusal, stored, write

from singax.base.errors import InputError
from singax.data import DataSection, Schema
from singax.data.load import open_split
from singax.data.text.choice import Bpe, load_tokenizer
from singax.data.text.token_ids import TokenIds
from singax.data.text.tokenizer import Tokenizer, split_text

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "cat",
    "##s",
    "The",
    "cafe",
    "café",
    ".",
]
PIECES = [
    "the",
    "cat",
    "Naïve",
    "1",
    "23",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    "東京",
    "。",
    "🙂",
]


def bert(saved=True, **settings):
    """A BERT tokenizer's folder. Its tokenizer.json cuts and pads, as MiniLM's does."""
    write("bert/vocab.txt", "\r\n".join(WORDS) + "\r\n")
    write("bert/tokenizer_config.json", json.dumps({"tokenizer_class": "BertTokenizer"} | settings))
    if saved:
        made = tokenizers.BertWordPieceTokenizer({word: n for n, word in enumerate(WORDS)})
        made.enable_truncation(4)
        made.enable_padding(length=20)
        made.save("bert/tokenizer.json")
    return load_tokenizer(Path("bert"))


def rows(tokenizer, texts, length=16, part="ids"):
    found = TokenIds(shape=(length,), tokenizer=tokenizer).tokenize(np.array(texts, object))
    return [row[row >= 0].tolist() for row in found.part(part)[np.arange(len(texts))]]


def prose(count, seed=0):
    return "".join(random.Random(seed).choices(PIECES, k=count))


@pytest.mark.parametrize("saved", [True, False], ids=["tokenizer.json", "vocab.txt"])
def test_texts_and_pairs_get_their_special_tokens_and_no_built_in_cut(saved):
    tokenizer = bert(saved)
    texts = ["The cats.\r\nCafé", "", "the [MASK] 🙂"]
    assert rows(tokenizer, texts) == [[2, 5, 6, 7, 11, 9, 3], [2, 3], [2, 5, 4, 1, 3]]
    pair = [("the the the the", "cat")]
    assert rows(tokenizer, pair, 6) == [[2, 5, 5, 3, 6, 3]]
    assert rows(tokenizer, pair, 6, "types") == [[0, 0, 0, 0, 1, 1]]
    assert rows(tokenizer, pair, 6, "mask") == [[1] * 6]
    assert rows(tokenizer, ["the cat " * 9000], 5) == [[2, 5, 6, 5, 3]]
    assert "at least 5 tokens" in refusal(rows, tokenizer, pair, 4)


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({}, [5, 9, 4]),
        ({"do_lower_case": False}, [8, 10, 4]),
        ({"strip_accents": False}, [5, 10, 4]),
        ({"split_special_tokens": True}, [5, 9, 1]),
        ({"truncation_side": "left"}, [9, 4, 1]),
        ({"additional_special_tokens": ["é [MASK]"]}, [5, 1, 12]),
        ({"added_tokens_decoder": {"12": {"content": "The", "normalized": False}}}, [8, 9, 4]),
    ],
    ids=str,
)
def test_the_settings_overrule_the_saved_tokenizer(settings, ids):
    assert rows(bert(**settings), ["The café [MASK] x"], 5) == [[2, *ids, 3]]


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_a_vocabulary_with_merges_is_read(family):
    vocabulary = ["a", "b", "Ġ", "ab", "Ġab", "<|endoftext|>", "<s>", "</s>"]
    write("old/vocab.json", json.dumps({token: n for n, token in enumerate(vocabulary)}))
    write("old/merges.txt", "#version: 0.2\na b\nĠ ab\n")
    write("old/config.json", json.dumps({"model_type": family}))
    write("old/generation_config.json", '{"eos_token_id": [1, 99]}')
    tokenizer = load_tokenizer(Path("old"))
    ids, ends = ([3, 4, 0], (5, 1)) if family == "gpt2" else ([6, 3, 4, 0, 7], (7, 1))
    assert (rows(tokenizer, ["ab aba"]), tokenizer.end_tokens) == ([ids], ends)
    write("old/tokenizer_config.json", '{"add_prefix_space": true}')
    assert TokenIds(shape=(9,), tokenizer=load_tokenizer(Path("old"))).encode_text("ab")[-1] == 4


def sentencepiece_like():
    """A tokenizer that puts a space before every text, as Llama 2's file does."""
    made = tokenizers.SentencePieceBPETokenizer()
    made.train_from_iterator([prose(2000)], 60, show_progress=False)
    steps = tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")
    made.normalizer, made.pre_tokenizer = tokenizers.normalizers.Sequence(list(steps)), None
    return Tokenizer.from_files({"tokenizer.json": made.to_str()})


def test_a_tokenizer_without_special_tokens_still_tells_a_pair_apart():
    tokenizer, pair = sentencepiece_like(), [("the", "cat")]
    first, second = (len(*rows(tokenizer, [text])) for text in pair[0])
    assert rows(tokenizer, pair, part="types") == [[0] * first + [1] * second]


def trained():
    return Bpe(vocab=300).train([prose(2000)], chat=False, pairs=False)


@pytest.mark.parametrize("make", [bert, trained, sentencepiece_like])
def test_a_text_in_pieces_has_the_ids_of_the_whole(make):
    tokenizer, text = make(), prose(3000, seed=1)
    pieces = list(split_text(text, 7))
    assert len(pieces) > 100 and "".join(pieces) == text
    (whole,) = tokenizer.encode_plain([text])
    assert tokenizer.encode_pieces(pieces).tolist() == whole.ids


def test_a_text_without_words_is_cut_up_too_and_loses_nothing():
    text = "".join(random.Random(0).choices("acgt", k=30000))
    tokenizer, pieces = (
        Bpe().train([text[:300]], chat=False, pairs=False),
        list(split_text(text, 9)),
    )
    assert len(pieces) > 5 and tokenizer.decode(tokenizer.encode_pieces(pieces)) == text


def test_decoding_step_by_step_gives_only_whole_characters():
    tokenizer, text = trained(), "the cat: 𝄞 ő<|endoftext|>"
    ids = TokenIds(shape=(9,), tokenizer=tokenizer).encode_text(text)
    steps = list(map(tokenizer.decoder(ids[:1]), ids[1:]))
    assert "".join(steps) == " cat: 𝄞 ő" and "" in steps[:-1]
    assert ids[-1] == tokenizer.end_tokens[0]


def test_bpe_is_reproducible_and_learns_nothing_from_held_out_text():
    source = {"type": "text", "path": write("t.txt", prose(3000) + " zq" * 100), "length": 8}
    source |= {"tokenizer": {"type": "bpe", "vocab": 290}}
    data = opened(source, validation=0.25)
    tokens = data.schema.vocabulary
    assert tokens.size <= 290 and len(tokens.encode_text("zq")) == 2
    assert opened(source, validation=0.25).schema == data.schema
    train, held = everything(data.train), everything(data.validation)
    assert prose(3000).startswith(tokens.decode_text(train["x"]).rstrip("\ufffd"))
    assert " zq" * 90 in tokens.decode_text(held["x"])
    np.testing.assert_array_equal(train["x"].ravel()[1:], train["y"].ravel()[:-1])


def test_a_run_stores_its_tokenizer_once_and_needs_its_files_no_more(monkeypatch):
    tokenizer = bert(model_max_length=9)
    source = csv("a,b,y\nthe,cat,u\ncats,.,v\n", text=["a", "b"], label="y", tokenizer="bert")
    section, data = DataSection(train=source), opened(source)
    assert data.schema.fields["x"].shape == (9,)
    assert json.dumps(data.schema.to_json()).count(tokenizer.packed) == 1
    original = Path("bert/tokenizer.json").read_text()
    Path("bert").rename("gone")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tokenizers", None)
        schema = stored(data.schema)
        assert schema.vocabulary.size == len(WORDS)
        assert 'pip install ".[hub]"' in refusal(schema.vocabulary.encode_text, "the")
    assert schema.vocabulary.tokenizer.files["tokenizer.json"] == original
    assert open_split(section, "train", seed=0, schema=schema).fingerprint == data.train.fingerprint
    damaged = Schema.from_json(
        json.loads(json.dumps(schema.to_json()).replace(tokenizer.packed, "A"))
    )
    assert "damaged" in refusal(damaged.vocabulary.encode_text, "the")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": '{"model": 1'}, "cannot be read"),
        ({"vocab.txt": "a", "tokenizer_config.json": "[]"}, "tokenizer_config.json should hold"),
        ({"vocab.txt": "a\nb"}, "cannot be read"),
        (
            {"vocab.json": "{}", "merges.txt": "a b", "config.json": '{"model_type": "qwen2"}'},
            "only",
        ),
        ({"tokenizer.model": "?"}, "SentencePiece"),
    ],
)
def test_a_broken_tokenizer_is_refused(files, cause):
    for name, text in files.items():
        write(f"model/{name}", text)
    message = refusal(load_tokenizer, Path("model"))
    assert cause in message and message.startswith(("model: ", "tokenizer: model"))


def test_a_library_with_another_interface_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(InputError, match='pip install "tokenizers<1"'):
        Tokenizer.from_files({"tokenizer.json": "{}"})
