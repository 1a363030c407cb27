"""Test cases for every supported Caffe layer type: small nets with random options."""

import math

from compare_caffe.draw import Draw
from compare_caffe.nets import Case
from compare_caffe.prototxt import declared, layer
from singax.importers.caffe.rules import RULES
from singax.importers.caffe.schema import SCHEMA

DRAWS = {}


def draws(types):
    """Register a function that gives a layer's bottoms and its other fields."""
    return lambda function: DRAWS.update(dict.fromkeys(types.split(), function))


def cases(seed, count):
    assert DRAWS.keys() == RULES.keys()
    for kind in sorted(DRAWS):
        for number in range(count):
            d = Draw(f"{seed} {kind} {number}")
            bottoms, settings = DRAWS[kind](d, kind)
            tops = settings.pop("tops", "out")
            text = d.before + layer(kind, "tested", " ".join(bottoms), tops, **settings)
            if not RULES[kind].is_metric and kind not in ("ArgMax", "Threshold"):
                text += "".join(layer("TanH", f"{t}_t", t, loss_weight=0.5) for t in tops.split())
            text = "force_backward: true\n" * d.backward + declared(d.inputs) + text
            yield Case(f"{kind} {number}", text, d.inputs, d.phase, files=d.files)


@draws("AbsVal BNLL Sigmoid TanH")
def _(d, kind):
    return [d.array()], {}


@draws("Silence")
def _(d, kind):
    d.add("TanH", "kept", d.array(), loss_weight=1)
    return [d.array()], {"tops": ""}


@draws("Split")
def _(d, kind):
    return [d.array()], {"tops": " ".join("abc"[: d.randint(1, 3)])}


@draws("ReLU ELU Threshold")
def _(d, kind):
    key = {"ReLU": "negative_slope", "ELU": "alpha", "Threshold": "threshold"}[kind]
    d.backward = kind != "Threshold"
    return [d.array()], {f"{kind.lower()}_param": {key: d.maybe(d.number(0.1, 1))}}


@draws("Exp Log Power")
def _(d, kind):
    key = {"power": d.choice([2, 0.5, -1, 1, 0])} if kind == "Power" else {"base": d.maybe(2.5)}
    options = key | {"scale": d.maybe(d.number(0.2, 1.5)), "shift": d.maybe(d.number(0, 1))}
    return [d.given(d.numpy.uniform(0.3, 2, d.shape()))], {f"{kind.lower()}_param": options}


@draws("Dropout")
def _(d, kind):
    d.phase = "TEST"
    return [d.array()], {"dropout_param": {"dropout_ratio": d.maybe(0.3)}}


@draws("Softmax Tile")
def _(d, kind):
    shape = d.shape()
    options = {
        "axis": d.maybe(d.axis(shape)[1]),
        "tiles": d.randint(1, 3) if kind == "Tile" else None,
    }
    return [d.array(shape)], {f"{kind.lower()}_param": options}


@draws("Eltwise")
def _(d, kind):
    shape, count, operation = d.shape(), d.randint(2, 3), d.choice(["SUM", "SUM", "PROD", "MAX"])
    coefficients = [d.number(-2, 2) for _ in range(count)] if operation == "SUM" else []
    options = {"operation": operation, "coeff": d.maybe(coefficients)}
    stops = d.maybe([index != 1 for index in range(count)])
    d.backward = stops is None
    bottoms = [d.array(shape) for _ in range(count)]
    return bottoms, {"eltwise_param": options, "propagate_down": stops}


@draws("LRN")
def _(d, kind):
    options = {
        "local_size": d.maybe(3),
        "alpha": d.maybe(0.3),
        "beta": d.maybe(0.6),
        "k": d.maybe(2),
    }
    return [d.array(d.shape(4))], {
        "lrn_param": options | {"norm_region": d.maybe("WITHIN_CHANNEL")}
    }


@draws("MVN")
def _(d, kind):
    options = {"normalize_variance": d.maybe(False), "across_channels": d.maybe(True)}
    return [d.array(d.shape(d.randint(3, 4), low=3))], {
        "mvn_param": options | {"eps": d.maybe(1e-6)}
    }


@draws("Convolution Deconvolution")
def _(d, kind):
    axes, axis, groups = d.choice([1, 2, 2, 2, 3]), d.choice([1, 1, 1, 2, 0]), d.randint(1, 3)
    shape = [*d.shape(3)[:axis], groups * d.randint(1, 3), *d.shape(axes, 5, 8)]
    options = {"num_output": groups * d.randint(1, 3), "group": groups, "axis": axis}
    options |= {"bias_term": d.maybe(False), "dilation": d.maybe(d.shape(axes, 1, 2))}
    for name, stem, low in [
        ("kernel_size", "kernel", 2),
        ("stride", "stride", 1),
        ("pad", "pad", 0),
    ]:
        sizes = d.shape(d.choice([1, axes]), low, low + 1)
        by_name = len(sizes) == 2 and d.flip()
        options |= {f"{stem}_h": sizes[0], f"{stem}_w": sizes[1]} if by_name else {name: sizes}
    tops = d.choice(["out", "out", "out", "a b"])
    return [d.array(shape) for _ in tops.split()], {"convolution_param": options, "tops": tops}


