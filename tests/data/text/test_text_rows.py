"""Rows of text from tables, with a tokenizer whose ids can be read back as words."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from data.shorthand import csv, everything, opened, refusal, stored, write

from singax.data import baseline, check_labels
from singax.data.text import chat
from singax.inference.inputs import read_input

WORDS = ["?", "<s>", "</s>", "<user>", "<assistant>", "<system>", ";", *"abcdef"]
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    <{{ message.role }}> {{ message.content | trim }} {{ eos_token }} ;
{% endfor %}
{% if add_generation_prompt %}<assistant> {% endif %}"""


@pytest.fixture(autouse=True)
def _tokenizer(_own_folders):
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "?")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 1), ("</s>", 2)]
    )
    write("words/tokenizer.json", made.to_str())
    write("words/tokenizer_config.json", '{"bos_token": "<s>", "eos_token": "</s>"}')
    write("words/chat_template.jinja", TEMPLATE)


def jsonl(records, **options):
    lines = "".join(json.dumps(record) + "\n" for record in records)
    return {"type": "jsonl", "path": write("t.jsonl", lines), "tokenizer": "words", **options}


def spelled(dataset, field="x"):
    """Each row as words, with _ for a position that has no target."""
    rows = everything(dataset)
    pairs = zip(rows[field], rows["x"], strict=True)
    return [" ".join(WORDS[n] if n >= 0 else "_" for n in row[x >= 0]) for row, x in pairs]


def messages(*contents):
    roles = ["user", "assistant"] * 9
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_a_pair_with_a_label_is_read_alike_from_each_format(kind, caplog):
    records = [{"p": "a b c d e", "q": "f", "y": "no"}, {"p": "a", "q": "", "y": "yes"}]
    keys = {"text": ["P", "q"], "label": "y", "tokenizer": "words", "length": 6}
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), "t.parquet")
    source = {
        "csv": csv('p;q;y\r\n"a b\r\nc d e";f;no\r\na;;yes\r\n'),
        "parquet": {"type": "parquet", "path": "t.parquet"},
        "jsonl": jsonl(records),
    }[kind]
    data = opened(source | keys)
    rows = everything(data.train)
    assert spelled(data.train) == ["<s> a b c </s> f", "<s> a </s>"]
    assert rows["token_type_ids"].tolist() == [[0, 0, 0, 0, 0, 1], [0, 0, 0, -1, -1, -1]]
    assert rows["y"].tolist() == [0, 1] and data.schema.fields["token_type_ids"].padded
    assert "1 of 2 rows are cut to the limit of 6 tokens" in caplog.text
    assert '1 of 2 training rows have no text in "q"' in caplog.text
    again = read_input(source["path"], stored(data.schema), list(rows))
    np.testing.assert_equal(everything(again), rows)


def test_line_ends_in_a_cell_and_very_long_cells_are_read():
    content = 'text,label\n"one\ntwo",a\n' + "word " * 30000 + ",b\n"
    unix, windows = (opened(csv(content.replace("\n", end), length=9)) for end in ("\n", "\r\n"))
    assert unix.train.fingerprint == windows.train.fingerprint
    assert read_input("t.csv", unix.schema, ["x", "y"]).fingerprint == unix.train.fingerprint


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('label,text\n a ,"Q:\n"\nb, e\u0301 \na, "x, y "\n', ["Q:\n", " e\u0301 ", "x, y "]),
        ('label , text\na     , "Q:\n"\nb     , hi  \n', ["Q:\n", "hi"]),
        ('label,text\na,"1,234"\nb,hi\n', ["1,234", "hi"]),
        ("Text\nI came; I saw\nno\na | b; c\n", ["I came; I saw", "no", "a | b; c"]),
        ('label\ttext\na\t"so\nb\tok\nb\t5" nail\n', ['"so', "ok", '5" nail']),
        ('label\ttext\na\t"""so""\n" \nb\t5" nail\n', ['"so"\n ', '5" nail']),
    ],
    ids=[
        "spaces and accents",
        "aligned columns",
        "no decimal mark",
        "one column",
        "bare",
        "quoted",
    ],
)
def test_a_csv_files_text_is_tokenized_as_it_is_written(content, texts):
    data = opened(csv(content, length=16))
    for dataset in (data.train, read_input("t.csv", data.schema, ["x", "y"])):
        assert list(map(data.schema.vocabulary.decode_text, everything(dataset)["x"])) == texts
    assert data.schema.fields["y"].classes in (("a", "b"), None)


