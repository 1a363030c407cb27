"""What a pretrained model brings to the job's data: its tokenizer, or its images' preprocessing."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from singax.base.errors import InputError, Problems
from singax.base.options import Count, Options
from singax.base.registry import Component
from singax.data.sources.base import SOURCES, PixelSource, Source
from singax.data.sources.image_files import ImageSource
from singax.data.sources.image_folder import ImageFolder
from singax.data.sources.tables import TableSource
from singax.data.sources.text import Text, Tokens
from singax.data.text.choice import Bpe, TokenizerChoice, load_tokenizer
from singax.data.text.columns import TextColumns
from singax.job.document import Table, from_python
from singax.job.pretrained.images import fill_in_images
from singax.job.pretrained.output import Target
from singax.job.pretrained.use import Use
from singax.job.sections.origin import Origin
from singax.job.sections.pretrained import Pretrained, entry_type
from singax.job.validation import validate
from singax.pretrained.family import TextFamily
from singax.pretrained.model import Model

log = logging.getLogger("singax")

_TEXT = (TableSource, Text, Tokens)
_IMAGES = (ImageSource, PixelSource)
_SAMPLE = "The Café's 12 rooms,\n  don't OPEN."


class ModelData:
    """A copy of a job's ``data`` section, which its models fill in.

    A mistake of the section's own is left for its validation to report.

    Attributes:
        section: The section, with what the models have added so far.
        target: What the data has to predict.
        pairs: Whether a row is a pair of texts, and so has ``token_type_ids``.
    """

    def __init__(self, section: Any) -> None:
        self.section = editable(section)
        self._source = _own_source(self.section, "train")
        self._kind = SOURCES.find(entry_type(self._source) or "") or Source
        self._image_column = _own_image_column(self._source)
        self._tokenized_for: Use | None = None
        self._limits: list[int] = []
        self._states_length = self._source.get("length") is not None
        columns = self._text_columns()
        self.pairs = bool(columns and columns.form == "input" and len(columns.names) == 2)
        self.target: Target = None
        if issubclass(self._kind, (Text, Tokens)) or (columns and columns.form != "input"):
            self.target = "next tokens"
        elif columns:
            self.target = "labels"

    def check_kind(self, use: Use) -> None:
        """Refuse text for a model of images, and the other way round."""
        reads_text = isinstance(use.model.family, TextFamily)
        if self._image_column and not reads_text:
            return
        if issubclass(self._kind, _IMAGES if reads_text else _TEXT):
            theirs, ours = ("text", "images") if reads_text else ("images", "no images")
            source = f"the {self._kind.type_name} source of data.train"
            raise InputError(f"{use.title} reads {theirs}, and {source} gives {ours}")

    def fill_in(self, use: Use, *, new_tokens: bool, size: tuple[int, int] | None = None) -> None:
        """Give the data the model's settings where it has none, and check those that it has.

        Args:
            new_tokens: Whether the model's table of tokens starts afresh.
            size: The size of its images, if that is not its own.
        """
        if steps := use.model.preprocessing:
            if self._image_column:
                fill_in_images(self.section, self._image_column, ImageFolder, use, steps.at(size))
            elif self._source:
                fill_in_images(self.section, self._source, self._kind, use, steps.at(size))
            return
        if issubclass(self._kind, _TEXT):
            self._fill_in_length(use)
        if issubclass(self._kind, (TableSource, Text)):
            self._fill_in_tokenizer(use, new_tokens)

    def _text_columns(self) -> TextColumns | None:
        if not issubclass(self._kind, TableSource):
            return None
        with suppress(ValueError):
            source = SOURCES.parse({**self._source, "tokenizer": "bpe", "length": None})
            assert isinstance(source, TableSource)
            return source.stated_text or source.text_columns(source.table()[0])
        return None

    def _fill_in_length(self, use: Use) -> None:
        limit, length = use.model.family.max_length, self._source.get("length")
        assert limit and use.model.max_length
        if self._states_length:
            with suppress(ValidationError):
                if (count := TypeAdapter(Count).validate_python(length)) > limit:
                    raise InputError(
                        f"length is {count:,}, and {use.title} reads at most {limit:,} tokens",
                        self._source.at("length"),
                    )
        else:  # a window of running text is always full, so its default stays short
            self._limits += filter(None, [self._kind.model_fields["length"].default])
            self._limits.append(use.model.max_length)
            self._source.put("length", min(self._limits), use.entry.position)

    def _fill_in_tokenizer(self, use: Use, new_tokens: bool) -> None:
        source, first = self._source, self._tokenized_for
        try:
            given = TypeAdapter(TokenizerChoice).validate_python(source.get("tokenizer"))
        except ValidationError:
            return
        units = given is None and source.get("unit") is not None
        is_own = str(source.get("tokenizer")) == use.origin.given or given in (
            use.location,
            use.title,
        )
        if not units and (given is None or is_own):
            source.put("tokenizer", use.location, use.entry.position)
            self._tokenized_for = first or use
        elif not (new_tokens or use.resumed) and _differs(given, use):
            if first:
                cause = f"{use.title} and {first.title} have different tokenizers"
                raise InputError(
                    cause, hint="the data has one tokenizer, so choose models of one kind"
                )
            key = "unit" if units else "tokenizer"
            raise InputError(
                f"with this {key}, the data has other tokens than {use.title} was trained on",
                source.at(key),
                hint=f"remove {key} to use the model's tokenizer; to train new embeddings, "
                f"list {use.name}/tokens in train.init_from.fresh",
            )


def editable(value: Any) -> Any:
    """A copy of a document's mapping, or the stated keys of an object that was given in its place."""
    if isinstance(value, Options):
        kind = {"type": value.type_name} if isinstance(value, Component) else {}
        return from_python(kind | {name: getattr(value, name) for name in value.model_fields_set})
    return value.pick(value) if isinstance(value, Table) else value


