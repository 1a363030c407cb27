"""How a layer sees its arrays when its node says ``channels: first`` or ``whole_batch: true``."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from singax.graph.node import Node
from singax.layers.layer import Spec

View: TypeAlias = Literal["plain", "last", "row"]
"""As it travels between layers; with axis 1 moved last; or with a leading axis of size 1."""


def view_of(node: Node, ndim: int, inputs: Sequence[Spec]) -> View:
    """How the layer sees an input, or gives an output, that has ``ndim`` axes."""
    if node.whole_batch:
        return "row"
    return "last" if node.channels == "first" and is_image(ndim, inputs) else "plain"


def is_image(ndim: int, inputs: Sequence[Spec]) -> bool:
    """Whether it has channels as the first input does; labels and pooled features have not."""
    return bool(inputs) and ndim == inputs[0].ndim > 2


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def channels_first(ndim: int) -> tuple[int, ...]:
    return (0, ndim - 1, *range(1, ndim - 1))


def inside(node: Node, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """The inputs as the layer sees them."""

    def seen(x: Spec) -> Spec:
        view = view_of(node, x.ndim, inputs)
        if view == "last":
            return _permuted(x, channels_last(x.ndim))
        return Spec((1, *x.shape), x.dtype) if view == "row" else x

    return tuple(map(seen, inputs))


def outside(node: Node, output: Spec, inputs: Sequence[Spec]) -> Spec:
    """An output of the layer as its readers get it."""
    view = view_of(node, output.ndim, inputs)
    if view == "last":
        return _permuted(output, channels_first(output.ndim))
    return Spec(output.shape[1:], output.dtype) if view == "row" else output


def _permuted(x: Spec, order: tuple[int, ...]) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in order), x.dtype)
