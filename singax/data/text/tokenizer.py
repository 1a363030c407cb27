"""`Tokenizer`: a tokenizer with its files, in the form that a run stores."""

import base64
import json
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.options import Options
from singax.data.text import formats

_MAX_UNPACKED_BYTES = 1 << 28
_MAX_LENGTH = 1 << 24
"""Transformers writes a number far above this for a tokenizer that has no length limit."""
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_BATCH_CHARACTERS = 1 << 18
_LONG_TEXT = 20_000
_WORD_END = re.compile(r'(?<=[^\W_])[ \n.,;:!?"\u3001\u3002\uff0c\uff01\uff1f]')
"""A place that a usual tokenizer's tokens do not span. The space after a word is the safest."""
_SPACE = re.compile(r"(?<=[^\W_]) ")
_REACH = 4096
_ENCODING = threading.Lock()
"""Truncation is a setting of the library's tokenizer, so two threads must not encode at once."""


class Tokenizer(Options):
    """A tokenizer of the ``tokenizers`` library. It is built only when text is first encoded."""

    packed: str
    """Its `files`, compressed, so that a run's manifest stays quick to read."""
    family: str = ""
    """Its class in Transformers, such as ``bert``, which decides some defaults."""
    size: int
    """The number of token ids."""
    max_length: int | None = None
    """The most tokens that its model reads, if its files say so."""
    start_token: int | None = None
    end_tokens: tuple[int, ...] = ()
    """The ids that end a text. Documents and answers are trained to end with the first."""
    today: date | None = None
    """The date for a chat template that prints one. It is fixed, so that a run can resume."""

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [("family", self.family), ("size", self.size)]

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> "Tokenizer":
        """Make a tokenizer from the text of a model's files, by name.

        Its config.json and generation_config.json give the family and further end tokens.
        """
        formats.library()
        try:
            return cls._from_files(files)
        except InputError:
            raise
        except Exception as error:  # The library raises nothing more specific.
            raise InputError("the tokenizer's files cannot be read", detail=str(error)) from None

    @classmethod
    def _from_files(cls, files: Mapping[str, str]) -> "Tokenizer":
        vocabulary = next((n for n in formats.VOCABULARY_FILES if files.keys() >= {*n}), ())
        kept = {n: files[n] for n in (*vocabulary, *formats.SETTINGS_FILES) if n in files}
        settings, config = formats.read_settings(kept), formats.json_object(files, "config.json")
        named = settings.get("tokenizer_class") or config.get("model_type")
        usual = {"vocab.txt": "bert", "vocab.json": "gpt2"}.get(vocabulary[0] if vocabulary else "")
        family = re.sub("tokenizer(fast)?$", "", str(named or usual or "").lower())
        built, special = formats.build(kept, family), formats.special_tokens(settings, family)
        size = max(built.get_vocab().values()) + 1
        ends = [special["eos_token"]] if "eos_token" in special else _USUAL_END_TOKENS
        generation = formats.json_object(files, "generation_config.json") or config
        ids = [
            *map(built.token_to_id, ends),
            *np.ravel(generation.get("eos_token_id", [])).tolist(),
        ]
        limit = settings.get("model_max_length")
        made = cls(
            packed=base64.b64encode(zlib.compress(json.dumps(kept).encode(), 1)).decode(),
            family=family,
            size=size,
            max_length=limit if limit and 0 < limit < _MAX_LENGTH else None,
            start_token=built.token_to_id(special.get("bos_token", "")),
            end_tokens=tuple(dict.fromkeys(n for n in ids if n is not None and 0 <= n < size)),
            today=date.today() if "strftime_now" in (settings.get("chat_template") or "") else None,
        )
        vars(made)["_built"] = built
        return made

    @cached_property
    def files(self) -> dict[str, str]:
        """The text of its files by name, as the model had them."""
        try:
            packed = base64.b64decode(self.packed)
            return dict(json.loads(zlib.decompressobj().decompress(packed, _MAX_UNPACKED_BYTES)))
        except (ValueError, zlib.error):
            raise InputError("the stored tokenizer is damaged") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The keys of its tokenizer_config.json, with its chat template."""
        return formats.read_settings(self.files)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named special token, such as ``eos_token``."""
        return formats.special_tokens(self.settings, self.family)

    @cached_property
    def _built(self) -> Any:
        return formats.build(self.files, self.family)

    @cached_property
    def marks(self) -> tuple[list[int], list[int]]:
        """The special tokens that it puts before a single text, and those after it."""
        (encoded,) = self._encode(["a"], _MAX_LENGTH, offsets=True)
        own = [at for at, text in enumerate(encoded.sequence_ids) if text is not None]
        return (encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]) if own else (encoded.ids, [])

    @cached_property
    def mask_token(self) -> int | None:
        """The id that a masked language model fills in, if there is one."""
        number: int | None = self._built.token_to_id(self.special_tokens.get("mask_token", ""))
        return number

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token, by the vocabulary's spelling."""
        return dict(self._built.get_vocab())

    def encode_plain(self, texts: Iterable[str], *, offsets: bool = False) -> Iterator[Any]:
        """Yield the library's ``Encoding`` of each text, with no special tokens added."""
        for batch in _batches(texts, len):
            yield from self._encode(batch, offsets=offsets)

    def encode_inputs(self, rows: Iterable[tuple[str, ...]], length: int) -> Iterator[Any]:
        """Yield the ``Encoding`` of each text or pair, with special tokens, cut to ``length``.

        A row that was cut has an ``overflowing``. Of a pair, the longer text is cut first.
        """
        if self._cut_side == "right":
            rows = (tuple(head(text, length + 1) for text in row) for row in rows)
        for batch in _batches(rows, lambda row: sum(map(len, row))):
            pairs = len(batch[0]) == 2
            if length < (least := self._built.num_special_tokens_to_add(pairs) + 1 + pairs):
                raise InputError(f'"length" is {length}, but a row takes at least {least} tokens')
            yield from self._encode(batch if pairs else [text for (text,) in batch], length)

    @property
    def _cut_side(self) -> str:
        return "left" if self.settings.get("truncation_side") == "left" else "right"

    def _encode(self, texts: list[Any], length: int = 0, *, offsets: bool = False) -> list[Any]:
        """Encode a batch: with special tokens and cut to ``length``, or if that is 0, plainly."""
        built = self._built
        encode = built.encode_batch if offsets else built.encode_batch_fast
        with _ENCODING:
            if length:
                built.enable_truncation(length, direction=self._cut_side)
            try:
                return list(encode(texts, add_special_tokens=bool(length)))
            except Exception as error:  # The library raises nothing more specific.
                raise InputError(f"the tokenizer cannot encode this text: {error}") from None
            finally:
                built.no_truncation()

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        """The ids of a long text that `split_text` has cut up, as if it were encoded whole."""
        # A letter in front keeps a tokenizer from treating a piece as the start of a text.
        (letter,) = self.encode_plain(["a"])
        texts = ("a" + piece if at else piece for at, piece in enumerate(pieces))
        parts = []
        for at, encoded in enumerate(self.encode_plain(texts)):
            ids = encoded.ids
            if at and ids[: len(letter)] == letter.ids:
                ids = ids[len(letter) :]
            elif at:  # The letter has merged with a piece that starts inside a word.
                ids = next(self.encode_plain([pieces[at]])).ids
            parts.append(np.array(ids, np.min_scalar_type(self.size)))
        return np.concatenate(parts)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of some ids. Padding is left out, and so by default are special tokens."""
        known = [int(number) for number in ids if number >= 0]
        return str(self._built.decode(known, skip_special_tokens=not special))

    def decoder(self, before: Iterable[int] = ()) -> Callable[[int], str]:
        """A function that decodes one id after another, to the text that each adds.

        That is "" while a character's bytes are incomplete.

        Args:
            before: The ids that came first, such as a prompt's. Their text is not given.
        """
        stream = formats.library().decoders.DecodeStream(skip_special_tokens=True)

        def step(number: int) -> str:
            return stream.step(self._built, int(number)) or ""

        for number in before:
            step(number)
        return step


def _batches(rows: Iterable[Any], size: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Group rows by their characters, for each of which the library needs about 100 bytes."""
    batch, total = [], 0
    for row in rows:
        batch.append(row)
        if (total := total + size(row) + 16) >= _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def head(text: str, tokens: int) -> str:
    """Shorten a very long text in a way that keeps its first ``tokens`` tokens."""
    if len(text) > _LONG_TEXT:
        for count, end in enumerate(_WORD_END.finditer(text, _LONG_TEXT)):
            if count == tokens:
                return text[: end.start()]
    return text


def split_text(text: str, size: int) -> Iterator[str]:
    """Cut a text into pieces of a little over ``size`` characters, between words if it has any."""
    # A piece stays small beside the text, so that a share of the pieces is that share of the text.
    start, space_reach = 0, min(max(len(text) // 100, 256), _REACH)
    while True:
        least = start + size
        found = _SPACE.search(text, least, least + space_reach)
        if not found and least + space_reach < len(text):
            found = _WORD_END.search(text, least, least + _REACH)
        end = found.start() if found else least + _REACH
        yield text[start:end]
        if (start := end) >= len(text):
            return