@draws("Pooling")
def _(d, kind):
    options = {"pool": d.choice(["MAX", "AVE"])}
    kernel = d.shape(2, 2, 4)
    stride, pad = [d.randint(1, k) for k in kernel], [d.randrange(k) for k in kernel]
    if d.random() < 0.2:
        options["global_pooling"] = True
    elif d.flip():
        options |= {"kernel_size": kernel[0], "stride": stride[0], "pad": d.maybe(pad[0])}
    else:
        for stem, sizes in {"kernel": kernel, "stride": stride, "pad": pad}.items():
            options |= {f"{stem}_h": sizes[0], f"{stem}_w": sizes[1]}
    return [d.array(d.shape(2) + d.shape(2, 4, 9))], {"pooling_param": options}


@draws("SPP")
def _(d, kind):
    options = {"pyramid_height": d.randint(1, 3), "pool": d.choice(["MAX", "AVE"])}
    return [d.array(d.shape(2) + d.shape(2, 7, 12))], {"spp_param": options}


@draws("InnerProduct")
def _(d, kind):
    shape = d.shape()
    options = {"num_output": d.randint(1, 5), "axis": d.maybe(d.axis(shape)[1])}
    options |= {"bias_term": d.maybe(False), "transpose": d.maybe(True)}
    return [d.array(shape)], {"inner_product_param": options}


@draws("Embed")
def _(d, kind):
    d.backward = False
    options = {"num_output": d.randint(1, 5), "input_dim": 7, "bias_term": d.maybe(False)}
    return [d.labels(7, d.shape(d.randint(1, 4)))], {"embed_param": options}


@draws("Parameter")
def _(d, kind):
    d.add("TanH", "kept", d.array(), loss_weight=1)
    return [], {"parameter_param": {"shape": {"dim": d.shape(d.randint(1, 4))}}}


@draws("PReLU")
def _(d, kind):
    return [d.array()], {"prelu_param": {"channel_shared": d.maybe(True)}}


@draws("BatchNorm")
def _(d, kind):
    d.phase = d.choice(["TRAIN", "TRAIN", "TEST"])
    options = {"use_global_stats": d.choice([None, None, True, False]), "eps": d.maybe(0.01)}
    options["moving_average_fraction"] = d.choice([None, 0.9, 1])
    return [d.array(d.shape(d.choice([2, 4, 4]), low=4))], {"batch_norm_param": options}


@draws("Scale Bias")
def _(d, kind):
    shape = d.shape()
    axis, written = d.axis(shape)
    count = d.randint(0, len(shape) - axis)
    options = {"axis": written, "bias_term": d.maybe(True) if kind == "Scale" else None}
    bottoms = [d.array(shape)]
    if count and d.flip():
        bottoms.append(d.array(shape[axis : axis + count]))
    else:
        options["num_axes"] = d.choice([count, 1, -1])
    return bottoms, {f"{kind.lower()}_param": options}


@draws("LSTM RNN")
def _(d, kind):
    (time, rows, units), states = d.shape(3), (1 + (kind == "LSTM")) * d.flip()
    bottoms = [d.array([time, rows, *d.shape(d.randint(1, 2))]), d.labels(2, (time, rows))]
    bottoms += [d.array([rows, *d.shape(d.randint(1, 2))]) for _ in range(d.flip())]
    bottoms += [d.given(d.numpy.normal(size=(1, rows, units))) for _ in range(states)]
    options = {"num_output": units, "expose_hidden": bool(states)}
    d.backward = not states
    settings = {"recurrent_param": options, "tops": " ".join(["out", "h", "c"][: 1 + states])}
    return bottoms, settings


@draws("Concat")
def _(d, kind):
    shape = d.shape()
    axis, written = d.axis(shape)
    shapes = [[*shape[:axis], d.randint(1, 4), *shape[axis + 1 :]] for _ in range(d.randint(1, 3))]
    options = {"axis": written} if d.flip() else {"concat_dim": axis}
    return list(map(d.array, shapes)), {"concat_param": options}


@draws("Slice")
def _(d, kind):
    shape, parts = d.shape(), d.randint(2, 3)
    axis, written = d.axis(shape)
    shape[axis], points = 6, d.maybe(sorted(d.sample(range(1, 6), parts - 1)))
    options = ({"axis": written} if d.flip() else {"slice_dim": axis}) | {"slice_point": points}
    return [d.array(shape)], {"slice_param": options, "tops": " ".join("abc"[:parts])}


@draws("BatchReindex")
def _(d, kind):
    shape, d.backward = d.shape(4), False
    return [d.array(shape), d.labels(shape[0], d.randint(1, 8))], {}


@draws("Flatten")
def _(d, kind):
    shape = d.shape()
    axis, written = d.axis(shape)
    options = {"axis": written, "end_axis": d.maybe(d.axis(shape, axis)[1])}
    return [d.array(shape)], {"flatten_param": options}


