"""The blobs that Caffe keeps for a layer: their order, their shapes and their layout."""

from dataclasses import dataclass

import numpy as np

from singax.graph import Node
from singax.graph.shapes import Signature
from singax.importers.request import Shape
from singax.layers import BatchNorm, Bias, Conv, ConvTranspose, Dense, Lstm, Prelu, Rnn, Scale

_RECURRENT = ("weight", "bias", "static_weight", "hidden_weight")


@dataclass(frozen=True)
class Blob:
    """One of Caffe's blobs, and the array of ours that holds the same values.

    Attributes:
        name: The array's short name.
        shape: The shape in Caffe.
        ours: The array's shape.
        split: A finer division of ``shape``, whose axes ``order`` puts into our order.
        gates: Its first axis has an LSTM's four gates, of which Caffe swaps the last two.
    """

    name: str
    shape: Shape
    singax_shape: Shape
    split: Shape = (-1,)
    order: tuple[int, ...] = (0,)
    gates: bool = False

    def to_singax(self, values: np.ndarray) -> np.ndarray:
        return (
            self._swap_gates(values)
            .reshape(self.split)
            .transpose(self.order)
            .reshape(self.singax_shape)
        )

    def to_caffe(self, array: np.ndarray) -> np.ndarray:
        split = array.reshape([self.split[axis] for axis in self.order])
        return self._swap_gates(split.transpose(np.argsort(self.order))).reshape(self.shape)

    def _swap_gates(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(4, -1)[[0, 1, 3, 2]] if self.gates else values


def blobs_of(node: Node, signature: Signature, transposed: bool = False) -> list[Blob]:
    """In Caffe's order. ``transposed`` is the ``transpose`` of an ``InnerProduct``."""
    layer, shapes = node.layer, {name: p.shape for name, p in signature.parameters.items()}
    if isinstance(layer, BatchNorm):
        channels = signature.state["mean"].shape
        shapes = {"mean": channels, "var": channels, "count": (1,)}
    if isinstance(layer, Rnn | Lstm):
        gates = isinstance(layer, Lstm)
        return [
            _transposed_blob(name, shapes[name], gates) for name in _RECURRENT if name in shapes
        ]
    single = (isinstance(layer, Prelu) and layer.shared) or (
        isinstance(layer, Scale | Bias) and layer.axis == ()
    )
    blobs = [Blob(name, () if single else shape, shape) for name, shape in shapes.items()]
    if isinstance(layer, Dense) and not transposed:
        blobs[0] = _transposed_blob("weight", shapes["weight"])
    if isinstance(layer, Conv | ConvTranspose):
        blobs[0] = _conv_blob(layer, shapes["weight"])
    return blobs


def _transposed_blob(name: str, singax_shape: Shape, gates: bool = False) -> Blob:
    return Blob(
        name,
        singax_shape[::-1],
        singax_shape,
        singax_shape[::-1],
        tuple(reversed(range(len(singax_shape)))),
        gates,
    )


def _conv_blob(layer: Conv | ConvTranspose, singax_shape: Shape) -> Blob:
    *kernel, inputs, filters = singax_shape
    taps, groups = int(np.prod(kernel)), layer.groups
    if isinstance(layer, Conv):
        return Blob(
            "weight", (filters, inputs, *kernel), singax_shape, (filters, inputs, taps), (2, 1, 0)
        )
    shape = (groups * inputs, filters // groups, *kernel)
    return Blob(
        "weight", shape, singax_shape, (groups, inputs, filters // groups, taps), (3, 1, 0, 2)
    )
