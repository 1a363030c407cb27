"""`singax init --model`: the job that it writes for each kind of text, and the mismatches."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from pretrained import texts
from small_jobs import cli, cli_json, write

import singax

ROWS = texts.rows(40)
CHATS = [
    {
        "turns": [
            {"role": "user", "content": row["title"]},
            {"role": "assistant", "content": row["review"]},
        ]
    }
    for row in ROWS
]


def write_data(name, records):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name)
    elif name.endswith(".jsonl"):
        write(name, "".join(json.dumps(record) + "\n" for record in records))
    else:
        texts.write_csv(name, records)
    return name


def picked(**columns):
    return [{heading: row[column] for heading, column in columns.items()} for row in ROWS]


def init(case, data, *flags):
    texts.write_model(case)
    cli_json("init", "job", "--data", data, "--model", "model", *flags)
    assert singax.load_job("job").origin.models["pretrained"].model == Path("model").absolute()
    job = yaml.safe_load(Path("job/job.yaml").read_text())
    source = {k: v for k, v in job["data"]["train"].items() if k not in ("type", "path")}
    return source, next(entry["type"] for entry in job["net"] if entry.get("name") == "loss")


@pytest.mark.parametrize(
    ("name", "records", "flags", "source", "loss"),
    [
        (
            "a.csv",
            picked(mood="mood", Body="review"),
            [],
            {"text": "Body", "label": "mood"},
            "softmax",
        ),
        (
            "a.csv",
            picked(text="review", sad="mood"),
            [],
            {"text": "text", "label": "sad"},
            "softmax",
        ),
        (
            *("a.parquet", picked(title="title", review="review", label="even"), []),
            {"text": ["title", "review"], "label": "label", "categorical": ["label"]},
            "softmax",
        ),
        (
            *("a.csv", picked(text="review", label="even"), ["--task", "regression"]),
            {"text": "text", "label": "label", "standardise": ["y"]},
            "mse",
        ),
        (
            *("a.jsonl", picked(text="review", glad="glad", even="even"), []),
            {"text": "text", "label": ["glad", "even"]},
            "sigmoid",
        ),
        (
            *("a.csv", picked(score="score", review="review", mood="mood"), ["--label", "Score"]),
            {"text": "review", "label": "score", "drop": ["mood"], "standardise": ["y"]},
            "mse",
        ),
        (
            "a.csv",
            [
                {"id": n, "text": row["review"], "y": row["mood"] * (n > 0)}
                for n, row in enumerate(ROWS)
            ],
            *([], {"text": "text", "label": "y", "id": "id", "missing": "drop"}, "softmax"),
        ),
    ],
)
def test_a_table_with_labels_gets_a_classifier_or_a_regression(name, records, flags, source, loss):
    assert init("bert-base", write_data(name, records), *flags) == (source, f"{loss}_loss")


@pytest.mark.parametrize(
    ("records", "flags", "source"),
    [
        (
            picked(prompt="title", completion="review"),
            [],
            {"prompt": "prompt", "answer": "completion"},
        ),
        (picked(ask="title", say="review"), [], {"prompt": "ask", "answer": "say"}),
        (picked(say="review", ask="title"), ["--label", "say"], {"prompt": "ask", "answer": "say"}),
        (CHATS, [], {"messages": "turns"}),
        (picked(text="review"), [], {"text": "text"}),
        (picked(text="review", label="mood"), [], {"text": "text", "label": "label"}),
    ],
)
def test_a_language_model_gets_lora_on_any_rows_of_text(records, flags, source):
    assert init("gpt2", write_data("a.jsonl", records), *flags) == (source, "softmax_loss")
    assert any(node.lora for node in singax.load_job("job").net)


def test_a_table_without_a_header_loses_no_row_and_its_dates_are_no_text():
    lines = (
        f"{row['mood']}\t2024-01-01 10:{n:02} AM\t{row['review']}\n" for n, row in enumerate(ROWS)
    )
    source, _ = init("bert-base", write("a.tsv", "".join(lines)))
    assert source == {"header": False, "text": "3", "label": "1", "drop": ["2"]}


def test_the_label_of_a_table_without_a_header_is_named_by_its_number():
    lines = (f"{row['score']},{row['review']},{row['even']}\n" for row in ROWS)
    source, _ = init("bert-base", write("a.csv", "".join(lines)), "--label", "1")
    assert (source["header"], source["text"], source["label"]) == (False, "2", "1")


@pytest.mark.slow
def test_a_short_text_gets_windows_that_fit_in_its_held_out_part():
    write("story.txt", " ".join(row["review"] for row in ROWS))
    assert init("llama", "story.txt")[0] == {"length": 2, "windows": "random"}
    assert cli_json("check", "job")["rows"].keys() == {"train", "validation"}


@pytest.mark.parametrize(
    ("case", "name", "records", "expected"),
    [
        ("bert-base", "a.txt", picked(a="review"), "running text, which model cannot continue"),
        ("bert-base", "a.jsonl", CHATS, "model cannot generate text"),
        ("bert-base", "a.csv", picked(text="review"), 'there is no label for the text in "text"'),
        (
            "bert-base",
            "a.csv",
            picked(a="score", label="mood"),
            "no column but the label holds any",
        ),
        (
            "bert-base",
            "a.csv",
            picked(text="title", label="review"),
            "40 different texts in 40 rows",
        ),
        ("gpt2", "a.npz", picked(a="score"), "model reads text, and this is no file of text"),
        (None, "a.jsonl", picked(prompt="title", completion="review"), "add --model"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(case, name, records, expected):
    flags = ["--model", texts.write_model(case)] if case else []
    done = cli("init", "job", "--data", write_data(name, records), *flags)
    assert (done.exit_code, Path("job").exists()) == (2, False)
    assert expected in done.output


def test_a_model_needs_data():
    assert "--data, which is not given" in cli("init", "job", "--model", "us/model").output


@pytest.mark.slow
def test_the_job_trains_and_labels_new_texts():
    init("bert-base", write_data("a.csv", picked(review="review", mood="mood")))
    changes = [
        "updater.lr=0.02",
        "net.pretrained.lr_mult=1",
        "train.epochs=40",
        "train.validate_every=80",
    ]
    run = singax.train(singax.load_job("job", changes), "run", progress=False)
    assert list(run.predict_table(["odd c d", "good c d"])["class"]) == ["wary", "glad"]
