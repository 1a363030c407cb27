"""Sampling text from a language model."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from singax.base.errors import InputError
from singax.compiler import Net
from singax.compiler.hoisting import Hoisted, Weights
from singax.compiler.net import with_fixed_weights
from singax.compiler.runtime import managed_runtime
from singax.data.encodings.vocabulary import UNKNOWN
from singax.inference.heads import head_of
from singax.inference.saved_model import SavedModel


@managed_runtime()
def generate(
    model: SavedModel,
    prompt: str,
    *,
    length: int,
    temperature: float,
    top_k: int | None = None,
    seed: int = 0,
) -> str:
    """The prompt followed by ``length`` sampled tokens. A temperature of 0 decodes greedily."""
    vocabulary = model.schema.vocabulary
    if vocabulary is None:
        raise InputError("the run was not trained on text, so it has no vocabulary")
    if length < 0 or seed < 0 or not 0 <= temperature < np.inf or (top_k is not None and top_k < 1):
        raise InputError("length, temperature and seed cannot be negative, nor top_k below 1")
    tokens = list(vocabulary.encode_text(prompt))
    if not tokens:
        raise InputError("the prompt is empty", hint="give at least one character or word")
    allowed = np.flatnonzero(np.array(vocabulary.tokens, object) != UNKNOWN)
    sampled = _sample_tokens(model, tokens, allowed, temperature, top_k, seed)
    return vocabulary.decode_text(np.array([*tokens, *itertools.islice(sampled, length)]))


def _sample_tokens(
    model: SavedModel,
    prompt: Sequence[int],
    allowed: np.ndarray,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[int]:
    """Yield the tokens that follow a prompt, without end, each drawn from those ``allowed``."""
    next_logits = _next_token_logits(model)
    random, tokens = np.random.default_rng(seed), list(prompt)
    while True:
        logits = next_logits(tokens)[allowed]
        if top_k is not None:
            logits[np.argsort(-logits, kind="stable")[top_k:]] = -np.inf
        # The Gumbel-max trick samples softmax(logits / temperature), and never divides by 0.
        choice = np.argmax(logits + temperature * random.gumbel(size=len(allowed)))
        tokens.append(int(allowed[choice]))
        yield tokens[-1]


def _next_token_logits(model: SavedModel) -> Callable[[Sequence[int]], np.ndarray]:
    """A function from the tokens so far to the next token's logits, of shape ``[vocabulary]``.

    Each call runs the net on the latest tokens, as many as it saw at a time in training.
    """
    layer, field = _logits_and_input(model.net)
    window = model.net.fields[field].shape[1]
    device = model.evaluator.device
    net = with_fixed_weights(model.net) if device else model.net

    def logits_at(layer: str, weights: Weights, given: tuple[jax.Array, jax.Array]) -> jax.Array:
        tokens, count = given  # the count numbers the row, so that each token gets other noise
        outputs, _ = net.apply(
            *weights, {field: tokens[None]}, key=jax.random.key(0), layers=[layer], rows=count[None]
        )
        return outputs[layer][0, count.clip(max=window) - 1]

    run = Hoisted(logits_at, device) if device else jax.jit(logits_at, static_argnums=0)

    def next_logits(tokens: Sequence[int]) -> np.ndarray:
        context = np.array(tokens[-window:], np.int32)
        # The model is causal, so the padding after the last token cannot matter.
        padded = np.pad(context, (0, window - len(context)))
        return np.array(run(layer, model.weights, (padded, np.int32(len(tokens)))), np.float64)

    return next_logits


def _logits_and_input(net: Net) -> tuple[str, str]:
    """A language model's layer of next-token logits, and the data field of tokens that it reads."""
    for layer in net.predictions():
        fields = net.optimized_graph("test", [layer]).fields
        signature = net.signatures["test"].get(layer)
        shapes = [net.fields[name].shape for name in fields]
        per_token = signature and shapes == [signature.outputs[0].shape[:-1]]
        if per_token and head_of(net, layer).criterion:
            return layer, fields[0]
    raise InputError("the net is not a language model: no loss reads a score for each position")
