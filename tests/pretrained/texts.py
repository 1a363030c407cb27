"""Small text models with a tokenizer, texts for them, and jobs that fine-tune them."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import yaml
from pretrained import cases

import singax

WORDS = ["good", "bad", "odd", *"abcdefghijklmnopqrstuv"]
MOODS = ["glad", "sad", "wary"]
HEAD = [{"name": "logits", "type": "dense", "units": "$data.classes"}, "softmax_loss"]
_SPECIAL = ["[END]", "[PAD]", "[UNK]", "[CLS]"]
_CHAT = "{% for m in messages %}[CLS] {{ m.content }} [END] {% endfor %}"
_CHAT += "{% if add_generation_prompt %}[CLS] {% endif %}"


def write_tokenizer(folder, words=WORDS, encoder=True):
    vocabulary = {token: number for number, token in enumerate(_SPECIAL + words)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(_SPECIAL)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[END]"}
    if encoder:
        made.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [END]", "[CLS] $A [END] $B:1 [END]:1", [("[CLS]", 3), ("[END]", 0)]
        )
    settings |= {"pad_token": "[PAD]"} if encoder else {"chat_template": _CHAT}
    Path(folder).mkdir(exist_ok=True)
    made.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(case, folder="model", sentence=False, **settings):
    """One of `cases` with a tokenizer, and if ``sentence`` with the modules of all-MiniLM."""
    folder = cases.write_model(case, folder, **settings)
    write_tokenizer(folder, encoder="bert" in case)
    if sentence:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, (kind, path) in enumerate(paths.items())
        ]
        pooling = {"word_embedding_dimension": 12, "pooling_mode_mean_tokens": True}
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    return folder


def rows(count=24):
    """Reviews whose first word gives their mood, with a title, a score and two yes-or-no labels."""
    random = np.random.RandomState(0)

    def text(first, most):
        return " ".join([first, *random.choice(WORDS[3:], random.randint(2, most + 1))])

    return [
        {
            "title": text("a", 2),
            "review": text(WORDS[row % 3], 3),
            "mood": MOODS[row % 3],
            "score": 100 + 7.5 * (row % 3) + row / 8,
            "glad": int(row % 3 == 0),
            "even": row % 2,
        }
        for row in range(count)
    ]


def write_csv(name, records, *columns):
    columns = columns or tuple(records[0])
    lines = [columns, *([str(record[column]) for column in columns] for record in records)]
    Path(name).write_text("".join(",".join(line) + "\n" for line in lines))
    return name


def write_job(entry=None, after=HEAD, source=None, train=None, **sections):
    """Write job.yaml, whose `pretrained` entry is on line 4, and its data."""
    write_csv("reviews.csv", rows())
    Path("story.txt").write_text(" ".join(row["review"] for row in rows()))
    source = {"type": "csv", "path": "reviews.csv", "text": "review", "label": "mood"} | (
        source or {}
    )
    source = {key: value for key, value in source.items() if value is not None}
    net = [{"type": "pretrained", "model": "model"} | (entry or {}), *after]
    sections = {"train": {"steps": 2, "batch_size": 4} | (train or {})} | sections
    lines = ["data:", f"  train: {json.dumps(source)}", "net:"]
    lines += [f"  - {json.dumps(each)}" for each in net]
    Path("job.yaml").write_text("\n".join([*lines, yaml.safe_dump(sections)]))
    return "job.yaml"


STORY = {"type": "text", "path": "story.txt", "text": None, "label": None}

_PAIR = {"text": ["title", "review"]}
_SCORE = {"label": "score", "standardise": ["y"]}
_VALUE = [{"name": "value", "type": "dense", "units": 1}, "mse_loss"]
_CLASSES = "single_label_classification", MOODS
FINE_TUNED = {
    "pair": ("bert-masked", {}, HEAD, _PAIR, ("BertForSequenceClassification", *_CLASSES)),
    "labels": (
        *("distilbert-base", {"lora": 2}, [HEAD[0], "sigmoid_loss"], {"label": ["glad", "even"]}),
        ("DistilBertForSequenceClassification", "multi_label_classification", ["glad", "even"]),
    ),
    "score": (
        *("roberta-masked", {"frozen": True}, _VALUE, _SCORE),
        ("RobertaForSequenceClassification", "regression", ["score"]),
    ),
    "causal": ("llama", {"lora": 2}, HEAD, {}, ("LlamaForSequenceClassification", *_CLASSES)),
    "story": ("gpt2", {"lora": 2}, ["softmax_loss"], STORY, ("GPT2LMHeadModel", None, [])),
    "sentence": ("bert-base", {}, HEAD, {}, ("BertModel", *_CLASSES)),
}
"""A case, the keys of its entry, the layers after it, the keys of the data, and what is exported."""


def fine_tune(name):
    """Train one of `FINE_TUNED` in the working folder, at a rate that changes its weights."""
    case, entry, after, source, _ = FINE_TUNED[name]
    write_model(case, sentence=name == "sentence")
    job = write_job(entry, after, source, updater={"type": "adam", "lr": 0.05})
    return singax.train(job, "run", progress=False)


def new_texts(name):
    texts = ["good a b c", "odd", "bad v"]
    return [(text, "c d") for text in texts] if name == "pair" else texts
