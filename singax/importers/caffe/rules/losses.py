"""Rules for Caffe's losses and its ``Accuracy`` layer."""

import math
from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import LayerContext, Value, along, channels
from singax.importers.caffe.rules.registry import rule
from singax.importers.caffe.weights import read_blob

_DIVISORS = {"VALID": "counted", "FULL": "all", "BATCH_SIZE": "rows", "NONE": "rows"}


def _class_inputs(ctx: LayerContext, axis: int) -> tuple[list[Value], dict[str, Any]]:
    """The logits and labels in the layout that a classification loss takes, and its options."""
    scores, labels = ctx.bottoms[:2]
    if (axis := scores.axis(axis)) == 0:
        raise InputError("classes along axis 0, the batch, are not supported")
    rows = (*scores.shape[:axis], *scores.shape[axis + 1 :])
    if math.prod(labels.shape) != math.prod(rows):
        detail = f"{scores.edge} is {list(scores.shape)} and {labels.edge} is {list(labels.shape)}"
        raise InputError(f"it needs {math.prod(rows)} labels", detail=detail)
    if _squeezed(labels.shape) != _squeezed(rows) or (
        labels.ndim == scores.ndim and labels.shape[1] > 1
    ):
        labels = ctx.reshaped(labels, rows)
    if axis == 1:
        return [scores, labels], channels(scores)
    if axis < scores.ndim - 1:
        order = [*(other for other in range(scores.ndim) if other != axis), axis]
        (scores,) = ctx.add("permute", scores, role="classes", order=order)
    return [scores, labels], {}


def _squeezed(shape: Sequence[int]) -> list[int]:
    """A shape without its axes of size 1, apart from the batch."""
    return [*shape[:1], *(size for size in shape[1:] if size != 1)]


def _flat_class_inputs(ctx: LayerContext) -> tuple[list[Value], dict[str, Any]]:
    """The inputs and options of a loss that takes all of an example's values as its classes."""
    scores, labels = ctx.bottoms
    if math.prod(scores.shape[2:]) > 1 or scores.ndim < 2:
        ctx.bottoms = [ctx.reshaped(scores, (scores.shape[0], -1)), labels]
    return _class_inputs(ctx, 1)


def _reshaped_like(ctx: LayerContext, value: Value, other: Value) -> Value:
    """Reshape ``value`` to the shape of ``other``, if they hold equally many values."""
    if math.prod(value.shape) != math.prod(other.shape) or _squeezed(value.shape) == _squeezed(
        other.shape
    ):
        return value
    return ctx.reshaped(value, other.shape)


def _weight(ctx: LayerContext) -> float:
    return float(ctx.layer.loss_weight[0]) if ctx.layer.loss_weight else 1.0


def _normalization(ctx: LayerContext, default: str, axis: int = 1) -> dict[str, Any]:
    """A loss's options for Caffe's ``loss_param``, whose batch is all axes before the classes."""
    p, shape = ctx.layer.loss_param, ctx.x.shape
    mode = default
    if p.has("normalize"):
        mode = "VALID" if p.normalize else "BATCH_SIZE"
    if p.has("normalization"):
        mode = p.normalization
    scale = {"NONE": math.prod(shape[:1]), "BATCH_SIZE": 1 / math.prod(shape[1:axis])}.get(mode, 1)
    ignore = p.ignore_label if p.has("ignore_label") else None
    return {"ignore": ignore, "average_over": _DIVISORS[mode], "scale": scale}


def _probabilities(ctx: LayerContext, axis: int) -> Sequence[Value]:
    """Emit the softmax that is a loss's optional second top."""
    if len(ctx.layer.top) < 2:
        return []
    return ctx.add("softmax", ctx.x, role="softmax", **along(ctx.x, axis))


@rule("SoftmaxWithLoss", bottoms=(2, 2), tops=(0, 2), is_metric=True)
def _softmax_loss(ctx: LayerContext) -> Sequence[Value]:
    axis = ctx.layer.softmax_param.axis
    inputs, keys = _class_inputs(ctx, axis)
    keys |= _normalization(ctx, "VALID", axis)
    loss = ctx.add("softmax_loss", *inputs, weight=_weight(ctx), **keys)
    return [*loss, *_probabilities(ctx, axis)]


