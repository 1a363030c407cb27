"""Seeded random nets, made of the patterns that the compiler's passes look for."""

import random

import jax
import jax.numpy as jnp
import numpy as np

from singax import Graph, Node, ParamOptions, layers
from singax.compiler.fusion.loss import MIN_CLASSES
from singax.layers.layer import Spec

ROWS, TIME, WIDTH = 4, 5, 4
SEQUENCES = {
    "x": Spec((ROWS, TIME, WIDTH), "float32"),
    "tokens": Spec((ROWS, TIME), "int32"),
    "valid": Spec((ROWS, TIME), "int32"),
    "y": Spec((ROWS, TIME), "int32"),
}
IMAGES = {"x": Spec((ROWS, WIDTH, WIDTH, WIDTH), "float32")}
ACTIVATIONS = (
    *(layers.Relu(), layers.Gelu(), layers.Gelu(approximate=True), layers.Silu()),
    *(layers.Sigmoid(), layers.Tanh(), layers.Clamp(min=0, max=6)),
)


class Builder:
    """Grows a net whose ``edges`` all have one shape, so that any two can be combined."""

    def __init__(self, seed, settings):
        self.random, self.settings = random.Random(seed), settings
        self.nodes, self.edges, self.outputs, self.options = [], [], [], {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def edge(self):
        return self.edges[-1] if self.chance(0.6) else self.pick(*self.edges)

    def add(self, layer, *inputs, **options):
        for key, values in self.settings.items():
            if self.chance(0.2):
                self.options[key] = self.pick(*values)
        name = f"{type(layer).__name__.lower()}{len(self.nodes)}"
        frozen = self.chance(0.1) and not options.get("params")
        self.nodes.append(Node(name, layer, inputs, frozen=frozen, **self.options, **options))
        return name

    def maybe(self, layer, x, **options):
        return self.add(layer, x, **options) if self.chance() else x

    def join(self, layer, *inputs):
        return self.add(layer, *self.random.sample(inputs, len(inputs)))

    def dense(self, x):
        earlier = [n.name for n in self.nodes if type(n.layer) is layers.Dense and not n.params]
        params = {}
        if earlier and self.chance(0.3):
            owner = f"{self.pick(*earlier)}.weight"
            params["weight"] = ParamOptions(share=owner, transpose=self.chance())
        return self.add(layers.Dense(units=WIDTH, bias=self.chance()), x, params=params)

    def tail(self, x, **options):
        """Some of the layers that may fuse with the one before them."""
        affine = self.pick(layers.BatchNorm(), layers.Scale(bias=self.chance()), None, None, None)
        if affine is not None:
            x = self.add(affine, x, **(options if type(affine) is layers.BatchNorm else {}))
        x = self.maybe(layers.Dropout(rate=0.3), x)
        x = self.join(layers.Add(), x, self.edge()) if self.chance(0.6) else x
        return self.maybe(self.pick(*ACTIVATIONS, *[layers.LayerNorm(), layers.RmsNorm()] * 3), x)

    def gate(self, x):
        factor = self.add(self.pick(*ACTIVATIONS), self.dense(x))
        return self.join(layers.Eltwise(operation="product"), factor, self.pick(x, self.dense(x)))

    def excite(self, x):
        squeezed = self.dense(self.add(layers.GlobalAvgPool(), x))
        return self.add(layers.Scale(), x, self.add(layers.Sigmoid(), squeezed))

    def attend(self, x):
        cross = self.chance(0.25)
        layer = layers.Attention(
            heads=2,
            kv_heads=self.pick(1, 2),
            causal=self.chance(0.3),
            rotary=not cross and self.chance(0.3),
            dropout=self.pick(0, 0.3),
            bias=self.chance(),
        )
        return self.add(layer, x, self.edge()) if cross else self.add(layer, x)

    def recur(self, x):
        both = self.chance()
        cell = self.pick(layers.Lstm, layers.Gru)
        return self.add(cell(units=WIDTH // 2 if both else WIDTH, bidirectional=both), x)

    def source(self):
        if self.chance():
            return self.add(layers.Mask(), "x", "valid") if self.chance(0.7) else "x"
        tokens = self.add(layers.Mask(), "tokens", "valid") if self.chance(0.3) else "tokens"
        embed = layers.Embed(
            vocab=4, units=WIDTH, padding=self.pick(0, 2, None), bias=self.chance()
        )
        x = self.add(embed, tokens)
        return self.recur(x) if self.chance(0.3) else self.maybe(layers.PositionEmbed(), x)

    def classify(self, x):
        logits = self.add(layers.Dense(units=MIN_CLASSES, bias=self.chance()), x)
        labels = self.add(layers.Mask(), "y", "valid") if self.chance(0.3) else "y"
        loss = layers.SoftmaxLoss(
            ignore=self.pick(None, 1),
            label_smoothing=self.pick(0, 0.1),
            average_over=self.pick("counted", "all", "rows"),
        )
        metrics = layers.Accuracy(top_k=500, ignore=2), layers.Perplexity(), layers.F1(ignore=1)
        readers = [loss, *self.random.sample(metrics, self.pick(0, 1, 3))]
        self.random.shuffle(readers)
        return [self.add(reader, logits, labels) for reader in readers]

    def sequence_net(self):
        self.edges += [self.source() for _ in range(self.pick(1, 2))]
        for _ in range(self.pick(2, 3, 4)):
            x = self.maybe(self.pick(layers.LayerNorm(), layers.RmsNorm()), self.edge())
            body = self.pick(*[self.attend, self.dense] * 4, self.gate, self.gate, self.excite)
            self.edges.append(self.tail(body(x)))
        x, head = self.edges[-1], self.pick("class", "token", "token", "pool", "regress")
        if head == "class":
            self.outputs += self.classify(x)
        elif head == "token":
            first = self.add(layers.Slice(axis=1, stop=self.pick(1, 2)), x)
            self.outputs.append(self.maybe(layers.Flatten(), first))
        elif head == "pool":
            pool = self.pick(layers.Last(), layers.GlobalAvgPool(), layers.Flatten())
            pool = layers.GlobalMaxPool() if self.chance() else pool
            self.outputs.append(self.add(pool, x))
        else:
            self.outputs.append(self.add(layers.MseLoss(), x, self.pick(*self.edges[:-1])))
        return SEQUENCES

    def image_net(self):
        self.edges.append("x")
        layout = {"channels": self.pick("first", "last")}
        for _ in range(self.pick(2, 3)):
            kind, size = self.pick(layers.Conv, layers.ConvTranspose), self.pick(1, 3)
            conv = kind(filters=WIDTH, kernel=size, padding="same", groups=self.pick(1, 1, WIDTH))
            x = self.add(conv, self.edge(), **layout)
            x = self.maybe(layers.GroupNorm(groups=2), x, **layout)
            x = self.tail(x, **layout)
            if self.chance(0.3):
                pool = layers.MaxPool(kernel=3, stride=1, padding=1)
                x = self.maybe(layers.Relu(), self.add(pool, x, **layout))
            self.edges.append(self.excite(x) if self.chance(0.3) else x)
        self.outputs.append(self.edges[-1])
        return IMAGES


def random_net(seed, **settings):
    """A graph, its fields and the layers to compute. ``settings`` lists values for node options."""
    builder = Builder(seed, {"remat": (None, None, "a", "b"), **settings})
    fields = builder.image_net() if builder.chance(0.25) else builder.sequence_net()
    if builder.chance(0.3):
        builder.outputs.append(builder.pick(*builder.nodes).name)
    return Graph(builder.nodes), fields, list(dict.fromkeys(builder.outputs))


def behaviour(net, outputs, phase, seed):
    """``gradients, (outputs, state)``, at random weights and on a random batch."""
    rng = np.random.default_rng(seed)
    given = {k: rng.normal(0, 0.5, p.shape).astype("f") for k, p in net.parameters.items()}
    state = {k: rng.uniform(0.5, 2, s.shape).astype("f") for k, s in net.state.items()}
    given["x"] = rng.normal(size=net.fields["x"].shape).astype("f")
    whole = {k: rng.integers(0, 4, (ROWS, TIME), "int32") for k in ("tokens", "y")}
    whole["valid"] = np.int32([[1] * 5, [0] * 5, [0, 1, 1, 0, 1], [1, 1, 1, 0, 0]])

    def score(given, state, whole):
        batch = whole | {"x": given["x"]}
        options = {"phase": phase, "key": jax.random.key(1), "layers": outputs}
        found, state = net.apply(given, state, batch, **options)
        return sum(jnp.sin(y / 9 + 1).sum() for y in jax.tree.leaves(found)), (found, state)

    return jax.device_get(jax.jit(jax.grad(score, has_aux=True))(given, state, whole))
