"""A source's ``tokenizer`` key: a model's own tokenizer, or one to train."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from singax.base.errors import Problems
from singax.base.files import display_path, reading
from singax.base.notices import note
from singax.base.options import Count, Location, Name, Options
from singax.base.position import Position
from singax.base.text_files import read_text
from singax.data.text import formats
from singax.data.text.tokenizer import Tokenizer
from singax.pretrained.hub import Repository, name_or_folder

_MODEL_FILES = (*formats.SETTINGS_FILES, "config.json", "generation_config.json")
_END = "<|endoftext|>"
_ROLE = "<|role|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|role|>' + message.role + '\\n' + message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|role|>assistant\\n' }}{% endif %}"
)


class Bpe(Options):
    """A byte-level BPE tokenizer that is trained on the training rows."""

    type: Literal["bpe"] = "bpe"
    vocab: Annotated[Count, pydantic.Field(ge=258, le=1 << 20)] = 4096
    """The largest vocabulary size, including the 256 bytes and the special tokens."""

    def train(self, texts: Iterable[str], *, chat: bool, pairs: bool) -> Tokenizer:
        """Learn the merges from ``texts``. The same texts always give the same tokenizer."""
        tokenizers = formats.library()
        made = tokenizers.ByteLevelBPETokenizer()
        special = [_END, _ROLE] if chat else [_END]
        made.train_from_iterator(texts, self.vocab, show_progress=False, special_tokens=special)
        if pairs:
            made.post_processor = tokenizers.processors.TemplateProcessing(
                "$A", ["$A", _END, "$B:1"], [(_END, made.token_to_id(_END))]
            )
        if "vocab" in self.model_fields_set and (size := made.get_vocab_size()) < self.vocab:
            note(f"the training text gives only {size:,} of the {self.vocab:,} tokens of `vocab`")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
        files = {"tokenizer.json": made.to_str(), "tokenizer_config.json": json.dumps(settings)}
        return Tokenizer.from_files(
            files | ({"chat_template.jinja": _CHAT_TEMPLATE} if chat else {})
        )


def _parse(value: Any) -> Bpe | Path | str | None:
    """Tell a tokenizer to train, a path and a name on the hub apart."""
    if value is None or isinstance(value, Bpe):
        return value
    if isinstance(value, Mapping) or value == "bpe":
        return Bpe.model_validate({} if value == "bpe" else dict(value))
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it should be a tokenizer.json, a model's folder or name, or {type: bpe}")
    path: Path = pydantic.TypeAdapter(Location).validate_python(value)
    is_file = path.suffix == ".json" or os.path.isfile(path)  # noqa: PTH113 (it never raises)
    return path if is_file else name_or_folder(value)


def _dump(value: Bpe | Path | str | None) -> Any:
    return value.model_dump() if isinstance(value, Bpe) else value and str(value)


TokenizerChoice = Annotated[
    Bpe | Path | str | None,
    pydantic.PlainValidator(_parse, json_schema_input_type=Bpe | Name | None),
    pydantic.PlainSerializer(_dump),
]


def load_tokenizer(model: Path | str) -> Tokenizer:
    """Read the tokenizer of a JSON file, a model's folder, or a model on the hub by its name."""
    formats.library()
    problems = Problems()
    with problems.gather(None, "tokenizer"):
        files = _read_files(model)
    problems.check()
    with problems.gather(Position(model if isinstance(model, str) else display_path(model))):
        tokenizer = Tokenizer.from_files(files)
    problems.check()
    return tokenizer


def _read_files(model: Path | str) -> dict[str, str]:
    if isinstance(model, Path) and not model.is_dir():
        with reading(model):
            model.stat()
        if model.name not in (name for names in formats.VOCABULARY_FILES for name in names):
            return {"tokenizer.json": read_text(model, key=None)}
        model = model.parent
    repository = Repository(model)
    find = cache(repository.find)
    vocabulary = next((names for names in formats.VOCABULARY_FILES if all(map(find, names))), None)
    if vocabulary is None:
        hint = "for a SentencePiece model, save_pretrained of Transformers writes a tokenizer.json"
        raise repository.lacks("tokenizer.json, vocab.txt, or vocab.json with merges.txt", hint)
    paths = {name: find(name) for name in (*vocabulary, *_MODEL_FILES)}
    return {name: read_text(path, key=None) for name, path in paths.items() if path}
