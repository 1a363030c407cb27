"""Warnings of nets that train without an error, and learn less than they should."""

import logging

from singax.base.errors import Problem
from singax.compiler import Net
from singax.layers import Dropout, Flatten, Reshape, Sigmoid, SigmoidLoss, Softmax, SoftmaxLoss

log = logging.getLogger("singax")

_SQUASHES = {SoftmaxLoss: Softmax, SigmoidLoss: Sigmoid}


def warn_of_double_softmax(net: Net) -> None:
    """A loss that takes logits, given probabilities, has gradients that all but vanish."""
    layers = net.phases["train"].by_name
    for node in layers.values():
        before = layers.get(node.inputs[0]) if type(node.layer) in _SQUASHES else None
        while before and type(before.layer) in (Dropout, Flatten, Reshape):
            before = layers.get(before.inputs[0])
        if before and type(before.layer) is _SQUASHES.get(type(node.layer)):
            kind = before.layer.type_name
            cause = f'{node.subject}: it applies a {kind} itself, and "{before.name}" has done so'
            log.warning(
                "%s", Problem(cause, node.position, hint=f'let it read "{before.inputs[0]}"')
            )
