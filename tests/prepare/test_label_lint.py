"""Losses and metrics that do not suit their labels get a warning."""

import numpy as np
import pytest
from small_jobs import arrays

import singax
from singax.prepare import prepare

ONE_HOT, SEVERAL = np.eye(3, dtype="f"), np.tri(3, dtype="f")


def prepared(y, *layers, transforms=()):
    data = {"train": arrays(x=ONE_HOT, y=y), "transforms": list(transforms)}
    net = [{"name": "out", "type": "dense", "units": 3}, *layers]
    return prepare(
        singax.load_job({"data": data, "net": net, "train": {"steps": 1, "batch_size": 3}})
    )


@pytest.mark.parametrize(
    ("y", "layers", "warning"),
    [
        (SEVERAL, ["sigmoid_loss", "f1"], None),
        (ONE_HOT, ["softmax_loss", "f1"], None),
        (ONE_HOT, ["softmax", "nll_loss"], None),
        (2 * SEVERAL - 1, [{"type": "sigmoid_loss", "ignore": -1}, "f1"], None),
        (2 * SEVERAL - 1, ["sigmoid_loss"], "from 0 to 1, and y holds -1"),
        (SEVERAL, ["sigmoid_loss", {"type": "accuracy", "top_k": 2}], "top_k is for one class"),
        (SEVERAL, ["softmax_loss"], "have several labels"),
        (ONE_HOT, ["nll_loss"], '"out" gives logits'),
        (np.arange(3), [{"type": "softmax_loss", "ignore": 0}, "accuracy"], "counts the label 0"),
    ],
)
def test_a_loss_is_checked_against_its_labels_and_metrics(y, layers, warning, caplog):
    prepared(y, *layers)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_target_that_a_transform_normalises_is_said_to_be_in_other_units(caplog):
    prepared(100 * SEVERAL, "mse_loss", transforms=[{"type": "normalise", "fields": ["y"]}])
    assert "in its standard deviations" in caplog.text


@pytest.mark.parametrize(
    ("size", "roles", "warns"), [(4, {}, True), (4, {"y": "values"}, False), (1, {}, False)]
)
def test_a_target_that_may_be_boxes_is_warned_of_if_its_image_moves(size, roles, warns, caplog):
    source = arrays(x=np.zeros((3, 5, 5, 1), "f"), y=np.full((3, size), 0.5, "f"))
    data = {"train": source, "transforms": ["mirror"], "roles": roles}
    net = ["flatten", {"type": "dense", "units": size}, "mse_loss"]
    prepare(singax.load_job({"data": data, "net": net, "train": {"steps": 1, "batch_size": 3}}))
    assert ["boxes or key points" in message for message in caplog.messages] == [True] * warns


def test_mixup_of_labels_that_may_be_unknown_is_warned_of(caplog):
    prepared(SEVERAL, "sigmoid_loss", transforms=["mixup"])
    assert not caplog.text
    prepared(SEVERAL - np.eye(3, k=1), {"type": "sigmoid_loss", "ignore": -1}, transforms=["mixup"])
    assert "mixup blends the label -1" in caplog.text
