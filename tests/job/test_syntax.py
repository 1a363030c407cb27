import codecs
import json
from pathlib import Path

import pytest
import yaml
from small_jobs import JOB, refusal, write, write_job

from singax import load_job


def test_the_schema_types_the_scalars():
    job = load_job(
        write(
            "job.yaml",
            """
            data: {train: digits}
            net:
              - {name: no, type: dense, units: 1e2, bias: no}
              - {name: 010, type: relu, from: no}
            updater: {type: sgd, lr: 1e-3}
            train: {steps: 10_000}
            """,
        )
    )
    assert (job.updater.lr, job.train.steps) == (0.001, 10000)
    first, second = job.net.nodes
    assert (first.name, first.layer.units, first.layer.bias) == ("no", 100, False)
    assert (second.name, second.inputs) == ("010", ("no",))


def test_a_key_given_twice_names_both_lines():
    message = refusal(load_job, write_job(JOB + "updater: adam\n"))
    assert 'job.yaml:13: the key "updater" is given twice' in message
    assert "first given at job.yaml:11" in message


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(": ", ":\xa0").replace("  - ", "\xa0 -\xa0").encode(),
        lambda text: ("# caf\xe9\n" + text).encode("cp1252"),
        lambda text: f"---\n{text}\n\n...\n".encode(),
        lambda text: text.replace("type: tanh", "type: TanH").encode(),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    ],
)
def test_a_file_as_people_save_it_is_the_same_job(saved):
    Path("other.yaml").write_bytes(saved(JOB))
    assert load_job("other.yaml") == load_job(write_job())


def test_anchors_and_merge_keys_work_and_an_override_changes_one_use():
    path = write(
        "job.yaml",
        """
        data: {train: digits}
        net:
          - &wide {name: a, type: dense, units: 7, params: {bias: {lr_mult: 2}}}
          - {<<: *wide, name: b}
        train: {epochs: 1}
        """,
    )
    a, b = load_job(path, ["net.b.params.bias.lr_mult=3"]).net.nodes
    assert (b.layer.units, a.params["bias"].lr_mult, b.params["bias"].lr_mult) == (7, 2, 3)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "job.yaml:1: the file is empty"),
        ("- a\n- b", "a job is a mapping"),
        ("net:\n  - {type: relu\n  - {type: tanh}\n", "job.yaml:3: invalid YAML"),
        ("net:\n\t- relu\n", "indent with spaces"),
        ("name: a\n---\nname: b\n", "job.yaml:2: a second YAML document"),
        ("name: !!python/object/apply:os.getcwd []", "job.yaml:1: the tag"),
        ("name: &a [*a]", "refers to no finished anchor"),
        ("name: a\nb: \x07", "job.yaml:2: there is a control character"),
        ("name: " + "[" * 50 + "]" * 50, "nested more than 32"),
        (LAUGHS, "over 500,000 values"),
        ("#" * 2**22 + "\n", "at most 4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_place(text, expected):
    assert expected in refusal(load_job, write("job.yaml", text))


def test_a_missing_file_suggests_its_neighbour():
    write_job()
    assert (
        refusal(load_job, "job.yml") == 'job.yml does not exist\n  hint: did you mean "job.yaml"?'
    )


def test_a_saved_job_reads_back_equal_in_both_syntaxes():
    names = [
        "net.fc1.name='null'",
        "name='a: #b \U0001f52c'",
        "train.workspace=2MiB",
        "train.init_from=w.npz",
    ]
    job = load_job(write_job(), names)
    for name in ("sub/again.yaml", "sub/again.json"):
        Path("sub").mkdir(exist_ok=True)
        job.save(name)
        assert load_job(name) == job