def for_stored_models(section: Table, document: Table) -> Table:
    """Fill in a new ``data`` section for a run's job, whose entries have been expanded already."""
    data, problems, at = ModelData(section), Problems(), document.at("origin")
    origin = validate(Origin.model_validate, document["origin"], "origin", at, problems)
    for name, stored in origin.models.items() if origin else ():
        with problems.gather(section.at("train"), "data"):
            keys, model = (
                Pretrained(model=stored.model),
                Model.from_texts(stored.files, stored.head),
            )
            data.check_kind(use := Use(name, Table(at), keys, stored, model, resumed=False))
            data.fill_in(use, new_tokens=False)
    problems.check()
    filled: Table = data.section
    return filled


def _own_source(parent: Any, key: str) -> Table:
    """Put a copy of the source ``parent[key]`` in its place, and return the innermost source."""
    source = parent.get(key) if isinstance(parent, Table) else None
    if not isinstance(source, (str, Table, *_TEXT, *_IMAGES)):
        return Table()
    copy: Table = editable(from_python({"type": source}) if isinstance(source, str) else source)
    parent[key] = copy
    return _own_source(copy, "source") if "source" in copy else copy


def _own_image_column(source: Table) -> Table | None:
    """Put a copy of a table's column of images in its place, and return that column's options."""
    if not isinstance(columns := editable(source.get("columns")), Table):
        return None
    for name, column in columns.items():
        options = editable(from_python({"type": column}) if isinstance(column, str) else column)
        if isinstance(options, Table) and entry_type(options) == "image":
            source["columns"], columns[name] = columns, options
            return options
    return None


def _differs(choice: Bpe | Path | str | None, use: Use) -> bool:
    """Whether a tokenizer gives other ids than the model's own, if the model has one."""
    try:
        theirs = load_tokenizer(use.location)
    except InputError:
        return False
    if choice is None or isinstance(choice, Bpe):
        return True
    ours = load_tokenizer(choice)
    samples = [
        [each.marks, *(e.ids for e in each.encode_plain([_SAMPLE]))] for each in (ours, theirs)
    ]
    return samples[0] != samples[1] or not ours.ids.items() >= theirs.ids.items()
