"""The rules that translate each of Caffe's computing layers to singax layers, by family.

A rule takes a `LayerContext`, reads the layer's fields, emits entries with ``ctx.add`` and returns a
value for each top. A field that it does not read is reported to the user. For example::

    @rule("ELU")
    def _elu(ctx: LayerContext) -> Sequence[Value]:
        return ctx.add("elu", alpha=ctx.layer.elu_param.alpha)

A layer with parameters also calls ``ctx.fill``, and `blobs.blobs_of` must know their order and layout
in Caffe. Add a case to ``scripts/compare_caffe/layers.py``, which checks rules against real Caffe.
"""

from singax.importers.caffe.rules import (  # noqa: F401 (they register their rules)
    activations,
    convolution,
    losses,
    shapes,
    trainable,
)
from singax.importers.caffe.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule"]
