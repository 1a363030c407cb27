"""Showing rows of data in a report: as images, as text or as the cells of a table."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from singax.data import Dataset
from singax.data.columns import all_rows
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.table import Table, as_text
from singax.data.text.token_ids import TokenIds
from singax.report.markup import Content, Markup, number, shortened, tag

MAX_COLUMNS = 30
_LONGEST_SIDE = 160
_SMALLEST_SIDE = 8
_DIM = 1 / 8
"""Images that are darker than this, as 16-bit ones often are, are brightened to be seen."""


def as_images(values: np.ndarray, encoding: Encoding) -> np.ndarray | None:
    """A field's rows as images ``[rows, height, width, 1 or 3]``, or None if they are not images.

    Plain float arrays count as images when their shape suggests it, flattened squares included.
    """
    is_image, shape = isinstance(encoding, Pixels | ChannelsFirst), values.shape[1:]
    if not (is_image or (isinstance(encoding, Numbers) and encoding.dtype == "float32")):
        return None
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] and values.min() >= 0:
        values = values.reshape(-1, side, side)
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and (
        isinstance(encoding, ChannelsFirst)
        or (shape[0] in (1, 3) and shape[2] > 4 and not is_image)
    ):
        bgr = isinstance(encoding, ChannelsFirst) and encoding.order == "bgr"
        values = np.moveaxis(values[:, ::-1] if bgr else values, 1, -1)
    if values.ndim != 4 or min(values.shape[1:3]) < (2 if is_image else _SMALLEST_SIDE):
        return None
    return values[..., :3] if values.shape[3] in (3, 4) else values.mean(3, keepdims=True)


def black_and_white(images: np.ndarray) -> tuple[float, float]:
    """The pixel values to show as black and white: 0..1 or 0..255 if they fit, else the extremes."""
    low, high = float(images.min()), float(images.max())
    if low >= 0 and 0 < high < _DIM:
        return 0, high
    if low >= 0 and (high <= 1 or 128 < high <= 255):
        return 0, 1 if high <= 1 else 255
    return low, max(high, low + 1e-6)


def image_tag(image: np.ndarray, black: float, white: float, text: str) -> Markup:
    """An ``<img>`` thumbnail of an array ``[height, width, 1 or 3]``, with alt ``text``."""
    shades = np.nan_to_num((image - black) / (white - black)).clip(0, 1)
    png = Image.fromarray(
        np.rint(255 * shades).astype(np.uint8).squeeze(2 if image.shape[2] == 1 else ())
    )
    png.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return png_tag(png, text, "pixels" if max(png.size) < _LONGEST_SIDE / 2 else None)


def png_tag(image: Image.Image, text: str, classes: str | None) -> Markup:
    """An ``<img>`` element that holds the image itself, as a PNG data URL."""
    image.save(file := io.BytesIO(), "PNG")
    source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return tag("img", src=source, alt=text, class_=classes)


def gallery(items: Sequence[tuple[Content, Content]]) -> Markup:
    """A grid of figures, from pairs of images and their caption."""
    figures = (tag("figure", shown, tag("figcaption", caption)) for shown, caption in items)
    return tag("div", figures, class_="gallery")


def row_labels(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """A label by which the user can find each row in their data: its ID, line or number."""
    if dataset.rows.ids:
        return [str(name) for name in as_text(all_rows(dataset.rows.ids[1]))[rows]]
    found = (dataset.position(int(row)) for row in rows)
    return [words if at.line is None else f"line {at.line}" for at, words in found]


def field_columns(
    dataset: Dataset, field: str, rows: np.ndarray
) -> Mapping[str, Sequence[Content]]:
    """One field of some rows as table columns: the file's own cells, decoded text or numbers."""
    encoding = dataset.encodings[field]
    if isinstance(cells := dataset.rows.columns[field][rows], Table):
        shown = list(cells.cells.items())[:MAX_COLUMNS]
        texts = dataset.encodings["words"].headings if "words" in dataset.encodings else ()
        return {
            name: [_prose(c) if name in texts else shortened(c, 60) for c in as_text(values)]
            for name, values in shown
        }
    values = dataset.take(rows, [field])[field].reshape(len(rows), -1)
    if isinstance(encoding, TokenIds):
        return {
            ", ".join(encoding.columns) or field: [_prose(encoding.shown(row)) for row in values]
        }
    if isinstance(encoding, Vocabulary):
        return {field: [_prose(encoding.decode_text(row)) for row in values]}
    return number_columns(values, field, encoding.headings)


def image_column(dataset: Dataset, rows: np.ndarray) -> Mapping[str, Sequence[Content]]:
    """Thumbnails of some rows of a table's image column, under a heading. Empty if it has none."""
    if not isinstance(encoding := dataset.encodings.get("image"), Pixels):
        return {}
    images = as_images(dataset.take(rows, ["image"])["image"], encoding)
    if images is None:
        return {}
    levels = black_and_white(images)
    return {"": [image_tag(image, *levels, "the row's image") for image in images]}


def _prose(text: str) -> Markup:
    return tag("span", shortened(text, 300), class_="prose")


def number_columns(values: np.ndarray, field: str, headings: Sequence[str]) -> dict[str, list[str]]:
    """The first columns of ``[rows, values]`` as text, under ``headings`` or as ``field[i]``."""
    if len(headings) != values.shape[1]:
        headings = [f"{field}[{place}]" for place in range(min(values.shape[1], MAX_COLUMNS))]
    pairs = zip(headings[:MAX_COLUMNS], values.T, strict=False)
    return {name: [number(value) for value in column] for name, column in pairs}
