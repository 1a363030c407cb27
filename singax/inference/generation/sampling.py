"""Choosing a token from its logits: greedy, or with a temperature, top-k and top-p."""

from dataclasses import dataclass

import numpy as np

from singax.base.errors import InputError


@dataclass(frozen=True)
class Sampler:
    """Applies the temperature, then ``top_k`` and then ``top_p``, as Transformers does."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise InputError(f"temperature should be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k should be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise InputError(f"top_p should be from 0 to 1, not {self.top_p}")

    def __call__(self, logits: np.ndarray, random: np.random.Generator) -> int:
        """The index of the chosen logit."""
        if self.temperature == 0:
            return int(np.argmax(logits))
        # The Gumbel-max trick samples softmax(logits / temperature). Drawing for every token, kept
        # or not, gives a seed the text that it has always had.
        noisy = logits + self.temperature * random.gumbel(size=len(logits))
        return int(np.argmax(np.where(self.kept(logits), noisy, -np.inf)))

    def kept(self, logits: np.ndarray) -> np.ndarray:
        """Whether each token may be drawn. Of equal logits, the first ones are kept."""
        if self.top_k is None and self.top_p is None:
            return np.ones(len(logits), bool)
        top = np.sort(logits)[::-1][: self.top_k]
        if self.top_p is not None and self.top_p < 1:
            sums = np.exp((top.astype(np.float64) - top[0]) / self.temperature).cumsum()
            top = top[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
        kept = logits > top[-1]
        kept[np.flatnonzero(logits == top[-1])[: len(top) - np.count_nonzero(kept)]] = True
        return kept
