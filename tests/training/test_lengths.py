"""Rows of different lengths: masked by themselves, and cut to a few lengths with equal results."""

import itertools
import json

import jax
import numpy as np
import pytest
from small_jobs import cli, records, refusal, slow, train, write

import singax
from singax.data.buckets import best_lengths, rounded_up
from singax.prepare import buckets, prepare
from singax.training.compiled_step import CompiledStep
from singax.training.evaluation import Evaluator
from singax.training.loader import Loader

LIMIT, ROWS = 64, 26
BODY = """\
  - {name: tokens, type: embed, vocab: 300, units: 4}
  - {type: position_embed}
  - {name: mixed, type: attention, heads: 2, causal: true}
"""
CLASSIFIER = f"""\
data:
  train: {{type: jsonl, path: rows.jsonl, text: text, label: label, length: {LIMIT},
          tokenizer: {{type: bpe, vocab: 300}}}}
  test: {{type: jsonl, path: rows.jsonl}}
updater: {{type: sgd, lr: 0.1}}
train: {{steps: 7, batch_size: 4, display_every: 1}}
net:
{BODY}\
  - {{type: dropout, rate: 0.1}}
  - {{type: global_avg_pool}}
  - {{name: logits, type: dense, units: 2}}
  - softmax_loss
"""
ANSWERS = (
    CLASSIFIER.replace("text: text, label: label", "prompt: label, answer: text")
    .replace("  - {type: global_avg_pool}\n", "")
    .replace("units: 2}", "units: 300}")
) + "  - accuracy\n"


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    """Texts of 1 to 40 words, for nets so small that only free compilation makes buckets pay."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buckets, "_COMPILE_FLOPS", 0)
    monkeypatch.setattr(buckets, "_LEAST_SAVING", 0.25)
    rng = np.random.default_rng(0)
    words = rng.permutation([*rng.integers(1, 6, ROWS - 6), *rng.integers(25, 40, 6)])
    texts = [" ".join(rng.choice(["ab", "cd", "ef"], count)) for count in words]
    lines = (
        json.dumps({"text": t, "label": ["x y z", "z y x"][i % 2]}) for i, t in enumerate(texts)
    )
    write("rows.jsonl", "\n".join(lines))


def prepared(text=CLASSIFIER, **overrides):
    return prepare(singax.load_job(write("job.yaml", text), overrides))


def test_the_loss_and_accuracy_count_only_the_answers_tokens():
    job = prepared(ANSWERS)
    net, batch = job.net, job.data.train.take(np.arange(4))
    params, state = net.init(jax.random.key(0))
    assert (batch["y"][:, 0] == -1).any() and (batch["x"][:, -1] == -1).all()

    @jax.jit
    def run(batch):
        return net.apply(params, state, batch)[0], net.loss(params, state, batch, phase="test")

    outputs, (loss, (_, sums)) = run(batch)
    logits, counted = np.asarray(outputs["logits"], float), batch["y"] >= 0
    assert not logits[batch["x"] == -1].any()
    logits, labels = logits[counted], batch["y"][counted]
    costs = np.logaddexp.reduce(logits, -1) - logits[np.arange(len(labels)), labels]
    assert loss == pytest.approx(costs.mean(), rel=1e-5)
    assert sums["accuracy"]["count"] == len(labels)


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ("type: embed, vocab: 300,", "type: dense,", "put an embed layer first"),
        ("embed, vocab: 300, units: 4", "one_hot, classes: 300", "put an embed layer first"),
        ("units: 4}", "units: 4, padding: 0}", "remove padding"),
        ("- softmax_loss", "- {type: softmax_loss, ignore: 3}", "remove ignore"),
    ],
)
def test_a_layer_that_would_read_the_padding_as_a_number_is_refused(old, new, hint):
    error = refusal(prepared, ANSWERS.replace(old, new))
    assert "which is -1, as a number" in error and hint in error and "job.yaml:" in error
    assert "correct the row" not in error


@pytest.mark.parametrize("wrap_around", [False, True])
def test_batches_hold_rows_of_like_length_and_each_row_once(wrap_around):
    job = prepared(**{"train.wrap_around": wrap_around})
    loader, lengths = Loader(job), job.data.train.lengths
    assert len(job.buckets.lengths) == 2 and job.net.length == job.buckets.lengths[-1] < LIMIT
    epochs = loader.row_numbers(np.arange(18)).reshape(3, 6, 4)
    assert len(set(epochs[0].ravel())) == 24 and (epochs[0] != epochs[1]).any()
    for epoch in epochs:
        assert sum(len(set(job.buckets.of_rows(rows))) > 1 for rows in epoch) <= 1
    with loader.batches(5, transfer=False) as batches:
        for rows in epochs.reshape(-1, 4)[5:]:
            x = next(batches)["x"]
            assert x.shape[1] == min(n for n in job.buckets.lengths if n >= lengths[rows].max())
            np.testing.assert_array_equal((x >= 0).sum(1), lengths[rows])
            np.testing.assert_array_equal(x, loader.read(rows)["x"])


@pytest.mark.parametrize("seed", range(5))
def test_no_other_bucket_lengths_cost_less(seed):
    rng = np.random.default_rng(seed)
    needed, price = rng.choice(rng.integers(1, 99, 7), 40), rng.uniform(0, 300)
    *shorter, longest = np.unique(needed).tolist()

    def cost(lengths):
        return rounded_up(needed, lengths).sum() + price * len(lengths)

    subsets = (c for n in range(7) for c in itertools.combinations(shorter, n))
    assert cost(best_lengths(needed, price)) == min(cost((*c, longest)) for c in subsets)


@pytest.mark.slow
def test_outputs_of_sorted_and_cut_batches_come_back_in_order():
    job = prepared()
    net, dataset, layers = job.net, job.data.train, ("mixed", "logits")
    weights = net.init(jax.random.key(0))
    evaluator = Evaluator(net, job.job.data, job.data.schema, job.placement, 4)
    assert len(buckets.evaluation_buckets(net, dataset.lengths).lengths) == 2
    found = evaluator.outputs(weights, dataset, layers)
    whole = jax.jit(lambda batch: net.apply(*weights, batch, layers=layers)[0])(
        dataset.take(np.arange(ROWS))
    )
    np.testing.assert_allclose(found["logits"], whole["logits"], atol=1e-5)
    np.testing.assert_allclose(found["mixed"], whole["mixed"][:, : max(dataset.lengths)], atol=1e-5)


def test_rows_that_are_not_shuffled_keep_their_order():
    rows = Loader(prepared(**{"train.shuffle": False})).row_numbers(np.arange(6))
    np.testing.assert_array_equal(rows.ravel(), np.arange(24))


@pytest.mark.parametrize("pool", ["{type: flatten}", "{type: flatten}\n  - {type: reduction}"])
def test_a_net_that_needs_a_fixed_length_gets_it(pool, caplog):
    text = CLASSIFIER.replace("{type: global_avg_pool}", pool).replace(str(LIMIT), "128")
    job = prepared(text.replace("{type: reduction}", "{type: reduction, keep_dims: true}"))
    assert job.buckets.lengths == (128,)
    assert "(flatten): its result may depend on the length" in caplog.text


def test_rows_that_are_shorter_than_a_window_are_counted(caplog):
    windows = "conv, filters: 2, kernel: 4}\n  - {type: max_pool, kernel: 2"
    text = CLASSIFIER.replace("dropout, rate: 0.1", windows)
    prepared(
        text.replace("kernel: 4", "kernel: 4, padding: same").replace("l: 2", "l: 2, ceil: true")
    )
    assert "fewer than" not in caplog.text
    short = np.count_nonzero(prepared(text).data.train.lengths < 4 + 2 - 1)
    assert f"(max_pool): {short} of {ROWS} training rows have fewer than the 5 tok" in caplog.text


def test_check_reports_the_buckets_and_the_padding():
    job = prepared()
    found = json.loads(cli("check", "job.yaml", "--json").stdout)["lengths"]
    with Loader(job).batches(0, transfer=False) as batches:
        xs = [next(batches)["x"] for _ in range(6)]
    assert found["batches"] == {
        str(n): sum(x.shape[1] == n for x in xs) for n in job.buckets.lengths
    }
    share = sum((x == -1).sum() for x in xs) / sum(x.size for x in xs)
    assert found["padding"] == pytest.approx(share)


@pytest.mark.parametrize(
    "overrides",
    [
        slow({"train.accumulate": 2, "cluster.mesh": {"data": 2}}),
        slow({"train.steps_per_dispatch": 3, "train.data_on_device": True}),
        slow({"cluster.mesh": {"stage": 2}, "net.logits.stage": 1}),
    ],
    ids=str,
)
def test_cut_batches_train_as_whole_ones_do(overrides, expected):
    run = train(write("job.yaml", ANSWERS), overrides=overrides)
    losses, test = expected
    assert [r["metrics"]["loss"] for r in records("run", "train")] == pytest.approx(
        losses, rel=1e-4
    )
    assert run.evaluate()["test"]["loss"] == pytest.approx(test, rel=1e-4)


@pytest.fixture
def expected(cache=[]):  # noqa: B006 (it needs this test's folder, and is the same for all)
    """The losses of plain gradient descent on the same rows at their full length."""
    if not cache:
        job = prepared(ANSWERS)
        step, dataset, losses = CompiledStep(job), job.data.train, []
        state = step.initialize({})
        for rows in step.loader.row_numbers(np.arange(7)):
            state = state._replace(window=jax.tree.map(np.zeros_like, state.window))
            state = step.advance(state, [dataset.take(rows)])
            losses.append(job.net.results(state.window, "train")["loss"])
        whole = dataset.take(np.arange(ROWS))
        cache += losses, float(job.net.loss(state.params, state.state, whole, phase="test")[0])
    return cache


@pytest.mark.slow
def test_a_resumed_run_is_the_same_bit_for_bit():
    job, grouped = write("job.yaml", CLASSIFIER), {"train.steps_per_dispatch": 3}
    straight = train(job, "straight", grouped)
    train(job, overrides=grouped | {"train.steps": 2})
    for name, value in train(job, overrides=grouped).params.items():
        np.testing.assert_array_equal(value, straight.params[name])
