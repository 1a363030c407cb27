"""Small uses of every registered layer. The contract test runs them all.

The first example of each type also appears in docs/layers.md. The sizes of an input all differ, so
that a mixed-up axis cannot go unnoticed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from singax.layers import LAYERS, Layer


@dataclass(frozen=True)
class Field:
    """An input: whole numbers below ``count``, else uniform in ``between``, else normal."""

    shape: tuple[int, ...]
    count: int | None = None
    between: tuple[float, float] | None = None

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if self.count:
            every = np.arange(np.prod(self.shape), dtype=np.int32) % self.count
            return rng.permutation(every).reshape(self.shape)
        if self.between:
            return rng.uniform(*self.between, self.shape)
        return rng.normal(size=self.shape)


class Example:
    """A layer as a job file writes it, and its inputs.

    Args:
        training: Run it in the training phase.
        padded: What it does with a padded sequence: the same as with that sequence "alone", it is
            "refused", or "other", which needs a test of its own.
        tolerance: How close it comes to its definition in float64.
    """

    def __init__(
        self,
        text: str,
        *inputs: Field,
        training: bool = False,
        padded: str = "alone",
        tolerance: float = 1e-10,
    ) -> None:
        self.text, self.inputs = f"{{type: {text}}}", inputs
        self.training, self.padded, self.tolerance = training, padded, tolerance
        self.options: dict[str, Any] = yaml.safe_load(self.text)
        self.type: str = self.options["type"]

    @property
    def layer(self) -> Layer:
        return LAYERS.parse(self.options)

    @property
    def is_sequence(self) -> bool:
        return self.inputs[0].shape[:2] == (BATCH, TIME)

    def __repr__(self) -> str:
        return f"{self.text[7:-1]} on {'x'.join(map(str, self.inputs[0].shape))}"


BATCH, TIME = 3, 9
ROWS = Field((BATCH, 4))
SEQUENCE = Field((BATCH, TIME, 4))
POSITIVE = Field(SEQUENCE.shape, between=(0.5, 2))
TOKENS = Field((BATCH, TIME), count=4)
IMAGE = Field((BATCH, 7, 6, 4))
VOLUME = Field((2, 5, 4, 6, 3))
SCORE = Field((BATCH, TIME, 1))
BITS = Field((BATCH, TIME), count=2)
PAIRED = (
    Field((6, 2), between=(-0.7, 0.7)),
    Field((6, 2), between=(-0.7, 0.7)),
    Field((6,), count=2),
)
MATRIX = "[[1, 0.5, 0, 0], [0, 1, 0, 0.2], [0.1, 0, 2, 0], [0, 0, 0.3, 1]]"
# jax.nn.dot_product_attention takes its softmax in float32, whatever its inputs.
FLOAT32 = 1e-6

EXAMPLES = [
    Example("dense, units: 5", SEQUENCE),
    Example("dense, units: 5, bias: false", ROWS),
    Example("conv, filters: 5, kernel: 3", IMAGE),
    Example("conv, filters: 6, kernel: [3, 2], stride: [2, 1], padding: same, groups: 2", IMAGE),
    Example("conv, filters: 2, kernel: 2, bias: false", VOLUME),
    Example("conv, filters: 5, kernel: 3, stride: 2, padding: 1", SEQUENCE),
    Example("conv, filters: 5, kernel: 2, dilation: 2, padding: [[2, 0]]", SEQUENCE),
    Example("conv, filters: 5, kernel: 3, padding: valid", SEQUENCE),
    Example("conv, filters: 5, kernel: 2, padding: 2", SEQUENCE),
    Example("conv, filters: 5, kernel: 3, stride: 2, padding: same", SEQUENCE, padded="refused"),
    Example("conv_transpose, filters: 5, kernel: [4, 3], stride: 2, padding: same", IMAGE),
    Example("conv_transpose, filters: 6, kernel: 3, dilation: 2, groups: 2, padding: 1", SEQUENCE),
    Example("conv_transpose, filters: 2, kernel: 3, stride: 3, output_padding: 2", SEQUENCE),
    Example("max_pool, kernel: 2", IMAGE),
    Example("max_pool, kernel: [3, 2], stride: 2, padding: 1, ceil: true", IMAGE),
    Example("max_pool, kernel: 3, stride: 2, padding: 1", SEQUENCE),
    Example("max_pool, kernel: 3, stride: 3, padding: 1, ceil: true", SEQUENCE),
    Example("avg_pool, kernel: 3, stride: 2, padding: 1, ceil: true", IMAGE),
    Example("avg_pool, kernel: 2", SEQUENCE),
    Example("avg_pool, kernel: 4, stride: 3, padding: 1, ceil: true", SEQUENCE),
    Example("global_avg_pool", IMAGE),
    Example("global_avg_pool", SEQUENCE),
    Example("global_max_pool", IMAGE),
    Example("global_max_pool", SEQUENCE),
    Example("global_max_pool, keep_dims: true", SEQUENCE),
    Example("global_avg_pool, keep_dims: true", IMAGE),
    Example("spp, levels: 3", IMAGE),
    Example("spp, levels: 2, by_channel: true", IMAGE),
    Example("spp, levels: 2, operation: mean", SEQUENCE, padded="refused"),
    Example("batch_norm", SEQUENCE),
    Example("batch_norm", IMAGE, training=True),
    Example("batch_norm, scale: false, bias: false, debias: true", ROWS),
    Example("layer_norm", SEQUENCE),
    Example("layer_norm, scale: false, bias: false, eps: 0.1", ROWS),
    Example("rms_norm", SEQUENCE),
    Example("group_norm, groups: 2", IMAGE),
    Example("group_norm, groups: 2", SEQUENCE),
    Example("mvn", SEQUENCE),
    Example("mvn, across_channels: true, normalize_variance: false", IMAGE),
    Example("lrn, size: 3, alpha: 0.5, k: 2", IMAGE),
    Example("lrn, size: 3, alpha: 0.5, region: within_channel", IMAGE),
    Example("lrn, size: 3, alpha: 0.5, region: within_channel", SEQUENCE),
    Example("scale, bias: true", SEQUENCE),
    Example("scale, axis: [1, 3]", IMAGE),
    Example("scale", SEQUENCE, ROWS),
    Example("scale, axis: 1", SEQUENCE, SCORE),
    Example("bias", SEQUENCE),
    Example("bias, axis: []", ROWS),
    Example("bias", IMAGE, ROWS),
    Example("dropout, rate: 0.25", SEQUENCE),
    Example("dropout", ROWS, training=True),
    Example("stochastic_depth", SEQUENCE),
    Example("stochastic_depth, rate: 0.5", ROWS, training=True),
    Example("relu", SEQUENCE),
    Example("leaky_relu, negative_slope: 0.2", SEQUENCE),
    Example("prelu", SEQUENCE),
    Example("prelu, shared: true", ROWS),
    Example("elu, alpha: 0.5", SEQUENCE),
    Example("gelu", SEQUENCE),
    Example("gelu, approximate: true", ROWS),
    Example("silu", SEQUENCE),
    Example("softplus", SEQUENCE),
    Example("tanh", SEQUENCE),
    Example("scaled_tanh", SEQUENCE),
    Example("sigmoid", SEQUENCE),
    Example("softmax", SEQUENCE),
    Example("softmax, axis: 1", SEQUENCE),
    Example("identity", SEQUENCE),
    Example("stop_gradient", SEQUENCE),
    Example("abs", SEQUENCE),
    Example("threshold, threshold: 0.25", SEQUENCE),
    Example("clamp, min: -0.5, max: 1", SEQUENCE),
    Example("exp, base: 2, scale: 0.5, shift: 1", SEQUENCE),
    Example("log, base: 10, scale: 2, shift: 0.5", POSITIVE),
    Example("power, power: 3, scale: 0.5, shift: 0.25", SEQUENCE),
    Example("power, power: -0.5", POSITIVE),
    Example("add", SEQUENCE, SEQUENCE, SEQUENCE),
    Example("eltwise, coefficients: [1, -0.5]", SEQUENCE, SEQUENCE),
    Example("eltwise, operation: product", ROWS, ROWS, ROWS),
    Example("eltwise, operation: max", ROWS, ROWS),
    Example("math, function: divide", POSITIVE, Field(SCORE.shape, between=(0.5, 2))),
    Example("math, function: sin", SEQUENCE),
    Example("matmul", IMAGE, Field((BATCH, 7, 4, 5))),
    Example("concat", SEQUENCE, SCORE),
    Example("concat, axis: 1", SEQUENCE, Field((BATCH, 2, 4))),
    Example("flatten", IMAGE),
    Example("flatten", SEQUENCE, padded="other"),
    Example("reshape, shape: [0, 2, -1]", SEQUENCE),
    Example("reshape, shape: [-1, 3]", SEQUENCE, padded="refused"),
    Example("permute, order: [0, 3, 1, 2]", IMAGE),
    Example("permute, order: [2, 1]", SEQUENCE, padded="refused"),
    Example("slice, start: 1, stop: 3", SEQUENCE),
    Example("slice, axis: 1, start: 1, stop: -1, step: 2", SEQUENCE),
    Example("slice, axis: 1, start: -2", SEQUENCE, padded="refused"),
    Example("split, points: [1, 3]", SEQUENCE),
    Example("split, axis: 1, parts: 3", SEQUENCE, padded="refused"),
    Example("tile, repeats: 2", SEQUENCE),
    Example("tile, repeats: 2, axis: 1", SEQUENCE),
    Example("gather", SEQUENCE, Field((BATCH, 5), count=TIME), padded="refused"),
    Example("upsample", IMAGE),
    Example("upsample, scale: [2, 3], mode: bilinear", IMAGE),
    Example("upsample, scale: 3, mode: linear", SEQUENCE),
    Example("crop, size: [4, 2]", IMAGE),
    Example("crop, offset: [2, 0]", IMAGE, Field((BATCH, 5, 2, 1))),
    Example("crop, size: 2, offset: 1", SEQUENCE),
    Example("crop, size: 2", SEQUENCE, padded="refused"),
    Example("pad, padding: [1, [0, 2]], mode: reflect", IMAGE),
    Example("pad, padding: [[1, 2]], value: 7", SEQUENCE),
    Example("pad, padding: 1, mode: edge", SEQUENCE, padded="refused"),
    Example("reduction, operation: mean, axis: 1", SEQUENCE),
    Example("reduction", SEQUENCE),
    Example("reduction, operation: min, axis: 1, keep_dims: true", SEQUENCE),
    Example("reduction, operation: max, axis: -1", SEQUENCE),
    Example("reduction, operation: abs_sum, axis: [1, 3]", IMAGE),
    Example("reduction, operation: square_sum", ROWS),
    Example("argmax", SEQUENCE),
    Example("argmax, axis: 1, top_k: 4", SEQUENCE),
    Example("embed, vocab: 4, units: 5", TOKENS),
    Example("piecewise_embed, units: 2, bins: 7", ROWS, padded="other"),
    Example("embed, vocab: 4, units: 5, padding: 2", TOKENS, padded="other"),
    Example("embed, vocab: 4, units: 5, bias: true", TOKENS),
    Example("parameter, shape: [2, 5]", ROWS),
    Example("one_hot, classes: 5", TOKENS),
    Example("position_embed, max_length: 16", SEQUENCE),
    Example("position_embed, max_length: 16, offset: 2", SEQUENCE),
    Example("position_embed, mode: sinusoidal", Field((BATCH, TIME, 5))),
    Example("position_embed_2d, grid: [3, 3]", SEQUENCE, Field((BATCH, 2, 4, 4)), padded="refused"),
    Example("position_embed_2d, grid: [3, 3]", Field((2, 9, 4)), Field((2, 3, 3, 4))),
    Example("mask", SEQUENCE, Field((BATCH,), count=TIME), padded="other"),
    Example("mask", SEQUENCE, BITS, padded="other"),
    Example("first", SEQUENCE),
    Example("last", SEQUENCE),
    Example("rnn, units: 5", SEQUENCE),
    Example("gru, units: 5, bidirectional: true", SEQUENCE),
    Example("lstm, units: 5, bidirectional: true", SEQUENCE),
    Example("lstm, units: 4, expose_state: true", SEQUENCE, ROWS, ROWS),
    Example("lstm, units: 5, resets: true, static: true", SEQUENCE, Field(BITS.shape), ROWS),
    Example("attention, heads: 2, causal: true", SEQUENCE, tolerance=FLOAT32),
    Example("attention, heads: 2, bias: false", SEQUENCE, tolerance=FLOAT32),
    Example(
        "attention, heads: 4, kv_heads: 2, head_units: 6, rotary: true, causal: true, "
        "output_bias: false, dropout: 0.5",
        SEQUENCE,
        tolerance=FLOAT32,
    ),
    Example(
        "attention, heads: 2, units: 7, head_units: 5",
        SEQUENCE,
        Field((BATCH, 8, 6)),
        tolerance=FLOAT32,
    ),
    Example("rbm, units: 5", ROWS),
    Example("softmax_loss", SEQUENCE, TOKENS),
    Example(
        "softmax_loss, label_smoothing: 0.1, class_weights: [1, 2, 0.5, 3], ignore: 2",
        SEQUENCE,
        TOKENS,
    ),
    Example("softmax_loss", ROWS, Field(ROWS.shape, between=(0, 0.5))),
    Example(f"infogain_loss, matrix: {MATRIX}", SEQUENCE, TOKENS),
    Example("softmax_loss, ignore: 2, average_over: all, scale: 3", SEQUENCE, TOKENS),
    Example("nll_loss", POSITIVE, TOKENS),
    Example("mean_loss", SEQUENCE),
    Example("mean_loss, average_over: rows", IMAGE),
    Example("hinge_loss", SEQUENCE, TOKENS),
    Example("hinge_loss, norm: l2", SCORE, BITS),
    Example("sigmoid_loss", SEQUENCE, Field(SEQUENCE.shape, between=(0, 1))),
    Example("sigmoid_loss, positive_weight: 3, ignore: 2", SCORE, Field(BITS.shape, count=3)),
    Example("dice_loss", IMAGE, Field(IMAGE.shape[:3], count=4)),
    Example("dice_loss, ignore: 4, smooth: 0.1", IMAGE, Field(IMAGE.shape[:3], count=5)),
    Example("dice_loss, ignore: 2", Field((BATCH, 7, 6, 1)), Field(IMAGE.shape[:3], count=3)),
    Example("dice_loss, task: multilabel", IMAGE, Field(IMAGE.shape, count=2)),
    Example("mse_loss", SEQUENCE, SEQUENCE),
    Example("mse_loss", Field((BATCH, 1)), Field((BATCH,))),
    Example("euclidean_loss", SEQUENCE, SEQUENCE),
    Example("huber_loss, delta: 0.5", SEQUENCE, SEQUENCE),
    Example("contrastive_loss", *PAIRED),
    Example("contrastive_loss, margin: 0.8, legacy: true", *PAIRED),
    Example("accuracy", SEQUENCE, TOKENS),
    Example("accuracy, top_k: 2, ignore: 0", SEQUENCE, TOKENS),
    Example("accuracy, threshold: 0.5", SCORE, BITS),
    Example("precision", SEQUENCE, TOKENS),
    Example("precision", SCORE, BITS),
    Example("recall, average: binary, positive: 2", SEQUENCE, TOKENS),
    Example("recall, ignore: 3", SEQUENCE, TOKENS),
    Example("f1", SEQUENCE, TOKENS),
    Example("f1, average: micro", SEQUENCE, TOKENS),
    Example("iou", IMAGE, Field(IMAGE.shape[:3], count=4)),
    Example("iou, ignore: 3, average: weighted", SEQUENCE, TOKENS),
    Example("iou", SCORE, BITS),
    Example("auc", SCORE, BITS),
    Example("auc", SEQUENCE, TOKENS),
    Example("perplexity, ignore: 0", SEQUENCE, TOKENS),
    Example("mae", SEQUENCE, SEQUENCE),
    Example("rmse", SEQUENCE, SEQUENCE),
    Example("r2", SEQUENCE, SEQUENCE),
]
FIRST_EXAMPLES = {example.type: example for example in reversed(EXAMPLES)}
