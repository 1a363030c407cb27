"""Predicting, evaluating and reporting from strings. The oracle is the net, in NumPy."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from data.shorthand import refusal, write
from pretrained import cases
from small_jobs import cli_json

import singax
from singax.inference import token_table
from singax.inference.model_conversion import convert_model

TEXTS = ["the soup", "<script>a b</script> é", "a flat battery, and a cold soup", "=1+1"]
EMBED = {"name": "embed", "type": "embed", "vocab": "$data.vocab", "units": 4}


def trained(folder, source, *layers):
    job = {
        "data": {"train": source, "test": source},
        "net": [EMBED, *layers, "softmax_loss"],
        "train": {"steps": 1, "batch_size": 2},
    }
    return singax.train(job, out=folder / "run")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    # Each text has both labels, so that the report has it among the mistakes.
    lines = [json.dumps({"review": text, "topic": topic}) for text in TEXTS for topic in "uv"]
    source = {"type": "jsonl", "path": write(folder / "t.jsonl", "\n".join(lines)), "length": 24}
    dense = {"name": "logits", "type": "dense", "units": 2}
    return trained(folder, source | {"text": "review", "label": "topic"}, "global_avg_pool", dense)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language_model")
    source = {"type": "text", "path": write(folder / "t.txt", " ".join(TEXTS * 3)), "length": 8}
    dense = {"name": "logits", "type": "dense", "units": "$data.vocab"}
    return trained(folder, source | {"tokenizer": "bpe"}, dense)


def ids_of(run, text):
    stored = run.schema.vocabulary.tokenizer.files["tokenizer.json"]
    return tokenizers.Tokenizer.from_str(stored).encode(text).ids


def logits_of(run, ids, pooled=False):
    params = {name: np.asarray(value) for name, value in run.params.items()}
    hidden = params["embed.weight"][ids]
    return (hidden.mean(0) if pooled else hidden) @ params["logits.weight"] + params["logits.bias"]


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_every_form_of_the_texts_gives_the_same_logits(classifier, caplog):
    texts = [*TEXTS, "soup " * 50]
    rows = [ids_of(classifier, text)[:24] for text in texts]
    wanted = [logits_of(classifier, ids, pooled=True) for ids in rows]
    with Path("t.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("n", "Review"), *enumerate(texts)])
    pyarrow.parquet.write_table(pa.table({"review": texts}), "t.parquet")
    write("t.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    write("t.txt", "\r\n\r\n".join(texts) + "\r\n")
    files = ["t.csv", "t.parquet", "t.jsonl", "t.txt"]
    for given in (texts, np.array(texts), {"x": texts}, {"review": texts}, {"any": texts}, *files):
        caplog.clear()
        np.testing.assert_allclose(classifier.predict(given)["logits"], wanted, atol=1e-5)
        assert "1 of 5 rows are cut to the limit of 24 tokens" in caplog.text
    assert "empty lines skipped: 4" in caplog.text
    np.testing.assert_allclose(classifier.predict(rows)["logits"], wanted, atol=1e-5)


def test_texts_are_evaluated_with_their_labels(classifier):
    logits = logits_of(classifier, ids_of(classifier, TEXTS[0]), pooled=True)
    for given in ({"review": TEXTS[:1], "topic": ["v"]}, {"x": TEXTS[:1], "y": ["v"]}):
        loss = classifier.evaluate(given)["test"]["loss"]
        assert loss == pytest.approx(-log_softmax(logits)[1], abs=1e-5)
    for given in (TEXTS, write("t.txt", "the soup\n")):
        assert 'the labels under "topic"' in refusal(classifier.evaluate, given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("the soup", "put one text in a list"),
        ({"a"}, "not an array of rows"),
        ([("a", "b")], "a row should be one text"),
        (["a", ["b", "c"]], "row 1 has 2 texts"),
        (["a", None], 'row 1: "text" is missing'),
        ({"reviews": ["a"], "n": [1]}, 'did you mean "reviews"'),
        ([[{"role": "user", "content": "a"}]], "not chats"),
    ],
    ids=str,
)
def test_input_that_is_no_list_of_texts_is_refused(classifier, given, cause):
    assert cause in refusal(classifier.predict, given)


def test_padding_on_the_left_gets_a_warning_only_where_it_matters(classifier, tmp_path, caplog):
    rows = [[-1, 5, 6], [5, 6, -1]]
    np.testing.assert_allclose(*classifier.predict(rows)["logits"], rtol=1e-5)
    assert "start with padding" not in caplog.text
    source = classifier.job.data.train
    trained(tmp_path, source, "flatten", {"type": "dense", "units": 2}).predict(rows)
    assert "1 of 2 rows start with padding, which changes the result of layer" in caplog.text


def test_a_language_models_table_has_each_texts_next_token(language_model, monkeypatch):
    run, texts = language_model, ["the", "a cold soup", "é"]
    monkeypatch.setattr(token_table, "_SCORES_AT_ONCE", 4000)
    chances = np.exp([log_softmax(logits_of(run, ids_of(run, text)))[-1] for text in texts])
    table, tokens = run.predict_table(texts), run.schema.vocabulary
    assert list(table) == ["next_token", "p_next_token"]
    assert table["next_token"].tolist() == tokens.restore(chances.argmax(1)).tolist()
    np.testing.assert_allclose(table["p_next_token"], chances.max(1), rtol=1e-4)
    monkeypatch.setattr(token_table, "MAX_COLUMNS", 300)
    assert "write an .npz" in refusal(run.predict_table, texts, ["logits"])


def test_a_text_file_is_evaluated_to_its_last_token(language_model):
    ids = ids_of(language_model, text := "a cold soup\nand a new battery")
    assert len(ids) > 9 and (len(ids) - 1) % 8
    chances = log_softmax(logits_of(language_model, ids[:-1]))[np.arange(len(ids) - 1), ids[1:]]
    loss = language_model.evaluate(write("t.txt", text))["test"]["loss"]
    assert loss == pytest.approx(-chances.mean(), abs=1e-5)


@pytest.mark.slow
def test_reports_show_text_as_text(classifier, language_model):
    assert cli_json("report", classifier.path)["left_out"] == []
    page = Path("report.html").read_text("utf-8")
    length = round(np.mean([len(ids_of(classifier, text)) for text in TEXTS]))
    assert f"For a batch of 2 rows of {length} tokens" in page
    assert "&lt;script&gt;a b&lt;/script&gt; é" in page and "<script>a b" not in page
    assert cli_json("report", language_model.path, "--no-timing")["left_out"] == []
    page = Path("report.html").read_text("utf-8")
    assert "<b>the soup" in page and "Confusion" not in page


def converted(case):
    folder = cases.write_model(case)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(f"w{n}" for n in range(5, cases.VOCAB)),
    ]
    write(folder / "vocab.txt", "\n".join(words))
    convert_model(str(folder), Path("converted"))
    return singax.load("converted"), words


@pytest.mark.slow
def test_a_converted_model_gets_its_three_inputs_from_pairs():
    run, _ = converted("bert")
    arrays = {
        "input_ids": np.array([[2, 5, 6, 3, 7, 3], [2, 8, 3, 3, 0, 0]]),
        "token_type_ids": np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]]),
        "attention_mask": np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]),
    }
    wanted = run.predict(arrays)["logits"]
    for given in ([("W5 w6", "w7"), ("w8", "")], write("t.csv", "a,b\nW5 w6,w7\nw8,\n")):
        np.testing.assert_allclose(run.predict(given)["logits"], wanted, atol=1e-6)
    names = run.schema.class_names
    for labels in ([1, 0], [names[1], names[0]]):
        loss = run.evaluate({"text1": ["w5 w6", "w8"], "text2": ["w7", ""], "label": labels})
        assert loss["test"]["loss"] == pytest.approx(-log_softmax(wanted)[[0, 1], [1, 0]].mean())


@pytest.mark.slow
def test_a_masked_language_models_table_has_the_masks_filled_in():
    run, words = converted("bert-masked")
    best = run.predict([[2, 5, 4, 3]])["logits"][0, 2].argmax()
    filled = "w5" if best < 5 else f"w5 {words[best]}"
    assert run.predict_table(["w5 [MASK]"])["text"].tolist() == [filled]