def test_a_stray_quotation_mark_joins_no_rows_and_a_semicolon_splits_no_text():
    error = refusal(opened, csv('text,label\nhi,a\n"so,a\nok,b\n5" nail,b\n', length=16))
    assert "t.csv:3: a cell starts with a quotation mark, and does not end with one" in error
    schema = opened(jsonl([{"text": "a", "label": "u"}, {"text": "b", "label": "v"}])).schema
    given = read_input(write("new.csv", "review\na\nb\nc ; d\n"), schema, ["x"])
    assert spelled(given) == ["<s> a", "<s> b", "<s> c ; d"]


def test_only_the_labels_of_json_lines_are_trimmed_and_a_blank_text_can_be_dropped():
    rows = [("a", "no "), (" ", "no"), ("b", " yes")]
    data = opened(jsonl([{"text": t, "label": y} for t, y in rows], missing="drop"))
    assert spelled(data.train) == ["<s> a", "<s> b"]
    assert everything(read_input("t.jsonl", data.schema, ["x", "y"]))["y"].tolist() == [0, 0, 1]


def test_held_out_texts_are_stratified_and_several_labels_are_read():
    records = [{"text": "a", "label": "rare" if n < 10 else "usual", "u": n % 2} for n in range(50)]
    data = opened(jsonl(records), validation=0.2)
    assert np.bincount(everything(data.validation)["y"]).tolist() == [2, 8]
    several = opened(jsonl([each | {"v": True} for each in records], label=["u", "v"]))
    assert several.schema.fields["y"].role == "labels"
    assert everything(several.train)["y"][:2].tolist() == [[0, 1], [1, 1]]


def test_a_document_predicts_each_token_and_then_its_end():
    data = opened(jsonl([{"text": t} for t in ("a b", "a a a a b", "a </s>")], length=4))
    assert spelled(data.train) == ["<s> a b", "<s> a a a", "<s> a"]
    assert spelled(data.train, "y") == ["a b </s>", "a a a a", "a </s>"]
    assert baseline(data.train, data.schema, "y", "probabilities") == {"accuracy": 6 / 9}
    assert spelled(read_input(["a </s>"], data.schema, ["x"])) == ["<s> a </s>"]


def test_only_the_answer_is_predicted_and_a_lost_answer_drops_its_row(caplog):
    pairs = [("a b", "c d"), ("a b c d e", "f"), ("a b c d", "e f"), ("", "")]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    data = opened(jsonl(records, length=5))
    assert spelled(data.train) == ["<s> a b c d", "<s> a b c d", "<s>"]
    assert spelled(data.train, "y") == ["_ _ c d </s>", "_ _ _ _ e", "</s>"]
    assert "1 of 4 rows are dropped, as the answer starts after the first 5" in caplog.text
    assert "1 of 4 rows are cut to the limit of 5 tokens; the first is line 3" in caplog.text
    assert data.train.position(1)[0].line == 3
    assert data.schema.vocabulary.encode_text("a b").tolist() == [1, 7, 8]
    assert spelled(read_input({"prompt": ["a b"]}, data.schema, ["x"])) == ["<s> a b"]
    assert "raise `length`" in refusal(opened, jsonl(records[:3], length=2))


def test_every_turn_of_the_assistant_is_predicted_with_its_end_token(caplog):
    chats = [messages("a", " b c ", "b c", "d"), messages("a")]
    data = opened(jsonl([{"messages": each} for each in chats]))
    turns = "<s> <user> a </s> ; <assistant> b c </s> ; <user> b c </s> ; <assistant> d"
    assert spelled(data.train) == [turns]
    assert spelled(data.train, "y") == ["_ _ _ _ _ b c </s> _ _ _ _ _ _ _ d </s>"]
    assert "1 of 2 rows are dropped, as there is no turn of the assistant" in caplog.text
    assert spelled(read_input(["a"], data.schema, ["x"])) == ["<s> <user> a </s> ; <assistant>"]


@pytest.mark.parametrize(
    "turn",
    [
        "{% generation %}{{ m.content }} </s>{% endgeneration %}",
        "{% if loop.last %}f f {% endif %}{{ m.content }} </s>",
    ],
    ids=["tagged", "the last turn differs"],
)
def test_other_templates_give_the_same_turns(turn):
    loop = "{% for m in messages %} <{{ m.role }}> " + turn + " ;{% endfor %}"
    write("words/chat_template.jinja", loop + "{{ ' <assistant>' if add_generation_prompt }}")
    data = opened(jsonl([{"messages": messages("a", "b c", "d", "e")}]))
    (targets,) = spelled(data.train, "y")
    assert targets.replace("_ ", "").replace("f ", "") == "b c </s> e </s>"


