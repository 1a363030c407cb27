"""Translating Caffe's data layers to data sources, and their ``transform_param`` to transforms."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.data.readers.mean_files import read_mean
from singax.importers.builder import table
from singax.importers.caffe.unused_fields import note_unused_blocks
from singax.importers.inputs import ImportedData
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.job.document import Table

_DUMMY_VALUES = 1 << 22
_FILLERS = {
    "constant": ("constant", {"value": "value"}),
    "uniform": ("uniform", {"low": "min", "high": "max"}),
    "gaussian": ("gaussian", {"mean": "mean", "std": "std"}),
}


@dataclass(frozen=True)
class DataFeed:
    """The data that one Caffe data layer, or all those of a phase, feed to the net.

    Attributes:
        shapes: One example of each top, or None where the file does not tell.
        source: The job's data source; None for a layer that only declares an input.
        paths: The files that it needs, and the line that names each.
        pixels: Whether it gives BGR images with values from 0 to 255.
        single_row: Whether one example holds a whole blob, since the inputs share no batch size.
    """

    position: Position
    shapes: Mapping[str, Shape | None]
    batch_size: int
    source: Table | None = None
    transforms: tuple[Table, ...] = ()
    paths: Mapping[Path, Position] = field(default_factory=dict)
    shuffle: bool = False
    pixels: bool = False
    single_row: bool = False


def read_feed(
    layers: Sequence[Message], request: ImportRequest, problems: Problems
) -> DataFeed | None:
    """Join the data layers of one phase. Returns None if there are none, or after a mistake."""
    feeds = []
    for layer in layers:
        with problems.gather(layer.position, f'layer "{layer.name}"'):
            if not layer.top or layer.bottom:
                raise InputError("a data layer has tops, and no bottom")
            feeds.append(_READERS.get(layer.type, _replaced_layer)(layer, request))
            if request.data:
                layer.skip()
            note_unused_blocks(layer, request)
            layer.report_unread(problems, f'layer "{layer.name}"')
    if not feeds or len(feeds) < len(layers):
        return None
    if any(feed.single_row for feed in feeds) or len({feed.batch_size for feed in feeds}) > 1:
        return _as_single_row(feeds, request, problems)
    # DummyData goes last, so that the first field is the one that --input-shape means.
    first, *others = sorted(feeds, key=lambda feed: (feed.source or Table()).get("type") == "dummy")
    return functools.reduce(_join_feeds, others, first)


def _as_single_row(
    feeds: Sequence[DataFeed], request: ImportRequest, problems: Problems
) -> DataFeed | None:
    """Join inputs that differ in batch size, as a batch of one example that holds each blob."""
    shapes: dict[str, Shape] = {}
    for feed in feeds:
        if feed.paths or None in feed.shapes.values():
            message = "the inputs differ in their batch size, which a layer that reads data cannot"
            problems.add(message, feed.position)
            return None
        if feed.source:
            request.note("DummyData is an input here, to be given to predict", feed.position)
        rows = () if feed.single_row else (feed.batch_size,)
        shapes |= {name: (*rows, *(shape or ())) for name, shape in feed.shapes.items()}
    return DataFeed(feeds[0].position, shapes, 1, single_row=True)


def data_section(
    train: DataFeed, tests: Mapping[str, DataFeed], request: ImportRequest, problems: Problems
) -> ImportedData:
    """The ``data`` section for a net's training data and its test data by name.

    A job has one list of transforms, so the test data must be preprocessed as the training data is.
    """
    section, paths = Table(train.position), dict(train.paths)
    readable = {name: feed for name, feed in tests.items() if feed.source and train.source}
    if train.source:
        section.put("train", train.source, train.position)
    for feed in readable.values():
        paths |= feed.paths
        _compare_transforms(train, feed, request, problems)
    if sources := table(train.position, **{name: feed.source for name, feed in readable.items()}):
        only = next(iter(sources.values())) if len(sources) == 1 else sources
        section.put("test", only, only.position)
    if train.transforms:
        section.put("transforms", list(train.transforms), train.transforms[0].position)
    return ImportedData(section, train.shapes, paths, "bgr" if train.pixels else None)


def _compare_transforms(
    train: DataFeed, test: DataFeed, request: ImportRequest, problems: Problems
) -> None:
    def of_type(feed: DataFeed, *kinds: str) -> list[Table]:
        return [t for t in feed.transforms if t["type"] in kinds]

    if of_type(train, "scale", "random_crop") != of_type(test, "scale", "random_crop"):
        message = "its scale or crop_size differs from the training data's, which is not supported"
        problems.add(message, test.position)
    if of_type(train, "mean") != of_type(test, "mean"):
        request.note("the test data's mean is that of the training data", test.position)
    for mirror in of_type(test, "mirror"):
        request.note("mirror: test images are not flipped at random", mirror.position)


def _join_feeds(first: DataFeed, other: DataFeed) -> DataFeed:
    source = None
    if first.source and other.source:
        sources = [*first.source.get("sources", [first.source]), other.source]
        source = table(first.position, type="joined", sources=sources)
    name, transforms = next(iter(other.shapes)), list(first.transforms)
    transforms += [table(t.position, **t, fields=[name]) for t in other.transforms]
    return replace(
        first,
        shapes={**first.shapes, **other.shapes},
        source=source,
        transforms=tuple(transforms),
        paths={**first.paths, **other.paths},
    )


def _batch_size(options: Message) -> int:
    if not options.batch_size:
        raise InputError("it needs a batch_size above 0", options.at("batch_size"))
    return options.batch_size


def _source_path(options: Message, request: ImportRequest) -> Path:
    if not options.source:
        raise InputError("it needs a source", options.position)
    return request.path(options.source)


def _tops(layer: Message, least: int = 1) -> tuple[str, ...]:
    if not least <= len(layer.top) <= 2:
        raise InputError(f"it gives the data and the labels, and has {len(layer.top)} tops")
    return layer.top


def _data(layer: Message, request: ImportRequest) -> DataFeed:
    options, transform, tops = layer.data_param, layer.transform_param, _tops(layer)
    options.skip("backend")  # the database folder shows whether it is LMDB or LevelDB
    note_ignored(options, ("rand_skip", "prefetch"), request, "no effect here")
    colour = options.force_encoded_color | transform.force_color
    if transform.force_gray and colour:
        raise InputError("give force_color or force_gray, not both", transform.at("force_gray"))
    channels = None
    if colour or transform.force_gray:
        channels = 3 if colour else 1
    path = _source_path(options, request)
    at = options.at("source")
    source = table(at, type="datums", path=path, fields=list(tops), channels=channels)
    return _image_feed(layer, options, source, {path: at}, channels, None, request)


def _image_data(layer: Message, request: ImportRequest) -> DataFeed:
    options, tops = layer.image_data_param, _tops(layer, 2)
    note_ignored(options, ("rand_skip",), request, "reading starts at the first image")
    colours = ("force_color", "force_gray")
    note_ignored(
        layer.transform_param, colours, request, "no effect; is_color decides, as in Caffe"
    )
    size = (options.new_height, options.new_width)
    if any(size) and not all(size):
        raise InputError("give both new_height and new_width, or neither", options.position)
    channels = 3 if options.is_color else 1
    path, at = _source_path(options, request), options.at("source")
    images = table(at, type="image_list", path=path, root=request.folder / options.root_folder)
    images.update(table(at, size=list(size) if all(size) else None, channels=channels))
    images["resize"] = "opencv"
    fields = dict(zip(tops, "xy", strict=True))
    source = table(at, type="adapted", source=images, fields=fields, pixels="bgr")
    feed = _image_feed(
        layer, options, source, {path: at}, channels, size if all(size) else None, request
    )
    return replace(feed, shuffle=options.shuffle)


def _image_feed(
    layer: Message,
    options: Message,
    source: Table,
    paths: dict[Path, Position],
    channels: int | None,
    size: Shape | None,
    request: ImportRequest,
) -> DataFeed:
    """A feed of images with Caffe's preprocessing: subtract the mean, crop, mirror, then scale."""
    transform, transforms = layer.transform_param, []
    if transform.mean_file and transform.mean_value:
        raise InputError("give mean_file or mean_value, not both", transform.at("mean_value"))
    if transform.mean_file:
        mean = request.path(transform.mean_file)
        paths[mean] = transform.at("mean_file")
        transforms.append(table(paths[mean], type="mean", path=mean))
        with suppress(InputError):  # the mean transform reports a bad file when the data opens
            channels, *mean_size = read_mean(mean).shape
            size = size or tuple(mean_size)
    if values := list(transform.mean_value):
        transforms.append(table(transform.at("mean_value"), type="mean", value=values))
        channels = channels or (len(values) if len(values) > 1 else None)
    if crop := transform.crop_size:
        transforms.append(table(transform.at("crop_size"), type="random_crop", size=crop))
        size = size or (crop, crop)
    if transform.mirror:
        transforms.append(table(transform.at("mirror"), type="mirror"))
    if transform.scale != 1:
        transforms.append(table(transform.at("scale"), type="scale", factor=transform.scale))
    # A crop gives no channel count, so 3 is assumed; the note on placeholder data shows the shape.
    row = (channels or 3, *size) if size else None
    shapes = dict(zip(layer.top, (row, ()), strict=False))
    batch_size = _batch_size(options)
    return DataFeed(
        layer.position, shapes, batch_size, source, tuple(transforms), paths, pixels=True
    )


