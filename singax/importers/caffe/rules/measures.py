"""Losses, and accuracy."""

import math
from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import Site, Value, along, channels
from singax.importers.caffe.rules.rule import rule
from singax.importers.caffe.weights import read_blob

_DIVISORS = {"VALID": "counted", "FULL": "all", "BATCH_SIZE": "rows", "NONE": "rows"}


def _classified(site: Site, axis: int) -> tuple[list[Value], dict[str, Any]]:
    """The scores and labels in a form that our class losses take, and the key that says so."""
    scores, labels = site.bottoms[:2]
    if (axis := scores.axis(axis)) == 0:
        raise InputError("classes along axis 0, the batch, are not supported")
    rows = (*scores.shape[:axis], *scores.shape[axis + 1 :])
    if math.prod(labels.shape) != math.prod(rows):
        detail = f"{scores.edge} is {list(scores.shape)} and {labels.edge} is {list(labels.shape)}"
        raise InputError(f"it needs {math.prod(rows)} labels", detail=detail)
    if _long(labels.shape) != _long(rows) or (labels.ndim == scores.ndim and labels.shape[1] > 1):
        labels = site.reshaped(labels, rows)
    if axis == 1:
        return [scores, labels], channels(scores)
    if axis < scores.ndim - 1:
        order = [*(other for other in range(scores.ndim) if other != axis), axis]
        (scores,) = site.add("permute", scores, role="classes", order=order)
    return [scores, labels], {}


def _long(shape: Sequence[int]) -> list[int]:
    return [*shape[:1], *(size for size in shape[1:] if size != 1)]


def _rows_of_scores(site: Site) -> tuple[list[Value], dict[str, Any]]:
    """For the losses that take all of a row's values for its classes."""
    scores, labels = site.bottoms
    if math.prod(scores.shape[2:]) > 1 or scores.ndim < 2:
        site.bottoms = [site.reshaped(scores, (scores.shape[0], -1)), labels]
    return _classified(site, 1)


def _like(site: Site, value: Value, other: Value) -> Value:
    if math.prod(value.shape) != math.prod(other.shape) or _long(value.shape) == _long(other.shape):
        return value
    return site.reshaped(value, other.shape)


def _weight(site: Site) -> float:
    return float((*site.layer.loss_weight, 1.0)[0])


def _averaging(site: Site, default: str, axis: int = 1) -> dict[str, Any]:
    """The keys for a ``loss_param``. Caffe's batch is every axis before the classes."""
    p, shape = site.layer.loss_param, site.x.shape
    legacy = ("VALID" if p.normalize else "BATCH_SIZE") if p.has("normalize") else default
    mode = p.normalization if p.has("normalization") else legacy
    scale = {"NONE": math.prod(shape[:1]), "BATCH_SIZE": 1 / math.prod(shape[1:axis])}.get(mode, 1)
    ignore = p.ignore_label if p.has("ignore_label") else None
    return {"ignore": ignore, "average_over": _DIVISORS[mode], "scale": scale}


def _probabilities(site: Site, axis: int) -> Sequence[Value]:
    """The optional second top of a loss that takes a softmax."""
    if len(site.layer.top) < 2:
        return []
    return site.add("softmax", site.x, role="softmax", **along(site.x, axis))


@rule("SoftmaxWithLoss", bottoms=(2, 2), tops=(0, 2), measure=True)
def _softmax_loss(site: Site) -> Sequence[Value]:
    axis = site.layer.softmax_param.axis
    inputs, keys = _classified(site, axis)
    keys |= _averaging(site, "VALID", axis)
    loss = site.add("softmax_loss", *inputs, weight=_weight(site), **keys)
    return [*loss, *_probabilities(site, axis)]


@rule("InfogainLoss", bottoms=(2, 3), tops=(0, 2), measure=True)
def _infogain_loss(site: Site) -> Sequence[Value]:
    p = site.layer.infogain_loss_param
    inputs, keys = _classified(site, p.axis)
    keys |= _averaging(site, "VALID", p.axis)
    classes = site.x.shape[p.axis]
    if site.bottoms[2:]:
        inputs.append(site.reshaped(site.bottoms[2], (classes, -1)))
    elif (matrix := read_blob(site.reading.path(site.required(p, "source")))).size == classes**2:
        keys["matrix"] = [[float(str(v)) for v in row] for row in matrix.reshape(classes, classes)]
    else:
        site.refuse(f"its matrix has {matrix.size} values for {classes} classes", p, "source")
    loss = site.add("infogain_loss", *inputs, weight=_weight(site), **keys)
    return [*loss, *_probabilities(site, p.axis)]


@rule("MultinomialLogisticLoss", bottoms=(2, 2), tops=(0, 1), measure=True)
def _logistic_loss(site: Site) -> Sequence[Value]:
    inputs, keys = _rows_of_scores(site)
    return site.add("nll_loss", *inputs, weight=_weight(site), **keys)


@rule("HingeLoss", bottoms=(2, 2), tops=(0, 1), measure=True)
def _hinge_loss(site: Site) -> Sequence[Value]:
    inputs, keys = _rows_of_scores(site)
    if math.prod(site.x.shape[1:]) == 1:
        raise InputError("it needs a score for each of two or more classes")
    norm = site.layer.hinge_loss_param.norm.lower()
    return site.add("hinge_loss", *inputs, norm=norm, weight=_weight(site), **keys)


@rule("SigmoidCrossEntropyLoss", bottoms=(2, 2), tops=(0, 1), measure=True)
def _sigmoid_loss(site: Site) -> Sequence[Value]:
    target, keys = _like(site, site.bottoms[1], site.x), _averaging(site, "BATCH_SIZE")
    return site.add("sigmoid_loss", site.x, target, weight=_weight(site), **keys)


@rule("EuclideanLoss", bottoms=(2, 2), tops=(0, 1), measure=True)
def _euclidean_loss(site: Site) -> Sequence[Value]:
    target = _like(site, site.bottoms[1], site.x)
    return site.add("euclidean_loss", site.x, target, weight=_weight(site))


@rule("ContrastiveLoss", bottoms=(3, 3), tops=(0, 1), measure=True)
def _contrastive_loss(site: Site) -> Sequence[Value]:
    p, (first, second, similar) = site.layer.contrastive_loss_param, site.bottoms
    if similar.ndim > 2:
        similar = site.reshaped(similar, (similar.shape[0], -1))
    options = {"margin": p.margin, "legacy": p.legacy_version, "eps": 1e-4, "weight": _weight(site)}
    return site.add("contrastive_loss", first, second, similar, **options)


@rule("Accuracy", bottoms=(2, 2), tops=(1, 2), measure=True)
def _accuracy(site: Site) -> Sequence[Value]:
    p = site.layer.accuracy_param
    if any(site.layer.loss_weight):
        site.refuse(
            "accuracy has no gradient, so it takes no loss_weight", site.layer, "loss_weight"
        )
    if len(site.layer.top) > 1:
        site.note("its second top, the accuracy of each class, is not computed", name="top")
    inputs, keys = _classified(site, p.axis)
    ignore = p.ignore_label if p.has("ignore_label") else None
    keys |= {"top_k": p.top_k, "ignore": ignore, "ties": "last"}
    return site.add("accuracy", *inputs, **keys) * len(site.layer.top)
