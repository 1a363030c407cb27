"""What a layer's output means to a user: class probabilities, or values in a target's units."""

from dataclasses import dataclass

import jax
import numpy as np

from singax.compiler import Net
from singax.graph import Node
from singax.inference.predictions import OutputKind
from singax.layers import F1, Accuracy, Auc, Loss, Precision, Recall, Softmax


@dataclass(frozen=True)
class Readout:
    """``judge`` is the loss or metric that compares the output with the data field ``target``."""

    kind: OutputKind = "values"
    target: str | None = None
    judge: Node | None = None
    channels_first: bool = False

    def apply(self, output: np.ndarray) -> np.ndarray:
        """A net that is channel-first has its classes on axis 1, and the result on the last."""
        layer = self.judge.layer if self.judge else None
        if self.kind == "probabilities" and output.ndim > 2 and self.channels_first:
            output = np.moveaxis(output, 1, -1)
            output = (
                output.reshape(len(output), -1) if output[0].size == output.shape[-1] else output
            )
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
        scores = node.inputs[0] if ":" in node.inputs[0] else f"{node.inputs[0]}:0"
        first = node.channels == "first" or node.layer.axis == 1
        return Readout(
            "probabilities", readout(net, scores).target or _label_field(net), None, first
        )
    # A loss that exists only in training still says what the layer was trained to be.
    judges = [
        n for p in ("test", "train") for n in net.phases[p] if n.measures and n.inputs[0] == name
    ]
    for judge in sorted(judges, key=lambda node: not isinstance(node.layer, Loss)):
        layer, target = judge.layer, judge.inputs[1] if len(judge.inputs) == 2 else None
        target = target if target in net.fields else None
        first = judge.channels == "first"
        if isinstance(layer, Loss):
            kind: OutputKind = "values" if layer.predicts == "values" else "probabilities"
            return Readout(kind, target, judge, first)
        if isinstance(layer, Accuracy | Auc | F1 | Precision | Recall):
            return Readout("probabilities", target, judge, first)
    return Readout()


def main_readout(net: Net) -> Readout:
    """That of the first prediction that is compared with a data field."""
    found = (readout(net, name) for name in net.predictions())
    return next((meaning for meaning in found if meaning.target and meaning.judge), Readout())


def table_layers(net: Net) -> list[str]:
    """The predictions, without the logits that a softmax layer among them already stands for."""
    names, wired = net.predictions(), net.phases["test"]
    nodes = [wired.by_name.get(wired.resolve(name)) for name in names]
    repeated = {node.inputs[0] for node in nodes if node and isinstance(node.layer, Softmax)}
    return [name for name in names if wired.resolve(name) not in repeated]


def _label_field(net: Net) -> str | None:
    return next((field for field, _ in net.index_fields("train") if field == "y"), None)
