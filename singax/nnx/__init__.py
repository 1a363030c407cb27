"""Flax NNX interoperability: a singax net as an NNX module, and an NNX module as a layer.

It needs the extra ``flax``.
"""

from singax.base.errors import import_extra

import_extra("flax.nnx", "flax", "singax.nnx")

from singax.nnx.layer import as_layer, register_module  # noqa: E402
from singax.nnx.model import Frozen, Model  # noqa: E402

__all__ = ["Frozen", "Model", "as_layer", "register_module"]
