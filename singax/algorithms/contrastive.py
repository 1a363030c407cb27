"""Contrastive divergence, the training algorithm of restricted Boltzmann machines."""

import functools

from jax import Array

from singax.algorithms.algorithm import Algorithm, GradientResult, Step, register_algorithm
from singax.base.errors import InputError
from singax.base.options import Count
from singax.compiler import Net
from singax.compiler.lower import named_key
from singax.graph import Node
from singax.layers import Context, Rbm
from singax.layers.layer import Arrays

MAX_ROUNDS = 1000


@register_algorithm("cd")
class ContrastiveDivergence(Algorithm):
    """Contrastive divergence (CD-k), which trains every ``rbm`` layer that is not frozen.

    A round of Gibbs sampling samples the hidden units, then takes the visible means and the hidden
    means again. The gradient is the batch mean of the last round's statistics minus the data's. The
    net's losses are only reported.
    """

    k: Count = 1
    """The number of rounds of Gibbs sampling for each batch."""

    def check(self, net: Net) -> None:
        rbms = _trainable_rbms(net)
        if not rbms:
            raise InputError("cd trains rbm layers, and the net has none that is not frozen")
        if self.k > MAX_ROUNDS:
            raise InputError(f"k is {self.k}, past the limit of {MAX_ROUNDS}")
        for name, parameter in net.parameters.items():
            owner = parameter.owner
            if owner and not parameter.frozen and not isinstance(owner.layer, Rbm):
                hint = "freeze the layer, or fine-tune it in another job with init_from"
                raise InputError(f"cd cannot train {name}", owner.position, hint=hint)
        for node, _ in rbms:
            if node.share or any(options.share for options in node.params.values()):
                raise InputError(f"{node.subject}: cd needs its own parameters", node.position)

    def gradients(
        self, net: Net, params: Arrays, state: Arrays, batch: Arrays, step: Step
    ) -> GradientResult:
        rbms, metrics = _trainable_rbms(net), list(net.metrics("train"))
        fed = [node.inputs[0] for node, _ in rbms if node.inputs[0] not in batch]
        values, state = net.apply(
            params, state, batch, phase="train", key=step.key, layers=metrics + fed, rows=step.rows
        )
        gradients: dict[str, Array] = {}
        for node, rbm in rbms:
            visible = {**batch, **values}[node.inputs[0]]
            own = {k: params[node.stored_name(k)] for k in ("weight", "bias", "visible_bias")}
            context = Context("train", functools.partial(named_key, step.key, node.name), step.rows)
            noise = context.random(functools.partial(rbm.noise, rounds=self.k), len(visible))
            found = divergence(rbm, own, visible, noise)
            gradients.update((node.stored_name(name), array) for name, array in found.items())
        return gradients, (state, {name: values[name] for name in metrics})


def divergence(rbm: Rbm, params: Arrays, data: Array, noise: Array) -> Arrays:
    """The CD-k gradients of one RBM on a batch of ``data``.

    ``noise`` holds the random numbers for Gibbs sampling, ``[batch, k, units]``.
    """
    data_hidden = hidden = rbm.up(params, data)
    for numbers in noise.swapaxes(0, 1):
        visible = rbm.down(params, rbm.sample(hidden, numbers))
        hidden = rbm.up(params, visible)
    return {
        "weight": (visible.T @ hidden - data.T @ data_hidden) / len(data),
        "bias": (hidden - data_hidden).mean(0),
        "visible_bias": (visible - data).mean(0),
    }


def _trainable_rbms(net: Net) -> list[tuple[Node, Rbm]]:
    return [(n, n.layer) for n in net.phases["train"] if isinstance(n.layer, Rbm) and not n.frozen]
