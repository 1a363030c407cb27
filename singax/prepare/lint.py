"""Warnings about nets that train without an error but learn less than they should."""

import logging

from singax.base.errors import Problem
from singax.compiler import Net
from singax.layers import Dropout, Flatten, Reshape, Sigmoid, SigmoidLoss, Softmax, SoftmaxLoss

log = logging.getLogger("singax")

_BUILT_IN_ACTIVATION = {SoftmaxLoss: Softmax, SigmoidLoss: Sigmoid}


def warn_of_double_softmax(net: Net) -> None:
    """Warn of a softmax or sigmoid layer before a loss that takes logits: the gradients vanish."""
    layers = net.phases["train"].by_name
    for node in layers.values():
        before = layers.get(node.inputs[0]) if type(node.layer) in _BUILT_IN_ACTIVATION else None
        while before and type(before.layer) in (Dropout, Flatten, Reshape):
            before = layers.get(before.inputs[0])
        if before and type(before.layer) is _BUILT_IN_ACTIVATION.get(type(node.layer)):
            kind = before.layer.type_name
            cause = f'{node.subject}: it applies a {kind} itself, and "{before.name}" has done so'
            log.warning(
                "%s", Problem(cause, node.position, hint=f'let it read "{before.inputs[0]}"')
            )
