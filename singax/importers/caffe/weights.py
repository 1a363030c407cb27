"""Reading ``.caffemodel`` and ``.binaryproto`` files. As in Caffe, blobs are matched by layer name."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.compiler import Net
from singax.graph import Node
from singax.graph.shapes import Signature
from singax.importers.caffe.blobs import Blob, blobs_of
from singax.importers.caffe.schema import SCHEMA
from singax.importers.request import Shape
from singax.job.sections.origin import Origin
from singax.layers import BatchNorm, Conv

log = logging.getLogger("singax")


LayerBlobs = list[tuple[Node, Blob]]
"""The blobs of one Caffe layer, each with the graph node that holds its values."""


@dataclass(frozen=True)
class CaffeWeights:
    """The weights read from a ``.caffemodel``.

    Attributes:
        arrays: Parameters and statistics, under singax's names and in its layout.
        unused: The file's layers that the net does not have.
    """

    arrays: dict[str, np.ndarray]
    unused: list[str]


def read_caffemodel(
    path: Path, net: Net, origin: Origin | None, fresh: Callable[[str], bool] = lambda _: False
) -> CaffeWeights:
    """Read the weights that a ``.caffemodel`` has for the layers of ``net``.

    Args:
        origin: The job's ``origin`` section, which gives the Caffe names of renamed layers.
        fresh: Says, given an array's name, whether to leave it out so that it is trained anew.
    """
    at, problems = Position(display_path(path)), Problems()
    stored, layers = _stored_layers(path, at), layer_blobs(net, origin)
    if layers and not stored:
        raise InputError("the file holds no weights: it is cut off, or not a Caffe model", at)
    if origin is None and any(
        isinstance(n.layer, Conv) and n.channels == "last" for n in net.graph
    ):
        hint = "singax convert turns the prototxt into a job that these weights fit"
        raise InputError("a Caffe model needs a channel-first net, and this is not", at, hint=hint)
    if layers and not stored.keys() & layers.keys():
        theirs, ours = (", ".join(list(names)[:6]) for names in (stored, layers))
        detail = f"the file has {theirs}, ...\nthe net has {ours}, ..."
        raise InputError("no layer in the file has a namesake in the net", at, detail=detail)
    arrays: dict[str, np.ndarray] = {}
    for name, blobs in stored.items():
        expected = layers.get(name, [])
        if not all(fresh(node.stored_name(blob.name)) for node, blob in expected):
            with problems.gather(at, f'layer "{name}"'):
                arrays |= _convert_blobs(expected, blobs)
    problems.check()
    if len(stored) < len(layers) and list(stored) == list(layers)[: len(stored)]:
        # The format has no end mark, so a cut between two layers leaves a well-formed file.
        following = list(layers)[len(stored)]
        log.warning('%s ends before the layer "%s": it may be cut off', at.file, following)
    wanted = {name for name in (*net.parameters, *net.state) if not fresh(name)}
    kept = {name: array for name, array in arrays.items() if name in wanted}
    return CaffeWeights(kept, [name for name in stored if name not in layers])


def read_blob(path: Path) -> np.ndarray:
    """Read the array in a ``.binaryproto`` file."""
    blob, problems = SCHEMA.read_binary(path, "BlobProto", "a Caffe blob"), Problems()
    with problems.gather(Position(display_path(path))):
        values = _values(blob).reshape(_shape(blob))
    problems.check()
    return values


def layer_blobs(net: Net, origin: Origin | None) -> dict[str, LayerBlobs]:
    """The blobs of a net by Caffe's layer name. A layer that became several nodes has all theirs."""
    names, transposed = (origin.names, origin.transposed) if origin else ({}, ())
    nodes: dict[str, tuple[Node, Signature]] = {}
    for phase, wired in reversed(net.phases.items()):
        nodes |= {node.name: (node, net.signatures[phase][node.name]) for node in wired}
    layers: dict[str, LayerBlobs] = {}
    for name, (node, signature) in nodes.items():
        for blob in blobs_of(node, signature, name in transposed):
            layers.setdefault(names.get(name, name), []).append((node, blob))
    return layers


def _stored_layers(path: Path, at: Position) -> dict[str, Sequence[Any]]:
    """The blob messages in a ``.caffemodel`` of any generation, by layer name."""
    with reading(path), path.open("rb") as file:
        if file.read(4) == b"\x89HDF":
            hint = "have Caffe save it with snapshot_format: BINARYPROTO"
            raise InputError("Caffe's HDF5 snapshots are not supported", at, hint=hint)
    model = SCHEMA.read_binary(path, "NetParameter", "a Caffe model")
    old = (layer.layer if layer.HasField("layer") else layer for layer in model.layers)
    return {str(layer.name): layer.blobs for layer in (*model.layer, *old) if layer.blobs}


def _convert_blobs(expected: LayerBlobs, stored: Sequence[Any]) -> dict[str, np.ndarray]:
    """Check one layer's stored blobs against the net's, and convert them to singax's arrays."""
    if len(stored) != len(expected):
        raise InputError(
            f"the file has {len(stored)} blob(s) for it, and the net {len(expected)}",
            hint="check bias_term; to train the layer anew, rename it",
        )
    found = {}
    for (node, blob), given in zip(expected, stored, strict=True):
        shape = _shape(given)
        if _without_leading_ones(shape) != _without_leading_ones(blob.shape):
            raise InputError(
                f"its {blob.name} is {list(shape)} in the file, and {list(blob.shape)} in the net",
                hint="check the input's size; to train the layer anew, rename it",
            )
        array = blob.to_singax(_values(given))
        found[node.stored_name(blob.name)] = (
            array.swapaxes(-1, -2) if node.options(blob.name).transpose else array
        )
    if isinstance((node := expected[0][0]).layer, BatchNorm):
        # Caffe stores the statistics as weighted sums, and the sum of the weights as a third blob.
        (count,) = found[node.stored_name("count")]
        for name in map(node.stored_name, ("mean", "var")):
            found[name] = found[name] / count if count else np.zeros_like(found[name])
    return found


def _shape(blob: Any) -> Shape:
    old = ("num", "channels", "height", "width")
    if any(map(blob.HasField, old)):
        return tuple(getattr(blob, name) for name in old)
    return tuple(blob.shape.dim)


def _without_leading_ones(shape: Shape) -> Shape:
    """A shape without its leading 1s, with which early files pad every blob to 4 axes."""
    return shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :]


def _values(blob: Any) -> np.ndarray:
    """A blob message's values as a flat float32 array, checked for their count and finiteness."""
    given, shape = blob.double_data or blob.data, _shape(blob)
    if len(shape) > 32 or min(shape, default=1) < 0 or len(given) != math.prod(shape):
        raise InputError(f"a blob of shape {list(shape[:32])} holds {len(given):,} values")
    with np.errstate(over="ignore"):
        values = np.asarray(given, np.float32) if blob.double_data else _float_data(blob)
    if not np.isfinite(values).all():
        raise InputError("a blob holds values that are not finite numbers")
    return values


def _float_data(blob: Any) -> np.ndarray:
    """A blob's ``data`` field as an array, taken from the end of its serialized bytes.

    Reading the values one by one would take minutes for a large net.
    """
    bare = type(blob)()
    bare.CopyFrom(blob)
    bare.DiscardUnknownFields()
    for field, _ in bare.ListFields():
        if field.name != "data":
            bare.ClearField(field.name)
    raw = bare.SerializeToString()
    return np.frombuffer(raw, "<f4", offset=len(raw) - 4 * len(blob.data)).astype(np.float32)
