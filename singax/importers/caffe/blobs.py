"""The learned blobs of each Caffe layer: their order, shapes and layout, against singax's arrays."""

from dataclasses import dataclass

import numpy as np

from singax.graph import Node
from singax.graph.shapes import Signature
from singax.importers.request import Shape
from singax.layers import BatchNorm, Bias, Conv, ConvTranspose, Dense, Lstm, Prelu, Rnn, Scale

_RECURRENT = ("weight", "bias", "static_weight", "hidden_weight")


@dataclass(frozen=True)
class Blob:
    """One learned blob of a Caffe layer, and how to convert it to and from singax's array.

    Attributes:
        name: The array's short name, such as ``weight``.
        shape: The shape in Caffe.
        singax_shape: The shape in singax.
        split: ``shape`` divided into the axes that the conversion permutes.
        order: The permutation of ``split`` that gives singax's layout.
        gates: The first axis has an LSTM's four gates, of which Caffe swaps the last two.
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
    """The blobs that Caffe keeps for a node, in Caffe's order.

    Args:
        transposed: The ``transpose`` setting of an ``InnerProduct`` layer.
    """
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
    """A blob whose axes in Caffe are the reverse of singax's, as a dense weight's are."""
    return Blob(
        name,
        singax_shape[::-1],
        singax_shape,
        singax_shape[::-1],
        tuple(reversed(range(len(singax_shape)))),
        gates,
    )


def _conv_blob(layer: Conv | ConvTranspose, singax_shape: Shape) -> Blob:
    """A convolution's weight: ``[out, in, *kernel]`` in Caffe, or ``[in, out, ...]`` if transposed."""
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
