"""What a layer's output means to a user: class probabilities, or values in a target's units."""

from dataclasses import dataclass

import jax
import numpy as np

from singax.compiler import Net
from singax.data import OutputKind
from singax.graph import Node
from singax.layers import F1, Accuracy, Auc, Loss, Precision, Recall, Softmax


@dataclass(frozen=True)
class Readout:
    """``judge`` is the loss or metric that compares the output with the data field ``target``."""

    kind: OutputKind = "values"
    target: str | None = None
    judge: Node | None = None

    def apply(self, output: np.ndarray) -> np.ndarray:
        layer = self.judge.layer if self.judge else None
        if isinstance(layer, Loss) and layer.predicts == "probabilities":
            return np.asarray(layer.readout(jax.numpy.asarray(output)))
        if self.kind == "probabilities" and layer is not None:
            # Plain scores, as of a hinge loss, are ranked the same and shown as shares.
            single = output.shape[1:] in ((), (1,))
            return np.asarray(jax.nn.sigmoid(output) if single else jax.nn.softmax(output))
        return output


def readout(net: Net, name: str) -> Readout:
    wired = net.phases["test"]
    name = wired.resolve(name)
    node = wired.by_name.get(name)
    if node and isinstance(node.layer, Softmax):
        return Readout("probabilities", readout(net, node.inputs[0]).target or _label_field(net))
    # A loss that exists only in training still says what the layer was trained to be.
    judges = [
        n for p in ("test", "train") for n in net.phases[p] if n.measures and n.inputs[0] == name
    ]
    for judge in sorted(judges, key=lambda node: not isinstance(node.layer, Loss)):
        layer, target = judge.layer, judge.inputs[1] if len(judge.inputs) == 2 else None
        target = target if target in net.fields else None
        if isinstance(layer, Loss):
            return Readout(
                "values" if layer.predicts == "values" else "probabilities", target, judge
            )
        if isinstance(layer, Accuracy | Auc | F1 | Precision | Recall):
            return Readout("probabilities", target, judge)
    return Readout()


def table_layers(net: Net) -> list[str]:
    """The predictions, without the logits that a softmax layer among them already stands for."""
    names, wired = net.predictions(), net.phases["test"]
    nodes = [wired.by_name[name] for name in names if name in wired.by_name]
    repeated = {node.inputs[0] for node in nodes if isinstance(node.layer, Softmax)}
    return [name for name in names if name not in repeated]


def _label_field(net: Net) -> str | None:
    return next((field for field, _ in net.index_fields("train") if field == "y"), None)
