"""The ``tar`` source: images in tar shards, read without unpacking them."""

import os
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import reading
from singax.base.options import Location
from singax.data.columns import refuse_rows
from singax.data.index_cache import Index, cached_index, files_digest
from singax.data.readers.image_columns import ImageColumn
from singax.data.readers.image_labels import parse_labels
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import register_source
from singax.data.sources.image_files import (
    ImageSource,
    is_hidden,
    is_image_name,
    is_left_out,
    warn_of_masks,
    warn_of_passed_over,
)

_MAX_LABEL_BYTES = 256


@register_source("tar")
class Tar(ImageSource):
    """Images in uncompressed tar files.

    The label of ``name.jpg`` is the text of ``name.cls``, as in WebDataset, or else the name of its
    folder.
    """

    path: Location
    """A tar file, a folder of them, or a pattern such as ``train-*.tar``."""

    def read(self) -> Rows:
        shards = self._shards()
        problems, indexes = Problems(), []
        for shard in shards:
            with problems.gather(), reading(shard):
                indexes.append(_without_left_out(cached_index(shard, _index)))
        problems.check()
        index = {key: np.concatenate([each[key] for each in indexes]) for key in indexes[0]}
        example = max(index["other"], key=bool).decode(errors="replace")
        warn_of_passed_over(self.path, int(index["others"].sum()), example)
        advice = "unpack them, and give an `images` source the folder as its `path` and its `masks`"
        warn_of_masks(self.path, index["name"], advice)
        ends = np.cumsum([len(each["offset"]) for each in indexes])
        images = _Members(shards, ends, index["offset"], index["size"], index["name"])

        def locate(row: int, _: str) -> RowPosition:
            return file_position(images.shard(row)), images.name(row)

        rows = Rows({"x": images}, file_position(self.path), locate, ids=("file", index["name"]))
        if not (labelled := index["label"] != b"").any():
            return rows
        with rows.locating_errors("y"):
            refuse_rows(labelled, ~labelled, "this image has no label, though others have")
        distinct, firsts, which = np.unique(index["label"], return_index=True, return_inverse=True)
        texts = [label.decode(errors="replace") for label in distinct]
        labels = parse_labels(texts, lambda place: locate(firsts[place], "y"))[which]
        return replace(rows, columns={"x": images, "y": labels})

    def _shards(self) -> list[Path]:
        if self.path.is_dir():
            names = (file.name for file in self.path.iterdir() if file.suffix != ".tar")
            others = [name for name in names if not is_hidden(name)]
            warn_of_passed_over(self.path, len(others), min(others, default=""), ".tar")
            return sorted(self.path.glob("[!.]*.tar")) or [self.path / "*.tar"]
        if self.path.exists():
            return [self.path]
        return sorted(self.path.parent.glob(self.path.name)) or [self.path]


@dataclass(frozen=True, eq=False)
class _Members(ImageColumn):
    """A column of the images in tar shards. ``ends`` has the row number after each shard."""

    shards: list[Path]
    ends: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets)

    def name(self, row: int) -> str:
        return self.names[row].decode(errors="replace")

    def shard(self, row: int) -> Path:
        return self.shards[self.ends.searchsorted(row, "right")]

    def content(self, row: int) -> bytes:
        with self.shard(row).open("rb") as file:
            file.seek(self.offsets[row])
            return file.read(self.sizes[row])

    def digest(self) -> bytes:
        return files_digest(lambda: self.shards)


def _index(shard: Path) -> Index:
    """Scan a tar shard for the name, offset, size and label of each image, and count other files."""
    images, labels, others = [], {}, []
    for member, archive in _files(shard):
        name = posixpath.normpath(member.name)
        if any(map(is_hidden, name.split("/"))):
            continue
        if not member.isfile():
            others.append(f"{name} -> {member.linkname}")
        elif is_image_name(name):
            images.append((name, member.offset_data, member.size))
        elif name.endswith(".cls") and (file := archive.extractfile(member)):
            labels[name.removesuffix(".cls")] = file.read(_MAX_LABEL_BYTES).strip()
        else:
            others.append(name)
    if not images:
        raise InputError("there are no images in this archive", file_position(shard))
    names, offsets, sizes = zip(*images, strict=True)
    if labels:
        found = [labels.get(posixpath.splitext(name)[0], b"") for name in names]
    else:
        found = [os.fsencode(posixpath.basename(posixpath.dirname(name))) for name in names]
    return {
        "name": np.array([os.fsencode(name) for name in names]),
        "offset": np.array(offsets),
        "size": np.array(sizes),
        "label": np.array(found),
        "others": np.array([len(others)]),
        "other": np.array([os.fsencode(min(others, default=""))]),
    }


def _without_left_out(index: Index) -> Index:
    kept = [not is_left_out(os.fsdecode(name)) for name in index["name"].tolist()]
    return index | {key: index[key][kept] for key in ("name", "offset", "size", "label")}


def _files(shard: Path) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                if not member.isdir():
                    yield member, archive
            # tarfile takes a cut or a damaged header for the archive's end.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("the mark at its end is missing")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise InputError(
            "this is not a plain tar file, or it is cut off",
            file_position(shard),
            detail=str(error),
            hint="a compressed shard cannot be read out of order; gunzip it",
        ) from None
