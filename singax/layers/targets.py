"""How labels and targets line up with the predictions that they judge."""

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.layers import masks
from singax.layers.layer import Context, Indices, Inputs, Spec
from singax.layers.measure import counted
from singax.layers.shapes import show


def is_binary(scores: Spec | Array) -> bool:
    """Whether there is a single score, for class 1 against class 0."""
    return scores.ndim == 1 or scores.shape[-1] == 1


def class_count(scores: Spec | Array) -> int:
    return 2 if is_binary(scores) else scores.shape[-1]


def is_distribution(scores: Spec | Array, labels: Spec | Array) -> bool:
    """Whether the labels are a probability for each class, as mixup and one-hot targets are."""
    return labels.shape == scores.shape and not is_binary(scores)


def check_labels(scores: Spec, labels: Spec) -> None:
    """Scores are ``[batch, ..., classes]``, with one label for each row or position."""
    rows = scores.shape[:-1] or scores.shape
    if labels.shape != scores.shape and _sizes(labels.shape) != _sizes(rows):
        raise InputError(
            f"its labels should be {show(rows)}, one for each row of scores",
            hint="a flatten, global_avg_pool or last layer leaves one row per image or sequence"
            if scores.ndim > labels.ndim + 1
            else "list the scores first and the labels second",
        )


def _sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))


def check_classes(scores: Spec) -> None:
    if is_binary(scores):
        raise InputError(
            "its first input needs a score for each of two or more classes",
            hint="list the scores first and give them a unit per class; one logit takes sigmoid_loss",
        )


def label_indices(scores: Spec, labels: Spec, ignore: int | None) -> dict[int, Indices]:
    return {} if is_distribution(scores, labels) else {1: Indices(class_count(scores), ignore)}


def classified(inputs: Inputs, context: Context, ignore: int | None) -> tuple[Array, Array, Array]:
    """Scores ``[batch, ..., classes]``, the class of each row of them, and whether that row counts.

    A single score ``z`` becomes ``[0, z]``, whose softmax is its sigmoid. An ignored row gets class 0.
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
    labels = labels.reshape(scores.shape[:-1]).astype(jnp.int32)
    counts = jnp.ones(labels.shape, bool) if ignore is None else labels != ignore
    return scores, jnp.where(counts, labels, 0), counts


def check_targets(prediction: Spec, target: Spec) -> None:
    """The shapes agree, but for axes of size 1. Broadcasting would give a silently wrong loss."""
    if _sizes(prediction.shape) != _sizes(target.shape):
        raise InputError(
            "its inputs differ in shape",
            hint="give the last layer as many units as the target has values",
        )


def errors(inputs: Inputs, context: Context) -> Array:
    """``prediction - target``. It is 0 in the padding, so that a NaN there reaches no gradient."""
    prediction, target = inputs[:2]
    difference = prediction - target.reshape(prediction.shape)
    return jnp.where(counted(prediction.shape, context) > 0, difference, 0)
