"""Translating SINGA's input layers to a job's ``data`` section."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.data.readers.kvfile import row_shape
from singax.data.sources.singa_stores import read_vocabulary
from singax.importers.builder import table, with_type
from singax.importers.inputs import ImportedData, resolve_data
from singax.importers.protobuf.fields import copy_fields, note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.importers.singa.layer_context import Value
from singax.importers.singa.layer_types import INPUTS, LABELLED, STORES, kind_of, subject
from singax.importers.singa.schema import read_enum
from singax.job.document import Table
from singax.layers.layer import Phase

_DISTORTIONS = ("kernel", "sigma", "alpha", "beta", "gamma", "resize", "elastic_freq")
_MNIST_SHAPE = (1, 28, 28)


@dataclass
class DataFeed:
    """The input layers of one phase of a SINGA net: a store, and the layers that parse its records.

    Attributes:
        store: The layer that reads the files.
        steps: The length of a row of text, and otherwise 1.
        valid: The layers were read without a mistake.
        roles: What each layer gives. ``raw`` is the values before a later layer preprocesses them.
    """

    store: Message
    source: Table = field(default_factory=Table)
    shape: Shape | None = None
    batch: int | None = None
    steps: int = 1
    valid: bool = False
    transforms: list[Table] = field(default_factory=list)
    roles: dict[str, Literal["raw", "values", "labels"]] = field(default_factory=dict)
    paths: dict[Path, Position] = field(default_factory=dict)

    def values(self, fields: Sequence[str], shapes: Mapping[str, Shape]) -> dict[str, Value]:
        """The output of each input layer, by the layer's name, for the layers that read it."""
        x, y = (Value(name, shapes.get(name), self.steps) for name in (fields[0], fields[-1]))
        given = {"values": replace(x, label=y), "raw": replace(x, edge="", label=y), "labels": y}
        return {name: given[role] for name, role in self.roles.items()}


@dataclass(frozen=True)
class TranslatedData:
    """A SINGA job's ``data`` section, with the fields' names and shapes and the vocabulary size."""

    section: Table | None
    fields: tuple[str, ...]
    shapes: Mapping[str, Shape]
    vocabulary: int | None


def read_feed(
    layers: Sequence[Message], request: ImportRequest, problems: Problems
) -> DataFeed | None:
    """Read the input layers among one phase's layers. Returns None if none of them reads files."""
    stores = [layer for layer in layers if kind_of(layer) in STORES]
    for extra in stores[1:]:
        message = f'{subject(extra)}: "{stores[0].name}" reads the data of this phase already'
        problems.add(message, extra.position, hint="a phase has one store; is an include missing?")
        extra.skip()
    if not stores:
        return None
    reader = _FeedReader(DataFeed(stores[0], valid=len(stores) == 1), request)
    reader.feed.roles.update(dict.fromkeys((layer.name for layer in stores), "values"))
    parsers = [layer for layer in layers if kind_of(layer) in set(INPUTS) - set(STORES)]
    for layer in (stores[0], *parsers):
        before = len(problems.found)
        with problems.gather(layer.position, subject(layer)):
            reader.add(layer)
        if len(problems.found) > before:
            reader.feed.roles.setdefault(layer.name, "values")
            reader.feed.valid = False
            layer.skip()
    return reader.feed


