import math

import jax
import numpy as np
import pytest
from layers.calling import call, measured, parse, run, specs
from scipy.special import expit, softmax
from sklearn import metrics
from small_jobs import refusal, slow


@pytest.mark.parametrize("batch_size", [1, 16, 128])
def test_r2_keeps_its_digits_when_the_targets_have_a_large_mean(batch_size):
    rng = np.random.default_rng(0)
    target = np.float32(1e4 + 1e-2 * rng.normal(size=103))
    prediction = np.float32(target + 5e-3 * rng.normal(size=103))
    exact = metrics.r2_score(np.float64(target), np.float64(prediction))
    value = measured("r2", prediction[:, None], target, batch_size=batch_size)
    assert value == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("prediction", "score"), [(0.1, 1), (0.2, 0)])
def test_r2_of_a_constant_target_is_one_or_zero(prediction, score):
    assert measured("r2", np.full(7, prediction, "f"), np.full(7, 0.1, "f"), batch_size=3) == score


@pytest.mark.parametrize("units", [1, 2])
def test_auc_counts_ties_half_across_batches(units):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=103)
    # Far enough out that the sigmoid of every logit would round to 1.
    logits = np.float32(100 + rng.integers(4, size=103) + labels)
    scores = np.stack([np.zeros_like(logits), logits], 1)[:, -units:]
    value = measured("auc", scores, labels, batch_size=16)
    assert value == pytest.approx(metrics.roc_auc_score(labels, logits))


@pytest.mark.parametrize(("scores", "labels"), [([1, 2], [1, 1]), ([np.nan, 2], [0, 1])])
def test_auc_is_nan_where_it_has_no_meaning(scores, labels):
    assert math.isnan(measured("auc", np.float32(scores), np.array(labels), batch_size=2))


@pytest.mark.parametrize("name", ["precision", "recall", "f1"])
def test_a_macro_average_is_over_the_classes_that_occur_or_are_predicted(name):
    labels, guesses = np.array([0, 0, 1, 1, 1, 3, 0]), np.array([0, 1, 1, 2, 1, 0, 0])
    exact = getattr(metrics, f"{name}_score")(labels, guesses, average="macro", zero_division=0)
    value = measured(name, np.eye(6, dtype="f")[guesses], labels, batch_size=3)
    assert value == pytest.approx(exact)


@pytest.mark.parametrize(
    ("scores", "label", "right"),
    [([1, 1, 1], 0, 1), ([1, 1, 1], 1, 0), ([np.nan, 0, 0], 0, 0), ([1, np.nan, 0], 0, 0)],
)
def test_ties_and_nan_earn_no_accuracy(scores, label, right):
    assert measured("accuracy", np.float32([scores]), np.array([label]), batch_size=1) == right


def test_perplexity_overflows_to_infinity():
    assert parse("perplexity").value({"total": 1e4, "count": 1}) == math.inf


AVERAGES = ("macro", "micro", "weighted")
# The shapes of one row's scores and labels, and the keys that say what they are.
TASKS = {
    "binary": ((1,), (), ""),
    "multiclass": ((4,), (), ""),
    "multilabel": ((3,), (3,), ", task: multilabel"),
    "two labels": ((2,), (2,), ", task: multilabel"),
    "binary pixels": ((4, 5, 1), (4, 5), ""),
    "binary pixels without a channel": ((4, 5), (4, 5), ", task: binary"),
    "multiclass pixels": ((4, 5, 3), (4, 5), ""),
    "multilabel pixels": ((4, 5, 3), (4, 5, 3), ", task: multilabel"),
}


