"""Seeded nets in which one axis is long, and their losses in float64 NumPy.

XLA and the kernels cut long axes into blocks, so some of their faults show only at such sizes.
"""

import random

import numpy as np
from layers.definitions import DEFINITIONS, affine, standardised

from singax import Graph, Node, layers
from singax.layers.layer import Spec

SMOOTH = layers.Tanh(), layers.Gelu(approximate=True), layers.Silu(), layers.Sigmoid()


def chain(*steps):
    """A graph in which each layer reads the one before it, or the inputs that are listed with it."""
    nodes, last = [], "x"
    for number, step in enumerate(steps):
        layer, *inputs = step if isinstance(step, tuple) else (step, "last")
        name = f"n{number}"
        nodes.append(Node(name, layer, tuple(last if each == "last" else each for each in inputs)))
        last = name
    return Graph(nodes)


def classifier(classes):
    return layers.Dense(units=classes), (layers.SoftmaxLoss(), "last", "y")


def fields(x, y=None, x_dtype="float32"):
    return {"x": Spec(x, x_dtype), "y": Spec(y or x[:1], "int32")}


def many_features(pick, long):
    first = pick([layers.Scale(bias=pick([True, False])), layers.LayerNorm(), layers.RmsNorm()])
    graph = chain(first, layers.Dense(units=pick([2, 3, 5, 17])), pick(SMOOTH), *classifier(3))
    return graph, fields((pick([2, 3, 5, 9]), long))


def wide_hidden_layer(pick, long):
    middle = pick([layers.Scale(), layers.LayerNorm(), layers.BatchNorm(), layers.Prelu()])
    graph = chain(layers.Dense(units=long), pick(SMOOTH), middle, *classifier(pick([3, 7])))
    return graph, fields((pick([3, 4, 7]), pick([3, 6])))


def many_rows(pick, long):
    norm = pick([layers.BatchNorm(), layers.LayerNorm()])
    graph = chain(layers.Dense(units=pick([3, 6]), bias=False), norm, pick(SMOOTH), *classifier(3))
    return graph, fields((long, pick([2, 5])))


def many_classes(pick, long):
    graph = chain(layers.Dense(units=pick([3, 16])), pick(SMOOTH), *classifier(long))
    return graph, fields((pick([2, 3, 9]), 5))


def long_product(pick, long):
    rows, inner = pick([1, 2]), pick([2, 3])
    product = layers.Scale(), (layers.Matmul(), "last", "other"), layers.Flatten()
    other = {"other": Spec((rows, long, 3), "float32")}
    return chain(*product, layers.Scale(), *classifier(3)), fields((rows, inner, long)) | other


def large_images(pick, long):
    height = pick([61, 96, 150])
    norm = pick([layers.BatchNorm(), layers.GroupNorm(groups=2), layers.LayerNorm()])
    convs = [layers.Conv(filters=4, kernel=pick([1, 3]), padding="same", bias=False) for _ in "ab"]
    pool = pick([layers.GlobalAvgPool(), layers.GlobalMaxPool()])
    graph = chain(convs[0], norm, pick(SMOOTH), convs[1], pool, *classifier(3))
    return graph, fields((2, height, long // height, pick([1, 3])))


def long_sequences(pick, long):
    norm = pick([layers.LayerNorm(), layers.RmsNorm(), layers.Scale(bias=True)])
    pool = pick([layers.GlobalAvgPool(), layers.GlobalMaxPool()])
    embed = layers.Embed(vocab=long, units=pick([3, 8]))
    return chain(embed, norm, pool, *classifier(3)), fields((2, long), x_dtype="int32")


def transformer(pick, long):
    attention = layers.Attention(heads=2, causal=pick([True, False]), bias=False)
    block = layers.Dense(units=8), layers.RmsNorm(), attention, (layers.Add(), "last", "n0")
    time = long // 100  # its scores are a square of this
    return chain(*block, *classifier(5)), fields((1, time, 3), y=(1, time))


FAMILIES = [
    *(many_features, wide_hidden_layer, many_rows, many_classes),
    *(long_product, large_images, long_sequences, transformer),
]


def large_net(seed):
    """A graph and its fields. Consecutive seeds go through the families in turn."""
    draw = random.Random(seed)
    return FAMILIES[seed % len(FAMILIES)](draw.choice, draw.randrange(33_000, 70_000))


def whole_image_conv(o, p, x):
    """A convolution with `same` padding, one tap at a time: the definition's loops are too slow."""
    half, (height, width) = o.kernel // 2, x.shape[1:3]
    x = np.pad(x, [(0, 0), (half, half), (half, half), (0, 0)])
    taps = np.ndindex(o.kernel, o.kernel)
    return sum(x[:, i : i + height, j : j + width] @ p["weight"][i, j] for i, j in taps)


IN_TRAINING = {
    "conv": whole_image_conv,
    "batch_norm": lambda o, p, x: affine(p, standardised(x, tuple(range(x.ndim - 1)), o.eps)),
}


def numpy_loss(graph, params, batch):
    """The last layer's output in the training phase, with no JAX involved."""
    values = dict(batch)
    for node in graph.nodes:
        own = {k.partition(".")[2]: v for k, v in params.items() if k.startswith(f"{node.name}.")}
        definition = (DEFINITIONS | IN_TRAINING)[node.layer.to_dict()["type"]]
        values[node.name] = definition(node.layer, own, *(values[name] for name in node.inputs))
    return values[graph.nodes[-1].name]
