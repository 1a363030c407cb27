"""The registry of Caffe rules: for each layer type, the function that translates it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from singax.importers.caffe.layer_context import LayerContext, Value

Translate = Callable[[LayerContext], Sequence[Value]]
CountRange = tuple[int, int | None]


@dataclass(frozen=True)
class Rule:
    """How one Caffe layer type is translated.

    Attributes:
        bottoms: The fewest and the most bottoms that it takes; None is no limit.
        tops: Likewise for its tops.
        is_metric: It is a loss or a metric, whose entry is named after its first top.
        user_mapped: The rule was made from a ``--map-layer`` option.
    """

    translate: Translate
    bottoms: CountRange
    tops: CountRange
    is_metric: bool
    user_mapped: bool = False


RULES: dict[str, Rule] = {}


def rule(
    types: str,
    *,
    bottoms: CountRange = (1, 1),
    tops: CountRange = (1, 1),
    is_metric: bool = False,
) -> Callable[[Translate], Translate]:
    """Register a function as the `Rule` for Caffe layer ``types``, which are separated by spaces."""

    def register(translate: Translate) -> Translate:
        RULES.update(dict.fromkeys(types.split(), Rule(translate, bottoms, tops, is_metric)))
        return translate

    return register
