"""The kinds of column that a table's ``columns`` key can name, and their fitted encoders.

To add one, write a `Kind` and an `Encoder` in a module of this package, import the module here, and
add the encoder to `fields.AnyEncoder`. An encoder's ``kind`` and field names are stored in runs.
"""

from singax.data.kinds.base import KINDS, Encoder, Kind
from singax.data.kinds.boolean import Boolean
from singax.data.kinds.category import Category
from singax.data.kinds.date import Date, Time
from singax.data.kinds.image import ImagePath
from singax.data.kinds.label_sets import LabelList
from singax.data.kinds.number import Number
from singax.data.kinds.text import Text

__all__ = [
    "KINDS",
    "Boolean",
    "Category",
    "Date",
    "Encoder",
    "ImagePath",
    "Kind",
    "LabelList",
    "Number",
    "Text",
    "Time",
]
