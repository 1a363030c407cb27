"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError
from singax.importers.caffe.layer_context import Site, Value, one_or_each
from singax.importers.caffe.rules.rule import rule
from singax.importers.protobuf import Message

_POOLS = {"MAX": "max", "AVE": "avg"}


def _sizes(site: Site, p: Message, stem: str, name: str, default: int | None) -> int | list[int]:
    """A size that is given as ``name``, once or for each axis, or as ``stem_h`` and ``stem_w``."""
    given = p[name] if isinstance(p[name], tuple) else (p[name],) * p.has(name)
    pair = [key for key in (f"{stem}_h", f"{stem}_w") if p.has(key)]
    if pair and given:
        site.refuse(f"it gives both {name} and {pair[0]}", p, pair[0], "keep one")
    if len(pair) == 1 and stem != "pad":
        site.refuse(f"it needs both {stem}_h and {stem}_w", p, pair[0])
    if pair or given:
        return one_or_each((p[f"{stem}_h"], p[f"{stem}_w"]) if pair else given)
    if default is None:
        raise InputError(f"it needs {name}, or {stem}_h and {stem}_w")
    return default


@rule("Convolution Deconvolution", bottoms=(1, None), tops=(1, None))
def _convolution(site: Site) -> Sequence[Value]:
    p = site.layer.convolution_param
    p.skip("force_nd_im2col")  # It chooses between two routes to one result.
    if len(site.layer.top) != len(site.bottoms):
        raise InputError("it needs as many tops as bottoms")
    options = {
        "filters": site.required(p, "num_output"),
        "kernel": _sizes(site, p, "kernel", "kernel_size", None),
        "stride": _sizes(site, p, "stride", "stride", 1),
        "padding": _sizes(site, p, "pad", "pad", 0),
        "dilation": one_or_each(p.dilation or (1,)),
        "groups": p.group,
        "bias": p.bias_term,
    }
    tops = [_convolved(site, site.x, None, options)]
    owner = next(piece.node.name for piece in site.pieces if piece.signature.parameters)
    for index, x in enumerate(site.bottoms[1:], 2):
        tops.append(_convolved(site, x, str(index), options | {"share": owner}))
    return tops


def _convolved(site: Site, x: Value, role: str | None, options: dict[str, Any]) -> Value:
    p = site.layer.convolution_param
    kind, axis = "conv" if site.kind == "Convolution" else "conv_transpose", x.axis(p.axis)
    # The axes before the channels all count as the batch.
    images = x if axis == 1 else site.reshaped(x, (-1, *x.shape[axis:]))
    (y,) = site.add(kind, images, role=role if axis == 1 else kind, **options, channels="first")
    site.fill(weight=p.weight_filler, bias=p.bias_filler)
    return y if axis == 1 else site.reshaped(y, (*x.shape[:axis], *y.shape[1:]), role)


def _operation(site: Site, p: Message) -> str:
    if p.pool not in _POOLS:
        site.refuse("stochastic pooling is not supported", p, "pool", "use MAX or AVE")
    return _POOLS[p.pool]


@rule("Pooling", tops=(1, 2))
def _pooling(site: Site) -> Sequence[Value]:
    p = site.layer.pooling_param
    operation = _operation(site, p)
    if len(site.layer.top) > 1:
        site.refuse("the second top, of the maxima's places, is not supported", site.layer, "top")
    kernel = _sizes(site, p, "kernel", "kernel_size", 0 if p.global_pooling else None)
    stride, padding = _sizes(site, p, "stride", "stride", 1), _sizes(site, p, "pad", "pad", 0)
    if p.global_pooling:
        if (kernel, stride, padding) != (0, 1, 0):
            site.refuse("global pooling takes no kernel, stride or pad", p, "global_pooling")
        return site.add(f"global_{operation}_pool", keep_dims=True, channels="first")
    window: dict[str, Any] = {"kernel": kernel, "padding": padding}
    window["stride"] = None if stride == kernel else stride
    (y,) = site.add(f"{operation}_pool", **window, ceil=True, channels="first")
    if padding == 0:
        _check_last_window(site.x.shape[2:], y.shape[2:], kernel, stride)
    return [y]


def _check_last_window(
    sizes: Sequence[int], counts: Sequence[int], *window: int | list[int]
) -> None:
    """Without padding Caffe keeps a window that lies wholly outside, and fills it with rubbish."""
    kernel, stride = (v if isinstance(v, list) else [v] * len(sizes) for v in window)
    for size, count, k, s in zip(sizes, counts, kernel, stride, strict=True):
        if (count - 1) * s + k < size:
            raise InputError(
                f"its last window along a size of {size} holds no value, so Caffe's result is void",
                hint="use a kernel that is as large as the stride",
            )


@rule("SPP")
def _spp(site: Site) -> Sequence[Value]:
    p = site.layer.spp_param
    operation, levels = _operation(site, p), site.required(p, "pyramid_height")
    if levels == 1:
        return site.add(f"global_{operation}_pool", keep_dims=True, channels="first")
    operation = operation.replace("avg", "mean")
    return site.add("spp", levels=levels, operation=operation, by_channel=True, channels="first")
