"""The array layouts that a layer sees under ``channels: first`` and ``whole_batch: true``.

Layers always compute channels-last, with one example for each index of axis 0. Those two settings
therefore transpose or reshape the arrays on their way into and out of the layer.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from singax.graph.node import Node
from singax.layers.layer import Spec

View: TypeAlias = Literal["plain", "last", "row"]
"""An array's layout: ``plain`` as between layers, ``last`` with axis 1 moved to the end, or ``row``
with a new leading axis of size 1.
"""


def view_of(node: Node, ndim: int, inputs: Sequence[Spec]) -> View:
    """The layout in which a node's layer takes an input, or returns an output, of ``ndim`` axes."""
    if node.whole_batch:
        return "row"
    return "last" if node.channels == "first" and is_image(ndim, inputs) else "plain"


def is_image(ndim: int, inputs: Sequence[Spec]) -> bool:
    """Whether an array of ``ndim`` axes is a feature map like the layer's first input.

    Labels and pooled features are not, and so are never transposed.
    """
    return bool(inputs) and ndim == inputs[0].ndim > 2


def channels_last(ndim: int) -> tuple[int, ...]:
    """The permutation that moves the channels from axis 1 to the end (NCHW to NHWC)."""
    return (0, *range(2, ndim), 1)


def channels_first(ndim: int) -> tuple[int, ...]:
    """The permutation that moves the channels from the end to axis 1 (NHWC to NCHW)."""
    return (0, ndim - 1, *range(1, ndim - 1))


def inside(node: Node, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """Convert a node's input shapes to the layout that its layer computes in."""

    def seen(x: Spec) -> Spec:
        view = view_of(node, x.ndim, inputs)
        if view == "last":
            return _permuted(x, channels_last(x.ndim))
        return Spec((1, *x.shape), x.dtype) if view == "row" else x

    return tuple(map(seen, inputs))


def outside(node: Node, output: Spec, inputs: Sequence[Spec]) -> Spec:
    """Convert a layer's output shape to the layout that the next layers receive."""
    view = view_of(node, output.ndim, inputs)
    if view == "last":
        return _permuted(output, channels_first(output.ndim))
    return Spec(output.shape[1:], output.dtype) if view == "row" else output


def _permuted(x: Spec, order: tuple[int, ...]) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in order), x.dtype)
