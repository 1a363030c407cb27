"""The ``origin`` section of a job, which an importer writes."""

from collections.abc import Mapping
from typing import Literal

from singax.base.options import Name, Options
from singax.pretrained.hub import ModelName


class ModelOrigin(Options):
    """A pretrained model that some of the net's layers were made from."""

    model: ModelName
    """The model's folder, or its name and commit on huggingface.co, as ``NAME@COMMIT``."""
    given: str | None = None
    """How a ``pretrained`` entry named it. The same job resumes its run with this record."""
    head: Name
    """What follows the model's body, such as ``causal_lm``."""
    files: Mapping[str, str]
    """The text of the model's ``config.json``, and of its other files of settings, by name."""


class Origin(Options):
    """How an imported net's layers and weights correspond to those in Caffe, SINGA or Transformers.

    It lets singax read and write that framework's weight files.
    """

    format: Literal["caffe", "singa", "transformers"]
    """The framework that the net was imported from."""
    names: Mapping[str, Name] = {}
    """The original name of each layer that the importer had to rename."""
    transposed: tuple[Name, ...] = ()
    """The dense layers whose weight the original framework also stores as ``[in, out]``."""
    params: Mapping[str, tuple[Name, ...]] = {}
    """For each parameter of a net imported from SINGA, the SINGA params that it is assembled from."""
    models: Mapping[str, ModelOrigin] = {}
    """The pretrained models, by the name of the block that holds each. ``.`` is the whole net."""


def is_imported(origin: Origin | None) -> bool:
    """Whether a whole net was translated, rather than written by a user around pretrained models."""
    return origin is not None and (origin.format != "transformers" or "." in origin.models)


def block_prefix(block: str) -> str:
    """What the names of a model's layers start with, given its key in `Origin.models`."""
    return "" if block == "." else f"{block}/"
