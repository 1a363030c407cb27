"""Giving a job's images the size and the normalisation that its pretrained model expects."""

import logging
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from singax.base.notices import note
from singax.data.readers.resizing import Size
from singax.data.sources.base import PixelSource, Source
from singax.data.sources.image_files import ImageSource
from singax.data.sources.lmdb import Lmdb
from singax.data.sources.synthetic import Declared, Random
from singax.data.transforms import Transform
from singax.data.transforms.geometry import RandomResizedCrop, Resize
from singax.data.transforms.normalization import SCALING, as_mean_and_std
from singax.job.document import Table, from_python
from singax.job.pretrained.use import Use
from singax.pretrained.preprocessing import Preprocessing

log = logging.getLogger("singax")


def fill_in_images(
    section: Table, source: Table, kind: type[Source], use: Use, steps: Preprocessing
) -> None:
    """Add a model's ``steps`` to a ``data`` section and its training source, where they are silent."""
    given = section.get("transforms") or []
    try:
        transforms = TypeAdapter(list[Transform]).validate_python(given)
    except ValidationError:
        return
    field = "image" if source.get("type") == "image" else "x"
    own = [each for each in transforms if not each.fields or field in each.fields]
    normalises = any(isinstance(each, SCALING) for each in own)
    if not issubclass(kind, ImageSource | PixelSource):
        if not normalises and not issubclass(kind, Random | Declared):
            note(f"the arrays of data.train must already be {_normalised(steps)} for {use.title}")
        return
    before: list[Any] = []
    after: list[Any] = []
    # Without a size, a database may hold raw pixels, which its source does not resize.
    decodes = issubclass(kind, ImageSource) and (kind is not Lmdb or source.get("size") is not None)
    if decodes:
        _fill_in_source(source, steps, use)
    elif not any(isinstance(each, Resize | RandomResizedCrop) for each in own):
        note(f"the images are resized to {list(steps.size)}; a resize transform sets another size")
        after.append({"type": "resize", "size": list(steps.size)})
    if steps.channels == 3 and str(source.get("channels")) != "3":
        before.append({"type": "grey_to_rgb"})
    if not normalises:
        after.append(steps.transform())
    elif not ((colours := as_mean_and_std(own)) and steps.normalises_by(*colours)):
        message = "%s was trained on images that are %s, and data.transforms scale them otherwise"
        log.warning(f"{message}; without those, it gets its own", use.title, _normalised(steps))
    whole = [*from_python(before), *given, *from_python(after)]
    section.put("transforms", whole, section.at("transforms") or use.entry.position)


def _fill_in_source(source: Table, steps: Preprocessing, use: Use) -> None:
    with suppress(ValidationError):
        size = TypeAdapter[Any](Size | None).validate_python(source.get("size"))
        for key, value in steps.source(size).items():
            if source.get(key) is None:
                source.put(key, from_python(value), use.entry.position)


def _normalised(steps: Preprocessing) -> str:
    return f"from 0 to 1, less {list(steps.mean)} and divided by {list(steps.std)}"