def _hdf5_data(layer: Message, request: ImportRequest) -> DataFeed:
    options = layer.hdf5_data_param
    path, at = _source_path(options, request), options.at("source")
    source = table(at, type="hdf5", path=path, root=request.folder, fields=list(layer.top))
    # Nothing in the file tells a shape; what is called a label is taken to be one number.
    shapes = {top: () if top.startswith("label") else None for top in layer.top}
    batch_size = _batch_size(options)
    return DataFeed(layer.position, shapes, batch_size, source, (), {path: at}, options.shuffle)


def _memory_data(layer: Message, request: ImportRequest) -> DataFeed:
    options = layer.memory_data_param
    note_ignored(layer, ("transform_param",), request, "arrays are taken as they are, as in Caffe")
    row = (options.channels, options.height, options.width)
    if not all(row):
        raise InputError("it needs channels, height and width above 0", options.position)
    shapes = dict(zip(_tops(layer), (row, ()), strict=False))
    return DataFeed(layer.position, shapes, _batch_size(options))


def _input(layer: Message, request: ImportRequest) -> DataFeed:
    note_ignored(layer, ("transform_param",), request, "no effect on an Input layer, as in Caffe")
    if not (shapes := [shape.dim for shape in layer.input_param.shape]):
        return DataFeed(layer.position, dict.fromkeys(layer.top), 1)
    return _feed_from_shapes(layer, shapes)


