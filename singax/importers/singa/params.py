"""Translating a SINGA net's params: their initializers, multipliers, sharing and checkpoint names."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from singax.base.errors import InputError, suggest
from singax.importers.builder import NetBuilder, table, with_type
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.importers.singa.layer_types import kind_of
from singax.importers.singa.schema import read_enum
from singax.job.document import Table

# For each singax array, the indices of the layer's params that make it up. A bias may be absent.
_AFFINE = {"weight": (0,), "bias": (1,)}
_PARAM_INDICES: dict[str | None, Mapping[str, tuple[int, ...]]] = {
    "conv": _AFFINE,
    "dense": _AFFINE,
    "embed": {"weight": (0,)},
    "hidden": {"weight": (0,), "visible_bias": (1,), "bias": (2,)},
    "batch_norm": {"scale": (0,), "bias": (1,), "mean": (2,), "var": (3,)},
    # SINGA's gates are update, reset and candidate; singax's begin with reset.
    "gru": {"weight": (1, 0, 2), "hidden_weight": (4, 3, 5), "bias": (7, 6, 8)},
}
_COUNTS: dict[str | None, tuple[int, ...]] = {
    "conv": (1, 2),
    "dense": (1, 2),
    "embed": (1,),
    "hidden": (3,),
    "batch_norm": (4,),
    "gru": (6, 9),
}
_STATISTICS = ("mean", "var")
# For each init type: the distribution, and the factor on its variance given the matrix's size.
_INIT_METHODS: dict[str, tuple[str, Callable[[int, int], float] | None]] = {
    "kConstant": ("constant", None),
    "kGaussian": ("gaussian", None),
    "kUniform": ("uniform", None),
    "kGaussianSqrtFanIn": ("gaussian", lambda rows, columns: 1 / columns),
    "kGaussainSqrtFanIn": ("gaussian", lambda rows, columns: 1 / columns),
    "kUniformSqrtFanIn": ("uniform", lambda rows, columns: 3 / columns),
    "kUniformSqrtFanInOut": ("uniform", lambda rows, columns: 1 / (rows + columns)),
    "kPretrained": ("", None),
}
_INIT_FIELDS = {"constant": (), "gaussian": ("mean", "std"), "uniform": ("low", "high")}


@dataclass(frozen=True, eq=False)
class _Array:
    """A singax parameter or statistic, and the SINGA params that are its ``parts``.

    Attributes:
        same_layout: SINGA stores it as ``[in, out]``, as singax does.
    """

    layer: Message
    short_name: str
    parts: tuple[Message, ...]
    same_layout: bool

    @property
    def name(self) -> str:
        return f"{self.layer.name}.{self.short_name}"


class ParamTranslator:
    """Translates the params of all the layers of a SINGA net to the ``params`` of job entries."""

    def __init__(self, layers: Iterable[Message], request: ImportRequest, *, loaded: bool) -> None:
        """Index the params. ``loaded`` says that the job names checkpoints, which may fill them."""
        self._request, self._loaded = request, loaded
        self._arrays = [array for layer in layers for array in _arrays(layer)]
        self._named: dict[str, list[tuple[_Array, int]]] = {}
        for array in self._arrays:
            for place, part in enumerate(array.parts):
                self._named.setdefault(part.name, []).append((array, place))

    def settings(self, layer: Message, shapes: Mapping[str, Shape]) -> Table:
        """The ``params`` of a layer's entry. ``shapes`` are singax's, and are empty after a mistake."""
        counts = _COUNTS.get(kind_of(layer), (0,))
        if len(layer.param) not in counts:
            wanted = " or ".join(map(str, counts))
            raise InputError(f"it takes {wanted} of param, not {len(layer.param)}")
        settings = Table(layer.position)
        for array in _arrays(layer):
            if (
                array.short_name in _STATISTICS
            ):  # the first batch overwrites them, whatever init says
                array.parts[0].skip()
            elif options := self._options(array, shapes.get(array.short_name)):
                settings.put(array.short_name, options, array.parts[0].position)
        return settings

    def record_origin(self, builder: NetBuilder) -> None:
        """Record the names and layouts under which a SINGA checkpoint has the net's arrays.

        A param whose name is empty or used twice is left out, since no checkpoint can identify it.
        """
        owned = {a.name: a for a in self._arrays if not any(p.share_from for p in a.parts)}
        uses = Counter(part.name for array in owned.values() for part in array.parts)
        for name, array in owned.items():
            if all(part.name and uses[part.name] == 1 for part in array.parts):
                builder.record_param(name, [part.name for part in array.parts])
            if array.same_layout:
                builder.record_transposed(array.layer.name)

    def _options(self, array: _Array, shape: Shape | None) -> Table:
        if any(part.share_from for part in array.parts):
            return self._sharing_options(array)
        each = shape and (*shape[:-1], shape[-1] // len(array.parts))
        first, *others = (self._part_options(part, each, array.same_layout) for part in array.parts)
        if any(other != first for other in others):
            names = ", ".join(f'"{part.name}"' for part in array.parts)
            raise InputError(
                f"the params {names} differ in their settings, and are one array here",
                array.parts[0].position,
                hint="give the three gates the same init, lr_scale and wd_scale",
            )
        return first

    def _part_options(self, param: Message, shape: Shape | None, same_layout: bool) -> Table:
        if param.has("user_type") or param.init.has("user_type"):
            raise InputError(f'param "{param.name}" has a user_type, which is C++', param.position)
        read_enum(param, "type", {"kParam": True})
        note_ignored(param, ["split_threshold"], self._request, "no effect here")
        options = Table(param.position)
        if param.has("init") and (init := self._init(param.init, shape, same_layout)):
            options.put("init", init, param.at("init"))
        elif not self._loaded:
            cause = (
                f'param "{param.name}" has no init; unless --weights has it, it gets the default'
            )
            self._request.note(cause, param.position)
        for key, name in (("lr_mult", "lr_scale"), ("decay_mult", "wd_scale")):
            if param[name] != 1:
                options.put(key, param[name], param.at(name))
        return options

    def _init(self, init: Message, shape: Shape | None, same_layout: bool) -> Table | None:
        """The initializer for a param's ``init`` block, or None for ``kPretrained``."""
        kind, fan = read_enum(init, "type", _INIT_METHODS)
        used = (*_INIT_FIELDS[kind], "value") if kind else ()
        unused = [name for name in ("value", "mean", "std", "low", "high") if name not in used]
        note_ignored(init, unused, self._request, f"no effect with {init.type}, as in SINGA")
        if not kind:
            return None
        numbers = {name: init[name] for name in _INIT_FIELDS[kind]} or {"value": 1.0}
        factor = init.value
        if fan and shape:
            if len(shape) < 2:
                raise InputError(f"{init.type} is for weights, not for a bias", init.at("type"))
            ins, outs = math.prod(shape[:-1]), shape[-1]
            factor *= math.sqrt(fan(ins, outs) if same_layout else fan(outs, ins))
        # Adding 0.0 turns -0.0 into 0.0.
        scaled = {name: float(f"{factor * number:.7g}") + 0.0 for name, number in numbers.items()}
        if factor < 0 and kind == "uniform":
            scaled = {"low": scaled["high"], "high": scaled["low"]}
        elif factor < 0 and kind == "gaussian":
            scaled["std"] *= -1
        return with_type(kind, Table(init.position), **scaled)

    def _sharing_options(self, array: _Array) -> Table:
        owners = [self._owner(array, place) for place in range(len(array.parts))]
        owner, at = owners[0][0], array.parts[0].at("share_from")
        whole = owners == [(owner, place) for place in range(len(owner.parts))]
        if not whole or owner.short_name in _STATISTICS:
            hint = "the three gates of a GRU are one array here: share all three, in their order"
            raise InputError("it shares a part of an array", at, hint=hint)
        for part in array.parts:
            part.skip("name")
            cause = "a shared param takes the settings of its owner, as in SINGA"
            note_ignored(part, ("init", "lr_scale", "wd_scale"), self._request, cause)
        return table(at, share=owner.name, transpose=array.same_layout != owner.same_layout or None)

    def _owner(self, array: _Array, place: int) -> tuple[_Array, int]:
        """Follow ``share_from`` from a part of an array. Returns the owning array and part's index."""
        passed, at = set(), array.parts[place].at("share_from")
        while name := array.parts[place].share_from:
            if name in passed:
                raise InputError(f'the params that share from "{name}" go round in a circle', at)
            passed.add(name)
            holders = self._named.get(name, [])
            if len({holder.name for holder, _ in holders}) != 1:
                cause = "several params are" if holders else "no param is"
                hint = None if holders else suggest(name, self._named)
                raise InputError(f'{cause} called "{name}"', at, hint=hint)
            array, place = holders[0]
        return array, place


def _arrays(layer: Message) -> list[_Array]:
    kind, params = kind_of(layer), layer.param
    in_out = kind == "embed" or (kind == "dense" and layer.innerproduct_conf.transpose)
    return [
        _Array(layer, name, tuple(params[place] for place in places), in_out and name == "weight")
        for name, places in _PARAM_INDICES.get(kind, {}).items()
        if max(places) < len(params)
    ]
