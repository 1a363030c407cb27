"""``--map-layer THEIRS=OURS``: the user's choice of a singax layer for a layer of the source net."""

from collections.abc import Iterable, Mapping

from singax.base.errors import InputError, Problems
from singax.job.document import Table, parse_value
from singax.layers import LAYERS, Layer


class LayerMap:
    """The ``--map-layer`` options of one import, and which of them have matched a layer.

    Args:
        targets: From a source layer's name, type or class to a layer type, or to the YAML of an
            entry such as ``{type: leaky_relu, negative_slope: 0.1}``.
    """

    def __init__(self, targets: Mapping[str, str] | None = None) -> None:
        self._targets = dict(targets or {})
        self._used: set[str] = set()

    def find(self, keys: Iterable[str]) -> tuple[str, str] | None:
        """The first of a layer's ``keys`` that is mapped, with its target. It then counts as used."""
        for key in keys:
            if key in self._targets:
                self._used.add(key)
                return key, self._targets[key]
        return None

    def mark_used(self, keys: Iterable[str]) -> None:
        """Count these keys as matched, even if their layers are never translated."""
        self._used.update(keys)

    def check_all_used(self) -> None:
        """Raise `InputError` for a ``--map-layer`` that matched no layer, which is likely a typo."""
        if unused := [key for key in self._targets if key not in self._used]:
            raise InputError(f'--map-layer: no layer of the net has the name or type "{unused[0]}"')


def parse_target(target: str, origin: str) -> tuple[Table, type[Layer] | None]:
    """Parse the right-hand side of a ``--map-layer`` option.

    Args:
        origin: What a syntax error names as its place.

    Returns:
        The entry's ``type`` and options, and the layer class, or None if the type is not registered.
    """
    problems = Problems()
    parsed = parse_value(target, origin, problems)
    problems.check()
    options = parsed
    if not isinstance(parsed, Table):
        options = Table()
        options["type"] = parsed
    return options, LAYERS.find(str(options.get("type")))
