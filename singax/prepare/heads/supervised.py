"""A net's main supervised output: its task, its classes, and its outputs paired with their labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.compiler import Net
from singax.data import Schema
from singax.data.encodings.labels import Labels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.text.token_ids import TokenIds
from singax.graph.node import producer
from singax.layers import Sigmoid, Softmax
from singax.prepare.heads.calibration import Calibration
from singax.prepare.heads.head import Head, head_of

TaskName: TypeAlias = Literal["binary", "multiclass", "multilabel", "regression", "segmentation"]

_MAX_REGRESSION_LABELS = 4096
_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Supervised:
    """An output that is trained to predict a label of each row or pixel.

    Attributes:
        layer: Its name among the net's predictions.
        target: The data field that holds the label.
        names: The names of the classes, or of the labels. A single logit has two classes.
        edges: The outputs that a calibration changes, with whether each holds probabilities. They
            are this one and any softmax or sigmoid of it.
    """

    layer: str
    target: str
    head: Head
    task: TaskName
    names: tuple[str, ...]
    edges: Mapping[str, bool]

    @property
    def classifies_rows(self) -> bool:
        return self.task in ("binary", "multiclass", "multilabel")

    def pair(
        self, scores: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Line up a classifier's scores, as `Head.arranged` lays them out, with the target field.

        Returns:
            The scores ``[examples, width]``, where an example is a row or a pixel; the class numbers
            ``[examples]``, or booleans ``[examples, labels]``; and which of those are not ignored.
        """
        scores = scores.reshape(-1, 1 if scores.ndim == 1 else scores.shape[-1])
        if targets.size == scores.size and scores.shape[1] > 1:
            first = self.head.channels_first and targets.ndim > 2
            targets = (np.moveaxis(targets, 1, -1) if first else targets).reshape(scores.shape)
            if self.head.task == "multilabel":
                return scores, targets > 0.5, targets != self.head.ignored_label
            targets = targets.argmax(1)
        classes = np.rint(targets.ravel()).astype(np.int64)
        known = (classes >= 0) & (classes < len(self.names))
        return scores, classes, known & (classes != self.head.ignored_label)

    def logits(self, output: Any, edge: str | None = None) -> Any:
        """This output, or another of its ``edges``, as logits. It may be a NumPy or a JAX array."""
        if not (self.head.holds_probabilities if edge is None else self.edges[edge]):
            return output
        log = jnp.log if isinstance(output, Array) else np.log
        logits = log(output + _LEAST_PROBABILITY)
        return logits - log(1 - output + _LEAST_PROBABILITY) if self._apart(output) else logits

    def calibrated(self, calibration: Calibration, edge: str, output: Array) -> Array:
        """The output of an edge after calibration: logits stay logits, and probabilities too."""
        if edge not in self.edges or not calibration.temperature:
            return output
        axis = 1 if self.head.channels_first and output.ndim > 2 else output.ndim - 1
        width = 1 if output.ndim == 1 else output.shape[axis]
        logits = calibration.scaled(self.logits(output, edge), width, output.ndim - 1 - axis)
        if not self.edges[edge]:
            return logits
        return jax.nn.sigmoid(logits) if self._apart(output) else jax.nn.softmax(logits, axis)

    def _apart(self, output: Any) -> bool:
        """Whether each score has a sigmoid of its own, and no softmax with the others."""
        return self.task == "multilabel" or math.prod(output.shape[1:]) == 1


def supervised_output(net: Net, schema: Schema) -> Supervised | None:
    """The output that the usual metrics and the ``predict`` section are about.

    Of several that predict the first target, it is the last with the largest loss weight. There is
    none in a net that predicts its input, a sequence or a whole image, or that mixes a batch's rows.
    """
    heads = {name: _head_with_loss(net, name) for name in net.predictions()}
    weights = {
        name: getattr(head.criterion and head.criterion.layer, "weight", 0)
        for name, head in heads.items()
        if head.target and head.target != schema.input_name
    }
    if not weights or net.graph.mixes_rows:
        return None
    target = str(heads[next(iter(weights))].target)
    layer = max(
        (n for n in reversed(weights) if heads[n].target == target), key=lambda n: weights[n]
    )
    field, head, graph = schema.fields[target], heads[layer], net.phases["test"]
    if field.padded or isinstance(schema.encodings[target], Vocabulary | TokenIds):
        return None
    edge = graph.resolve(layer)
    spec = net.signatures["test"][producer(edge)].outputs[int(edge.partition(":")[2] or 0)]
    if not spec.ndim or not (found := _task(head, spec.shape[1:], field.shape)):
        return None
    task, width = found
    if task == "regression" and field.classes:
        return None
    if task == "regression" or head.task == "multilabel":
        names = label_names(schema, target, width)
    else:
        names, width = class_names(schema, target), max(width, 2)
        spare = "unused_{}" if names else "{}"  # as `predict` names them
        names = (*names[:width], *map(spare.format, range(len(names), width)))
    squashed = (n for n in graph if isinstance(n.layer, Softmax | Sigmoid) and n.inputs == (edge,))
    edges = {edge: head.holds_probabilities} | {node.name: True for node in squashed}
    return Supervised(layer, target, head, task, names, edges)


def _head_with_loss(net: Net, name: str) -> Head:
    """`head_of`, but a softmax or sigmoid layer has the loss or metric that reads its output."""
    head, graph = head_of(net, name), net.phases["test"]
    if head.criterion or head.kind == "values":
        return head
    readers = [n for n in graph if n.measures and n.inputs == (graph.resolve(name), head.target)]
    found = (replace(head, criterion=node) for node in readers)
    return next((each for each in found if each.holds_probabilities), head)


def _task(
    head: Head, output: tuple[int, ...], label: tuple[int, ...]
) -> tuple[TaskName, int] | None:
    """The task and its number of scores, from the shapes of one row's output and label."""
    size = math.prod(output)
    if head.kind == "values":
        vector = size == max(output, default=1) == math.prod(label) <= _MAX_REGRESSION_LABELS
        return ("regression", size) if vector else None
    *grid, width = head.arranged(np.broadcast_to(0, (1, *output))).shape[1:] or (1,)
    if math.prod(label) not in (size, size // width):
        return None
    if size > width:
        return ("segmentation", width) if len(grid) == 2 else None
    if head.task == "multilabel":
        return "multilabel", width
    return "binary" if width <= 2 else "multiclass", width


def class_names(schema: Schema, target: str | None) -> tuple[str, ...]:
    """The names of a classifier's classes, which may be a table's one-hot columns; or none."""
    encoding = schema.encoding(target) if target else None
    if isinstance(encoding, Labels):
        return encoding.names
    return (encoding and encoding.field.classes) or schema.class_names


def label_names(schema: Schema, target: str | None, count: int) -> tuple[str, ...]:
    """The names of ``count`` labels: their own or their headings, the class names, or numbers."""
    headings = schema.encoding(target).headings if target else ()
    if target and isinstance(encoding := schema.encoding(target), Labels):
        headings = encoding.names
    known = (names for names in (headings, schema.class_names) if len(names) == count)
    return next(known, tuple(f"label_{index}" for index in range(count)))
