"""How labels and targets line up with the predictions that they judge."""

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.layers.layer import Indices, Spec
from singax.layers.shapes import show


def is_distribution(scores: Spec | Array, labels: Spec | Array) -> bool:
    """Whether the labels are a probability for each class, as mixup and one-hot targets are."""
    return labels.shape == scores.shape and scores.shape[-1] > 1


def check_labels(scores: Spec, labels: Spec) -> None:
    """Scores are ``[batch, ..., classes]``, with one label for each row or position."""
    if scores.ndim < 2 or scores.shape[-1] < 2:
        raise InputError(
            "its first input needs a score for each of two or more classes",
            hint="list the scores first and the labels second; give the last layer a unit per class",
        )
    if labels.shape not in (scores.shape[:-1], (*scores.shape[:-1], 1), scores.shape):
        raise InputError(
            f"its labels should be {show(scores.shape[:-1])}, one for each row of scores",
            hint="a flatten or global_avg_pool before the last dense layer leaves one row per image"
            if scores.ndim > labels.ndim + 1
            else None,
        )


def label_indices(scores: Spec, labels: Spec, ignore: int | None) -> dict[int, Indices]:
    return {} if is_distribution(scores, labels) else {1: Indices(scores.shape[-1], ignore)}


def class_numbers(scores: Array, labels: Array, ignore: int | None) -> tuple[Array, Array]:
    """The class of each row of scores, and whether that row counts. An ignored row gets class 0."""
    if is_distribution(scores, labels):
        labels = labels.argmax(-1)
    labels = labels.reshape(scores.shape[:-1]).astype(jnp.int32)
    counts = jnp.ones(labels.shape, bool) if ignore is None else labels != ignore
    return jnp.where(counts, labels, 0), counts


def check_targets(prediction: Spec, target: Spec) -> None:
    """The shapes agree, but for axes of size 1. Broadcasting would give a silently wrong loss."""
    shapes = {tuple(size for size in x.shape[1:] if size != 1) for x in (prediction, target)}
    if len(shapes) > 1:
        raise InputError(
            "its inputs differ in shape",
            hint="give the last layer as many units as the target has values",
        )
