"""What each layer computes outside training, in NumPy and by the textbook, loops and all.

A definition takes the layer (for its options), its parameters and state, and its inputs.
"""

import functools
import math

import numpy as np
from sklearn import metrics


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def each(value, x):
    """An option as an array with one entry for each spatial axis."""
    return np.broadcast_to(value, x.ndim - 2)


def sides(padding, x):
    """``before, after``: the padding of each spatial axis."""
    listed = padding if isinstance(padding, tuple) else [padding] * (x.ndim - 2)
    return np.array([np.broadcast_to(side, 2) for side in listed]).T


def groups_of(o, weight):
    """Each group's input and output channels."""
    ins, outs = weight.shape[-2], o.filters // o.groups
    return [
        (slice(g * ins, (g + 1) * ins), slice(g * outs, (g + 1) * outs)) for g in range(o.groups)
    ]


def conv(o, p, x):
    sizes, stride, dilation = np.array(x.shape[1:-1]), each(o.stride, x), each(o.dilation, x)
    span = dilation * (each(o.kernel, x) - 1) + 1
    if o.padding == "same":
        total = np.maximum((-(-sizes // stride) - 1) * stride + span - sizes, 0)
        before, after = total // 2, total - total // 2
    else:
        before, after = sides(0 if o.padding == "valid" else o.padding, x)
    x = np.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    y = np.zeros((len(x), *(sizes + before + after - span) // stride + 1, o.filters))
    for at in np.ndindex(y.shape[1:-1]):
        for tap in np.ndindex(p["weight"].shape[:-2]):
            cell = x[:, *at * stride + tap * dilation]
            for ins, outs in groups_of(o, p["weight"]):
                y[:, *at, outs] += cell[:, ins] @ p["weight"][tap][:, outs]
    return y + p.get("bias", 0)


def conv_transpose(o, p, x):
    sizes, stride, dilation = np.array(x.shape[1:-1]), each(o.stride, x), each(o.dilation, x)
    full = (sizes - 1) * stride + dilation * (each(o.kernel, x) - 1) + 1 + o.output_padding
    y = np.zeros((len(x), *full, o.filters))
    for at in np.ndindex(*sizes):
        for tap in np.ndindex(p["weight"].shape[:-2]):
            for ins, outs in groups_of(o, p["weight"]):
                y[:, *at * stride + tap * dilation, outs] += (
                    x[:, *at, ins] @ p["weight"][tap][:, outs]
                )
    if o.padding == "same":
        start = (full - sizes * stride) // 2
        stop = start + sizes * stride
    else:
        start, stop = sides(o.padding, x)[0], full - sides(o.padding, x)[1]
    return y[:, *map(slice, start, stop)] + p.get("bias", 0)


def pool(x, operation, kernel, stride, padding, ceil):
    """As Caffe's PoolingLayer does it."""
    sizes, kernel, stride = np.array(x.shape[1:-1]), each(kernel, x), each(stride or kernel, x)
    pad, axes = each(padding, x), tuple(range(1, x.ndim - 1))
    counts = (np.ceil if ceil else np.floor)((sizes + 2 * pad - kernel) / stride).astype(int) + 1
    counts -= (counts - 1) * stride >= sizes + pad
    y = np.zeros((len(x), *counts, x.shape[-1]))
    for at in np.ndindex(*counts):
        start = at * stride - pad
        stop = np.minimum(start + kernel, sizes + pad)
        cells = x[:, *map(slice, np.maximum(start, 0), stop)]
        y[:, *at] = (
            cells.max(axes) if operation == "max" else cells.sum(axes) / np.prod(stop - start)
        )
    return y


def spp(o, p, x):
    sizes, levels = np.array(x.shape[1:-1]), []
    for bins in 2 ** np.arange(o.levels):
        kernel = tuple(np.ceil(sizes / bins).astype(int))
        padding = (kernel * np.array(bins) - sizes + 1) // 2
        level = pool(x, o.operation, kernel, kernel, padding, True).reshape(len(x), -1, x.shape[-1])
        levels.append((level.mT if o.by_channel else level).reshape(len(x), -1))
    return np.hstack(levels)


def standardised(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def affine(p, x):
    return x * p.get("scale", 1) + p.get("bias", 0)


def piecewise_embed(o, p, x, edges=None):
    """Interpolation between the vectors that the bins' edges have."""
    edges = edges if edges is not None else [np.linspace(-3, 3, o.bins + 1)] * x.shape[1]
    k = np.arange(o.bins)
    at_edges = ((np.arange(o.bins + 1)[:, None] > k) - 1 + (k + 0.5) / o.bins) @ p["weight"]
    features = zip(x.T, edges, at_edges, strict=True)
    return np.moveaxis([[np.interp(v, e, u) for u in at.T] for v, e, at in features], -1, 0)


def group_norm(o, p, x):
    groups = [standardised(g, tuple(range(1, x.ndim)), o.eps) for g in np.split(x, o.groups, -1)]
    return affine(p, np.concatenate(groups, -1))


def mvn(o, p, x):
    axes = tuple(range(1, x.ndim - (not o.across_channels)))
    centred = x - x.mean(axes, keepdims=True)
    return centred / (x.std(axes, keepdims=True) + o.eps) if o.normalize_variance else centred


def lrn(o, p, x):
    axes = [x.ndim - 1] if o.region == "across_channels" else range(1, x.ndim - 1)
    y, half = np.zeros_like(x), o.size // 2
    for at in np.ndindex(x.shape):
        near = [slice(max(i - half, 0), i + half + 1) if a in axes else i for a, i in enumerate(at)]
        y[at] = x[at] / (o.k + o.alpha / o.size ** len(axes) * (x[*near] ** 2).sum()) ** o.beta
    return y


def along(o, x, values, per_row):
    """``values`` laid along the axes that a scale or bias layer names."""
    named = [axis % x.ndim for axis in np.atleast_1d(o.axis).astype(int)]
    kept = [0] * per_row + named
    values = values.reshape([x.shape[axis] for axis in kept])
    return np.expand_dims(values, [axis for axis in range(x.ndim) if axis not in kept])


def scale(o, p, x, *second):
    y = x * along(o, x, second[0] if second else p["scale"], len(second))
    return y + along(o, x, p["bias"], 0) if o.bias else y


def gelu(o, p, x):
    if o.approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def eltwise(o, p, *xs):
    if o.operation == "sum":
        return np.tensordot(o.coefficients or np.ones(len(xs)), xs, 1)
    return np.prod(xs, 0) if o.operation == "product" else np.max(xs, 0)


def upsample(o, p, x):
    for axis, factor in enumerate(each(o.scale, x), 1):
        old = np.arange(x.shape[axis])
        centres = (np.arange(len(old) * factor) + 0.5) / factor - 0.5
        centres = centres.round() if o.mode == "nearest" else centres
        x = np.apply_along_axis(functools.partial(np.interp, centres, old), axis, x)
    return x


def crop(o, p, x, *like):
    size = np.array(like[0].shape[1:-1]) if like else each(o.size, x)
    start = (x.shape[1:-1] - size) // 2 if o.offset is None else each(o.offset, x)
    return x[:, *map(slice, start, start + size)]


def pad(o, p, x):
    constant = {"constant_values": o.value} if o.mode == "constant" else {}
    return np.pad(x, [(0, 0), *sides(o.padding, x).T, (0, 0)], o.mode, **constant)


def reduction(o, p, x):
    x = {"abs_sum": abs(x), "square_sum": x**2}.get(o.operation, x)
    axes = tuple(range(1, x.ndim)) if o.axis is None else o.axis
    return getattr(np, o.operation.split("_")[-1])(x, axes, keepdims=o.keep_dims)


def argmax(o, p, x):
    places = 0 if o.top_k is None else range(min(o.top_k, x.shape[o.axis]))
    return np.argsort(-x, o.axis).take(places, o.axis), -np.sort(-x, o.axis).take(places, o.axis)


def position_embed(o, p, x):
    _, length, features = x.shape
    if o.mode == "learned":
        return x + p["weight"][o.offset :][:length]
    table = np.zeros((length, features))
    for t, i in np.ndindex(table.shape):
        table[t, i] = (math.cos if i % 2 else math.sin)(
            (o.offset + t) / 10000 ** ((i - i % 2) / features)
        )
    return x + table


def position_embed_2d(o, p, x, patches):
    def kernel(d, a=-0.75):  # Keys (1981), equation 4
        if d <= 1:
            return (a + 2) * d**3 - (a + 3) * d**2 + 1
        return a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a if d < 2 else 0

    _, height, width, _ = patches.shape
    extra = x.shape[1] - height * width
    cells = np.pad(p["weight"][extra:].reshape(*o.grid, -1), ((2, 2), (2, 2), (0, 0)), "edge")
    table = list(p["weight"][:extra])
    for place in np.ndindex(height, width):
        row, column = np.add(place, 0.5) * o.grid / (height, width) + 1.5
        shares = {
            (i, j): kernel(abs(i - row)) * kernel(abs(j - column))
            for i, j in np.ndindex(cells.shape[:2])
        }
        table.append(sum(share * cells[cell] for cell, share in shares.items()))
    return x + table


def mask(o, p, x, extent):
    real = extent if extent.ndim == 2 else np.arange(x.shape[1]) < extent[:, None]
    return x * real[..., None]


def rnn_cell(p, x, h, c):
    return np.tanh(x @ p["weight"] + p["bias"] + h @ p["hidden_weight"]), c


def gru_cell(p, x, h, c):
    (xr, xz, xn) = np.split(x @ p["weight"] + p["bias"], 3, -1)
    (hr, hz, hn) = np.split(h @ p["hidden_weight"], 3, -1)
    z = sigmoid(xz + hz)
    return z * h + (1 - z) * np.tanh(xn + sigmoid(xr + hr) * (hn + p["hidden_bias"])), c


def lstm_cell(p, x, h, c):
    i, f, g, o = np.split(x @ p["weight"] + p["bias"] + h @ p["hidden_weight"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def recurrent(cell, o, p, x, *more):
    kept = more[0] if o.resets else np.ones(x.shape[:2])
    if o.static:
        p = p | {"bias": p["bias"] + more[int(o.resets)] @ p["static_weight"]}

    def read(p, times):
        y = np.zeros((*x.shape[:2], o.units))
        h, c = more[-2:] if o.expose_state else np.zeros((2, len(x), o.units))
        for t in times:
            h, c = cell(p, x[:, t], h * kept[:, t, None], c * kept[:, t, None])
            y[:, t] = h
        return (y, h, c) if o.expose_state else y

    forwards = read(p, range(x.shape[1]))
    if not o.bidirectional:
        return forwards
    reverse = {name[8:]: value for name, value in p.items() if name.startswith("reverse_")}
    return np.concatenate([forwards, read(reverse, reversed(range(x.shape[1])))], -1)


def rotated(o, x):
    """Rotary positions, with a head's halves as the real and imaginary parts of complex numbers."""
    half, scaling, frequencies = x.shape[-1] // 2, o.rotary_scaling, []
    for i in range(half):
        frequency = (10000 if o.rotary is True else o.rotary) ** (-i / half)
        if scaling:
            turns = (scaling.original_length or 0) * frequency / (2 * math.pi)
            low, high = scaling.turns
            kept = min(max((turns - low) / (high - low), 0), 1)
            frequency *= kept + (1 - kept) / scaling.factor
        frequencies.append(frequency)
    z = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * np.outer(range(x.shape[1]), frequencies))
    return np.concatenate([z.real, z.imag], -1)


def attention(o, p, x, *other):
    def project(name, x):
        return x @ p[f"{name}_weight"] + p.get(f"{name}_bias", 0)

    source, heads = other[0] if other else x, []
    keys, values = (
        np.split(project(a, source), o.kv_heads or o.heads, -1) for a in ("key", "value")
    )
    for head, q in enumerate(np.split(project("query", x), o.heads, -1)):
        k, v = (a[head * len(a) // o.heads] for a in (keys, values))
        if o.rotary:
            q, k = rotated(o, q), rotated(o, k)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        heads.append(
            softmax(np.where(np.tri(*scores.shape[1:]) + (not o.causal), scores, -np.inf)) @ v
        )
    return project("output", np.concatenate(heads, -1))


def rbm(o, p, x):
    hidden = sigmoid(x @ p["weight"] + p["bias"])
    return hidden, sigmoid(hidden @ p["weight"].T + p["visible_bias"])


def labelled(definition):
    """Hands on one row of scores for each label that is not ignored."""

    def on_rows(o, p, scores, labels):
        if labels.shape == scores.shape:
            return definition(o, scores, labels)
        kept = labels.ravel() != o.ignore
        mean = definition(o, scores.reshape(labels.size, -1)[kept], labels.ravel()[kept])
        share = kept.mean() if getattr(o, "average_over", None) == "all" else 1
        return mean * share * getattr(o, "scale", 1)

    return on_rows


def softmax_loss(o, logits, labels):
    surprise, classes = -np.log(softmax(logits)), logits.shape[-1]
    if labels.ndim == 2:
        return (labels * surprise).sum(-1).mean()
    weights = np.array(o.class_weights or np.ones(classes))
    own, spread = (surprise * weights)[range(len(labels)), labels], (surprise * weights).mean(-1)
    return ((1 - o.label_smoothing) * own + o.label_smoothing * spread).sum() / weights[
        labels
    ].sum()


def hinge_loss(o, scores, labels):
    signs = 2 * (labels[:, None] if scores.shape[1] == 1 else np.eye(scores.shape[1])[labels]) - 1
    return (np.maximum(0, 1 - signs * scores) ** int(o.norm[1])).sum() / len(labels)


def sigmoid_loss(o, p, logits, target):
    chance, target = sigmoid(logits.ravel()), target.ravel()
    costs = -o.positive_weight * target * np.log(chance) - (1 - target) * np.log(1 - chance)
    return costs[target != o.ignore].mean()


def dice_loss(o, p, logits, masks):
    apart, costs = logits.shape[-1] == 1 or o.task == "multilabel", []
    for chances, mask in zip(sigmoid(logits) if apart else softmax(logits), masks, strict=True):
        for c in range(logits.shape[-1]):
            labels = mask[..., c] if mask.ndim == 3 else mask
            kept = labels != o.ignore
            said, true = chances[kept, c], labels[kept] == (1 if apart else c)
            costs.append(1 - (2 * said @ true + o.smooth) / (said.sum() + true.sum() + o.smooth))
    return np.mean(costs)


def huber_loss(o, p, a, b):
    size = abs(a - b)
    return np.where(size < o.delta, size**2 / 2, o.delta * (size - o.delta / 2)).mean()


def contrastive_loss(o, p, a, b, similar):
    d = np.linalg.norm(a - b, axis=1)
    apart = np.maximum(o.margin - d**2, 0) if o.legacy else np.maximum(o.margin - d, 0) ** 2
    return (similar * d**2 + (1 - similar) * apart).mean() / 2


def guesses(o, scores):
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > o.threshold).astype(int)


def accuracy(o, scores, labels):
    if o.top_k == 1:
        return (guesses(o, scores) == labels).mean()
    return (np.argsort(-scores)[:, : o.top_k] == labels[:, None]).any(1).mean()


def retrieval(score, o, scores, labels):
    average = o.average or ("macro" if scores.shape[1] > 2 else "binary")
    chosen = (
        {"labels": [o.positive], "average": "macro"}
        if average == "binary"
        else {"average": average}
    )
    return score(labels, guesses(o, scores), zero_division=0, **chosen)


def auc(o, scores, labels):
    if scores.shape[1] == 1:
        return metrics.roc_auc_score(labels, scores[:, 0])
    return np.mean([metrics.roc_auc_score(labels == c, softmax(scores)[:, c]) for c in set(labels)])


def columns(x):
    return x.reshape(-1, x.shape[-1])


DEFINITIONS = {
    "dense": lambda o, p, x: x @ p["weight"] + p.get("bias", 0),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": lambda o, p, x: pool(x, "max", o.kernel, o.stride, o.padding, o.ceil),
    "avg_pool": lambda o, p, x: pool(x, "mean", o.kernel, o.stride, o.padding, o.ceil),
    "global_avg_pool": lambda o, p, x: x.mean(tuple(range(1, x.ndim - 1)), keepdims=o.keep_dims),
    "global_max_pool": lambda o, p, x: x.max(tuple(range(1, x.ndim - 1)), keepdims=o.keep_dims),
    "spp": spp,
    "batch_norm": lambda o, p, x: affine(p, (x - p["mean"]) / np.sqrt(p["var"] + o.eps)),
    "layer_norm": lambda o, p, x: affine(p, standardised(x, -1, o.eps)),
    "rms_norm": lambda o, p, x: affine(p, x / np.sqrt((x**2).mean(-1, keepdims=True) + o.eps)),
    "group_norm": group_norm,
    "mvn": mvn,
    "lrn": lrn,
    "scale": scale,
    "bias": lambda o, p, x, *b: x + along(o, x, b[0] if b else p["bias"], len(b)),
    "dropout": lambda o, p, x: x,
    "stochastic_depth": lambda o, p, x: x,
    "relu": lambda o, p, x: np.maximum(x, 0),
    "leaky_relu": lambda o, p, x: np.maximum(x, 0) + o.negative_slope * np.minimum(x, 0),
    "prelu": lambda o, p, x: np.maximum(x, 0) + p["slope"] * np.minimum(x, 0),
    "elu": lambda o, p, x: np.maximum(x, 0) + o.alpha * (np.exp(np.minimum(x, 0)) - 1),
    "gelu": gelu,
    "silu": lambda o, p, x: x * sigmoid(x),
    "softplus": lambda o, p, x: np.log(1 + np.exp(x)),
    "tanh": lambda o, p, x: np.tanh(x),
    "scaled_tanh": lambda o, p, x: 1.7159047 * np.tanh(0.66666667 * x),
    "sigmoid": lambda o, p, x: sigmoid(x),
    "softmax": lambda o, p, x: softmax(x, o.axis),
    "identity": lambda o, p, x: x,
    "stop_gradient": lambda o, p, x: x,
    "abs": lambda o, p, x: abs(x),
    "threshold": lambda o, p, x: 1.0 * (x > o.threshold),
    "clamp": lambda o, p, x: np.minimum(np.maximum(x, o.min), o.max),
    "exp": lambda o, p, x: o.base ** (o.scale * x + o.shift),
    "log": lambda o, p, x: np.emath.logn(o.base, o.scale * x + o.shift),
    "power": lambda o, p, x: (o.scale * x + o.shift) ** o.power,
    "add": lambda o, p, *xs: np.sum(xs, 0),
    "eltwise": eltwise,
    "math": lambda o, p, *xs: getattr(np, o.function)(*xs),
    "matmul": lambda o, p, a, b: a @ b,
    "concat": lambda o, p, *xs: np.concatenate(xs, o.axis),
    "flatten": lambda o, p, x: np.array([row.ravel() for row in x]),
    "reshape": lambda o, p, x: x.reshape(len(x), *(s or x.shape[1] for s in o.shape)),
    "permute": lambda o, p, x: x.transpose(0, *o.order[1 - x.ndim :]),
    "slice": lambda o, p, x: x.swapaxes(0, o.axis)[o.start : o.stop : o.step].swapaxes(0, o.axis),
    "split": lambda o, p, x: tuple(np.split(x, o.parts or o.points, o.axis)),
    "tile": lambda o, p, x: np.concatenate([x] * o.repeats, o.axis),
    "gather": lambda o, p, x, picks: np.array([a[i] for a, i in zip(x, picks, strict=True)]),
    "upsample": upsample,
    "crop": crop,
    "pad": pad,
    "reduction": reduction,
    "argmax": argmax,
    "embed": lambda o, p, x: (p["weight"][x] + p.get("bias", 0)) * (x != o.padding)[..., None],
    "piecewise_embed": piecewise_embed,
    "parameter": lambda o, p, x: np.array([p["weight"]] * len(x)),
    "one_hot": lambda o, p, x: np.eye(o.classes)[x],
    "position_embed": position_embed,
    "position_embed_2d": position_embed_2d,
    "mask": mask,
    "first": lambda o, p, x: x[:, 0],
    "last": lambda o, p, x: x[:, -1],
    "rnn": functools.partial(recurrent, rnn_cell),
    "gru": functools.partial(recurrent, gru_cell),
    "lstm": functools.partial(recurrent, lstm_cell),
    "attention": attention,
    "rbm": rbm,
    "softmax_loss": labelled(softmax_loss),
    "infogain_loss": labelled(
        lambda o, x, y: -(np.array(o.matrix)[y] * np.log(softmax(x))).sum(1).mean()
    ),
    "nll_loss": labelled(lambda o, x, y: -np.log(x[range(len(y)), y]).mean()),
    "mean_loss": lambda o, p, x: x.sum() / (len(x) if o.average_over == "rows" else x.size),
    "hinge_loss": labelled(hinge_loss),
    "sigmoid_loss": sigmoid_loss,
    "dice_loss": dice_loss,
    "mse_loss": lambda o, p, a, b: ((a.ravel() - b.ravel()) ** 2).mean(),
    "euclidean_loss": lambda o, p, a, b: ((a - b) ** 2).sum() / (2 * len(a)),
    "huber_loss": huber_loss,
    "contrastive_loss": contrastive_loss,
    "accuracy": labelled(accuracy),
    "precision": labelled(functools.partial(retrieval, metrics.precision_score)),
    "recall": labelled(functools.partial(retrieval, metrics.recall_score)),
    "f1": labelled(functools.partial(retrieval, metrics.f1_score)),
    "iou": labelled(functools.partial(retrieval, metrics.jaccard_score)),
    "auc": labelled(auc),
    "perplexity": labelled(lambda o, x, y: softmax(x)[range(len(y)), y].prod() ** (-1 / len(y))),
    "mae": lambda o, p, a, b: abs(a - b).mean(),
    "rmse": lambda o, p, a, b: metrics.root_mean_squared_error(columns(b), columns(a)),
    "r2": lambda o, p, a, b: metrics.r2_score(columns(b), columns(a)),
}
