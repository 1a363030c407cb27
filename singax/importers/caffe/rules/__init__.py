"""x"""

from singax.importers.caffe.rules import (  # noqa: F401 (they register their rules)
    activations,
    convolution,
    losses,
    shapes,
    trainable,
)
from singax.importers.caffe.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule"]
