"""Data: sources, what is fitted on their training rows, transforms and batches.

A `Source` reads rows. `open_data` splits them, fits a `Schema` on the training part and returns a
`Dataset` for each set; `train_batches` and `eval_batches` draw from those on the host, and
`augment` applies the transforms on the device.
"""

from singax.data import sources
from singax.data.baselines import baseline
from singax.data.batches import eval_batches, train_batches
from singax.data.dataset import Dataset, check_labels
from singax.data.encodings.base import Field
from singax.data.holdout import Holdout
from singax.data.load import Data, open_data, open_split
from singax.data.prefetching import prefetch
from singax.data.schema import Schema
from singax.data.section import DataSection, augment
from singax.data.sources.base import SOURCES, Source, register_source
from singax.data.sources.python import Arrays, Batches
from singax.data.table import write_csv
from singax.data.transforms import TRANSFORMS, Transform, TransformContext, register_transform

__all__ = [
    "SOURCES",
    "TRANSFORMS",
    "Arrays",
    "Batches",
    "Data",
    "DataSection",
    "Dataset",
    "Field",
    "Holdout",
    "Schema",
    "Source",
    "Transform",
    "TransformContext",
    "augment",
    "baseline",
    "check_labels",
    "eval_batches",
    "open_data",
    "open_split",
    "prefetch",
    "register_source",
    "register_transform",
    "sources",
    "train_batches",
    "write_csv",
]
