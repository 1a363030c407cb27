import numpy as np
import pytest
from small_jobs import arrays, cli, refusal, train, write

import singax
from singax.data.sources.text import Text
from singax.job import job_data
from singax.job.opened_data import sharing_data

X = np.zeros((6, 4), np.float32)
TEXT_JOB = """
vars: {width: 4}
data: {train: {type: text, path: a.txt, length: 4}, validation: 0.25}
blocks: {head: [{name: logits, type: dense, units: $data.vocab}]}
net: [{type: embed, vocab: $data.vocab, units: $width}, head, softmax_loss]
train: {steps: 2, batch_size: 2}
"""


def size(name, source, **data):
    net = [{"type": "dense", "units": f"$data.{name}"}]
    job = singax.load_job({"data": {"train": source, **data}, "net": net, "train": {"epochs": 1}})
    return job.net.nodes[0].layer.units


def table(rows, label, **keys):
    return {"type": "csv", "path": str(write("a.csv", rows)), "label": label, **keys}


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.array(list("abcabc")), 3),
        (np.array([0, 1, 4, 1, 0, -1]), 5),
        (np.array([0.0, 1, 2, 1, 0, 1]), 3),
        (np.eye(5)[[0, 1, 2, 3, 0, 1]], 5),
        (np.tri(6, 3), 3),
        (np.full((6, 4), 0.25), 4),
        (np.array([[[0, 2], [255, 1]]] * 6), 3),
        (np.array([[0, 6, 1, 2]] * 6), 7),
    ],
    ids=["names", "numbers", "floats", "one-hot", "several", "soft", "mask", "tags"],
)
def test_classes_are_counted_for_each_kind_of_label(y, classes):
    assert size("classes", arrays(x=X, y=y)) == classes


def test_classes_count_held_out_labels_and_named_classes():
    source = arrays(x=X, y=np.arange(6) % 2)
    assert size("classes", source, test=arrays(x=X, y=np.arange(6))) == 6
    assert size("classes", source, class_names=str(write("names.txt", "a\nb\nc\n"))) == 3


def test_a_table_gives_its_sizes():
    rows = "a,colour,p,q,price\n1,red,0,1,2.5\n2,blue,1,1,3\n3,red,1,0,7\n"
    assert size("classes", table(rows, "colour")) == 2
    assert size("classes", table(rows, ["p", "q"])) == 2
    assert size("features", table(rows, "colour")) == 4
    assert size("outputs", table(rows, "price")) == 1
    assert size("rows", table(rows, "price")) == 3
    assert "$data.outputs" in refusal(size, "classes", table(rows, "price"))
    assert "no vocabulary" in refusal(size, "vocab", table(rows, "price"))


@pytest.mark.parametrize("largest_at", [0, 5, 8, 10])
def test_a_file_of_tokens_gives_its_largest_id_wherever_that_is(largest_at):
    np.save("a.npy", np.where(np.arange(11) == largest_at, 40, np.arange(11)))
    source = {"type": "tokens", "path": "a.npy", "length": 4}
    assert [size(name, source) for name in ("vocab", "classes", "length")] == [41, 41, 4]


def test_made_up_data_gives_only_the_sizes_that_it_states():
    source = {"type": "random", "shape": [2], "vocab": 900, "classes": 700, "rows": 2}
    assert [size(name, source) for name in ("vocab", "classes")] == [900, 700]
    declared = {"type": "declared", "fields": {"x": [3], "y": []}}
    assert "only declared" in refusal(size, "classes", declared)


def test_loading_runs_no_transform_and_the_data_still_gets_their_statistics(monkeypatch):
    """Running one would start JAX, which then could not make the job's devices."""
    images = {"type": "random", "shape": [4, 4, 1], "classes": 2, "rows": 4}
    data = {"train": images, "transforms": [{"type": "centre_crop", "size": 2}, "normalise"]}
    net = [{"type": "dense", "units": "$data.features"}]
    with monkeypatch.context() as patch:
        patch.delattr("jax.jit")
        job = singax.load_job({"data": data, "net": net, "train": {"epochs": 1}})
    kept, opened_again = job_data(job).schema, job_data(job).schema
    assert (job.net.nodes[0].layer.units, kept) == (4, opened_again)
    assert kept.statistics[1]["mean"]


def test_images_give_their_shape_after_the_transforms():
    source, crop = {"type": "random", "shape": [8, 9, 3]}, [{"type": "centre_crop", "size": [6, 7]}]
    names = ("height", "width", "channels", "features")
    assert [size(name, source, transforms=crop) for name in names] == [6, 7, 3, 126]


def test_sizes_work_in_vars_arithmetic_and_other_sections():
    write("a.txt", "abcde" * 8 + "a")
    changes = ["vars.width=${data.vocab * $data.length}", "train.batch_size=$data.rows"]
    job = singax.load_job(write("job.yaml", TEXT_JOB), [*changes, "data.validation=0.2"])
    assert (job.net.nodes[0].layer.vocab, job.net.nodes[0].layer.units) == (6, 24)
    assert job.train.batch_size == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("vars.width=$data.vocabulary", 'did you mean "vocab"?'),
        ("data.train.length=$data.length", "the data cannot depend on the data's own sizes"),
        ("train.seed=$data.rows", "the seed cannot depend"),
        ("data.train.path=b.txt", "b.txt"),
        ("data.train.lenght=3", 'unknown key "lenght"'),
        ("data=null", '"data" is missing'),
    ],
)
def test_a_mistake_is_reported_once(change, message):
    write("a.txt", "abcde" * 8)
    with pytest.raises(singax.InputError) as caught:
        singax.load_job(write("job.yaml", TEXT_JOB), [change])
    assert [message in str(problem) for problem in caught.value.problems] == [True]


@pytest.fixture
def calls(monkeypatch):
    write("a.txt", "abcde" * 8)
    write("job.yaml", TEXT_JOB)
    seen = []
    for name in ("read", "fit"):

        def counted(*args, name=name, method=getattr(Text, name)):  # noqa: B008
            seen.append(name)
            return method(*args)

        monkeypatch.setattr(Text, name, counted)
    return seen


def test_the_data_is_opened_once_for_a_job_or_a_sweep(calls):
    job_data(singax.load_job("job.yaml"))
    assert calls == ["read", "fit"]
    with sharing_data():
        jobs = [singax.load_job("job.yaml", {"vars.width": n}) for n in (2, 3)]
    job_data(jobs[0])
    assert calls == ["read", "fit"] * 2


@pytest.mark.slow
def test_a_resume_and_a_stored_run_fit_nothing(calls):
    train("job.yaml")
    calls.clear()
    assert cli("train", "job.yaml", "--out", "run").exit_code == 0
    assert singax.load("run").job == singax.load_job("run")
    assert calls == ["read"]
    changed = cli("train", "job.yaml", "--out", "run", "--set", "data.train.length=5")
    assert "data.train.length: 4 -> 5" in changed.stderr
