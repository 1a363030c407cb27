"""Fusing a large output layer with its softmax loss, and with the metrics that read its logits."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import InstanceOf, SkipValidation

from singax.compiler.fusion.folding import TransposedDense
from singax.compiler.fusion.rewrite import same_placement, tied_to
from singax.graph import Graph, Node
from singax.graph.node import edge
from singax.kernels.operations import dense, softmax_loss
from singax.kernels.operations.softmax_loss import Ranking
from singax.layers import F1, Accuracy, Dense, Perplexity, Precision, Recall, SoftmaxLoss, targets
from singax.layers.layer import Arrays, Context, Indices, Inputs, Param, Result, Spec
from singax.layers.measure import Loss, Metric, Sums, counted, mean_of

# With fewer classes the logits are small, and give the kernel's threads too little to share.
MIN_CLASSES = 1024

_METRICS = (Accuracy, Perplexity, Precision, Recall, F1)


class DenseSoftmaxLoss(Loss):
    """A dense layer and the readers of its logits, on the dense layer's input and the labels.

    Its outputs are the sums of ``loss``, and then of each of ``metrics``.
    """

    dense: InstanceOf[Dense]
    loss: InstanceOf[SoftmaxLoss]
    metrics: tuple[SkipValidation[Accuracy | Perplexity | Precision | Recall | F1], ...]

    @property
    def transposed(self) -> bool:
        return type(self.dense) is TransposedDense

    def _logits(self, x: Spec | Array) -> Spec:
        return Spec((*x.shape[:-1], self.dense.units), x.dtype)

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.dense.parameters(inputs[0])

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return self.loss.indices(self._logits(inputs[0]), inputs[1])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, labels = inputs
        if x.ndim == 2:  # as in `Dense`, whose output then has no mask
            x, context = context.filled(x), replace(context, masks=(None, *context.masks[1:]))
        operands, readers = (x, params["weight"], params.get("bias")), (self.loss, *self.metrics)
        if targets.is_distribution(self._logits(x), labels):
            logits = context.kernels.dense(*operands, transposed=self.transposed)
            return tuple(reader.sums((logits, labels), context) for reader in readers), state
        labels = labels.reshape(x.shape[:-1]).astype(jnp.int32)
        counts = [targets.not_ignored(labels, reader.ignore) for reader in readers]
        weights = [counted(labels.shape, context, each) for each in counts]
        # To the kernel, a negative label marks a row that nothing counts.
        needed = jnp.stack(weights).max(0) > 0
        labels = jnp.where(needed, jnp.where(labels < 0, self.dense.units, labels), -1)
        total, ranking = context.kernels.dense_softmax_loss(
            *operands,
            labels,
            weights[0],
            class_weights=self.loss.weight_of_classes(x.dtype),
            smoothing=self.loss.label_smoothing,
            transposed=self.transposed,
            ranked=bool(self.metrics),
        )
        sums = [self.loss.sums_with_total(total, labels, counts[0], self.dense.units, context)]
        for metric, own in zip(self.metrics, counts[1:], strict=True):
            assert ranking is not None
            sums.append(self._metric(metric, ranking, operands, labels, own, context))
        return tuple(sums), state

    def _metric(
        self,
        metric: Metric,
        ranking: Ranking,
        operands: tuple[Any, ...],
        labels: Array,
        counts: Array,
        context: Context,
    ) -> Sums:
        if isinstance(metric, Accuracy):
            tied = ranking.tied_before if metric.ties == "first" else ranking.tied_after
            return mean_of(ranking.above + tied < metric.top_k, context, counts)
        if isinstance(metric, Precision | Recall | F1):
            best = ranking.best.astype(jnp.int32)
            return metric.tallies(best, labels, counts, self.dense.units, context)
        return mean_of(self._with_gradient(ranking.nll, operands, labels), context, counts)

    def _with_gradient(self, nll: Array, operands: tuple[Any, ...], labels: Array) -> Array:
        """``nll`` with its true derivative, which XLA drops unless perplexity is differentiated."""

        @jax.custom_jvp
        def known(nll: Array, operands: Any, labels: Array) -> Array:
            return nll

        @known.defjvp
        def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            def plain(*operands: Any) -> Array:
                logits = dense.reference(*operands, activation=None, transposed=self.transposed)
                return softmax_loss.cross_entropy(logits, primals[2])

            return primals[0], jax.jvp(plain, primals[1], tangents[1])[1]

        return known(nll, operands, labels)


def fuse_loss(graph: Graph) -> Graph:
    """Fuse a dense layer of many classes with its softmax loss, if only metrics share its logits."""
    for node in graph:
        layer = node.layer
        if (type(layer) is Dense or type(layer) is TransposedDense) and layer.units >= MIN_CLASSES:
            readers = [each for each in graph if node.name in each.inputs]
            readers.sort(key=lambda each: type(each.layer) is not SoftmaxLoss)
            if _can_fuse(graph, node, readers):
                graph = _fused(graph, node, readers)
    return graph


def _can_fuse(graph: Graph, node: Node, readers: list[Node]) -> bool:
    return (
        graph.uses[node.name] == len(readers) > 0
        and node.partition in (None, "data")
        and type(readers[0].layer) is SoftmaxLoss
        and all(_ranks_logits(each.layer) for each in readers[1:])
        and all(each.inputs == (node.name, readers[0].inputs[1]) for each in readers)
        and all(same_placement(node, each) for each in readers)
    )


def _ranks_logits(layer: Any) -> bool:
    """Whether a layer is a metric that the kernel's ranking of the classes can give."""
    return (
        type(layer) in _METRICS and layer.task in (None, "multiclass") and not layer.probabilities
    )


def _fused(graph: Graph, node: Node, readers: list[Node]) -> Graph:
    """The graph with one node, in the loss's place and under its name, for all of these."""
    loss, *metrics = readers
    parts: list[Any] = [each.layer for each in (node, *readers)]
    layer = DenseSoftmaxLoss(dense=parts[0], loss=parts[1], metrics=tuple(parts[2:]))
    fused = replace(
        node,
        name=loss.name,
        layer=layer,
        inputs=(node.inputs[0], loss.inputs[1]),
        params=tied_to(node, ["weight", "bias"]),
        remat=None,  # it stores no logits, and to run it again would repeat all three products
        covers=tuple(name for each in (node, *readers) for name in each.covers),
    )
    moved = {each.name: edge(loss.name, index) for index, each in enumerate(readers)}
    gone = {each.name for each in (node, *metrics)}
    nodes = (fused if each is loss else each for each in graph if each.name not in gone)
    return Graph(tuple(nodes), tuple(moved.get(name, name) for name in graph.outputs))
