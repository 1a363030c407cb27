"""Activations, and other layers that learn nothing and keep the shape."""

from collections.abc import Sequence

from singax.importers.caffe.layer_context import Site, Value, along, channels
from singax.importers.caffe.rules.rule import rule


@rule("AbsVal")
def _abs(site: Site) -> Sequence[Value]:
    return site.add("abs")


@rule("BNLL")
def _bnll(site: Site) -> Sequence[Value]:
    return site.add("softplus")


@rule("Sigmoid")
def _sigmoid(site: Site) -> Sequence[Value]:
    return site.add("sigmoid")


@rule("TanH")
def _tanh(site: Site) -> Sequence[Value]:
    return site.add("tanh")


@rule("ReLU")
def _relu(site: Site) -> Sequence[Value]:
    slope = site.layer.relu_param.negative_slope
    return site.add("leaky_relu", negative_slope=slope) if slope else site.add("relu")


@rule("ELU")
def _elu(site: Site) -> Sequence[Value]:
    return site.add("elu", alpha=site.layer.elu_param.alpha)


@rule("Threshold")
def _threshold(site: Site) -> Sequence[Value]:
    return site.add("threshold", threshold=site.layer.threshold_param.threshold)


@rule("Exp Log")
def _exp_or_log(site: Site) -> Sequence[Value]:
    kind = "exp" if site.kind == "Exp" else "log"
    p = site.layer[f"{kind}_param"]
    return site.add(kind, base=None if p.base == -1 else p.base, scale=p.scale, shift=p.shift)


@rule("Power")
def _power(site: Site) -> Sequence[Value]:
    p = site.layer.power_param
    return site.add("power", power=p.power, scale=p.scale, shift=p.shift)


@rule("Softmax")
def _softmax(site: Site) -> Sequence[Value]:
    return site.add("softmax", **along(site.x, site.layer.softmax_param.axis))


@rule("Dropout")
def _dropout(site: Site) -> Sequence[Value]:
    rate = site.layer.dropout_param.dropout_ratio
    if site.training and site.phase != "train":
        site.refuse("dropout outside training is not supported", site.layer, "phase")
    never = site.phase == "train" and not site.training
    return site.add("identity") if never else site.add("dropout", rate=rate)


@rule("Eltwise", bottoms=(2, None))
def _eltwise(site: Site) -> Sequence[Value]:
    p = site.layer.eltwise_param
    p.skip("stable_prod_grad")  # Both of its settings give the same gradient.
    operation = {"SUM": "sum", "PROD": "product", "MAX": "max"}[p.operation]
    if operation == "max":
        return site.add("eltwise", operation=operation)
    if operation == "sum" and p.coeff in ((), (1,) * len(site.bottoms)):
        return site.add("add")
    return site.add("eltwise", operation=operation, coefficients=list(p.coeff) or None)


@rule("LRN")
def _lrn(site: Site) -> Sequence[Value]:
    p = site.layer.lrn_param
    region = p.norm_region.lower()
    k = p.k if region == "across_channels" else 1.0
    options = {"size": p.local_size, "alpha": p.alpha, "beta": p.beta, "k": k, "region": region}
    return site.add("lrn", **options, **channels(site.x))


@rule("MVN")
def _mvn(site: Site) -> Sequence[Value]:
    p = site.layer.mvn_param
    options = {key: p[key] for key in ("across_channels", "normalize_variance", "eps")}
    missing = (1,) * (4 - site.x.ndim)  # Its top always has four axes.
    (y,) = site.add("mvn", role="mvn" * bool(missing), **options, **channels(site.x))
    return [site.reshaped(y, y.shape + missing, None) if missing else y]
