"""`Model`: a pretrained model's settings, as layers for a job and a table of its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note
from singax.pretrained import sentence
from singax.pretrained.families import FAMILIES
from singax.pretrained.family import Entry, Family, Head, TextFamily
from singax.pretrained.hub import Repository
from singax.pretrained.names import Row, find_row
from singax.pretrained.preprocessing import ImageFamily, Preprocessing
from singax.pretrained.settings import JsonFile
from singax.pretrained.weights import refuse_adapter

CONFIG = "config.json"


@dataclass(frozen=True)
class Model:
    """A model's JSON files by name, and the choice of what follows its body.

    Attributes:
        head: One of `heads`. Beside the family's own these are ``hidden``, which is the body
            alone; ``pooled``, which is ``classification`` without its last layer; and
            ``sentence``, the pooling of a sentence-transformers model.
    """

    files: Mapping[str, JsonFile]
    head: str

    @classmethod
    def read(cls, repository: Repository, head: str | None = None) -> Self:
        """Fetch a model's settings, and none of its weights. ``head`` defaults to its own."""
        if not (config := JsonFile.find(repository, CONFIG)):
            refuse_adapter(repository)
            raise repository.lacks(CONFIG)
        family = _family(config)
        names = list(family.files)
        if issubclass(family, TextFamily):
            if modules := JsonFile.find(repository, sentence.MODULES):
                names += [sentence.MODULES, *sentence.module_files(modules)]
            elif repository.name.startswith("sentence-transformers/") and repository.offline:
                note(f"{sentence.MODULES} of {repository} is not in the cache: it has no pooling")
        found = {name: file for name in names if (file := JsonFile.find(repository, name))}
        if sentence.pools(found):
            found |= sentence.stated_length(found, repository)
        model = cls({CONFIG: config, **found}, "hidden")
        return model.with_head(head or model.own_head())

    @classmethod
    def from_texts(cls, texts: Mapping[str, str], head: str) -> Self:
        """The model whose `texts` a job has stored."""
        if CONFIG not in texts:
            raise InputError(f"the model's {CONFIG} is missing from the job's origin")
        files = {name: JsonFile(name, text) for name, text in texts.items()}
        return cls(files, "hidden").with_head(head)

    @property
    def texts(self) -> dict[str, str]:
        """Each file as one line of JSON, for a job's ``origin``."""
        return {name: json.dumps(file.content) for name, file in self.files.items()}

    @cached_property
    def family(self) -> Family:
        """The validated settings of ``config.json``."""
        return self.files[CONFIG].parse(_family(self.files[CONFIG]))

    @property
    def heads(self) -> list[str]:
        pooled = ["pooled"] if "classification" in self.family.heads else []
        embedded = ["sentence"] if sentence.pools(self.files) else []
        return ["hidden", *pooled, *embedded, *self.family.heads]

    def with_head(self, head: str) -> Self:
        """The same model with another head."""
        if head not in self.heads:
            hint = f"choose from {', '.join(self.heads)}"
            raise InputError(f'this model cannot have the head "{head}"', hint=hint)
        return replace(self, head=head)

    def with_labels(self, names: Sequence[str], problem_type: str | None = None) -> Self:
        """The same model, whose classifier has one output for each of ``names``."""
        config = self.files[CONFIG]
        replaced = ("num_labels", "_num_labels", "problem_type")
        settings = {key: value for key, value in config.mapping.items() if key not in replaced}
        settings["id2label"] = dict(enumerate(names))
        settings["label2id"] = {name: index for index, name in enumerate(names)}
        if problem_type:
            settings["problem_type"] = problem_type
        changed = JsonFile(config.name, json.dumps(settings))
        return replace(self, files={**self.files, CONFIG: changed})

    def without_normalization(self) -> Self:
        """The same model, whose sentence embedding is not scaled to a length of 1."""
        if not (modules := self.files.get(sentence.MODULES)):
            return self
        return replace(self, files={**self.files, sentence.MODULES: sentence.unnormalized(modules)})

    def own_head(self) -> str:
        """The head that ``architectures`` names.

        It is ``base`` for none, for a sentence model, and for the heads of pretraining.
        """
        if sentence.pools(self.files) or self.pretraining_architecture:
            return "base"
        kinds = {head.architecture: kind for kind, head in self.family.heads.items()}
        for architecture in self.family.architectures or ():
            if architecture not in kinds:
                cause = f'architectures: "{architecture}" is not supported'
                hint = f"supported: {', '.join(kinds)}; `singax init --model` uses the body alone"
                raise InputError(cause, self.files[CONFIG].at("architectures"), hint=hint)
            return kinds[architecture]
        return "base" if "base" in self.family.heads else next(iter(self.family.heads))

    @property
    def pretraining_architecture(self) -> str | None:
        """The file's own class, if it is one such as ``BertForPreTraining``."""
        names = self.family.architectures or ()
        return next((name for name in names[:1] if name.endswith("ForPreTraining")), None)

    @property
    def architecture(self) -> str:
        """Transformers' class for the body with this head; the base model's, if it has none."""
        return self._head.architecture

    @property
    def max_length(self) -> int | None:
        """The most tokens of a text that the model is meant to read, which may be under its limit."""
        limit, file = self.family.max_length, self.files.get(sentence.TRANSFORMER)
        own = file.parse(sentence.Transformer).max_seq_length if file else None
        return min(own, limit) if own and limit else limit

    @property
    def class_names(self) -> list[str] | None:
        """The names that ``id2label`` gives to a classifier's outputs."""
        names = self.family.id2label
        if not names or not self.head.endswith("classification"):
            return None
        return [str(names.get(index, index)) for index in range(len(names))]

    @property
    def embeds_sentences(self) -> bool:
        """Whether the layers end in the modules of sentence-transformers."""
        return self.head in ("base", "sentence") and sentence.pools(self.files)

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """How image files are prepared, or None for a model of text."""
        family = self.family
        return family.preprocessing(self.files) if isinstance(family, ImageFamily) else None

    def blocks(self) -> dict[str, list[Entry]]:
        """The blocks that `entries` uses, for a job's ``blocks``."""
        return self.family.block_entries()

    def entries(self) -> list[Entry]:
        """The layers, for a job's ``net`` or for a block. The last gives the head's output."""
        body = self.family.body_entries()
        head = self.family.entries(self._head.layers)
        head = {"hidden": [], "sentence": [], "pooled": head[:-1]}.get(self.head, head)
        if self.embeds_sentences:
            head += sentence.pooling_entries(self.files, body[-1]["name"], body[0]["units"])
        return body + head

    def row(self, name: str) -> tuple[Row, bool] | None:
        """How one of the layers' arrays is stored, and whether the model must have it.

        Stored names are those of a file with a head, so the body's begin with the family's prefix.
        """
        if row := find_row(self.family.names, name):
            theirs, *aliases = (self.family.prefix + each for each in (row.theirs, *row.aliases))
            return replace(row, theirs=theirs, aliases=tuple(aliases)), True
        if self.embeds_sentences and (row := find_row(sentence.dense_names(self.files), name)):
            return row, True
        row = find_row(self._head.names, name)
        return (row, False) if row else None

    def stored(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The layers' arrays under the names, and in the layout, that `architecture` loads."""
        groups: dict[str, list[Row]] = {}
        for name in arrays:
            if not (found := self.row(name)):
                raise InputError(f"{name} has no place in a {self.architecture}")
            groups.setdefault(found[0].theirs, []).append(found[0])
        bare = self._head is self.family.heads.get("base")
        stored = {}
        for theirs, rows in groups.items():
            parts = [arrays[row.ours] for row in sorted(rows, key=lambda row: row.part)]
            stored[theirs.removeprefix(self.family.prefix if bare else "")] = rows[0].store(parts)
            if rows[0].untied and "logits.weight" in arrays:
                stored[rows[0].untied] = stored[theirs].copy()
        return stored

    @property
    def _head(self) -> Head:
        kind = "classification" if self.head == "pooled" else self.head
        heads = self.family.heads
        return heads.get(kind) or heads.get("base") or next(iter(heads.values()))


def with_inputs(entries: Sequence[Any], inputs: Mapping[str, str]) -> list[Any]:
    """A model's entries, reading the field or layer ``inputs[name]`` in place of each input.

    If ``inputs`` has no ``token_type_ids``, they are all 0.
    """
    result: list[Any] = []
    untyped = None
    for entry in entries:
        read = entry.get("from", []) if isinstance(entry, dict) else []
        names = [read] if isinstance(read, str) else read
        if names == ["token_type_ids"] and "token_type_ids" not in inputs:
            # The whole table stays a parameter under its name, and its row 0 goes to every token.
            untyped, shape = entry["name"], [entry["vocab"], entry["units"]]
            result.append({"name": untyped, "type": "parameter", "shape": shape})
            result.append({"name": "first_type", "type": "slice", "axis": 1, "stop": 1})
        elif untyped in names:
            summed = ["first_type" if name == untyped else name for name in names]
            result.append({**entry, "type": "math", "function": "add", "from": summed})
        else:
            renamed = [inputs.get(name, name) for name in names]
            result.append(entry if renamed == names else {**entry, "from": renamed})
    return result


def _family(config: JsonFile) -> type[Family]:
    """The family of a ``config.json``. Refuses what no family can read."""
    settings = config.mapping
    remote = settings.get("auto_map")
    if isinstance(remote, dict) and any(key.startswith("AutoModel") for key in remote):
        cause = "auto_map: the model is defined by code of its own, which is never run"
        raise InputError(cause, config.at("auto_map"))
    for key in ("quantization_config", "quantization"):
        if settings.get(key):
            hint = "use the model's float32, float16 or bfloat16 weights"
            raise InputError(
                f"{key}: quantized models are not supported", config.at(key), hint=hint
            )
    kind = settings.get("model_type", "timm_wrapper" if "architecture" in settings else None)
    if not isinstance(kind, str) or kind not in FAMILIES:
        cause = f"model_type: {json.dumps(kind)} is not supported"
        hint = f"supported: {', '.join(sorted(FAMILIES))}"
        raise InputError(
            cause if kind else "it has no model_type", config.at("model_type"), hint=hint
        )
    return FAMILIES[kind]
