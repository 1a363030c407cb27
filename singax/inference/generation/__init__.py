"""Generating text with a language model.

`language_model` gives the next token's logits, `sampling` chooses from them, and `text` turns
prompts into ids and ids into text. `Generation` puts them together.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.text.token_ids import TokenIds
from singax.inference.generation import text
from singax.inference.generation.language_model import LanguageModel
from singax.inference.generation.origin import ModelSettings, model_settings
from singax.inference.generation.sampling import Sampler
from singax.inference.generation.text import Prompt
from singax.inference.saved_model import SavedModel
from singax.sharding import MeshAxes

__all__ = ["Generation", "Prompt", "Sampler"]

log = logging.getLogger("singax")


class Generation:
    """One continuation of a prompt. It is computed while `pieces` or `ids` is read, once.

    Args:
        chat: Whether a string is a user's message. By default it is, for a run trained on chats.

    Attributes:
        of_ids: Whether the prompt was a sequence of token ids.
        prompt_tokens: The ids that the model continues from.
        tokens: The ids so far that it has added, with the end token if it came to one.
        completion: Their text.
        stop_reason: Why it stopped, once it has.
    """

    def __init__(
        self,
        model: SavedModel,
        prompt: Prompt,
        sampler: Sampler,
        *,
        length: int,
        seed: int = 0,
        chat: bool | None = None,
    ) -> None:
        if length < 0 or seed < 0:
            raise InputError("length and seed cannot be negative")
        self._model, self._sampler, self._length, self._seed = model, sampler, length, seed
        self._language_model, self._settings = _language_model(model)
        vocabulary = model.schema.vocabulary
        tokenizer = vocabulary.tokenizer if isinstance(vocabulary, TokenIds) else None
        self._end_tokens = {
            *self._settings.end_tokens,
            *(tokenizer.end_tokens if tokenizer else ()),
        }
        self._decode, self.of_ids = text.decoder_of(vocabulary), text.is_ids(prompt)
        if messages := text.as_chat(prompt, chat, vocabulary):
            self.prompt_tokens, self._before = text.encode_chat(messages, vocabulary), list[int]()
        else:
            self.prompt_tokens = self._before = (
                text.encode_plain(prompt, vocabulary) or self._start()
            )
        self._check_ids()
        typed = tokenizer and isinstance(prompt, str) and not messages
        self._echo = str(prompt) if typed else self._decode(self._before)
        self.tokens: list[int] = []
        self.completion = ""
        self.stop_reason: Literal["end_token", "length"] = "length"
        self._dropped = 0

    @property
    def text(self) -> str:
        """The prompt with its completion so far; of a chat, the answer alone."""
        return self._echo + self.completion

    def pieces(self) -> Iterator[str]:
        """Yield the `text` as it grows, in whole characters."""
        ids = (token for token in self._sample() if token not in self._end_tokens)
        first = list(itertools.islice(ids, 1))  # Notices come before any text.
        if self._echo:
            yield self._echo
        for piece in text.pieces(self._decode, self._before, itertools.chain(first, ids)):
            self.completion += piece
            yield piece

    def ids(self) -> Iterator[int]:
        """Yield the prompt's ids, and then each new one."""
        return itertools.chain(self.prompt_tokens, self._sample())

    def stream(self) -> Iterator[Any]:
        """Yield `ids` for a prompt of ids and else `pieces`, and then `report`."""
        yield from self.ids() if self.of_ids else self.pieces()
        self.report()

    def report(self) -> None:
        """Tell the user what context was dropped, and what the model's own settings would change."""
        context, given = self._language_model.context, len(self.prompt_tokens)
        if context and self.tokens and given > context:
            cause = "the prompt has %s tokens and the model reads %s, so its start was left out"
            log.warning(cause, f"{given:,}", f"{context:,}")
        elif self._dropped:
            note(
                f"the text outgrew the model's context of {context:,} tokens, so its start was dropped"
            )
        unused = [
            f"{key} {value}"
            for key, value in self._settings.suggested.items()
            if key not in vars(self._sampler)
            or (self._sampler.temperature and getattr(self._sampler, key) != value)
        ]
        if unused:
            note(f"the model's generation_config.json is not followed in {', '.join(unused)}")

    def _sample(self) -> Iterator[int]:
        """Yield each new token."""
        random, sequence = np.random.default_rng(self._seed), list(self.prompt_tokens)
        allowed = text.printable_ids(self._model.schema.vocabulary, self._language_model.size)
        predictions = self._language_model.predictions(self._model.weights, sequence)
        for _ in range(self._length):
            logits, self._dropped = next(predictions)
            sequence.append(token := int(allowed[self._sampler(logits[allowed], random)]))
            self.tokens.append(token)
            yield token
            if token in self._end_tokens:
                self.stop_reason = "end_token"
                return

    def _start(self) -> list[int]:
        """The token that stands for an empty prompt."""
        known, vocabulary = list(self._settings.start_tokens), self._model.schema.vocabulary
        if isinstance(vocabulary, TokenIds):
            start = vocabulary.tokenizer.start_token
            known += vocabulary.tokenizer.end_tokens if start is None else [start]
        if not known:
            hint = "give at least one character, word or token id"
            raise InputError("the prompt is empty, and the model has no start token", hint=hint)
        return known[:1]

    def _check_ids(self) -> None:
        count = self._language_model.readable
        for number in self.prompt_tokens:
            if not 0 <= number < count:
                raise InputError(f"the prompt has token {number}; the model reads 0 to {count - 1}")


def _language_model(model: SavedModel) -> tuple[LanguageModel, ModelSettings]:
    """A model's `LanguageModel`, which it keeps for the sake of the compiled programs."""
    if "generation" not in model.programs:
        mesh = None if model.evaluator.device else model.job.cluster.mesh
        if isinstance(mesh, MeshAxes) and mesh.stage != 1:
            hint = "load the run without a stage axis in cluster.mesh"
            raise InputError("text cannot be generated on pipeline stages", hint=hint)
        vocabulary = model.schema.vocabulary
        settings = model_settings(model)
        made = LanguageModel(
            model.net,
            model.evaluator.device,
            settings.context,
            sliding=isinstance(vocabulary, Vocabulary),
            as_trained=isinstance(vocabulary, Vocabulary) and not vocabulary.carries_state,
        )
        model.programs["generation"] = made, settings
    return model.programs["generation"]
