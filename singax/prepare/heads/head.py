"""Working out from a net's losses and metrics whether an output holds class scores or values."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from singax.compiler import Net
from singax.graph import Node
from singax.graph.tasks import Task, Tasks
from singax.layers import F1, Accuracy, Auc, Iou, Loss, NllLoss, Precision, Recall, Sigmoid, Softmax
from singax.layers.layer import Phase
from singax.prepare.heads.calibration import Calibration

OutputKind = Literal["probabilities", "labels", "values"]

_PHASES: tuple[Phase, ...] = ("test", "train")


@dataclass(frozen=True)
class Head:
    """What one output of a net predicts. The default is plain values with no target.

    Attributes:
        kind: ``probabilities`` for classification, or ``values``.
        target: The data field that the output is trained to match.
        criterion: The loss or metric that compares the output with the target. It is None for a
            softmax or sigmoid layer, whose output already holds probabilities.
        channels_first: Whether the classes lie on axis 1, and not on the last.
        task: What several scores on the last axis are: classes, labels or separate examples.
        calibration: The threshold that decides its classes. A saved model's outputs are already
            scaled as this says.
    """

    kind: OutputKind = "values"
    target: str | None = None
    criterion: Node | None = None
    channels_first: bool = False
    task: Task = "multiclass"
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def ignored_label(self) -> int | None:
        """The label of the rows that the loss or metric leaves out, if it has one."""
        return getattr(self.criterion.layer, "ignore", None) if self.criterion else None

    @property
    def output_kind(self) -> OutputKind:
        """The ``kind``, or ``labels`` for the probabilities of several yes-or-no labels."""
        return "labels" if self.task == "multilabel" else self.kind

    @property
    def holds_probabilities(self) -> bool:
        """Whether a classifier's output is probabilities already, and not logits."""
        layer = self.criterion and self.criterion.layer
        return not layer or isinstance(layer, NllLoss) or bool(getattr(layer, "probabilities", 0))

    def arranged(self, output: np.ndarray) -> np.ndarray:
        """A classifier's output with the classes, or the one score of two classes, on the last axis."""
        if self.task == "binary":
            return output[..., None]
        if self.channels_first and output.ndim > 2:
            output = np.moveaxis(output, 1, -1)
            if output[0].size == output.shape[-1]:  # as [rows, 1, 1, classes] after global pooling
                return output.reshape(len(output), -1)
        return output

    def postprocess(self, output: np.ndarray) -> np.ndarray:
        """Turn a classifier's raw output into probabilities ``[rows, ..., classes]``.

        The output of any other head is returned as it is.
        """
        if self.kind == "values":
            return output
        output = self.arranged(output)
        if self.criterion is None:
            return output
        layer = self.criterion.layer
        one_logit = output.size == len(output) and not self.holds_probabilities
        if self.calibration.temperature and one_logit:  # 1 - p would round a small chance to 0
            return _by_rows(jax.nn.sigmoid, output.reshape(-1, 1) * np.array([-1, 1], np.float32))
        if isinstance(layer, Loss) and layer.predicts == "probabilities":
            return _by_rows(layer.readout, output)
        if getattr(layer, "probabilities", False):
            return output
        # Scores such as a hinge loss's are no logits, but a softmax keeps their order.
        apart = self.task == "multilabel" or output.ndim == 1 or output.shape[-1] == 1
        return _by_rows(jax.nn.sigmoid if apart else jax.nn.softmax, output)


def _by_rows(function: Callable[[jax.Array], jax.Array], rows: np.ndarray) -> np.ndarray:
    """Apply a JAX function to rows that are padded to a power of 2, as it compiles for each shape."""
    count = len(rows)
    padded = rows[np.minimum(np.arange(1 << (count - 1).bit_length()), count - 1)]
    return np.asarray(function(jnp.asarray(padded)))[:count]


def head_of(net: Net, name: str) -> Head:
    """Describe the output ``name`` by the loss that reads it, or failing that, by a metric."""
    graph = net.phases["test"]
    name = graph.resolve(name)
    node = graph.by_name.get(name)
    if node and isinstance(node.layer, Sigmoid):
        if (head := _head_of_input(net, node)).task == "multilabel":
            return replace(head, criterion=None)
    elif node and isinstance(node.layer, Softmax):
        target = _head_of_input(net, node).target or _label_field(net)
        return Head("probabilities", target, None, node.channels == "first" or node.layer.axis == 1)
    # A loss that exists only in training still says what the layer was trained to predict.
    criteria = [
        (n, p) for p in _PHASES for n in net.phases[p] if n.measures and n.inputs[0] == name
    ]
    for criterion, phase in sorted(criteria, key=lambda pair: not isinstance(pair[0].layer, Loss)):
        layer, inputs = criterion.layer, criterion.inputs
        target = inputs[1] if len(inputs) == 2 and inputs[1] in net.fields else None
        channels_first = criterion.channels == "first"
        if isinstance(layer, Loss) and layer.predicts == "values":
            return Head("values", target, criterion, channels_first)
        if isinstance(layer, Loss | Accuracy | Auc | F1 | Iou | Precision | Recall):
            tasks = Tasks(net.phases, net.signatures, net.fields, net.targets)
            task = tasks.task(criterion, phase) if len(inputs) == 2 else "multiclass"
            return Head("probabilities", target, criterion, channels_first, task)
    return Head()


def _head_of_input(net: Net, node: Node) -> Head:
    (logits,) = node.inputs
    return head_of(net, logits if ":" in logits else f"{logits}:0")  # the layer, and no alias


def main_head(net: Net) -> Head:
    """The head of the net's first prediction that a loss or metric compares with a data field."""
    heads = (head_of(net, name) for name in net.predictions())
    return next((head for head in heads if head.target and head.criterion), Head())


def _label_field(net: Net) -> str | None:
    return next((name for name, _ in net.index_fields("train") if name == "y"), None)