def scikit_learn(task, logits, labels):
    """Every classification metric that suits a task, by its text in a job."""
    if task.startswith("multiclass"):
        truth, chances = labels.ravel(), softmax(np.float64(logits), -1).reshape(labels.size, -1)
        said, averages = chances.argmax(1), AVERAGES
    else:
        shape = (-1,) if task.startswith("binary") else (-1, labels.shape[-1])
        truth, chances = labels.reshape(shape), expit(np.float64(logits)).reshape(shape)
        said, averages = chances > 0.5, (*AVERAGES, "binary" if truth.ndim == 1 else "samples")
    expected = {
        "accuracy": metrics.accuracy_score(truth, said),
        "auc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
    }
    if truth.ndim == 1:
        expected["perplexity"] = math.exp(metrics.log_loss(truth, chances))
    for average in averages:
        found = metrics.precision_recall_fscore_support(
            truth, said, average=average, zero_division=0
        )
        for name, value in zip(("precision", "recall", "f1"), found, strict=False):
            expected[f"{name}, average: {average}"] = value
    usual = "binary" if task.startswith("binary") else "macro"
    return expected | {"f1": expected[f"f1, average: {usual}"]}


def measured_together(texts, scores, labels, batch_size=16):
    """As `measured`, for several metrics in one program."""
    layers, parts = [parse(text) for text in texts], []
    for layer in layers:
        layer.check(*specs((scores, labels)))
    sums = jax.jit(lambda xs, w: [call(each, {}, {}, xs, weights=w)[0][0] for each in layers])
    for start in range(0, len(scores), batch_size):
        rows = np.arange(start, start + batch_size)
        batch = scores.take(rows, 0, mode="clip"), labels.take(rows, 0, mode="clip")
        parts.append(jax.device_get(sums(batch, np.float32(rows < len(scores)))))
    return [layer.value(layer.merge([p[i] for p in parts])) for i, layer in enumerate(layers)]


@pytest.mark.parametrize(
    ("task", "probabilities"),
    [
        ("multilabel", False),
        *(slow(task, False) for task in TASKS if task != "multilabel"),
        *(slow(task, True) for task in ("binary", "multiclass", "multilabel")),
    ],
)
def test_classification_metrics_equal_scikit_learns_with_a_padded_last_batch(task, probabilities):
    (of_scores, of_labels, keys), rng = TASKS[task], np.random.default_rng(0)
    exclusive = task.startswith("multiclass")
    labels = rng.integers(of_scores[-1] if exclusive else 2, size=(37, *of_labels))
    signal = np.eye(of_scores[-1])[labels] if exclusive else labels.reshape(37, *of_scores)
    scores = np.float32(signal - 0.7 + rng.normal(size=signal.shape))
    expected = scikit_learn(task, scores, labels)
    if probabilities:
        scores = softmax(scores, -1) if exclusive else expit(scores)
        keys += ", probabilities: true"
    found = measured_together([text + keys for text in expected], scores, labels)
    assert dict(zip(expected, found, strict=True)) == pytest.approx(expected, rel=1e-5)


def test_an_ignored_label_leaves_the_other_labels_of_its_row_counted():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(-1, 2, size=(37, 3)), np.float32(rng.normal(size=(37, 3)))
    known = [(y[y >= 0], z[y >= 0]) for y, z in zip(labels.T, scores.T, strict=True)]
    right = ((scores > 0) == labels) | (labels < 0)
    expected = [
        np.mean([metrics.f1_score(y, z > 0) for y, z in known]),
        np.mean([metrics.roc_auc_score(y, z) for y, z in known]),
        right[(labels >= 0).any(1)].all(1).mean(),
    ]
    texts = [f"{name}, task: multilabel, ignore: -1" for name in ("f1", "auc", "accuracy")]
    assert measured_together(texts, scores, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accuracy, top_k: 2, task: multilabel", "top_k has no meaning"),
        ("perplexity, task: multilabel", "perplexity has no meaning"),
        ("f1, average: samples", "several labels each"),
    ],
)
def test_a_setting_that_does_not_suit_the_task_is_refused(text, message):
    assert message in refusal(run, text, np.zeros((2, 3), "f"), np.zeros((2, 3), "f"))
