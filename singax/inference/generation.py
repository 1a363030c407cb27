"""Sampling from a language model."""

from collections.abc import Iterator

import jax
import numpy as np

from singax.base.errors import InputError
from singax.compiler import Net
from singax.inference.readout import readout
from singax.layers.layer import Arrays


def sample_tokens(
    net: Net,
    weights: tuple[Arrays, Arrays],
    prompt: np.ndarray,
    known: np.ndarray,
    *,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[int]:
    """Tokens among ``known``, without end. The net sees as many tokens as it did in training."""
    layer, field = _language_model(net)
    window = net.fields[field].shape[1]

    @jax.jit
    def next_logits(
        weights: tuple[Arrays, Arrays], tokens: jax.Array, last: jax.Array
    ) -> jax.Array:
        outputs, _ = net.apply(*weights, {field: tokens[None]}, layers=[layer])
        return outputs[layer][0, last, known]

    random, tokens = np.random.default_rng(seed), list(prompt)
    while True:
        tokens = tokens[-window:]
        # The model is causal, so what fills the window after the last token cannot matter.
        padded = np.pad(np.array(tokens, np.int32), (0, window - len(tokens)))
        logits = np.array(next_logits(weights, padded, len(tokens) - 1), np.float64)
        if top_k is not None:
            logits[np.argsort(-logits, kind="stable")[top_k:]] = -np.inf
        tokens.append(int(known[np.argmax(logits + temperature * random.gumbel(size=len(known)))]))
        yield tokens[-1]


def _language_model(net: Net) -> tuple[str, str]:
    """The layer that scores the next token at each position, and the field that it reads."""
    for layer in net.predictions():
        fields, judge = net.optimized_graph("test", [layer]).fields, readout(net, layer).judge
        scores = net.signatures["test"].get(layer)
        shapes = [net.fields[name].shape for name in fields]
        if judge and scores and shapes == [scores.outputs[0].shape[:-1]]:
            return layer, fields[0]
    raise InputError("the net is not a language model: no loss judges a score for each position")
