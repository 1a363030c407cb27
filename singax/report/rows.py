"""Rows of data as people would look at them: pictures, text, or the cells of a table."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from singax.data import Dataset
from singax.data.columns import all_rows as whole
from singax.data.encodings.base import Encoding, Numbers, Pixels
from singax.data.encodings.channels_first import ChannelsFirst as Planes
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.table import Table, as_text
from singax.report.markup import Content, Markup, number, shortened, tag

MAX_COLUMNS = 30
_LONGEST_SIDE = 160
_SMALLEST_SIDE = 8


def as_images(values: np.ndarray, encoding: Encoding) -> np.ndarray | None:
    """``[rows, height, width, 1 or 3]``, if the rows of this field are pictures."""
    known, shape = isinstance(encoding, Pixels | Planes), values.shape[1:]
    if not (known or (isinstance(encoding, Numbers) and encoding.dtype == "float32")):
        return None
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] and values.min() >= 0:
        values = values.reshape(-1, side, side)
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and (
        isinstance(encoding, Planes) or (shape[0] in (1, 3) and shape[2] > 4 and not known)
    ):
        backwards = isinstance(encoding, Planes) and encoding.order == "bgr"
        values = np.moveaxis(values[:, ::-1] if backwards else values, 1, -1)
    if values.ndim != 4 or min(values.shape[1:3]) < (2 if known else _SMALLEST_SIDE):
        return None
    return values[..., :3] if values.shape[3] in (3, 4) else values.mean(3, keepdims=True)


def grey_range(images: np.ndarray) -> tuple[float, float]:
    """The values of black and white: the usual ones if the pixels suit them, else the extremes."""
    low, high = float(images.min()), float(images.max())
    if low >= 0 and (high <= 1 or 128 < high <= 255):
        return 0, 1 if high <= 1 else 255
    return low, max(high, low + 1e-6)


def picture(image: np.ndarray, black: float, white: float, text: str) -> Markup:
    shades = np.nan_to_num((image - black) / (white - black)).clip(0, 1)
    drawn = Image.fromarray(
        np.rint(255 * shades).astype(np.uint8).squeeze(2 if image.shape[2] == 1 else ())
    )
    drawn.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return embedded(drawn, text, "pixels" if max(drawn.size) < _LONGEST_SIDE / 2 else None)


def embedded(image: Image.Image, text: str, classes: str | None) -> Markup:
    image.save(file := io.BytesIO(), "PNG")
    source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return tag("img", src=source, alt=text, class_=classes)


def gallery(items: Sequence[tuple[Content, Content]]) -> Markup:
    """From pairs of pictures and their caption."""
    figures = (tag("figure", shown, tag("figcaption", caption)) for shown, caption in items)
    return tag("div", figures, class_="gallery")


def places(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """How a user finds each row again: by its ID, its line, or its number."""
    if dataset.rows.ids:
        return [str(name) for name in as_text(whole(dataset.rows.ids[1]))[rows]]
    found = (dataset.position(int(row)) for row in rows)
    return [words if at.line is None else f"line {at.line}" for at, words in found]


def columns(dataset: Dataset, field: str, rows: np.ndarray) -> Mapping[str, Sequence[Content]]:
    """By heading: a table's cells as its file has them, a text, or the first values."""
    encoding = dataset.encodings[field]
    if isinstance(cells := dataset.rows.columns[field][rows], Table):
        shown = list(cells.cells.items())[:MAX_COLUMNS]
        return {name: [shortened(text, 60) for text in as_text(values)] for name, values in shown}
    values = dataset.take(rows, [field])[field].reshape(len(rows), -1)
    if isinstance(encoding, Vocabulary):
        texts = (shortened(encoding.decode_text(row), 300) for row in values)
        return {field: [tag("span", text, class_="prose") for text in texts]}
    return numbered(values, field, encoding.headings)


def numbered(values: np.ndarray, field: str, headings: Sequence[str]) -> dict[str, list[str]]:
    if len(headings) != values.shape[1]:
        headings = [f"{field}[{place}]" for place in range(min(values.shape[1], MAX_COLUMNS))]
    pairs = zip(headings[:MAX_COLUMNS], values.T, strict=False)
    return {name: [number(value) for value in column] for name, column in pairs}
