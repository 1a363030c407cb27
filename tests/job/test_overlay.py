import dataclasses
from pathlib import Path

import pytest
from small_jobs import refusal, write, write_job

from singax import load_job
from singax.updaters import Adam


def test_set_reaches_sections_and_layers_by_name_type_or_index():
    changes = ["updater.lr=0.01", "net.fc1.units=64", "net.dropout.rate=0.1", "net.1=relu"]
    job = load_job(write_job(), [*changes, "updater.schedule=cosine", "updater.schedule.warmup=3"])
    first, second, third, *_ = (node.layer for node in job.net)
    assert (first.units, second.type_name, third.rate) == (64, "relu", 0.1)
    assert (job.updater.lr, job.updater.momentum, job.updater.schedule.warmup) == (0.01, 0.9, 3)


def test_python_overrides_apply_to_a_loaded_job_too():
    job = load_job(load_job(write_job()), {"train.epochs": 2, "data.test": None})
    assert (job.train.epochs, job.train.steps, job.data.test) == (2, None, None)


def test_paths_are_relative_to_the_file_that_holds_them_and_to_the_shell_for_set():
    write_job(folder="base")
    child = write("a/b/child.yaml", "extends: ../../base/job.yaml\ndata: {test: {path: t.npz}}")
    job = load_job(child, ["data.validation={type: npz, path: v.npz}"])
    found = job.data.train.path, job.data.test.path, job.data.validation.path
    assert found == tuple(Path(p).absolute() for p in ("base/train.npz", "a/b/t.npz", "v.npz"))


def test_extends_merges_mappings_but_not_across_types():
    write_job()
    merged = load_job(write("a.yaml", "extends: job.yaml\nupdater: {lr: 1}\ntrain: {epochs: 3}"))
    assert (merged.updater.momentum, merged.train.batch_size, merged.train.steps) == (0.9, 2, None)
    replaced = load_job(write("b.yaml", "extends: a.yaml\nupdater: {type: adam}"))
    assert (replaced.updater.lr, replaced.train.epochs) == (0.001, 3)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("updater.lr", "--set updater.lr: it should be KEY=VALUE"),
        ("updater.lr=fast", '--set updater.lr=fast: updater.lr should be a number, not "fast"'),
        ("net.fc2.units=3", 'net has no "fc2"\n  hint: did you mean "fc1"?'),
        ("train.step=3", '--set train.step=3: train: unknown key "step"'),
        ("trian.steps=3", 'did you mean "train"?'),
    ],
)
def test_a_wrong_override_is_blamed_on_the_flag(override, expected):
    assert expected in refusal(load_job, write_job(), [override])


def test_a_base_that_is_missing_or_circular_is_blamed_on_the_extends_line():
    assert "a.yaml:1: extends: b.yaml does not exist" in refusal(
        load_job, write("a.yaml", "extends: b.yaml")
    )
    write("b.yaml", "extends: a.yaml")
    assert "b.yaml:1: extends goes round in a circle" in refusal(load_job, "a.yaml")


def test_short_forms_and_defaults_can_be_changed_key_by_key():
    text = "data: {train: digits, validation: 0.1}\nnet: [relu, dropout, dropout]\n"
    text += "train: {steps: 1, early_stopping: 4}"
    changes = [
        "updater.lr=2",
        "train.early_stopping.min_delta=1",
        "data.validation.group=y",
        "net.dropout_2.rate=0",
    ]
    job = load_job(write("job.yaml", text), changes)
    assert (job.updater.type_name, job.updater.lr, job.train.early_stopping.patience) == (
        "adam",
        2,
        4,
    )
    assert (job.data.validation.fraction, job.net.nodes[2].layer.rate) == (0.1, 0)
    write_job()
    assert (
        load_job(
            write("a.yaml", "extends: job.yaml\nupdater: sgd\ndata: {test: 0.2}")
        ).updater.momentum
        == 0.9
    )


def test_an_override_builds_on_a_job_that_was_changed_in_python():
    job = dataclasses.replace(load_job(write_job()), updater=Adam())
    assert load_job(job, {"train.steps": 3}).updater == Adam()
