"""Where an imported net came from."""

from collections.abc import Mapping
from typing import Literal

from singax.base.options import Name, Options


class Origin(Options):
    """What it takes to read and write the weights of the system that the net came from."""

    format: Literal["caffe", "singa"]
    """That system."""
    names: Mapping[str, Name] = {}
    """For a layer that had to be renamed, its name there."""
    transposed: tuple[Name, ...] = ()
    """The dense layers whose weight is ``[in, out]`` there too."""
    params: Mapping[str, tuple[Name, ...]] = {}
    """For a parameter of a SINGA net, the params there that it is made of."""
