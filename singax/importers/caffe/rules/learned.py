"""The other layers that keep blobs."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import Site, Value, channels
from singax.importers.caffe.rules.rule import rule
from singax.importers.protobuf import Message


@rule("InnerProduct")
def _inner_product(site: Site) -> Sequence[Value]:
    p = site.layer.inner_product_param
    units, axis = site.required(p, "num_output"), site.x.axis(p.axis)
    rows = site.reshaped(site.x, (*site.x.shape[:axis], -1))
    tops = site.add("dense", rows, units=units, bias=p.bias_term, whole_batch=axis == 0)
    site.fill(weight=p.weight_filler, bias=p.bias_filler)
    site.pieces[-1].transposed = p.transpose
    return tops


@rule("Embed")
def _embed(site: Site) -> Sequence[Value]:
    p = site.layer.embed_param
    vocab, units = site.required(p, "input_dim"), site.required(p, "num_output")
    tops = site.add("embed", vocab=vocab, units=units, bias=p.bias_term)
    site.fill(weight=p.weight_filler, bias=p.bias_filler)
    return tops


@rule("Parameter", bottoms=(0, 0))
def _parameter(site: Site) -> Sequence[Value]:
    shape = list(site.layer.parameter_param.shape.dim)
    return site.add("parameter", site.any_field, shape=shape, whole_batch=True)


@rule("PReLU")
def _prelu(site: Site) -> Sequence[Value]:
    p = site.layer.prelu_param
    tops = site.add("prelu", shared=p.channel_shared, **channels(site.x))
    site.fill(**_if_given(p, slope="filler"))
    return tops


@rule("BatchNorm")
def _batch_norm(site: Site) -> Sequence[Value]:
    p = site.layer.batch_norm_param
    stored = p.use_global_stats if p.has("use_global_stats") else not site.training
    options = {"momentum": p.moving_average_fraction, "eps": p.eps, "debias": True}
    mode = {"frozen": stored} if site.phase == "train" else {"batch_statistics": not stored}
    options |= {"scale": False, "bias": False, **mode}
    return site.add("batch_norm", **options, **channels(site.x))


@rule("Scale", bottoms=(1, 2))
def _scale(site: Site) -> Sequence[Value]:
    p = site.layer.scale_param
    tops = site.add("scale", bias=p.bias_term, **_broadcast(site, p, per_row=not p.bias_term))
    site.fill(**_if_given(p, scale="filler"), bias=p.bias_filler)
    return tops


@rule("Bias", bottoms=(1, 2))
def _bias(site: Site) -> Sequence[Value]:
    p = site.layer.bias_param
    tops = site.add("bias", **_broadcast(site, p, per_row=True))
    site.fill(bias=p.filler)
    return tops


def _broadcast(site: Site, p: Message, *, per_row: bool) -> dict[str, Any]:
    """The axes that the operand spans. ``per_row`` says that no blob would have to span the batch."""
    x, axis, count = site.x, p.axis, p.num_axes
    operand = site.bottoms[1].shape if site.bottoms[1:] else None
    start = 0 if operand == () else x.axis(axis)
    count = len(operand) if operand is not None else x.ndim - start if count == -1 else count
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
def _recurrent(site: Site) -> Sequence[Value]:
    """Caffe has time on axis 0, so the batch is swapped to the front and back again."""
    p = site.layer.recurrent_param
    units, states = site.required(p, "num_output"), (1 + (site.kind == "LSTM")) * p.expose_hidden
    if p.debug_info:
        site.note("debug_info has no effect here", p, "debug_info")
    x, continues, *more = site.bottoms
    if len(more) - states not in (0, 1) or len(site.layer.top) != 1 + states:
        wanted = f"{2 + states} or {3 + states} bottoms and {1 + states} top(s)"
        raise InputError(f"with expose_hidden: {str(p.expose_hidden).lower()} it takes {wanted}")
    if x.ndim < 2 or continues.shape != x.shape[:2]:
        raise InputError("its first two bottoms should be [time, batch, ...] and [time, batch]")
    if not states:
        site.note("its state starts at zero in each batch; Caffe hands it on unless cont is 0")
    rows, static = x.shape[1], len(more) - states
    # Caffe passes no gradient through the exposed state, on its way in or out.
    more[static:] = (site.add("stop_gradient", value, role="stop")[0] for value in more[static:])
    inputs = [
        _swapped(site, site.reshaped(x, (*x.shape[:2], -1)), "input"),
        _swapped(site, continues, "cont"),
        *(site.reshaped(value, (rows, -1)) for value in more),
    ]
    options = {"resets": True, "static": bool(static), "expose_state": bool(states)}
    y, *last = site.add(site.kind.lower(), *inputs, role="cell", units=units, **options)
    weights = dict.fromkeys(("weight", "static_weight", "hidden_weight"), p.weight_filler)
    site.fill(**weights, bias=p.bias_filler)
    if site.kind == "RNN":
        (y,) = site.add("dense", y, role="output", units=units)
        site.fill(weight=p.weight_filler, bias=p.bias_filler)
        (y,) = site.add("tanh", y, role="tanh")
    last = [site.add("stop_gradient", value, role="stop")[0] for value in last]
    return [_swapped(site, y, None), *(site.reshaped(v, (1, rows, units), "state") for v in last)]


def _swapped(site: Site, value: Value, role: str | None) -> Value:
    order = [0, 2, 1, *range(3, value.ndim + 1)]
    return site.add("permute", value, role=role, order=order, whole_batch=True)[0]


def _if_given(p: Message, **fields: str) -> dict[str, Message]:
    """Without its filler, such a parameter starts in Caffe as it does here."""
    return {name: p[field] for name, field in fields.items() if p.has(field)}
