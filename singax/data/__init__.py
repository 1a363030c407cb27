"""Loading a job's data: from files to the batches that a net receives.

A `Source` reads raw rows. `open_data` holds out the validation and test rows, fits a `Schema`
(class names, vocabulary, means) on the training rows alone, and returns a `Dataset` for each split.
`train_batches` and `eval_batches` draw NumPy batches from a dataset on the host. `augment` then
applies the `Transform`s on the device, inside the compiled step.

A row is one example, and a field is one named part of it, such as the input ``x`` or the label
``y``. To read a new kind of data, subclass `Source`; to add an augmentation, subclass `Transform`.
"""

from singax.data import sources
from singax.data.baselines import baseline
from singax.data.batches import eval_batches, prefetch, train_batches
from singax.data.dataset import Dataset, check_labels
from singax.data.encodings.base import Field
from singax.data.holdout import Holdout
from singax.data.load import Data, open_data, open_split
from singax.data.schema import Schema
from singax.data.section import DataSection, augment
from singax.data.sources.base import SOURCES, Source, register_source
from singax.data.sources.python import Arrays, Batches
from singax.data.sources.tables import Frame
from singax.data.transforms import TRANSFORMS, Transform, TransformContext, register_transform
from singax.data.writers.delimited import write_csv

__all__ = [
    "SOURCES",
    "TRANSFORMS",
    "Arrays",
    "Batches",
    "Data",
    "DataSection",
    "Dataset",
    "Field",
    "Frame",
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
