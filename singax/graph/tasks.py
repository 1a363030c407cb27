"""Telling each metric what it measures: classes or several labels, logits or probabilities, units.

Shapes cannot say: one-hot targets look like several labels, and probabilities like logits. The data
and the loss that trains the scores decide. The data also places the bins of a `piecewise_embed`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from singax import layers
from singax.graph.graph import Graph
from singax.graph.node import Node, edge
from singax.graph.shapes import Signature
from singax.graph.views import inside
from singax.layers.label_units import with_units
from singax.layers.layer import Phase, Spec
from singax.layers.metrics import ClassMetric
from singax.layers.piecewise import Quantiles
from singax.layers.targets import is_binary

Task = Literal["binary", "multiclass", "multilabel"]

_ONE_CLASS_IS_RIGHT = (layers.SoftmaxLoss, layers.NllLoss, layers.InfogainLoss, layers.HingeLoss)
_FIT_PROBABILITIES = (layers.NllLoss, layers.MseLoss, layers.EuclideanLoss, layers.HuberLoss)
_REARRANGING = (layers.Flatten, layers.Reshape, layers.Permute, layers.Identity)
_SQUASHING = (layers.Softmax, layers.Sigmoid)


@dataclass(frozen=True)
class Target:
    """What the data says of a field, mostly of one that outputs are compared with.

    Attributes:
        task: ``multiclass`` for one-hot rows, ``multilabel`` for other rows of zeros and ones, and
            ``binary`` for a mask with one value for each pixel.
        scales: For standardised columns, each one's standard deviation by heading.
        padded: Whether its rows are sequences that are filled up with -1.
        quantiles: For a table's quantities, how each is distributed over the training rows.
    """

    task: Task | None = None
    scales: Mapping[str, float] = field(default_factory=dict)
    padded: bool = False
    quantiles: Quantiles = ()


class FieldSpecs(dict[str, Spec]):
    """The shape and type of each data field, with the `Target` of those that hold labels."""

    def __init__(self, specs: Mapping[str, Spec], targets: Mapping[str, Target]) -> None:
        super().__init__(specs)
        self.targets = targets


@dataclass(frozen=True)
class Tasks:
    """Works out the tasks of a net's losses and metrics, from its wired and inferred phases."""

    phases: Mapping[Phase, Graph]
    signatures: Mapping[Phase, Mapping[str, Signature]]
    fields: Mapping[str, Spec]
    targets: Mapping[str, Target]

    def bound(self, phase: Phase) -> Graph:
        """A phase's graph, with what the job leaves unsaid filled in from the data."""
        graph = self.phases[phase]
        return replace(graph, nodes=tuple(self._bound(node, phase) for node in graph))

    def task(self, node: Node, phase: Phase) -> Task:
        """The task of a loss or metric with two inputs. A single score is ``multiclass``, of two."""
        graph = self.phases[phase]
        if not self._has_a_label_per_score(node, phase):
            return "multiclass"
        for other in (node, *graph):  # a metric of the same scores may state it
            stated = other.layer.task if isinstance(other.layer, ClassMetric) else None
            if stated and other.inputs == node.inputs:
                return stated
        loss = node if _decides_task(node) else self._loss_of(node, graph)
        layer = loss.layer if loss else None
        if isinstance(layer, _ONE_CLASS_IS_RIGHT):
            return "multiclass"
        usual: Task = "multilabel" if isinstance(layer, layers.SigmoidLoss) else "multiclass"
        return self._target(node, graph).task or usual

    def _bound(self, node: Node, phase: Phase) -> Node:
        layer = node.layer
        if type(layer) is layers.PiecewiseEmbed and node.inputs:
            read = self.targets.get(source(self.phases[phase], node.inputs[0]), Target())
            return (
                replace(node, layer=layer.at_quantiles(read.quantiles)) if read.quantiles else node
            )
        if not isinstance(layer, layers.Metric) or len(node.inputs) != 2:
            return node
        if isinstance(layer, ClassMetric):
            layer = self._bound_class_metric(layer, node, phase)
        elif scales := self._target(node, self.phases[phase]).scales:
            layer = with_units(layer, scales)
        return node if layer is node.layer else replace(node, layer=layer)

    def _bound_class_metric(self, layer: ClassMetric, node: Node, phase: Phase) -> ClassMetric:
        graph, found = self.phases[phase], dict[str, object]()
        loss, task = self._loss_of(node, graph), self.task(node, phase)
        meaningless = task == "multilabel" and layer.single_label_only
        if layer.task is None and task != "multiclass" and not meaningless:
            found["task"] = task
            if layer.ignore is None and loss and isinstance(loss.layer, layers.SigmoidLoss):
                found["ignore"] = loss.layer.ignore
        scores = source(graph, node.inputs[0])
        squashed = scores != _logits(graph, scores)
        fitted = (
            loss
            and isinstance(loss.layer, _FIT_PROBABILITIES)
            and source(graph, loss.inputs[0]) == scores
        )
        if layer.probabilities is None and (squashed or fitted):
            found["probabilities"] = True
        return layer.model_copy(update=found) if found else layer

    def _target(self, node: Node, graph: Graph) -> Target:
        return self.targets.get(source(graph, node.inputs[1]), Target())

    def _has_a_label_per_score(self, node: Node, phase: Phase) -> bool:
        """Whether there are several scores on the last axis, and as many labels as scores."""
        specs = dict(self.fields)
        for name, signature in self.signatures[phase].items():
            specs |= {edge(name, index): y for index, y in enumerate(signature.outputs)}
        inputs = [specs.get(name) for name in node.inputs]
        if not all(isinstance(each, Spec) and each.ndim for each in inputs):
            return False
        scores, labels = inside(node, [specs[name] for name in node.inputs])
        return not is_binary(scores) and scores.size == labels.size

    def _loss_of(self, metric: Node, graph: Graph) -> Node | None:
        """The loss that trains a metric's scores on its labels, or else any loss on those labels."""
        labels, logits = source(graph, metric.inputs[1]), _logits(graph, metric.inputs[0])
        found = [
            (_logits(wired, node.inputs[0]) != logits, not node.layer.weight, node)
            for wired in (self.phases["train"], graph)
            for node in wired
            if isinstance(node.layer, layers.Loss)
            and len(node.inputs) > 1
            and source(wired, node.inputs[1]) == labels
        ]
        found.sort(key=lambda each: (*each[:2], not _decides_task(each[2])))
        return found[0][2] if found else None


def _decides_task(node: Node) -> bool:
    """Whether a node is a loss that suits one task only, unlike the Dice loss."""
    return isinstance(node.layer, layers.Loss) and not isinstance(node.layer, ClassMetric)


def source(graph: Graph, name: str) -> str:
    """Follow an edge back through the layers that only rearrange its values."""
    while (node := graph.by_name.get(name)) and type(node.layer) in _REARRANGING:
        name = node.inputs[0]
    return name


def _logits(graph: Graph, name: str) -> str:
    """The source of an edge, from before its softmax or sigmoid layer if it has one."""
    node = graph.by_name.get(name := source(graph, name))
    return source(graph, node.inputs[0]) if node and isinstance(node.layer, _SQUASHING) else name
