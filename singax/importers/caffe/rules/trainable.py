"""Rules for Caffe's layers with weights, other than convolutions: dense, embedding, norm, recurrent."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import LayerContext, Value, channels
from singax.importers.caffe.rules.registry import rule
from singax.importers.protobuf.message import Message


@rule("InnerProduct")
def _inner_product(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.inner_product_param
    units, axis = ctx.required(p, "num_output"), ctx.x.axis(p.axis)
    rows = ctx.reshaped(ctx.x, (*ctx.x.shape[:axis], -1))
    tops = ctx.add("dense", rows, units=units, bias=p.bias_term, whole_batch=axis == 0)
    ctx.fill(weight=p.weight_filler, bias=p.bias_filler)
    ctx.transposed = p.transpose
    return tops


@rule("Embed")
def _embed(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.embed_param
    vocab, units = ctx.required(p, "input_dim"), ctx.required(p, "num_output")
    tops = ctx.add("embed", vocab=vocab, units=units, bias=p.bias_term)
    ctx.fill(weight=p.weight_filler, bias=p.bias_filler)
    return tops


@rule("Parameter", bottoms=(0, 0))
def _parameter(ctx: LayerContext) -> Sequence[Value]:
    shape = list(ctx.layer.parameter_param.shape.dim)
    return ctx.add("parameter", ctx.any_field, shape=shape, whole_batch=True)


@rule("PReLU")
def _prelu(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.prelu_param
    tops = ctx.add("prelu", shared=p.channel_shared, **channels(ctx.x))
    ctx.fill(**_given_fillers(p, slope="filler"))
    return tops


@rule("BatchNorm")
def _batch_norm(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.batch_norm_param
    stored = p.use_global_stats if p.has("use_global_stats") else not ctx.training
    options = {"momentum": p.moving_average_fraction, "eps": p.eps, "debias": True}
    mode = {"frozen": stored} if ctx.phase == "train" else {"batch_statistics": not stored}
    options |= {"scale": False, "bias": False, **mode}
    return ctx.add("batch_norm", **options, **channels(ctx.x))


@rule("Scale", bottoms=(1, 2))
def _scale(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.scale_param
    tops = ctx.add("scale", bias=p.bias_term, **_broadcast_options(ctx, p, per_row=not p.bias_term))
    ctx.fill(**_given_fillers(p, scale="filler"), bias=p.bias_filler)
    return tops


@rule("Bias", bottoms=(1, 2))
def _bias(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.bias_param
    tops = ctx.add("bias", **_broadcast_options(ctx, p, per_row=True))
    ctx.fill(bias=p.filler)
    return tops


def _broadcast_options(ctx: LayerContext, p: Message, *, per_row: bool) -> dict[str, Any]:
    """The options that say which axes the operand of a ``Scale`` or ``Bias`` layer spans.

    Args:
        per_row: The layer has no learned blob that would have to span the batch axis.
    """
    x, axis, count = ctx.x, p.axis, p.num_axes
    operand = ctx.bottoms[1].shape if len(ctx.bottoms) > 1 else None
    start = 0 if operand == () else x.axis(axis)
    if operand is not None:
        count = len(operand)
    elif count == -1:
        count = x.ndim - start
    axes = range(start, start + count)
    if count < 0 or axes.stop > x.ndim or operand not in (None, x.shape[start : axes.stop]):
        what = f"num_axes: {count}" if operand is None else f"a second bottom of {list(operand)}"
        raise InputError(f"{what} does not fit {list(x.shape)} from axis {start} on")
    whole = 0 in axes if operand is None else not (0 in axes and per_row)
    ours = [axis + 1 for axis in axes] if whole else [axis for axis in axes if axis]
    if len(ours) == 1:
        return {"axis": -1 if axes.stop == x.ndim else ours[0], "whole_batch": whole}
    return {"axis": ours, "whole_batch": whole}


@rule("LSTM RNN", bottoms=(2, 5), tops=(1, 3))
def _recurrent(ctx: LayerContext) -> Sequence[Value]:
    """Translate ``LSTM`` and ``RNN``, whose blobs are ``[time, batch, ...]``, to batch-first layers."""
    p = ctx.layer.recurrent_param
    units, states = ctx.required(p, "num_output"), 0
    if p.expose_hidden:
        states = 2 if ctx.kind == "LSTM" else 1
    if p.debug_info:
        ctx.note("debug_info has no effect here", p, "debug_info")
    x, continues, *more = ctx.bottoms
    if len(more) - states not in (0, 1) or len(ctx.layer.top) != 1 + states:
        wanted = f"{2 + states} or {3 + states} bottoms and {1 + states} top(s)"
        raise InputError(f"with expose_hidden: {str(p.expose_hidden).lower()} it takes {wanted}")
    if x.ndim < 2 or continues.shape != x.shape[:2]:
        raise InputError("its first two bottoms should be [time, batch, ...] and [time, batch]")
    if not states:
        ctx.note("its state starts at zero in each batch; Caffe hands it on unless cont is 0")
    rows, static = x.shape[1], len(more) - states
    # Caffe passes no gradient through the exposed state, on its way in or out.
    more[static:] = (ctx.add("stop_gradient", value, role="stop")[0] for value in more[static:])
    inputs = [
        _swap_time_and_batch(ctx, ctx.reshaped(x, (*x.shape[:2], -1)), "input"),
        _swap_time_and_batch(ctx, continues, "cont"),
        *(ctx.reshaped(value, (rows, -1)) for value in more),
    ]
    options = {"resets": True, "static": bool(static), "expose_state": bool(states)}
    y, *last = ctx.add(ctx.kind.lower(), *inputs, role="cell", units=units, **options)
    weights = dict.fromkeys(("weight", "static_weight", "hidden_weight"), p.weight_filler)
    ctx.fill(**weights, bias=p.bias_filler)
    if ctx.kind == "RNN":
        (y,) = ctx.add("dense", y, role="output", units=units)
        ctx.fill(weight=p.weight_filler, bias=p.bias_filler)
        (y,) = ctx.add("tanh", y, role="tanh")
    last = [ctx.add("stop_gradient", value, role="stop")[0] for value in last]
    return [
        _swap_time_and_batch(ctx, y, None),
        *(ctx.reshaped(v, (1, rows, units), "state") for v in last),
    ]


def _swap_time_and_batch(ctx: LayerContext, value: Value, role: str | None) -> Value:
    order = [0, 2, 1, *range(3, value.ndim + 1)]
    return ctx.add("permute", value, role=role, order=order, whole_batch=True)[0]


def _given_fillers(p: Message, **fields: str) -> dict[str, Message]:
    """The fillers that the file sets, by parameter. For the rest, singax's defaults equal Caffe's."""
    return {name: p[field] for name, field in fields.items() if p.has(field)}
