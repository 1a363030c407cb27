"""Translating Caffe's fillers to initializers, with fans computed from the blob as Caffe lays it out."""

import math
from typing import Any

from singax.base.errors import InputError, suggest
from singax.importers.caffe.blobs import Blob
from singax.importers.protobuf.message import Message
from singax.layers.initializers import Xavier

_TYPES = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
_FANS = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "average"}


def initializer(filler: Message, blob: Blob) -> dict[str, Any]:
    """The ``init`` option under which a blob's values have the distribution of a Caffe filler."""
    kind = filler.type
    if kind not in _TYPES:
        raise InputError(f'unknown filler "{kind}"', hint=suggest(kind, _TYPES))
    if kind == "constant":
        return {"type": kind, "value": filler.value}
    if kind == "uniform":
        return {"type": kind, "low": filler.min, "high": filler.max}
    if kind == "gaussian":
        return _gaussian(filler, blob)
    if kind in ("xavier", "msra"):
        return _fan_scaled(kind, _FANS[filler.variance_norm], blob)
    if kind == "bilinear":
        return _bilinear(blob)
    if len(blob.shape) < 2:
        return {"type": "constant", "value": 1.0}
    if blob.order[-1] != 0 or len(blob.order) == 1:
        raise InputError("the positive_unitball filler is supported on [out, in] weights only")
    return {"type": "positive_unit_ball"}


def _gaussian(filler: Message, blob: Blob) -> dict[str, Any]:
    drawn = {"type": "gaussian", "mean": filler.mean, "std": filler.std}
    if filler.sparse < 0:
        return drawn
    if filler.sparse == 0:
        return {"type": "constant"}
    outputs = blob.shape[0] if blob.shape else 1
    return drawn | {"sparse": filler.sparse * blob.singax_shape[-1] / outputs}


def _fan_scaled(kind: str, fan: str, blob: Blob) -> dict[str, Any]:
    """A Xavier or MSRA initializer with Caffe's fan, or else its distribution written out."""
    first, second, *_ = (*blob.shape, 1, 1)
    fan_in, fan_out = (math.prod(blob.shape) / size for size in (first, second))
    n = {"in": fan_in, "out": fan_out, "average": (fan_in + fan_out) / 2}[fan]
    for ours in (fan, "in", "out"):
        if Xavier.model_validate({"fan": ours}).n(blob.singax_shape or (1,)) == n:
            return {"type": kind, "fan": ours}
    if kind == "msra":
        return {"type": "gaussian", "std": math.sqrt(2 / n)}
    return {"type": "uniform", "low": -math.sqrt(3 / n), "high": math.sqrt(3 / n)}


def _bilinear(blob: Blob) -> dict[str, Any]:
    if len(blob.shape) != 4 or blob.shape[2] != blob.shape[3]:
        raise InputError("the bilinear filler needs a square kernel")
    size = blob.shape[3]
    factor = math.ceil(size / 2)
    centre = (2 * factor - 1 - factor % 2) / 2
    return {"type": "bilinear"} | ({} if centre == (size - 1) / 2 else {"centre": centre})
