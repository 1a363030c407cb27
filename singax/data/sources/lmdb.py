"""Sources that read Caffe's LMDB and LevelDB databases: ``lmdb`` and ``datums``."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.options import Location, Name, guess_type
from singax.data.columns import Column, LazyColumn
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import channels_first
from singax.data.encodings.pixels import Pixels
from singax.data.readers.datums import DatumColumn
from singax.data.readers.image_columns import ImageColumn
from singax.data.readers.images import ImageFiles
from singax.data.rows import Rows, file_position
from singax.data.sources.base import Source, register_source
from singax.data.sources.image_files import ImageSource

log = logging.getLogger("singax")


@register_source("lmdb")
class Lmdb(ImageSource):
    """A Caffe database of datums: x is [height, width, channels], and y is the label.

    Bytes are scaled to [0, 1]. ``size``, ``channels``, ``resize`` and ``white`` apply to datums
    that hold encoded images.
    """

    path: Location
    """The folder of an LMDB, or of a LevelDB."""
    bgr: bool = False
    """Whether raw datums are BGR, as ``convert_imageset`` writes them. x is then made RGB."""

    def read(self) -> Rows:
        datums = DatumColumn(self.path)
        columns: dict[str, Column] = {"x": _AsPixels(datums, self.bgr), "y": datums.labels}
        return Rows(columns, file_position(self.path), datums.position)

    def following(self, train: Source) -> Source:
        if isinstance(train, Lmdb) and train.bgr != self.bgr:
            message = (
                "%s: its `bgr` differs from the training data's; is its channel order another?"
            )
            log.warning(message, display_path(self.path))
        return super().following(train)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        if isinstance(rows.columns["x"][np.arange(1)], ImageFiles):
            if self.bgr:
                raise InputError("`bgr` is for raw datums; these hold encoded images")
            return super().fit(rows)
        if self.size or self.channels or self.white or self.resize != "crop":
            raise InputError(
                "`size`, `channels`, `resize` and `white` are for encoded images; these are raw",
                hint="use the transform `resize` or `scale`",
            )
        encodings = Source.fit(self, rows)
        if rows.columns["x"][np.arange(1)].dtype == np.float64:  # `float_data`: any range.
            return encodings
        return encodings | {"x": Pixels(shape=encodings["x"].shape)}


def read_like(path: Path, trained: Source | None) -> Rows:
    """Read a database to predict on, in the channel order of the training database."""
    return Lmdb(path=path, bgr=isinstance(trained, Lmdb) and trained.bgr).read()


def warn_of_channel_order(rows: Rows, encoding: Encoding, trained: Source | None) -> None:
    """Warn if a model gets image files after raw datums, which may be BGR, or the reverse."""
    if not isinstance(encoding, Pixels) or encoding.shape[2:] != (3,) or trained is None:
        return
    column = rows.columns.get("x")
    if isinstance(trained, Lmdb):
        if isinstance(column, ImageColumn) and not trained.bgr and not encoding.depth:
            log.warning(
                "image files are read as RGB; if the training database holds raw BGR pixels, "
                "as Caffe's do, train with `bgr: true`"
            )
    elif isinstance(column, _AsPixels) and not column.bgr:
        with rows.locating_errors("x"):
            raw = not isinstance(column[np.arange(1)], ImageFiles)
        if raw:
            message = (
                "%s: its pixels are taken as RGB; for BGR, use an `lmdb` source with `bgr: true`"
            )
            log.warning(message, rows.origin.file)


@dataclass(frozen=True, eq=False)
class _AsPixels(LazyColumn):
    """Datums as channels-last images: float32 in [0, 1] from bytes, and float64 from floats."""

    datums: DatumColumn
    bgr: bool

    def __len__(self) -> int:
        return len(self.datums)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray | ImageFiles:
        if isinstance(stored := self.datums[rows], ImageFiles):
            return stored
        moved = (stored[:, ::-1] if self.bgr else stored).transpose(0, 2, 3, 1)
        if stored.dtype != np.uint8:
            return moved.astype(np.float64, order="C")
        return np.divide(moved, 255, dtype=np.float32, order="C")

    def digest(self) -> bytes:
        return self.datums.digest()


@register_source("datums")
class Datums(Source):
    """A Caffe database as Caffe's Data layer reads it: unscaled [channels, height, width]."""

    shared: ClassVar[tuple[str, ...]] = ("fields", "channels")

    path: Location
    """The folder of an LMDB or a LevelDB."""
    fields: Annotated[tuple[Name, ...], pydantic.Field(min_length=1, max_length=2)] = (
        "data",
        "label",
    )
    """The field name of the values, and optionally that of the labels."""
    channels: Annotated[Literal[1, 3], pydantic.BeforeValidator(guess_type)] | None = None
    """Decode encoded images as grey (1) or as BGR (3). By default as they are stored."""

    def read(self) -> Rows:
        datums = DatumColumn(self.path)
        both: list[Column] = [datums, datums.labels]
        columns = dict(zip(self.fields, both, strict=False))
        return Rows(columns, file_position(self.path), datums.position)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        name, *labels = self.fields
        with rows.locating_errors(name):
            first = rows.columns[name][np.arange(1)]
        if isinstance(first, ImageFiles):
            decoder = Lmdb(path=self.path, channels=self.channels)
            images = decoder.fit(replace(rows, columns={"x": rows.columns[name]}))["x"]
            assert isinstance(images, Pixels)
            values = channels_first((images.shape[2], *images.shape[:2]), "bgr", like=images)
        else:
            values = channels_first(first.shape[1:], "bgr" if first.dtype == np.uint8 else None)
        return {name: values, **dict.fromkeys(labels, Numbers(shape=(), dtype="int32"))}
