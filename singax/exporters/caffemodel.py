"""Writing the weights of a net that came from Caffe as a ``.caffemodel``, which Caffe loads."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from singax.base.errors import InputError
from singax.compiler import Net
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.weights import LayerBlobs, layer_blobs
from singax.importers.protobuf.schema import MAX_BINARY_BYTES
from singax.job.sections.origin import Origin
from singax.layers import BatchNorm

_CAFFE_TYPES = {
    "batch_norm": "BatchNorm",
    "bias": "Bias",
    "conv": "Convolution",
    "conv_transpose": "Deconvolution",
    "dense": "InnerProduct",
    "embed": "Embed",
    "lstm": "LSTM",
    "parameter": "Parameter",
    "prelu": "PReLU",
    "rnn": "RNN",
    "scale": "Scale",
}
_DATA_TAG = b"\x2a"  # the wire tag of BlobProto.data: field 5, length-delimited


def caffemodel_bytes(net: Net, origin: Origin | None, arrays: Mapping[str, np.ndarray]) -> bytes:
    """Serialize a net's weights as a ``.caffemodel`` that fits its original prototxt.

    Args:
        origin: The job's ``origin`` section, which gives the Caffe names of renamed layers.
        arrays: The parameters and statistics, under singax's names.
    """
    if origin is None or origin.format != "caffe":
        raise InputError(
            "only a net that came from Caffe can be written as a .caffemodel",
            hint="such a file is of use only with its prototxt; .onnx and .safetensors suit any net",
        )
    layers = layer_blobs(net, origin)
    size = sum(4 * math.prod(blob.shape) for blobs in layers.values() for _, blob in blobs)
    if size > MAX_BINARY_BYTES - 2**20:
        raise InputError(f"a .caffemodel holds at most 2 GiB, and the weights take {size:,} bytes")
    model = SCHEMA.message_class("NetParameter")()
    for name, blobs in layers.items():
        kind = blobs[0][0].layer.type_name
        layer = model.layer.add(name=name, type=_CAFFE_TYPES.get(kind, kind))
        for (_, blob), array in zip(blobs, _in_caffe_layout(blobs, arrays), strict=True):
            written = layer.blobs.add()
            written.shape.SetInParent()
            written.shape.dim.extend(blob.shape)
            written.MergeFromString(_data_field(array))
    return bytes(model.SerializeToString())


def _in_caffe_layout(blobs: LayerBlobs, arrays: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """The arrays of one Caffe layer's blobs, in Caffe's order and layout."""
    if isinstance((node := blobs[0][0]).layer, BatchNorm):
        mean, var = (np.asarray(arrays[node.stored_name(name)]) for name in ("mean", "var"))
        count = np.asarray(arrays.get(node.stored_name("count"), np.zeros(1)))
        # Statistics that were loaded from another format have no count, so they get a count of 1.
        count = np.where(count == 0, var.any(), count)
        yield from (mean * count, var * count, count)
        return
    for node, blob in blobs:
        array = np.asarray(arrays[node.stored_name(blob.name)])
        yield blob.to_caffe(array.swapaxes(-1, -2) if node.options(blob.name).transpose else array)


def _data_field(array: np.ndarray) -> bytes:
    """Encode an array as a blob's packed ``data`` field. Value by value, it would take minutes."""
    raw = np.ascontiguousarray(array, "<f4").tobytes()
    groups = [len(raw) >> shift & 0x7F for shift in range(0, len(raw).bit_length(), 7)]
    return _DATA_TAG + bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]]) + raw
