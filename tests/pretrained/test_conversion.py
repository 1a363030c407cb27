"""`singax convert` for a Transformers folder, and what can be done with the result."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from pretrained import cases
from small_jobs import cli, cli_json, records, refusal, write

import singax
from singax.data.text.choice import Bpe
from singax.prepare.warm_start import initial_weights

TEXTS = ["a red rose", "green grass", "the blue sea", "red"]


def convert(case, **settings):
    """Convert a case whose vocabulary is widened to that of a tokenizer of bytes."""
    tokenizer = Bpe(vocab=258).train(TEXTS, chat=False, pairs=True)
    shapes = {
        name: [tokenizer.size if size == cases.VOCAB else size for size in array.shape]
        for name, array in cases.weights(case).items()
    }
    arrays = cases.random_weights(shapes)
    folder = cases.write_model(case, arrays=arrays, vocab_size=tokenizer.size, **settings)
    for name, text in tokenizer.files.items():
        (folder / name).write_text(text, "utf-8")
    assert cli_json("convert", folder, "--out", "out")["parameters"] > 0
    shutil.rmtree(folder)
    return tokenizer


def with_labels(labels, text="text"):
    rows = "".join(f"{t},{t},{label}\n" for t, label in zip(TEXTS, labels, strict=True))
    write("rows.csv", "text,other,label\n" + rows)
    source = f"{{type: csv, path: rows.csv, text: {text}, label: label}}"
    return write("data.yaml", f"data: {{train: {source}}}")


def test_the_folder_is_short_stands_alone_and_names_the_classes_of_strings():
    tokenizer = convert("bert")
    Path("out").rename("moved")
    job = yaml.safe_load(Path("moved/job.yaml").read_text())
    assert len(job["net"]) < 16 and job["net"][6]["repeat"] == 2
    write("texts.txt", "\n".join(TEXTS))
    assert cli("predict", "moved", "texts.txt", "--output", "labels.csv").exit_code == 0
    ids = [each.ids for each in tokenizer.encode_plain(TEXTS)]
    best = singax.load("moved").predict({"input_ids": ids})["logits"].argmax(1)
    rows = csv.DictReader(Path("labels.csv").read_text().splitlines())
    assert [row["class"] for row in rows] == [("red", "green", "blue")[each] for each in best]


@pytest.mark.slow
def test_labels_for_evaluation_may_be_names_or_numbers():
    convert("distilbert")
    run, results = singax.load("out"), []
    for labels in (["red", "green", "blue", "blue"], [0, 1, 2, 2]):
        write("rows.csv", "text,label\n" + "".join(map("{},{}\n".format, TEXTS, labels)))
        results.append(run.evaluate("rows.csv"))
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "distilbert-spans"])
def test_the_folder_can_be_checked_and_drawn(case):
    convert(case)
    assert cli("check", "out").exit_code == 0
    assert cli("draw", "out", "--output", "net.svg").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "labels", "kept", "outputs"),
    [
        ("bert", ["A", "B", "C", "A"], True, 3),
        ("bert", [0, 1, 2, 0], True, 3),
        ("bert", [0, 1, 2, 3], False, 4),
        ("bert", ["C", "D", "E", "E"], False, 3),
        ("bert", [0.5, 1.5, 2.0, 0.1], False, 1),
        ("roberta-masked", ["x", "y", "x", "y"], False, 2),
        ("llama", ["x", "y", "x", "y"], False, 2),
    ],
)
def test_new_data_keeps_the_classifier_only_for_its_own_classes(case, labels, kept, outputs):
    convert(case, id2label=dict(enumerate("abc")))
    job = singax.load_job("out", data=with_labels(labels))
    net = singax.compile(job)
    loaded = initial_weights(job, net)
    assert net.parameters["logits.weight"].shape == (12, outputs)
    assert ("logits.weight" in loaded) == kept and "tokens.weight" in loaded


@pytest.mark.slow
@pytest.mark.parametrize("text", ["text", "[text, other]"])
def test_a_converted_model_is_fine_tuned_on_texts_or_pairs(text):
    convert("bert-base", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    changes = ["train.batch_size=4", "train.epochs=30", "updater.lr=0.01"]
    flags = [word for change in changes for word in ("--set", change)]
    result = cli("train", "out", "--data", with_labels("xyzx", text), "--out", "run", *flags)
    assert result.exit_code == 0, result.output
    assert "gets a new one" in result.output
    assert records("run", "train")[-1]["metrics"]["loss"] < 0.5
    shutil.rmtree("out")
    rows = TEXTS if text == "text" else [(each, each) for each in TEXTS]
    assert list(singax.load("run").predict(rows)["logits"].argmax(1)) == [0, 1, 2, 0]


@pytest.mark.slow
def test_arrays_with_an_attention_mask_train_with_transformers_loss():
    case, labels = "bert", np.array([2, 0, 1])
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    cli_json("convert", cases.write_model(case, **quiet), "--out", "out")
    np.savez("rows.npz", **cases.inputs(case), y=labels)
    data = write("data.yaml", "data: {train: {type: npz, path: rows.npz}}")
    job = singax.load_job("out", {"train.batch_size": 3, "train.epochs": 1}, data=data)
    singax.train(job, "run", progress=False)
    logits = cases.answers(case)["logits"]
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(3), labels])
    assert records("run", "train")[0]["metrics"]["loss"] == pytest.approx(expected, abs=1e-4)


def test_an_encoder_is_refused_for_running_text():
    convert("bert-masked")
    write("plain.txt", "some text " * 20)
    data = write("data.yaml", "data: {train: {type: text, path: plain.txt}}")
    assert "not a causal language model" in refusal(singax.load_job, "out", data=data)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["convert", "model", "--out", "out", "--mean", "1"], "--mean cannot be used"),
        (["convert", "model", "--out", "out", "--set", "a=1"], "--set cannot be used"),
        (["convert", "model", "--out", "out", "--revision", "v1"], "has no revisions"),
        (["convert", "model", "--out", "model"], "is not empty"),
        (["convert", "a.prototxt", "--out", "out", "--revision", "v1"], "hf:NAME"),
        (["convert", "us/model", "--out", "out"], "write hf:us/model"),
        (["check", "model"], "singax convert model --out"),
        (["train", "hf:us/model"], "singax convert hf:us/model --out"),
    ],
)
def test_a_wrong_command_says_what_to_do(words, expected):
    cases.write_model("gpt2")
    result = cli(*words)
    assert result.exit_code == 2 and expected in result.stderr
