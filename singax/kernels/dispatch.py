"""`Kernels`: the operations that layers call."""

import copy
from functools import partial
from typing import Self

import jax
import numpy as np
from jax import Array

from singax.kernels.operations import (
    attention,
    batch_norm,
    bernoulli,
    channels,
    conv,
    conv_transpose,
    dense,
    group_norm,
    layer_norm,
    pool,
    recurrent,
    softmax_loss,
)
from singax.kernels.operations.attention import cached
from singax.kernels.operations.attention.cached import KeyValueCache
from singax.kernels.operations.epilogue import Activation
from singax.kernels.operations.recurrent import Carry
from singax.kernels.operations.window import Padding, Sizes, Window
from singax.kernels.selection import Selection


class Kernels(Selection):
    """Runs the expensive operations of layers, with the best kernel for each shape.

    >>> kernels = Kernels("reference")
    >>> with kernels.recording() as made:
    ...     y = kernels.dense(np.ones((8, 3), "float32"), np.ones((3, 5), "float32"), None)
    >>> made
    [Choice(operation='dense float32 [8,3] [3,5] - relu=False', kernel='reference')]

    Args:
        mode: ``"auto"`` selects by a cost model, so that identical runs give identical results.
            ``"timed"`` benchmarks the candidates and caches their times on disk. ``"reference"``
            uses only plain JAX.
        workspace: The most scratch memory, in bytes, that a kernel may use.
        pinned: Kernel names by operation string, so that a resumed run repeats its recorded
            choices.
        mesh: The device mesh, with the batch sharded over its ``"data"`` axis.
        platform: The platform that the program will run on. By default JAX's default backend.
    """

    _mask: Array | None = None

    def skipping(self, mask: Array | None) -> Self:
        """A view whose `dense` and `attention` may give zeros where ``[batch, time]`` is masked.

        The caller promises that nothing reads those results, and so that their gradient is zero.
        """
        view = copy.copy(self)
        view._mask = mask
        return view

    def _needed(self, x: Array) -> Array | None:
        """The mask of the rows of ``x`` whose results are needed, or None for all."""
        return self._mask if self._mask is not None and self._mask.shape == x.shape[:-1] else None

    def conv(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        groups: int,
        residual: Array | None = None,
        activation: Activation | None = None,
        relu: bool = False,
    ) -> Array:
        """Convolution and its epilogue: ``activation(conv(x, weight) + bias + residual)``.

        ``x`` is ``[batch, *sizes, in]`` and ``weight`` is ``[*kernel, in / groups, out]``.
        """
        activation = _with_relu(activation, relu)
        window = Window(x.shape[1:-1], weight.shape[:-2], stride, padding, dilation)
        return self._run(conv.operation(x, weight, bias, residual, window, groups, activation))

    def conv_transpose(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        stride: Sizes,
        crop: Padding,
        dilation: Sizes,
        groups: int,
        residual: Array | None = None,
        activation: Activation | None = None,
    ) -> Array:
        """Transposed convolution, with the epilogue and the layouts of `conv`.

        ``crop`` is cut from each side of the full output. A negative number extends it.
        """
        describe = partial(conv_transpose.operation, stride=stride, crop=crop, dilation=dilation)
        return self._run(describe(x, weight, bias, residual, groups=groups, activation=activation))

    def max_pool(self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
        """Max pooling of ``[batch, *sizes, channels]``.

        The first of equal maxima gets the gradient, and a NaN propagates.
        """
        return self._run(pool.max_operation(x, kernel=kernel, stride=stride, padding=padding))

    def avg_pool(
        self, x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
    ) -> Array:
        """Average pooling of ``[batch, *sizes, channels]``.

        ``counted`` is the part of the padding that counts in the divisor.
        """
        return self._run(
            pool.avg_operation(x, kernel=kernel, stride=stride, padding=padding, counted=counted)
        )

    def batch_norm(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        *,
        eps: float,
        residual: Array | None = None,
        activation: Activation | None = None,
        relu: bool = False,
    ) -> tuple[Array, Array, Array]:
        """Training-mode batch norm: ``activation(normalised x * scale + bias + residual)``.

        Returns:
            The output, and the batch's mean and biased variance over all axes but the last. The
            statistics are at least float32, and carry no gradient.
        """
        activation = _with_relu(activation, relu)
        axis = self._axes if self._shards > 1 else None
        y, *statistics = self._run(
            batch_norm.operation(
                x, scale, bias, eps=eps, residual=residual, activation=activation, axis=axis
            )
        )
        return y, *jax.lax.stop_gradient(statistics)

    def group_norm(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        *,
        groups: int,
        eps: float,
        residual: Array | None = None,
        activation: Activation | None = None,
    ) -> Array:
        """Group norm: ``activation(normalised x * scale + bias + residual)``.

        The statistics are over all positions of one example, and a group of adjacent channels.
        """
        return self._run(
            group_norm.operation(
                x, scale, bias, residual, groups=groups, eps=eps, activation=activation
            )
        )

    def layer_norm(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        *,
        eps: float,
        centred: bool = True,
        valid: Array | None = None,
        residual: Array | None = None,
        kept: Array | None = None,
        rate: float = 0.0,
        return_sum: bool = False,
    ) -> Array | tuple[Array, Array]:
        """Layer norm of ``dropout(x) + residual`` over the last axis; RMS norm unless ``centred``.

        Dropout zeroes the values that are not ``kept``, and divides the rest by ``1 - rate``. Where
        ``valid``, which lacks the last axis, is false, the output is ``bias``.

        Returns:
            The output, or with ``return_sum`` a pair of it and the sum that was normalised.
        """
        options = {"eps": eps, "centred": centred, "rate": rate, "return_sum": return_sum}
        return self._run(layer_norm.operation(x, scale, bias, residual, kept, valid, **options))

    def bernoulli(self, keys: Array, p: float, size: int) -> Array:
        """``jax.random.bernoulli(key, p, (size,))`` in float32 for each example's key, stacked."""
        if not bernoulli.is_standard(keys):
            return bernoulli.draw(keys, p, size)
        return self._run(bernoulli.operation(keys, p, size))

    def global_avg_pool(self, x: Array) -> Array:
        """The mean over all positions: ``[batch, *sizes, channels]`` to ``[batch, channels]``."""
        return self._run(channels.pool_operation(x))

    def scale(self, x: Array, factor: Array, *, sigmoid: bool = False) -> Array:
        """``x * factor``, or ``x * sigmoid(factor)``, at every position.

        ``factor`` is ``[channels]``, or ``[batch, channels]`` for each example.
        """
        return self._run(channels.scale_operation(x, factor, sigmoid))

    def shift(self, x: Array, offset: Array) -> Array:
        """``x + offset``, where ``offset`` has the shape of one example."""
        return self._run(channels.shift_operation(x, offset))

    def dense(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        *,
        residual: Array | None = None,
        activation: Activation | None = None,
        gate: Array | None = None,
        transposed: bool = False,
        relu: bool = False,
    ) -> Array:
        """A dense layer and its epilogue: ``activation(x @ weight + bias + residual) * gate``.

        ``x`` is ``[batch, ..., in]`` and ``weight`` is ``[in, out]``, or ``[out, in]`` if
        ``transposed``.
        """
        activation = _with_relu(activation, relu)
        return self._run(
            dense.operation(
                x, weight, bias, residual, activation, gate, transposed, self._needed(x)
            )
        )

    def dense_softmax_loss(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        labels: Array,
        weights: Array,
        *,
        class_weights: Array | None = None,
        smoothing: float = 0.0,
        transposed: bool = False,
        ranked: bool = False,
    ) -> tuple[Array, softmax_loss.Ranking | None]:
        """The softmax cross-entropy of `dense`'s output against class indices, summed over rows.

        ``labels`` and ``weights`` are ``[batch, ...]``. A row with a negative label is left out.

        Returns:
            The weighted sum. If ``ranked``, also what metrics need to know of each row's logits.
        """
        operands = x, weight, bias, labels, weights, class_weights
        totals, ranking = self._run(
            softmax_loss.operation(
                *operands, smoothing=smoothing, transposed=transposed, ranked=ranked
            )
        )
        return totals.sum(), ranking

    def lstm(
        self,
        x: Array,
        weight_in: Array,
        weight_hidden: Array,
        bias: Array,
        carry: Carry,
        *,
        mask: Array | None = None,
        table: Array | None = None,
    ) -> tuple[Array, Carry]:
        """Run an LSTM over ``[batch, time, features]``, and return its outputs and final ``(h, c)``.

        The weights' columns are the gates i, f, g and o, as in PyTorch. Where ``mask``
        (``[batch, time]``) is false, a step keeps the state and outputs 0. With an embedding
        ``table``, ``x`` is ``[batch, time]`` token ids, and the inputs are their rows of it.
        """
        weights = weight_in, weight_hidden, bias
        return self._run(recurrent.lstm_operation(x, weights, carry, mask, table))

    def gru(
        self,
        x: Array,
        weight_in: Array,
        weight_hidden: Array,
        bias: Array,
        hidden_bias: Array,
        h: Array,
        *,
        mask: Array | None = None,
        table: Array | None = None,
    ) -> tuple[Array, Array]:
        """Run a GRU as `lstm` runs an LSTM, and return its outputs and final ``h``.

        The weights' columns are the gates r, z and n, as in PyTorch. ``hidden_bias`` is that of n.
        """
        weights = weight_in, weight_hidden, bias
        return self._run(recurrent.gru_operation(x, weights, hidden_bias, h, mask, table))

    def attention(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        *,
        heads: int,
        kv_heads: int | None = None,
        causal: bool = False,
        mask: Array | None = None,
        rotation: Array | np.ndarray | None = None,
        dropout: float = 0.0,
        seeds: Array | None = None,
    ) -> Array:
        """Scaled dot-product attention. A query that sees no key gives zeros.

        Args:
            query: ``[batch, queries, heads * size]``, which is also the result's shape. Without
                ``key`` and ``value``, it holds all three side by side.
            key: ``[batch, keys, kv_heads * size]``, as is ``value``.
            mask: ``[batch, keys]`` booleans, false for the keys that get no attention.
            rotation: ``[keys, size]``, the cosines and then the sines of each position's rotary
                angles. Masked keys take no position. It gets no gradient.
            seeds: For ``dropout``, random uint32 of shape ``[batch, queries, heads]``.
        """
        operands = query, key, value, mask, rotation, seeds
        kv_heads, skip = kv_heads or heads, mask is not None and mask is self._needed(query)
        return self._run(
            attention.operation(
                *operands, heads=heads, kv_heads=kv_heads, causal=causal, dropout=dropout, skip=skip
            )
        )

    def cached_attention(
        self,
        query: Array,
        key: Array,
        value: Array,
        cache: KeyValueCache,
        *,
        mask: Array | None = None,
        rotation: Array | np.ndarray | None = None,
    ) -> tuple[Array, KeyValueCache]:
        """Causal `attention` for the next positions of one sequence, and the cache with them added.

        The cache must have room for them. It cannot be differentiated.

        Args:
            query: ``[1, time, heads * size]``, which is also the result's shape.
            key: ``[1, time, kv_heads * size]``, as is ``value``.
            mask: ``[1, time]`` booleans, false for the positions that do not join the cache.
            rotation: As in `attention`, with a row for each position of the cache's pages.
        """
        operands = query, key, value, mask, self._needed(query), rotation, cache
        return self._run(cached.operation(*operands))


def _with_relu(activation: Activation | None, relu: bool) -> Activation | None:
    """Users' layers may pass ``relu=True`` for ``activation="relu"``."""
    if relu and activation:
        raise TypeError("give relu or activation, not both")
    return "relu" if relu else activation
