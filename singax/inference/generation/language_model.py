"""A net as a function from the tokens so far to the next token's logits, with its compiled programs."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from singax.base.errors import InputError
from singax.base.notices import note
from singax.compiler import Net
from singax.compiler.decoding import Cache, Decoder, context_limit, first_uncacheable, graph_of
from singax.compiler.hoisting import Hoisted, Weights
from singax.compiler.net import merge_adapters, with_fixed_weights
from singax.compiler.runtime import managed_runtime
from singax.kernels.weak import weak
from singax.layers.masks import PADDING
from singax.prepare.heads import head_of

log = logging.getLogger("singax")

# Prompts are read in pieces of one size, so that all lengths share one program.
_PREFILL_TOKENS = 128
# A model with a long context gets a larger cache, and so new programs, only once a text needs it.
_FIRST_CAPACITY, _GROWTH = 2048, 4


class Prediction(NamedTuple):
    """The next token's ``logits``, and how many of the first tokens they did not take in."""

    logits: np.ndarray
    dropped: int


class LanguageModel:
    """Runs a net for generation: with a cache if the compiler can derive one, and else on a window.

    Args:
        device: The one device that holds the weights, or None for a mesh.
        context: The model's own limit on its context. By default the length of its training rows.
        sliding: Once the context is full, drop one token at a time and not its older half.
        as_trained: Keep the length of the training rows, even for a recurrent net, and the precision.

    Attributes:
        readable: The number of token ids that the net can read.
        size: The number of those that it also has a logit for.
        context: The most tokens that the net reads, or None if it carries its state without end.
    """

    def __init__(
        self,
        net: Net,
        device: Any,
        context: int | None = None,
        *,
        sliding: bool = False,
        as_trained: bool = False,
    ) -> None:
        self._layer, self._field = _logits_and_input(net)
        scored = net.signatures["test"][self._layer].outputs[0].shape[-1]
        ranges = [ids.count for name, ids in net.index_fields("test") if name == self._field]
        self.readable = min(ranges, default=scored)
        self.size = min(self.readable, scored)
        self._net, self._device, self._sliding = net, device, sliding
        self._window = net.fields[self._field].shape[1]
        graph = graph_of(net, self._layer)
        self._obstacle = first_uncacheable(graph, net.signatures["test"])
        self.context: int | None = self._window
        if not (self._obstacle or as_trained):
            self.context = context_limit(graph, net.signatures["test"], context or self._window)
            if net.kernels.on_cpu:  # XLA would widen every half-precision weight for every token.
                self._net = copy.copy(net)
                self._net.precision = "f32"
        self._cached: dict[int, _CachedProgram] = {}
        self._on_window = self._compile(weak(self._logits_in_window))

    def predictions(self, weights: Weights, tokens: Sequence[int]) -> Iterator[Prediction]:
        """Yield the prediction after ``tokens``, without end. The caller appends to them meanwhile."""
        steps = (self._recomputing if self._obstacle else self._caching)(weights, tokens)
        while True:
            with managed_runtime():
                prediction = next(steps)
            yield prediction

    def _caching(self, weights: Weights, tokens: Sequence[int]) -> Iterator[Prediction]:
        context, first = self.context or np.inf, max(len(tokens) - (self.context or len(tokens)), 0)
        while True:
            capacity = self._capacity(len(tokens) - first)
            if capacity not in self._cached:
                self._cached[capacity] = self._cached_program(capacity)
            program, done = self._cached[capacity], first
            cache = program.empty_cache()
            while self.context is None or len(tokens) - first <= capacity:
                cache, logits = program.extend(weights, cache, tokens[done:])
                done = len(tokens)
                yield Prediction(np.asarray(logits), first)
            del cache
            if len(tokens) - first > context:
                # Reading half of a context again for each half that is added costs little.
                first = len(tokens) - (capacity if self._sliding else (capacity + 1) // 2)

    def _capacity(self, tokens: int) -> int:
        capacity = _FIRST_CAPACITY
        while self.context and capacity < tokens:
            capacity *= _GROWTH
        return min(capacity, self.context or capacity)

    def _cached_program(self, capacity: int) -> "_CachedProgram":
        decoder, mesh = Decoder(self._net, self._layer, capacity), self._net.kernels.mesh
        sharding = (
            NamedSharding(mesh, PartitionSpec())
            if mesh
            else make_single_device_sharding(self._device or jax.devices()[0])
        )
        empty_cache = jax.jit(decoder.empty_cache, out_shardings=sharding)
        run = self._compile(partial(_call_decoder, decoder), donate=True)
        return _CachedProgram(empty_cache, run, min(_PREFILL_TOKENS, capacity))

    def _compile(self, function: Callable[..., Any], donate: bool = False) -> Callable[..., Any]:
        if self._device:
            return Hoisted(function, self._device, donate_first=donate)
        return jax.jit(function, static_argnums=0, donate_argnums=(2,) if donate else ())

    def _recomputing(self, weights: Weights, tokens: Sequence[int]) -> Iterator[Prediction]:
        assert self._obstacle
        if self._is_causal(weights):
            note(
                f"{self._obstacle.subject} has no cache, so each token recomputes the whole context"
            )
        else:
            log.warning(
                "the net is not causal: in training it saw the tokens that it was to predict, so its "
                "text means little\n  hint: see %s; attention needs causal: true",
                self._obstacle.subject,
            )
        filler = PADDING if self._field in self._net.lengths.padded else 0
        while True:
            recent = np.array(tokens[-self._window :], np.int32)
            padded = np.pad(recent, (0, self._window - len(recent)), constant_values=filler)
            logits = self._on_window(None, weights, (padded, np.int32(len(tokens))))
            yield Prediction(np.asarray(logits), len(tokens) - len(recent))

    def _is_causal(self, weights: Weights) -> bool:
        """Whether the logits in the middle of a window stay the same when the later tokens change."""
        count = np.int32(max(self._window // 2, 1))
        ones, first_half = np.ones(self._window, np.int32), np.arange(self._window) < count
        rows = ones, first_half.astype(np.int32)
        a, b = (np.asarray(self._on_window(None, weights, (row, count))) for row in rows)
        return not np.abs(a - b).max() > 1e-6 * np.abs(a).max()

    def _logits_in_window(self, _: None, weights: Weights, given: tuple[Array, Array]) -> Array:
        tokens, count = given  # the count numbers the row, so that each token gets other noise
        net, params = merge_adapters(self._net, weights[0])
        net = with_fixed_weights(net) if self._device else net
        options: dict[str, Any] = {"key": jax.random.key(0), "rows": count[None]}
        batch = {self._field: tokens[None]}
        outputs, _state = net.apply(params, weights[1], batch, layers=[self._layer], **options)
        return outputs[self._layer][0, count.clip(max=self._window) - 1]


class _CachedProgram(NamedTuple):
    """A `Decoder`, compiled. It takes prompts in pieces of ``chunk`` tokens."""

    empty_cache: Callable[[], Cache]
    run: Callable[..., tuple[Cache, Array]]
    chunk: int

    def extend(self, weights: Weights, cache: Cache, tokens: Sequence[int]) -> tuple[Cache, Array]:
        """Add one or more tokens to a cache, whose arrays are used up."""
        if len(tokens) == 1:
            return self.run("decode", weights, (cache, np.int32(tokens[0])))
        for start in range(0, len(tokens), self.chunk):
            some = np.array(tokens[start : start + self.chunk], np.int32)
            padded = np.pad(some, (0, self.chunk - len(some)))
            cache, logits = self.run("prefill", weights, (cache, padded, np.int32(len(some))))
        return cache, logits


def _call_decoder(decoder: Decoder, method: str, weights: Weights, inputs: Any) -> Any:
    return getattr(decoder, method)(*weights, *inputs)


def _logits_and_input(net: Net) -> tuple[str, str]:
    """A language model's layer of next-token logits, and the data field of tokens that it reads."""
    for layer in net.predictions():
        fields = graph_of(net, layer).fields
        signature = net.signatures["test"].get(layer)
        shapes = [net.fields[name].shape for name in fields]
        per_token = signature and shapes == [signature.outputs[0].shape[:-1]]
        tokens = per_token and len(shapes[0]) == 2 and net.fields[fields[0]].dtype.kind in "iu"
        if tokens and (head_of(net, layer).criterion or layer == "logits"):
            return layer, fields[0]
    raise InputError(
        "the net is not a language model: it was not trained on text or tokens to score each "
        "position's next token"
    )