@draws("Reshape")
def _(d, kind):
    shape = d.shape()
    start = d.choice([0, d.randrange(len(shape))])
    count = d.choice([len(shape) - start, d.randint(1, len(shape) - start)])
    part = shape[start : start + count]
    sizes = d.choice(
        [[0, -1], [-1, part[-1], 1], part[::-1], [1, math.prod(part)], [part[0], 1, -1]]
    )
    options = {"shape": {"dim": sizes}, "axis": start - (len(shape) + 1) * d.flip()}
    options["num_axes"] = None if start + count == len(shape) else count
    return [d.array(shape)], {"reshape_param": options}


@draws("Crop")
def _(d, kind):
    large, small = d.shape(4, 5, 7), d.shape(4, 1, 3)
    axis, written = d.axis(large) if d.flip() else (2, None)
    options = {"axis": written, "offset": d.choice([None, 2, d.shape(4 - axis, 0, 2)])}
    return [d.array(large), d.array(small)], {"crop_param": options}


@draws("Reduction")
def _(d, kind):
    shape = d.shape()
    options = {"operation": d.choice(["SUM", "ASUM", "SUMSQ", "MEAN"]), "coeff": d.maybe(0.01)}
    return [d.array(shape)], {"reduction_param": options | {"axis": d.axis(shape)[1]}}


@draws("ArgMax")
def _(d, kind):
    shape, d.backward = d.shape(), False
    options = {"axis": d.maybe(d.axis(shape)[1]), "top_k": d.maybe(2), "out_max_val": d.maybe(True)}
    return [d.array(shape)], {"argmax_param": options}


def _scores_and_labels(d):
    shape = d.choice([d.shape(), [*d.shape(2), 1, 1]])
    axis = d.choice([1, 1, *(a for a, size in enumerate(shape) if a and size > 1)])
    rows = shape[:axis] + shape[axis + 1 :]
    layout = d.choice(
        [rows, [*shape[:axis], 1, *shape[axis + 1 :]], [rows[0], math.prod(rows[1:])]]
    )
    return [d.array(shape), d.labels(shape[axis], layout)], axis, shape[axis]


def _loss_settings(d, legacy=True):
    modes = ["FULL", "VALID", "BATCH_SIZE", "NONE"]
    rule = d.choice(
        [
            {},
            {"normalize": d.flip() if legacy else None},
            *({"normalization": mode} for mode in modes),
        ]
    )
    return {"loss_param": rule | {"ignore_label": d.maybe(1)}, "loss_weight": d.maybe(0.3)}


@draws("SoftmaxWithLoss")
def _(d, kind):
    bottoms, axis, _ = _scores_and_labels(d)
    return bottoms, {"softmax_param": {"axis": axis}} | _loss_settings(d)


@draws("InfogainLoss")
def _(d, kind):
    bottoms, axis, classes = _scores_and_labels(d)
    matrix, options = d.numpy.uniform(size=(1, 1, classes, classes)), {"axis": axis}
    if d.flip():
        d.backward = False
        bottoms.append(d.given(matrix))
    else:
        blob = SCHEMA.message_class("BlobProto")(data=matrix.ravel(), shape={"dim": matrix.shape})
        d.files["matrix"], options["source"] = blob.SerializeToString(), '"{folder}/matrix"'
    return bottoms, {"infogain_loss_param": options} | _loss_settings(d, legacy=False)


@draws("Accuracy")
def _(d, kind):
    (bottoms, axis, _), d.backward = _scores_and_labels(d), False
    return bottoms, {
        "accuracy_param": {"axis": axis, "top_k": d.maybe(2), "ignore_label": d.maybe(1)}
    }


@draws("HingeLoss MultinomialLogisticLoss")
def _(d, kind):
    shape = d.choice([d.shape(), [*d.shape(2), 1, 1]])
    scores = d.array(shape) if kind == "HingeLoss" else d.given(d.numpy.uniform(0.1, 1, shape))
    labels = d.labels(math.prod(shape[1:]), [shape[0], 1, 1, 1][: d.randint(1, 4)])
    norm = {"hinge_loss_param": {"norm": d.maybe("L2")}} if kind == "HingeLoss" else {}
    return [scores, labels], norm | {"loss_weight": d.maybe(2)}


@draws("SigmoidCrossEntropyLoss")
def _(d, kind):
    shape, d.backward = d.shape(4), False
    target = d.labels(2, d.choice([shape, [shape[0], math.prod(shape[1:])]]))
    d.add("Scale", "scaled", d.array(shape))
    return ["scaled", target], _loss_settings(d)


@draws("EuclideanLoss")
def _(d, kind):
    shape = d.shape()
    shapes = d.sample([shape, shape, [shape[0], math.prod(shape[1:])]], 2)
    return list(map(d.array, shapes)), {"loss_weight": d.maybe(0.1)}


@draws("ContrastiveLoss")
def _(d, kind):
    shape = [8, 3, 1, 1][: d.choice([2, 4])]
    bottoms = [d.array(shape), d.array(shape), d.labels(2, [8, 1, 1, 1][: d.randint(1, 4)])]
    options = {"margin": d.maybe(3), "legacy_version": d.maybe(True)}
    return bottoms, {"contrastive_loss_param": options}