class _FeedReader:
    """Fills a `DataFeed` from the input layers of a phase, one layer at a time."""

    def __init__(self, feed: DataFeed, request: ImportRequest) -> None:
        self.feed, self._request = feed, request

    def add(self, layer: Message) -> None:
        kind, roles = kind_of(layer), self.feed.roles
        layer.skip("partition_dim", "location", "unroll_len", "unroll_conn_type")
        if kind in ("records", "csv"):
            self._store(layer.store_conf, text=kind == "csv")
        elif kind in ("shard", "lmdb"):
            conf = layer.sharddata_conf
            self._rows("singa_records" if kind == "shard" else "datums", conf)
        elif kind == "text":
            self._text(layer.char_rnn_conf)
        elif kind == "prefetch":
            roles.update({f"{layer.name}/{k}": roles[k] for k in layer.srclayers if k in roles})
            roles[layer.name] = "values"
        elif len(layer.srclayers) != 1 or roles.get(layer.srclayers[0], "labels") == "labels":
            raise InputError("its one source should be an input layer above it")
        elif kind == "label":
            roles[layer.name] = "labels"
        elif roles[layer.srclayers[0]] == "raw":
            raise InputError(f'"{layer.srclayers[0]}" is prepared by another layer already')
        else:
            roles.update({layer.srclayers[0]: "raw", layer.name: "values"})
            if kind == "mnist":
                self._mnist(layer)
            else:
                self._image(layer)

    def _path(self, conf: Message, name: str) -> str:
        if not conf[name] or "\0" in conf[name]:
            raise InputError(f"it needs a {name}")
        path = Path(os.path.normpath(self._request.path(conf[name])))
        self.feed.paths[path] = conf.at(name)
        return str(path)

    def _rows(self, kind: str, conf: Message) -> None:
        if conf.given() or not self._request.data:
            self.feed.batch = conf.batchsize
            self.feed.source = with_type(kind, table(conf.position, path=self._path(conf, "path")))
        note_ignored(conf, ["random_skip"], self._request, "reading starts at the first record")

    def _transform(self, kind: str, at: Position, **options: object) -> None:
        self.feed.transforms.append(with_type(kind, table(at, **options)))

    def _store(self, conf: Message, *, text: bool) -> None:
        if conf.has("backend"):
            read_enum(conf, "backend", {"textfile" if text else "kvfile": True})
        self._rows("singa_csv" if text else "singa_records", conf)
        if conf.shape:
            if min(conf.shape) < 1:
                raise InputError("each shape should be 1 or more", conf.at("shape"))
            self.feed.shape = row_shape(conf.shape)
            self.feed.source.put("shape", list(self.feed.shape), conf.at("shape"))
        separator = conf.separator if text and conf.separator != "," else None
        if text:
            labelled = None if conf.has_label else False
            self.feed.source.update(table(None, separator=separator, labelled=labelled))
        unused = ["encoded", "prefetching"]
        if not text:
            unused += ["separator", "has_label"]
        note_ignored(conf, unused, self._request, "no effect on these records")
        self._normalise(conf, separator)

    def _normalise(self, conf: Message, separator: str | None) -> None:
        """Add the transforms for a store's ``(x - mean) / std``. A file wins over a value."""
        files = {k: self._path(conf, f"{k}_file") for k in ("mean", "std") if conf.has(f"{k}_file")}
        note_ignored(
            conf, [f"{k}_value" for k in files], self._request, "the file wins, as in SINGA"
        )
        mean = 0.0 if "mean" in files else conf.mean_value
        std = 1.0 if "std" in files else conf.std_value
        if not std:
            raise InputError("std_value cannot be 0", conf.at("std_value"))
        if "std" in files:
            self._scale(conf.at("mean_value"), 1.0, -mean)
            mean = 0.0
        if files:
            at = conf.at(f"{min(files)}_file")
            self._transform("singa_normalise", at, **files, separator=separator)
        self._scale(conf.position, 1 / std, -mean / std)

    def _scale(self, at: Position, factor: float, offset: float = 0.0) -> None:
        if factor != 1 or offset:
            self._transform("scale", at, factor=factor, offset=offset or None)

    def _text(self, conf: Message) -> None:
        files = {"path": self._path(conf, "path"), "vocab": self._path(conf, "vocab_path")}
        self.feed.source = with_type("singa_text", copy_fields(conf, length="unroll_len"), **files)
        if conf.unroll_len < 2:
            raise InputError("unroll_len should be 2 or more", conf.at("unroll_len"))
        self.feed.batch, self.feed.steps = conf.batchsize, conf.unroll_len
        self.feed.shape = (conf.unroll_len,)

    def _mnist(self, layer: Message) -> None:
        conf = layer.mnist_conf
        if not conf.norm_a:
            raise InputError("norm_a cannot be 0", conf.at("norm_a"))
        note_ignored(conf, _DISTORTIONS, self._request, "no effect, as in SINGA")
        self.feed.shape = self.feed.shape or _MNIST_SHAPE
        self._scale(conf.position, 1 / conf.norm_a, -conf.norm_b)

    def _image(self, layer: Message) -> None:
        conf = layer.rgbimage_conf
        if conf.meanfile:
            self._transform(
                "singa_normalise", conf.at("meanfile"), mean=self._path(conf, "meanfile")
            )
        if conf.cropsize:
            self._transform("random_crop", conf.at("cropsize"), size=conf.cropsize)
            self.feed.shape = self.feed.shape or (3, conf.cropsize, conf.cropsize)
        if conf.mirror:
            self._transform("mirror", conf.at("mirror"))
        self._scale(conf.at("scale"), conf.scale or 1.0)


