"""Rules for Caffe's convolution and pooling layers."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import LayerContext, Value, one_or_each
from singax.importers.caffe.rules.registry import rule
from singax.importers.protobuf.message import Message

_POOLS = {"MAX": "max", "AVE": "avg"}


def _sizes(
    ctx: LayerContext, p: Message, stem: str, name: str, default: int | None
) -> int | list[int]:
    """Read a window size given as ``name``, once or per axis, or as ``<stem>_h`` and ``<stem>_w``."""
    given = p[name]
    if not isinstance(given, tuple):  # Convolution's fields repeat, and Pooling's do not
        given = (given,) if p.has(name) else ()
    pair = [key for key in (f"{stem}_h", f"{stem}_w") if p.has(key)]
    if pair and given:
        ctx.refuse(f"it gives both {name} and {pair[0]}", p, pair[0], "keep one")
    if len(pair) == 1 and stem != "pad":
        ctx.refuse(f"it needs both {stem}_h and {stem}_w", p, pair[0])
    if pair or given:
        return one_or_each((p[f"{stem}_h"], p[f"{stem}_w"]) if pair else given)
    if default is None:
        raise InputError(f"it needs {name}, or {stem}_h and {stem}_w")
    return default


@rule("Convolution Deconvolution", bottoms=(1, None), tops=(1, None))
def _convolution(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.convolution_param
    p.skip("force_nd_im2col")  # it only chooses an implementation
    if len(ctx.layer.top) != len(ctx.bottoms):
        raise InputError("it needs as many tops as bottoms")
    options = {
        "filters": ctx.required(p, "num_output"),
        "kernel": _sizes(ctx, p, "kernel", "kernel_size", None),
        "stride": _sizes(ctx, p, "stride", "stride", 1),
        "padding": _sizes(ctx, p, "pad", "pad", 0),
        "dilation": one_or_each(p.dilation or (1,)),
        "groups": p.group,
        "bias": p.bias_term,
    }
    tops = [_emit_convolution(ctx, ctx.x, None, options)]
    owner = next(emitted.name for emitted in ctx.nodes if emitted.has_weights)
    for index, x in enumerate(ctx.bottoms[1:], 2):
        tops.append(_emit_convolution(ctx, x, str(index), options | {"share": owner}))
    return tops


def _emit_convolution(
    ctx: LayerContext, x: Value, role: str | None, options: dict[str, Any]
) -> Value:
    """Emit the convolution of one bottom, with reshapes if its channels are not on axis 1."""
    p = ctx.layer.convolution_param
    kind, axis = "conv" if ctx.kind == "Convolution" else "conv_transpose", x.axis(p.axis)
    # The axes before the channels all count as the batch.
    images = x if axis == 1 else ctx.reshaped(x, (-1, *x.shape[axis:]))
    (y,) = ctx.add(kind, images, role=role if axis == 1 else kind, **options, channels="first")
    ctx.fill(weight=p.weight_filler, bias=p.bias_filler)
    return y if axis == 1 else ctx.reshaped(y, (*x.shape[:axis], *y.shape[1:]), role)


def _operation(ctx: LayerContext, p: Message) -> str:
    if p.pool not in _POOLS:
        ctx.refuse("stochastic pooling is not supported", p, "pool", "use MAX or AVE")
    return _POOLS[p.pool]


@rule("Pooling", tops=(1, 2))
def _pooling(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.pooling_param
    operation = _operation(ctx, p)
    if len(ctx.layer.top) > 1:
        ctx.refuse("the second top, of the maxima's places, is not supported", ctx.layer, "top")
    kernel = _sizes(ctx, p, "kernel", "kernel_size", 0 if p.global_pooling else None)
    stride, padding = _sizes(ctx, p, "stride", "stride", 1), _sizes(ctx, p, "pad", "pad", 0)
    if p.global_pooling:
        if (kernel, stride, padding) != (0, 1, 0):
            ctx.refuse("global pooling takes no kernel, stride or pad", p, "global_pooling")
        return ctx.add(f"global_{operation}_pool", keep_dims=True, channels="first")
    window: dict[str, Any] = {"kernel": kernel, "padding": padding}
    window["stride"] = None if stride == kernel else stride
    (y,) = ctx.add(f"{operation}_pool", **window, ceil=True, channels="first")
    if padding == 0:
        _check_last_window(ctx.x.shape[2:], y.shape[2:], kernel, stride)
    return [y]


def _check_last_window(
    sizes: Sequence[int], counts: Sequence[int], *window: int | list[int]
) -> None:
    """Refuse unpadded pooling whose last window lies outside the image: Caffe gives garbage."""
    kernel, stride = (v if isinstance(v, list) else [v] * len(sizes) for v in window)
    for size, count, k, s in zip(sizes, counts, kernel, stride, strict=True):
        if (count - 1) * s + k < size:
            raise InputError(
                f"its last window along a size of {size} holds no value, so Caffe's result is void",
                hint="use a kernel that is as large as the stride",
            )


@rule("SPP")
def _spp(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.spp_param
    operation, levels = _operation(ctx, p), ctx.required(p, "pyramid_height")
    if levels == 1:
        return ctx.add(f"global_{operation}_pool", keep_dims=True, channels="first")
    operation = operation.replace("avg", "mean")
    return ctx.add("spp", levels=levels, operation=operation, by_channel=True, channels="first")