def test_chats_in_parquet_and_csv_train_a_tokenizer_with_a_template_of_its_own():
    chats = [messages("Hi", "Hello"), messages("Bye", "So long")]
    pyarrow.parquet.write_table(pa.table({"talk": chats}), "t.parquet")
    data = opened({"type": "parquet", "path": "t.parquet", "messages": "talk"})
    targets = everything(data.train)["y"]
    assert list(map(data.schema.vocabulary.decode_text, targets)) == ["Hello", "So long"]
    cells = "".join('"' + json.dumps(each).replace('"', '""') + '"\n' for each in chats)
    same = read_input(write("t.csv", "talk\n" + cells), data.schema, ["x", "y"])
    assert same.fingerprint == data.train.fingerprint


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 10 ** 10 }}", "too much memory"),
        (LOOPS, "takes too long"),
        pytest.param("{{ 'a' * 10 ** 6 }}", "1,000,000 characters", marks=pytest.mark.slow),
        pytest.param("{% if %}", "Expected an expression", marks=pytest.mark.slow),
        pytest.param("a b", "does not show message 2", marks=pytest.mark.slow),
    ],
)
def test_a_failing_or_runaway_template_is_stopped(template, cause, monkeypatch):
    monkeypatch.setattr(chat, "_CPU_SECONDS", 0.2)
    write("words/chat_template.jinja", template)
    message = refusal(opened, jsonl([{"messages": messages("a", "c")}]))
    assert message.startswith("t.jsonl:1: the chat template fails") and cause in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a",}', "not JSON"),
        ('["a"]', "not a JSON object"),
        ('{"text": "a", "text": "b"}', "given twice"),
        ('{"txet": "a"}', '"text" is missing'),
        ('{"text": ["a"]}', "not text"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_refused_with_its_number(line, cause):
    source = {"type": "jsonl", "path": write("t.jsonl", '\ufeff{"text": "a\u2028"}\r\n\r\n' + line)}
    message = refusal(opened, source)
    assert message.startswith("t.jsonl:3: ") and cause in message


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("hello", "no list of messages"),
        ([{"from": "human", "value": "a"}], 'message 1 has no "role"'),
        ([{"role": "asistant", "content": "a"}], 'did you mean "assistant"'),
        ([{"role": "user"}], 'no text as its "content"'),
    ],
)
def test_a_bad_chat_is_refused_with_its_line(cell, cause):
    message = refusal(opened, jsonl([{"messages": messages("a", "b")}, {"messages": cell}]))
    assert message.startswith("t.jsonl:2: ") and cause in message


def test_json_lines_serve_as_an_ordinary_table():
    records = [{"n": 1.5, "town": "Bern", "y": 1}, {"town": " Rome ", "n": None, "y": 0}]
    keys = {"label": "y", "missing": "mean", "tokenizer": None}
    data, table = opened(jsonl(records, **keys)), csv("n,town,y\n1.5,Bern,1\n,Rome,0\n", **keys)
    np.testing.assert_equal(everything(data.train), everything(opened(table).train))
    again = read_input("t.jsonl", data.schema, ["x", "y"])
    np.testing.assert_equal(everything(again), everything(data.train))
    nested = jsonl([records[0], records[1] | {"town": ["Rome"]}], **keys)
    assert data.schema.encodings["x"].columns[1].categories == ("Bern", "Rome")
    assert refusal(opened, nested).startswith('t.jsonl:2: "town" holds a list')
    assert "one JSON document" in refusal(opened, nested | {"path": write("t.json", "[\n{}\n]")})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"prompt": "a"}, "go together"),
        ({"text": "a", "messages": "b"}, "not both"),
        ({"messages": "a", "label": "b"}, 'not a "label"'),
        ({"text": "a", "label": "a"}, "named twice"),
        ({"text": "a", "missing": "mean"}, "no meaning for text"),
        ({"length": 9}, "which column holds the text"),
        ({"text": "a", "tokenizer": {"type": "bpe", "vocab": 100}}, "258"),
        ({"type": "text", "tokenizer": "bpe", "unit": "word"}, "is for characters and words"),
    ],
    ids=str,
)
def test_keys_that_do_not_fit_are_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        opened(csv("a,b\nx,y\n") | keys)


def test_texts_can_be_paired_for_a_siamese_net():
    source = jsonl([{"text": text, "label": text[0]} for text in ("a", "a c", "b", "b d")])
    rows = everything(opened({"type": "pairs", "source": source}).train)
    np.testing.assert_array_equal(rows["x"][:, 1] == rows["x2"][:, 1], rows["y"])


def test_a_net_with_too_few_tokens_is_blamed_and_not_the_rows():
    message = refusal(check_labels, opened(jsonl([{"text": "f"}])).train, "x", 9, ignore=-1)
    assert "the tokenizer of x has 13 tokens, but the net has 9" in message


def test_token_ids_cannot_be_transformed():
    assert "holds text" in refusal(opened, jsonl([{"text": "a"}]), transforms=["normalise"])