def _dummy_data(layer: Message, request: ImportRequest) -> DataFeed:
    options = layer.dummy_data_param
    shapes = [shape.dim for shape in options.shape]
    if not shapes:
        axes = ("num", "channels", "height", "width")
        shapes = list(zip(*(_per_top(layer, options[axis], axis) for axis in axes), strict=True))
    feed, fill = _feed_from_shapes(layer, shapes), Table(options.position)
    fillers = _per_top(layer, options.data_filler, "data_filler") if options.data_filler else ()
    for top, filler in zip(layer.top, fillers, strict=False):
        if filler.type not in _FILLERS:
            message = f'the filler "{filler.type}" is not supported in DummyData'
            raise InputError(message, filler.at("type"), hint=f"use {' or '.join(_FILLERS)}")
        kind, keys = _FILLERS[filler.type]
        fill[top] = table(filler.position, type=kind, **{k: filler[v] for k, v in keys.items()})
        if kind != "constant":
            request.note("DummyData is drawn once, and not for each batch", filler.position)
    batch = feed.batch_size * sum(math.prod(shape or ()) for shape in feed.shapes.values())
    rows = feed.batch_size * min(max(_DUMMY_VALUES // batch, 1), 16)
    source = table(layer.position, type="dummy", fields=feed.shapes, fill=fill or None, rows=rows)
    return replace(feed, source=source)


def _per_top(layer: Message, values: Sequence[Any], name: str) -> Sequence[Any]:
    """Expand a repeated field to one value for each top. A single value applies to all tops."""
    if len(values) not in (1, len(layer.top)):
        raise InputError(f"it has {len(layer.top)} tops; give {name} once, or once for each")
    return values if len(values) > 1 else [values[0]] * len(layer.top)


def _feed_from_shapes(layer: Message, given: Sequence[Shape]) -> DataFeed:
    """A feed without a source, from the tops' shapes with their batch axis."""
    shapes = dict(zip(layer.top, _per_top(layer, given, "shape"), strict=True))
    for top, shape in shapes.items():
        if not shape or min(shape) < 1:
            raise InputError(
                f'"{top}" has the shape {list(shape[:8])}', hint="every size is above 0"
            )
    if len({shape[0] for shape in given}) > 1:
        return DataFeed(layer.position, shapes, 1, single_row=True)
    return DataFeed(layer.position, {top: shape[1:] for top, shape in shapes.items()}, given[0][0])


def _replaced_layer(layer: Message, request: ImportRequest) -> DataFeed:
    """The feed of an unsupported data layer, whose place the ``--data`` fragment takes."""
    batch_size = layer.window_data_param.batch_size or layer.data_param.batch_size
    if not batch_size:
        request.note("the batch size is 64, unless you --set train.batch_size", layer.position)
    return DataFeed(layer.position, dict.fromkeys(layer.top), batch_size or 64)


_READERS: dict[str, Callable[[Message, ImportRequest], DataFeed]] = {
    "Data": _data,
    "ImageData": _image_data,
    "HDF5Data": _hdf5_data,
    "MemoryData": _memory_data,
    "DummyData": _dummy_data,
    "Input": _input,
}
