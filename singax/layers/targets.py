"""Checking labels and regression targets against predictions, for losses and metrics."""

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.layers import masks
from singax.layers.layer import Context, Indices, Inputs, Spec
from singax.layers.measure import counted
from singax.layers.shapes import show


def is_binary(scores: Spec | Array) -> bool:
    """Whether ``scores`` holds a single score per example, as in binary classification."""
    return scores.ndim == 1 or scores.shape[-1] == 1


def class_count(scores: Spec | Array) -> int:
    """The number of classes that ``scores`` distinguishes: its last axis, or 2 for a single score."""
    return 2 if is_binary(scores) else scores.shape[-1]


def is_distribution(scores: Spec | Array, labels: Spec | Array) -> bool:
    """Whether ``labels`` holds a probability for each class, as one-hot and mixup targets do."""
    return labels.shape == scores.shape and not is_binary(scores)


def check_labels(scores: Spec, labels: Spec) -> None:
    """Raise an `InputError` unless the labels match scores of shape ``[batch, ..., classes]``.

    Each example or position needs one class index, or one distribution over the classes.
    """
    rows = scores.shape[:-1] or scores.shape
    if labels.shape != scores.shape and _squeezed(labels.shape) != _squeezed(rows):
        raise InputError(
            f"its labels should be {show(rows)}, one for each row of scores",
            hint="a flatten, global_avg_pool or last layer leaves one row per image or sequence"
            if scores.ndim > labels.ndim + 1
            else "list the scores first and the labels second",
        )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))


def check_classes(scores: Spec) -> None:
    """Raise an `InputError` unless there are scores for two or more classes."""
    if is_binary(scores):
        raise InputError(
            "its first input needs a score for each of two or more classes",
            hint="list the scores first and give them a unit per class; one logit takes sigmoid_loss",
        )


def label_indices(scores: Spec, labels: Spec, ignore: int | None) -> dict[int, Indices]:
    """Declare input 1 as class indices for `Layer.indices`, unless it holds probabilities."""
    return {} if is_distribution(scores, labels) else {1: Indices(class_count(scores), ignore)}


def classified(inputs: Inputs, context: Context, ignore: int | None) -> tuple[Array, Array, Array]:
    """Bring a classifier's ``(scores, labels)`` into one form for all losses and metrics.

    A single score ``z`` becomes ``[0, z]``, whose softmax is its sigmoid.

    Returns:
        The scores, ``[batch, ..., classes]``; the class indices, ``[batch, ...]``, with 0 for an
        ignored label; and a mask of the labels that are not ignored.
    """
    scores, labels = inputs
    if is_binary(scores):
        score = scores if scores.ndim == 1 else scores[..., 0]
        scores = jnp.stack([jnp.zeros_like(score), score], -1)
    elif scores.ndim == 2:
        hint = "give each position its own scores, as [batch, time, classes]"
        masks.refuse(context.masks[0], "its positions would be taken for classes", hint)
    if is_distribution(*inputs):
        labels = labels.argmax(-1)
    elif jnp.issubdtype(labels.dtype, jnp.floating):  # a layer may have made a soft binary label
        labels = jnp.rint(labels)
    labels = labels.reshape(scores.shape[:-1]).astype(jnp.int32)
    counts = not_ignored(labels, ignore)
    return scores, jnp.where(counts, labels, 0), counts


def multilabel(inputs: Inputs, context: Context, ignore: int | None) -> tuple[Array, Array]:
    """Which labels of ``(scores, labels)`` are true, and each one's weight, shaped as the scores.

    A soft label is true above 0.5.
    """
    scores, labels = inputs[0], inputs[1].reshape(inputs[0].shape)
    if scores.ndim == 2:
        hint = "set task: binary, so that each position counts as one example"
        masks.refuse(context.masks[0], "its positions would be taken for labels", hint)
    return labels > 0.5, counted(scores.shape, context, not_ignored(labels, ignore))


def yes_or_no_indices(labels: Spec, ignore: int | None) -> dict[int, Indices]:
    """Declare input 1 as zeros and ones for `Layer.indices`, unless it may hold probabilities."""
    return {1: Indices(2, ignore)} if jnp.issubdtype(labels.dtype, jnp.integer) else {}


def not_ignored(labels: Array, ignore: int | None) -> Array:
    """A mask of the class indices that differ from ``ignore``."""
    return jnp.ones(labels.shape, bool) if ignore is None else labels != ignore


def check_targets(prediction: Spec, target: Spec) -> None:
    """Raise an `InputError` unless the shapes agree, apart from axes of size 1.

    Broadcasting them would give a silently wrong loss.
    """
    if _squeezed(prediction.shape) != _squeezed(target.shape):
        raise InputError(
            "its inputs differ in shape",
            hint="give the last layer as many units as the target has values",
        )


def errors(inputs: Inputs, context: Context) -> Array:
    """The residuals ``prediction - target``, zeroed in the padding to keep NaN out of gradients."""
    prediction, target = inputs[:2]
    difference = prediction - target.reshape(prediction.shape)
    return jnp.where(counted(prediction.shape, context) > 0, difference, 0)
