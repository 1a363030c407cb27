"""Softmax cross-entropy, alone and as one operation with the dense layer that makes its logits."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from singax.kernels.autodiff import not_differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, accumulator, shapes_match
from singax.kernels.operations import dense

_CHUNK = 256  # The most rows whose logits the kernel holds at once.
_MAX_CLASSES = 2**24  # The kernel counts classes in float32.


class Ranking(NamedTuple):
    """What metrics need to know of each row's logits. All are floats, and carry no gradient.

    Attributes:
        nll: The label's negative log-probability.
        above: How many classes score higher than the label. A NaN on either side counts.
        tied_before: How many classes with a lower index score the same as the label.
        tied_after: The same for the classes with a higher index.
        best: The index of the highest score.
    """

    nll: Array
    above: Array
    tied_before: Array
    tied_after: Array
    best: Array


def operation(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    weights: Array,
    class_weights: Array | None,
    **options: Any,
) -> Operation:
    """Describe a call of `Kernels.dense_softmax_loss`."""
    classes, rows = weight.shape[0 if options["transposed"] else -1], x.shape[:-1]
    fits = shapes_match(
        (bias, (classes,)), (class_weights, (classes,)), (labels, rows), (weights, rows)
    )

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits and weight.ndim == 2 and classes < _MAX_CLASSES:
            # A chunk's logits are no workspace to limit: the reference would hold all of them.
            cost = prod(shape) * library.vectors(classes) / 2
            yield Candidate("native", _native(library, classes, **options), cost)

    operands = x, weight, bias, labels, weights, class_weights
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH, BY_BATCH, REPLICATED
    plain = partial(reference, **options)
    return Operation("dense_softmax_loss", plain, operands, candidates, specs, integers=(labels,))


def cross_entropy(
    logits: Array, labels: Array, class_weights: Array | None = None, smoothing: float = 0.0
) -> Array:
    """Each row's cross-entropy against a class index, without an array of target probabilities.

    A label that is none of the classes costs only what ``smoothing`` adds.
    """
    classes = logits.shape[-1]
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    log_sum = jnp.log(jnp.exp(shifted).sum(-1))
    # Unlike a gather, a selection fuses with the gradient, and works on logits split by class.
    own = jnp.where(labels[..., None] == jnp.arange(classes), shifted, 0).sum(-1)
    share = (1 - smoothing) * label_weights(labels, classes, class_weights).astype(logits.dtype)
    costs = share * jnp.where(share > 0, log_sum - own, 0)
    if not smoothing:
        return costs
    each = log_sum[..., None] - shifted
    if class_weights is not None:  # a class that a logit of -inf rules out must not give 0 * inf
        each = class_weights * jnp.where(class_weights > 0, each, 0)
    return costs + smoothing / classes * each.sum(-1)


def label_weights(labels: Array, classes: int, class_weights: Array | None) -> Array:
    """The weight of each label's class, by default 1, and 0 for a label that is no class."""
    weights = 1.0 if class_weights is None else class_weights[labels]
    return jnp.where((labels >= 0) & (labels < classes), weights, 0)


def reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    weights: Array,
    class_weights: Array | None,
    *,
    smoothing: float,
    transposed: bool,
    ranked: bool,
) -> tuple[Array, Ranking | None]:
    """The reference form, in plain JAX. The total is ``[1]``, so that a mesh can stack its parts."""
    logits = dense.reference(x, weight, bias, activation=None, transposed=transposed)
    costs = cross_entropy(logits, labels, lax.stop_gradient(class_weights), smoothing)
    total = _total(costs, jnp.where(labels >= 0, weights, 0))
    return total, _ranking(lax.stop_gradient(logits), labels) if ranked else None


def _total(costs: Array, weights: Array) -> Array:
    return jnp.where(weights > 0, costs * weights, 0).sum()[None]


def _ranking(logits: Array, labels: Array) -> Ranking:
    distance = jnp.arange(logits.shape[-1]) - labels[..., None]
    own = jnp.take_along_axis(logits, labels[..., None], -1)
    found = (
        -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0],
        (~(logits <= own)).sum(-1),
        ((logits == own) & (distance < 0)).sum(-1),
        ((logits == own) & (distance > 0)).sum(-1),
        logits.argmax(-1),
    )
    dtype = accumulator(logits)
    return Ranking(*(jnp.where(labels >= 0, each, 0).astype(dtype) for each in found))


def _native(
    library: Library, classes: int, *, smoothing: float, transposed: bool, ranked: bool
) -> Any:
    """The kernel finds the total's gradients with the total, and a cotangent only scales them.

    Waiting for the backward pass would mean storing the logits, or a fourth product.
    """

    def call(wanted: list[bool], *operands: Any) -> tuple[Any, list[Any]]:
        x, weight, bias, labels, weights, class_weights = operands
        # An odd number of cache lines from class to class spreads a tile over the cache's sets.
        logits = classes, 16 * (-(-min(labels.size, _CHUNK) // 16) | 1)
        gradients = [operands[i].shape if want else None for i, want in enumerate(wanted)]
        costs, *ranking, dx, dweight, dbias, _ = library.call(
            "dense_softmax_loss",
            [x, weight, bias, labels.astype(x.dtype), weights, class_weights],
            [labels.shape, *[labels.shape if ranked else None] * 5, *gradients, logits],
            smoothing=float(smoothing),
            transposed=transposed,
        )
        results = _total(costs, weights), Ranking(*ranking) if ranked else None
        return results, [dx, dweight, dbias, None, jnp.where(weights > 0, costs, 0), None]

    @jax.custom_jvp
    def function(*operands: Any) -> Any:
        return call([False] * 3, *operands)[0]

    @partial(function.defjvp, symbolic_zeros=True)
    def _(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        varies = [not isinstance(each, SymbolicZero | None) for each in tangents]
        (total, ranking), gradients = not_differentiable(partial(call, varies[:3]))(*operands)
        slope = jnp.zeros_like(total)
        for gradient, tangent, wanted in zip(gradients, tangents, varies, strict=True):
            if wanted and gradient is not None:
                slope += (gradient * tangent).sum()
        return (total, ranking), (slope, jax.tree.map(jnp.zeros_like, ranking))

    return function
