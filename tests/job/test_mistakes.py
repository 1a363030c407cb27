import random

import numpy as np
import pytest
from small_jobs import JOB, ROOT, blobs, refusal, write, write_job

import singax
from singax.job import read_job
from singax.prepare import prepare


def check(path, overrides=()):
    return prepare(read_job(path, overrides))


def test_an_error_reads_like_a_compilers():
    path = write_job(JOB.replace("{type: tanh}", "{name: skip, type: add, from: [fc1, x]}"))
    assert refusal(check, path).splitlines() == [
        'job.yaml:6: layer "skip" (add): its inputs differ in shape',
        "    6 |   - {name: skip, type: add, from: [fc1, x]}",
        "  fc1 is [2, 8] and x is [2, 4]",
        "  hint: give one branch a dense layer with the units of the other, or use concat",
    ]


def test_independent_mistakes_come_at_once_and_their_consequences_not_at_all():
    path = write_job(
        """\
        data:
          train: {type: npz, path: train.npz}
        net:
          - {name: logits, type: dense, units: 2}
          - {name: loss, type: softmax_loss, from: [logits, y]}
          - {name: a, type: dense, unist: 8, from: x}
          - {type: relu}
          - {name: b, type: conv, filters: 1, kernel: 3, from: x}
          - {name: c, type: rellu, from: x}
          - {name: d, type: relu, from: e}
          - {name: e, type: relu, from: d}
          - {name: f, type: relu, from: logit}
          - {name: f, type: relu, from: x}
          - {name: g, type: relu, from: logit}
        updater: {type: sgd, lr: -1, momentun: 0.9}
        train: {steps: 5, batch_size: 2}
        """
    )
    with pytest.raises(singax.InputError) as caught:
        check(path)
    found = [
        (p.position.line, p.message.split(": ", 1)[-1], p.hint)
        for p in caught.value.problems
        if p.position.file == "job.yaml"
    ]
    assert [line for line, _, _ in found] == [6, 8, 9, 10, 13, 14, 15, 15]
    assert (6, 'unknown key "unist"', 'did you mean "units"?') in found
    assert (9, 'unknown type "rellu"', 'did you mean "relu"?') in found
    assert "d -> e -> d" in str(caught.value)
    assert "train.npz" in str(caught.value.problems[-1])  # label 2 of 2 classes


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_that_is_no_class_names_its_row(label):
    path, rows = write_job(), blobs(10)
    np.savez("train.npz", x=rows["x"], y=np.where(np.arange(10) == 6, label, rows["y"]))
    message = refusal(check, path)
    assert all(part in message for part in ("train.npz", "row 6", f"y is {label}", "3 classes"))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.test.path=absent.npz", "absent.npz does not exist"),
        ("train.batch_size=11", "the batch of 11 is larger than the training set of 10 rows"),
        ("train={steps: 1, epochs: 1}", "either epochs or steps, not both"),
        ("train.accumulate=3", "does not divide into 3 accumulated parts"),
        ("train.early_stopping=3", "train.early_stopping needs validation data"),
        ("updater.schedule=plateau", "the plateau schedule needs validation data"),
        ("updater.lr=0,1", "write a decimal point"),
        ("updater.lr=nan", "updater.lr should be a finite number"),
        ("updater.schedule={type: step}", 'updater.schedule: the key "every" is missing'),
        ("train.algorithm=bptt", "the net has none"),
        ("train.kernels=fast", "should be 'auto', 'timed' or 'reference'"),
        ("data.transforms=[{type: mixup, classes: 7}]", "after mixup, x is [2, 4], y is [2, 7]"),
        (["net.tanh={type: tile, repeats: 2147483647}", "net.logits.units=9"], "past the limit"),
        ("net.loss=null", "the net has no loss"),
        ("net.loss.from=logits", "it takes 2 inputs, not 1"),
        ("net.fc1.units=true", 'units should be a whole number, not "true"'),
        ("net.fc1.units=0", "units should be greater than or equal to 1"),
        ("net.fc1.name=x", "a data field has the same name"),
        ("net.fc1.params.wieght.lr_mult=2", 'no parameter "wieght"'),
        ("net.fc1.params.bias.init=orthogonal", "not for [8]"),
        (
            "net.fc1.params.weight.share=logits.weight",
            "its weight is [4, 8], and logits.weight is [8, 3]",
        ),
        ("net.logits.phases=train", 'it reads "logits", which exists only in train'),
        ("net.accuracy.from=[loss, y]", "a loss or metric and gives no array"),
        ("net.loss.from=['logits:1', y]", '"logits" has 1 output'),
        ("net.fc1.units=2000000000", "GiB, and the memory holds"),
        ("cluster.mesh.data=4", "a batch of 2 rows does not divide among 4 devices"),
        ("cluster.mesh.data=1000", "{data: 1000} needs 1000 devices"),
        ("cluster.device=tpu", "JAX finds no TPU"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_training(override, expected):
    if "memory holds" in expected:
        override = [override, "net.logits.units=30"]
    assert expected in refusal(check, write_job(), override)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digits", "resnet20", "lstm"])
def test_seeded_mutations_give_a_job_or_an_error_with_a_place(name):
    text = (
        (ROOT / f"configs/{name}.yaml")
        .read_text()
        .replace(
            "{type: digits, split: ", "{type: random, shape: [8, 8, 1], classes: 10, seed: 0}  # "
        )
    )
    text = text.replace("classes: 10}", "classes: 10, rows: 64}")
    values = ["0", "-1", "[]", "{}", "null", "x", "[1, 2, 3]", "{a: b}", "1e9", "''", "$a", "[[]]"]
    rng, refused = random.Random(0), 0
    for _ in range(40):
        words = text.replace(",", " ,").replace("}", " }").split(" ")
        places = [i for i in range(1, len(words)) if words[i - 1].endswith(":")]
        words[rng.choice(places)] = rng.choice(values)
        try:
            check(write("job.yaml", " ".join(words)))
        except singax.InputError as error:
            refused += 1
            assert all(problem.position for problem in error.problems), error
    assert 20 < refused < 40


def test_an_unregistered_subclass_is_not_stored_as_its_parent():
    class Twice(singax.layers.Dense):
        pass

    class Faster(singax.updaters.Sgd):
        pass

    job = read_job(write_job(), {"net": singax.Graph([singax.Node("fc", Twice(units=3))])})
    assert "Twice is not registered" in refusal(job.save, "saved.yaml")
    assert "Faster is not registered" in refusal(read_job, "job.yaml", {"updater": Faster()})


def test_a_layer_that_no_loss_trains_gets_a_warning(caplog):
    check(write_job())
    assert not caplog.text
    check("job.yaml", ["net.logits.from=x"])
    assert 'job.yaml:5: layer "fc1" (dense): no training loss depends on it' in caplog.text


def test_sharing_a_layer_can_neither_untie_it_nor_thaw_it():
    owner = ["net.tanh={name: a, type: batch_norm, frozen: true}"]
    twin = "net.dropout={name: b, type: batch_norm, share: a%s}"
    assert "would move the statistics" in refusal(check, write_job(), [*owner, twin % ""])
    untied = twin % ", params: {scale: {decay_mult: 0}}"
    assert 'its scale is that of "a"' in refusal(check, "job.yaml", [*owner, untied])
