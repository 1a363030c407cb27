"""Layers that rearrange, select and sum up. In Caffe any of them may work along the batch."""

import math
from collections.abc import Sequence

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import Site, Value, along, one_or_each
from singax.importers.caffe.rules.rule import rule
from singax.importers.protobuf import Message

_REDUCTIONS = {"SUM": "sum", "ASUM": "abs_sum", "SUMSQ": "square_sum", "MEAN": "mean"}


def _axis(site: Site, p: Message, old_name: str) -> int:
    if p.has(old_name) and p.has("axis"):
        site.refuse(f"it gives both axis and {old_name}", p, old_name, "keep one")
    return int(p[old_name if p.has(old_name) else "axis"])


@rule("Silence", bottoms=(1, None), tops=(0, 0))
def _silence(site: Site) -> Sequence[Value]:
    return []


@rule("Split", tops=(1, None))
def _split(site: Site) -> Sequence[Value]:
    roles = [None, *map(str, range(2, len(site.layer.top) + 1))]
    return [site.add("identity", role=role)[0] for role in roles]


@rule("Concat", bottoms=(1, None))
def _concat(site: Site) -> Sequence[Value]:
    keys = along(site.x, _axis(site, site.layer.concat_param, "concat_dim"))
    return site.add("concat", **keys) if site.bottoms[1:] else site.add("identity")


@rule("Slice", tops=(1, None))
def _slice(site: Site) -> Sequence[Value]:
    p, parts = site.layer.slice_param, len(site.layer.top)
    if p.slice_point and len(p.slice_point) != parts - 1:
        cause = f"{parts} tops need {parts - 1} slice_point, not {len(p.slice_point)}"
        site.refuse(cause, p, "slice_point")
    cut = {"points": list(p.slice_point)} if p.slice_point else {"parts": parts}
    return site.add("split", **cut, **along(site.x, _axis(site, p, "slice_dim")))


@rule("Tile")
def _tile(site: Site) -> Sequence[Value]:
    p = site.layer.tile_param
    return site.add("tile", repeats=site.required(p, "tiles"), **along(site.x, p.axis))


@rule("BatchReindex", bottoms=(2, 2))
def _batch_reindex(site: Site) -> Sequence[Value]:
    return site.add("gather", whole_batch=True)


@rule("Flatten")
def _flatten(site: Site) -> Sequence[Value]:
    p, shape = site.layer.flatten_param, site.x.shape
    start, end = site.x.axis(p.axis), site.x.axis(p.end_axis)
    if end < start:
        site.refuse("end_axis comes before axis", p, "end_axis")
    return [site.reshaped(site.x, (*shape[:start], -1, *shape[end + 1 :]), None)]


@rule("Reshape")
def _reshape(site: Site) -> Sequence[Value]:
    p, old = site.layer.reshape_param, site.x.shape
    start = p.axis + len(old) + 1 if p.axis < 0 else p.axis
    end = len(old) if p.num_axes == -1 else start + p.num_axes
    if not 0 <= start <= end <= len(old):
        raise InputError(f"axis and num_axes name no part of {list(old)}")
    shape = [0] * start + list(p.shape.dim) + list(old[end:])
    if not shape or min(shape) < -1 or shape.count(-1) > 1 or 0 in shape[len(old) :]:
        return site.add("reshape", shape=shape, whole_batch=True)
    sizes = [size or old[axis] for axis, size in enumerate(shape)]
    rows = math.prod(old) / -math.prod(sizes) if sizes[0] == -1 else sizes[0]
    if (rows,) == old[:1]:
        return site.add("reshape", shape=shape[1:])
    return site.add("reshape", shape=shape, whole_batch=True)


@rule("Crop", bottoms=(2, 2))
def _crop(site: Site) -> Sequence[Value]:
    p, (x, like) = site.layer.crop_param, site.bottoms
    axes, offsets = range(x.axis(p.axis), x.ndim), p.offset or (0,)
    offsets *= len(axes) if len(offsets) == 1 else 1
    if like.ndim != x.ndim or len(offsets) != len(axes):
        raise InputError("it needs bottoms with equally many axes, and one offset or one for each")
    if axes.start == 2:
        return site.add("crop", offset=one_or_each(offsets), channels="first")
    for axis, start in zip(axes, offsets, strict=True):
        role, stop = None if axis == axes[-1] else f"axis{axis}", start + like.shape[axis]
        if role is None or (start, stop) != (0, x.shape[axis]):
            (x,) = site.add("slice", x, role=role, start=start, stop=stop, **along(x, axis))
    return [x]


@rule("Reduction")
def _reduction(site: Site) -> Sequence[Value]:
    p = site.layer.reduction_param
    start = site.x.axis(p.axis)
    axes = list(range(start, site.x.ndim)) if start > 1 else None
    options = {"operation": _REDUCTIONS[p.operation], "axis": axes, "whole_batch": start == 0}
    (y,) = site.add("reduction", role=None if p.coeff == 1 else "reduction", **options)
    return [y] if p.coeff == 1 else site.add("power", y, scale=p.coeff)


@rule("ArgMax")
def _argmax(site: Site) -> Sequence[Value]:
    p, x = site.layer.argmax_param, site.x
    top_k, with_values = p.top_k, p.out_max_val
    options = {"top_k": top_k, "ties": "last"}
    if p.has("axis"):
        options |= along(x, p.axis)
        _, values = found = site.add("argmax", role="found" * with_values, **options)
        return site.add("identity", values) if with_values else found[:1]
    found = site.add("argmax", site.reshaped(x, (x.shape[0], -1)), role="found", **options)
    y = site.add("concat", *found, role="pairs")[0] if with_values else found[0]
    return site.add("reshape", y, shape=[1 + with_values, top_k, *[1] * (x.ndim - 3)])
