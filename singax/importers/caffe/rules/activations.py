"""Rules for Caffe's activations, and its other layers that have no weights and keep the shape."""

from collections.abc import Sequence

from singax.importers.caffe.layer_context import LayerContext, Value, along, channels
from singax.importers.caffe.rules.registry import rule


@rule("AbsVal")
def _abs(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("abs")


@rule("BNLL")
def _bnll(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("softplus")


@rule("Sigmoid")
def _sigmoid(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("sigmoid")


@rule("TanH")
def _tanh(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("tanh")


@rule("ReLU")
def _relu(ctx: LayerContext) -> Sequence[Value]:
    slope = ctx.layer.relu_param.negative_slope
    return ctx.add("leaky_relu", negative_slope=slope) if slope else ctx.add("relu")


@rule("ELU")
def _elu(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("elu", alpha=ctx.layer.elu_param.alpha)


@rule("Threshold")
def _threshold(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("threshold", threshold=ctx.layer.threshold_param.threshold)


@rule("Exp Log")
def _exp_or_log(ctx: LayerContext) -> Sequence[Value]:
    kind = "exp" if ctx.kind == "Exp" else "log"
    p = ctx.layer[f"{kind}_param"]
    return ctx.add(kind, base=None if p.base == -1 else p.base, scale=p.scale, shift=p.shift)


@rule("Power")
def _power(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.power_param
    return ctx.add("power", power=p.power, scale=p.scale, shift=p.shift)


@rule("Softmax")
def _softmax(ctx: LayerContext) -> Sequence[Value]:
    return ctx.add("softmax", **along(ctx.x, ctx.layer.softmax_param.axis))


@rule("Dropout")
def _dropout(ctx: LayerContext) -> Sequence[Value]:
    rate = ctx.layer.dropout_param.dropout_ratio
    if ctx.training and ctx.phase != "train":
        ctx.refuse("dropout outside training is not supported", ctx.layer, "phase")
    if ctx.phase == "train" and not ctx.training:
        return ctx.add("identity")
    return ctx.add("dropout", rate=rate)


@rule("Eltwise", bottoms=(2, None))
def _eltwise(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.eltwise_param
    p.skip("stable_prod_grad")  # both settings give the same gradient
    operation = {"SUM": "sum", "PROD": "product", "MAX": "max"}[p.operation]
    if operation == "max":
        return ctx.add("eltwise", operation=operation)
    if operation == "sum" and p.coeff in ((), (1,) * len(ctx.bottoms)):
        return ctx.add("add")
    return ctx.add("eltwise", operation=operation, coefficients=list(p.coeff) or None)


@rule("LRN")
def _lrn(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.lrn_param
    region = p.norm_region.lower()
    k = p.k if region == "across_channels" else 1.0
    options = {"size": p.local_size, "alpha": p.alpha, "beta": p.beta, "k": k, "region": region}
    return ctx.add("lrn", **options, **channels(ctx.x))


@rule("MVN")
def _mvn(ctx: LayerContext) -> Sequence[Value]:
    p = ctx.layer.mvn_param
    options = {key: p[key] for key in ("across_channels", "normalize_variance", "eps")}
    missing = (1,) * (4 - ctx.x.ndim)  # MVN's top always has four axes
    (y,) = ctx.add("mvn", role="mvn" if missing else None, **options, **channels(ctx.x))
    return [ctx.reshaped(y, y.shape + missing, None) if missing else y]