def translate_data(
    feeds: Mapping[Phase, DataFeed],
    layers: Sequence[Message],
    request: ImportRequest,
    problems: Problems,
) -> TranslatedData:
    """Join the feeds of the phases that a SINGA job runs into its ``data`` section.

    Args:
        layers: The layers of all phases, which decide whether labels are needed.
    """
    train = feeds["train"]
    text, fields = train.steps > 1, _fields(train, layers)
    section, before = Table(train.store.position), len(problems.found)
    for phase, feed in feeds.items():
        if feed.source:
            named = {} if text or fields == ("data", "label") else {"fields": list(fields)}
            feed.source.update(named)
            section.put(phase, feed.source, feed.store.position)
        if _eval_transforms(feed) != _eval_transforms(train):
            message = f"{subject(feed.store)}: its rows are prepared otherwise than in training"
            hint = "give each phase the same mean, std, scale and crop"
            problems.add(message, feed.store.position, hint=hint)
    if train.transforms:
        section.put("transforms", train.transforms, train.transforms[0].position)
    vocabulary = _vocabulary(train, layers, request, problems) if text else None
    if not all(feed.valid for feed in feeds.values()) or len(problems.found) > before:
        return TranslatedData(None, fields, {}, vocabulary)
    shapes = dict(zip(fields, (train.shape, train.shape if text else ()), strict=False))
    paths = {path: at for feed in feeds.values() for path, at in feed.paths.items()}
    settled, found = resolve_data(ImportedData(section, shapes, paths), request, problems)
    return TranslatedData(settled, fields, found or {}, vocabulary)


def _eval_transforms(feed: DataFeed) -> list[Table]:
    """A feed's transforms without the random mirror, which acts only in training."""
    return [transform for transform in feed.transforms if transform["type"] != "mirror"]


def _fields(train: DataFeed, layers: Sequence[Message]) -> tuple[str, ...]:
    """Name the data fields: the values after the store, and the labels after their parser layer."""
    if train.steps > 1:
        return "x", "y"
    label = next((name for name, role in train.roles.items() if role == "labels"), None)
    if label is None and not any(kind_of(layer) in LABELLED for layer in layers):
        return (train.store.name,)
    names = {layer.name for layer in layers}
    while not label or (label in names and train.roles.get(label) != "labels"):
        label = f"{label}_" if label else "label"
    return train.store.name, label


def _vocabulary(
    feed: DataFeed, layers: Sequence[Message], request: ImportRequest, problems: Problems
) -> int | None:
    """The number of tokens in the vocabulary file, or without it the last dense layer's width."""
    path = Path(feed.source["vocab"])
    if not request.data and os.path.isfile(path):  # noqa: PTH113 (it never raises)
        with problems.gather():
            return len(read_vocabulary(path))
    sizes = [layer.innerproduct_conf.num_output for layer in layers if kind_of(layer) == "dense"]
    return sizes[-1] if sizes else None
