"""The ``origin`` section of a job, which an importer writes."""

from collections.abc import Mapping
from typing import Literal

from singax.base.options import Name, Options


class Origin(Options):
    """How an imported net's layers and weights correspond to those in Caffe or SINGA.

    It lets singax read and write that framework's weight files.
    """

    format: Literal["caffe", "singa"]
    """The framework that the net was imported from."""
    names: Mapping[str, Name] = {}
    """The original name of each layer that the importer had to rename."""
    transposed: tuple[Name, ...] = ()
    """The dense layers whose weight the original framework also stores as ``[in, out]``."""
    params: Mapping[str, tuple[Name, ...]] = {}
    """For each parameter of a net imported from SINGA, the SINGA params that it is assembled from."""
