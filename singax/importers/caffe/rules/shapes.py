"""Rules for Caffe's layers that reshape, join, select and reduce, along the batch axis too."""

import math
from collections.abc import Sequence

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import LayerContext, Value, along, one_or_each
from singax.importers.caffe.rules.registry import rule
from singax.importers.protobuf.message import Message

_REDUCTIONS = {"SUM": "sum", "ASUM": "abs_sum", "SUMSQ": "square_sum", "MEAN": "mean"}


def _axis(ctx: LayerContext, p: Message, old_name: str) -> int:
    """Read a layer's ``axis``, which older files give under ``old_name``."""
    if p.has(old_name) and p.has("axis"):
        ctx.refuse(f"it gives both axis and {old_name}", p, old_name, "keep one")
    return int(p[old_name if p.has(old_name) else "axis"])


@rule("Silence", bottoms=(1, None), tops=(0, 0))
def _silence(ctx: LayerContext) -> Sequence[Value]:
    return []


@rule("Split", tops=(1, None))
def _split(ctx: LayerContext) -> Sequence[Value]:
    roles = [None, *map(str, range(2, len(ctx.layer.top) + 1))]
    return [ctx.add("identity", role=role)[0] for role in roles]


@rule("Concat", bottoms=(1, None))
def _concat(ctx: LayerContext) -> Sequence[Value]:
    keys = along(ctx.x, _axis(ctx, ctx.layer.concat_param, "concat_dim"))
    return ctx.add("concat", **keys) if len(ctx.bottoms) > 1 else ctx.add("identity")


@rule("Slice", tops=(1, None))
def _slice(ctx: LayerContext) -> Sequence[Value]:
    p, parts = ctx.layer.slice_param, len(ctx.layer.top)
    if p.slice_point and len(p.slice_point) != parts - 1:
        cause = f"{parts} tops need {parts - 1} slice_point, not {len(p.slice_point)}"
        ctx.refuse(cause, p, "slice_point")
    cut = {"points": list(p.slice_point)} if p.slice_point else {"parts": parts}
    return ctx.add("split", **cut, **along(ctx.x, _axis(ctx, p, "slice_dim")))


@rule("Tile")
def _tile(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.tile_param
    return ctx.add("tile", repeats=ctx.required(p, "tiles"), **along(ctx.x, p.axis))


@rule("BatchReindex", bottoms=(2, 2))
def _batch_reindex(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("gather", whole_batch=True)


@rule("Flatten")
def _flatten(ctx: LayerContext) -> Sequence[Value]:
    p, shape = ctx.layer.flatten_param, ctx.x.shape
    start, end = ctx.x.axis(p.axis), ctx.x.axis(p.end_axis)
    if end < start:
        ctx.refuse("end_axis comes before axis", p, "end_axis")
    return [ctx.reshaped(ctx.x, (*shape[:start], -1, *shape[end + 1 :]), None)]


@rule("Reshape")
def _reshape(ctx: LayerContext) -> Sequence[Value]:
    p, old = ctx.layer.reshape_param, ctx.x.shape
    start = p.axis + len(old) + 1 if p.axis < 0 else p.axis
    end = len(old) if p.num_axes == -1 else start + p.num_axes
    if not 0 <= start <= end <= len(old):
        raise InputError(f"axis and num_axes name no part of {list(old)}")
    shape = [0] * start + list(p.shape.dim) + list(old[end:])
    if not shape or min(shape) < -1 or shape.count(-1) > 1 or 0 in shape[len(old) :]:
        return ctx.add("reshape", shape=shape, whole_batch=True)
    sizes = [size or old[axis] for axis, size in enumerate(shape)]
    rows = math.prod(old) / -math.prod(sizes) if sizes[0] == -1 else sizes[0]
    if (rows,) == old[:1]:
        return ctx.add("reshape", shape=shape[1:])
    return ctx.add("reshape", shape=shape, whole_batch=True)


@rule("Crop", bottoms=(2, 2))
def _crop(ctx: LayerContext) -> Sequence[Value]:
    p, (x, like) = ctx.layer.crop_param, ctx.bottoms
    axes, offsets = range(x.axis(p.axis), x.ndim), p.offset or (0,)
    if len(offsets) == 1:
        offsets *= len(axes)
    if like.ndim != x.ndim or len(offsets) != len(axes):
        raise InputError("it needs bottoms with equally many axes, and one offset or one for each")
    if axes.start == 2:
        return ctx.add("crop", offset=one_or_each(offsets), channels="first")
    for axis, start in zip(axes, offsets, strict=True):
        role, stop = None if axis == axes[-1] else f"axis{axis}", start + like.shape[axis]
        if role is None or (start, stop) != (0, x.shape[axis]):
            (x,) = ctx.add("slice", x, role=role, start=start, stop=stop, **along(x, axis))
    return [x]


@rule("Reduction")
def _reduction(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.reduction_param
    start = ctx.x.axis(p.axis)
    axes = list(range(start, ctx.x.ndim)) if start > 1 else None
    options = {"operation": _REDUCTIONS[p.operation], "axis": axes, "whole_batch": start == 0}
    (y,) = ctx.add("reduction", role=None if p.coeff == 1 else "reduction", **options)
    return [y] if p.coeff == 1 else ctx.add("power", y, scale=p.coeff)


@rule("ArgMax")
def _argmax(ctx: LayerContext) -> Sequence[Value]:
    p, x = ctx.layer.argmax_param, ctx.x
    top_k, with_values = p.top_k, p.out_max_val
    options = {"top_k": top_k, "ties": "last"}
    if p.has("axis"):
        options |= along(x, p.axis)
        _, values = found = ctx.add("argmax", role="found" if with_values else None, **options)
        return ctx.add("identity", values) if with_values else found[:1]
    found = ctx.add("argmax", ctx.reshaped(x, (x.shape[0], -1)), role="found", **options)
    y = ctx.add("concat", *found, role="pairs")[0] if with_values else found[0]
    return ctx.add("reshape", y, shape=[2 if with_values else 1, top_k, *[1] * (x.ndim - 3)])
