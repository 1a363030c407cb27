"""The table of rules: for each of Caffe's layer types, a function that translates it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from singax.importers.caffe.layer_context import LayerContext, Value

Translate = Callable[[LayerContext], Sequence[Value]]
CountRange = tuple[int, int | None]


@dataclass(frozen=True)
class Rule:
    """A span is the fewest and the most; an end of None is no limit.

    A ``measure`` is a loss or metric: its first top is a result, and names its entry. A ``foreign``
    rule stands for a mapping by the user.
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
    """Register a function for the ``types``, which are names between spaces."""

    def register(translate: Translate) -> Translate:
        RULES.update(dict.fromkeys(types.split(), Rule(translate, bottoms, tops, is_metric)))
        return translate

    return register