@rule("InfogainLoss", bottoms=(2, 3), tops=(0, 2), is_metric=True)
def _infogain_loss(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.infogain_loss_param
    inputs, keys = _class_inputs(ctx, p.axis)
    keys |= _normalization(ctx, "VALID", p.axis)
    classes = ctx.x.shape[p.axis]
    if len(ctx.bottoms) > 2:
        inputs.append(ctx.reshaped(ctx.bottoms[2], (classes, -1)))
    elif (matrix := read_blob(ctx.request.path(ctx.required(p, "source")))).size == classes**2:
        keys["matrix"] = [[float(str(v)) for v in row] for row in matrix.reshape(classes, classes)]
    else:
        ctx.refuse(f"its matrix has {matrix.size} values for {classes} classes", p, "source")
    loss = ctx.add("infogain_loss", *inputs, weight=_weight(ctx), **keys)
    return [*loss, *_probabilities(ctx, p.axis)]


@rule("MultinomialLogisticLoss", bottoms=(2, 2), tops=(0, 1), is_metric=True)
def _logistic_loss(ctx: LayerContext) -> Sequence[Value]:
    inputs, keys = _flat_class_inputs(ctx)
    return ctx.add("nll_loss", *inputs, weight=_weight(ctx), **keys)


@rule("HingeLoss", bottoms=(2, 2), tops=(0, 1), is_metric=True)
def _hinge_loss(ctx: LayerContext) -> Sequence[Value]:
    inputs, keys = _flat_class_inputs(ctx)
    if math.prod(ctx.x.shape[1:]) == 1:
        raise InputError("it needs a score for each of two or more classes")
    norm = ctx.layer.hinge_loss_param.norm.lower()
    return ctx.add("hinge_loss", *inputs, norm=norm, weight=_weight(ctx), **keys)


@rule("SigmoidCrossEntropyLoss", bottoms=(2, 2), tops=(0, 1), is_metric=True)
def _sigmoid_loss(ctx: LayerContext) -> Sequence[Value]:
    target, keys = _reshaped_like(ctx, ctx.bottoms[1], ctx.x), _normalization(ctx, "BATCH_SIZE")
    return ctx.add("sigmoid_loss", ctx.x, target, weight=_weight(ctx), **keys)


@rule("EuclideanLoss", bottoms=(2, 2), tops=(0, 1), is_metric=True)
def _euclidean_loss(ctx: LayerContext) -> Sequence[Value]:
    target = _reshaped_like(ctx, ctx.bottoms[1], ctx.x)
    return ctx.add("euclidean_loss", ctx.x, target, weight=_weight(ctx))


@rule("ContrastiveLoss", bottoms=(3, 3), tops=(0, 1), is_metric=True)
def _contrastive_loss(ctx: LayerContext) -> Sequence[Value]:
    p, (first, second, similar) = ctx.layer.contrastive_loss_param, ctx.bottoms
    if similar.ndim > 2:
        similar = ctx.reshaped(similar, (similar.shape[0], -1))
    options = {"margin": p.margin, "legacy": p.legacy_version, "eps": 1e-4, "weight": _weight(ctx)}
    return ctx.add("contrastive_loss", first, second, similar, **options)


@rule("Accuracy", bottoms=(2, 2), tops=(1, 2), is_metric=True)
def _accuracy(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.accuracy_param
    if any(ctx.layer.loss_weight):
        ctx.refuse("accuracy has no gradient, so it takes no loss_weight", ctx.layer, "loss_weight")
    if len(ctx.layer.top) > 1:
        ctx.note("its second top, the accuracy of each class, is not computed", name="top")
    inputs, keys = _class_inputs(ctx, p.axis)
    ignore = p.ignore_label if p.has("ignore_label") else None
    keys |= {"top_k": p.top_k, "ignore": ignore, "ties": "last"}
    (accuracy,) = ctx.add("accuracy", *inputs, **keys)
    return [accuracy for _ in ctx.layer.top]
