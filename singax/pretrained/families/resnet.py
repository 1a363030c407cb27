"""timm's ResNets, with their wide, ResNeXt and deep-stem variants."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from singax.base.options import Count, Fraction
from singax.pretrained.family import Depth, Entry, Head
from singax.pretrained.names import Row, linear, norm
from singax.pretrained.timm import Arguments, TimmFamily

_DEPTHS = {10: (1, 1, 1, 1), 14: (1, 1, 1, 1), 18: (2, 2, 2, 2), 26: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
_DEPTHS |= {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
_C = {"stem_type": "deep", "stem_width": 32}
_D = _C | {"avg_down": True}
_KINDS: dict[str, tuple[tuple[int, ...], Mapping[str, Any]]] = {
    "resnet{}": ((18, 26, 34, 50, 101, 152, 200), {}),
    "resnet{}c": ((50, 101, 152), _C),
    "resnet{}d": ((18, 26, 34, 50, 101, 152, 200), _D),
    "resnet{}s": ((50, 101, 152), {"stem_type": "deep"}),
    "resnet{}t": ((10, 14, 26, 50), _D | {"stem_type": "deep_tiered"}),
    "wide_resnet{}_2": ((50, 101), {"base_width": 128}),
    "resnext{}_32x4d": ((50, 101), {"cardinality": 32, "base_width": 4}),
    "resnext{}d_32x4d": ((50,), _D | {"cardinality": 32, "base_width": 4}),
    "resnext{}_64x4d": ((101,), {"cardinality": 64, "base_width": 4}),
    **{f"resnext{{}}_32x{n}d": ((101,), {"cardinality": 32, "base_width": n}) for n in (8, 16, 32)},
}
ARCHITECTURES = {
    name.format(depth): (depth not in (10, 18, 34), {"layers": _DEPTHS[depth], **arguments})
    for name, (depths, arguments) in _KINDS.items()
    for depth in depths
}
"""By timm's name: whether the blocks are bottlenecks, and the arguments of its class ``ResNet``."""

BASE = "[{name: pooler_output, type: $pool}]"
CLASSIFIER = """
- {type: $pool}
- {type: dropout, rate: $drop_rate}
- {name: logits, type: dense, units: $units}
"""


def _unit_names(ours: str, conv: str, batch_norm: str) -> list[Row]:
    return [
        Row(f"{ours}.weight", f"{conv}.weight", (2, 3, 1, 0)),
        *norm(f"{ours}_bn", batch_norm),
        *(Row(f"{ours}_bn.{name}", f"{batch_norm}.running_{name}") for name in ("mean", "var")),
    ]


NAMES = [
    *_unit_names("stem", "conv1", "bn1"),
    *_unit_names("stem1", "conv1.0", "conv1.1"),
    *_unit_names("stem2", "conv1.3", "conv1.4"),
    *_unit_names("stem3", "conv1.6", "bn1"),
    *(
        row
        for ours, theirs in ((f"layer{stage}", f"layer{stage}.*") for stage in (1, 2, 3, 4))
        for row in (
            *_unit_names(f"{ours}/*/conv*", f"{theirs}.conv*", f"{theirs}.bn*"),
            *_unit_names(f"{ours}/*/shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1"),
            *_unit_names(f"{ours}/*/pooled", f"{theirs}.downsample.1", f"{theirs}.downsample.2"),
        )
    ),
]


def _unit(name: str, filters: int, kernel: int, *, relu: bool = False, **more: int) -> list[Entry]:
    """A convolution and its batch norm. Options that are 1, their default, are left out."""
    conv: Entry = {"name": name, "type": "conv", "filters": filters, "kernel": kernel}
    conv |= {"padding": kernel // 2, "bias": False} | {k: v for k, v in more.items() if v != 1}
    layers = [conv, {"name": f"{name}_bn", "type": "batch_norm"}]
    return [*layers, {"type": "relu"}] if relu else layers


class _Arguments(Arguments):
    """The arguments of timm's class ``ResNet``."""

    layers: tuple[Depth, Depth, Depth, Depth] = (1, 1, 1, 1)
    channels: tuple[Count, Count, Count, Count] = (64, 128, 256, 512)
    cardinality: Count = 1
    base_width: Count = 64
    stem_type: Literal["", "deep", "deep_tiered"] = ""
    stem_width: Count = 64
    avg_down: bool = False
    global_pool: Literal["avg", "max"] | None = None
    drop_rate: Fraction = 0.0
    drop_path_rate: Fraction = 0.0
    zero_init_last: bool = True
    output_stride: Literal[32] = 32
    act_layer: Literal["relu"] = "relu"


class ResNet(TimmFamily):
    """The settings of one of `ARCHITECTURES`."""

    names: ClassVar = NAMES
    heads: ClassVar = {
        "base": Head("TimmWrapperModel", BASE),
        "classification": Head(
            "TimmWrapperForImageClassification", CLASSIFIER, linear("logits", "fc")
        ),
    }

    architecture: Literal[tuple(ARCHITECTURES)]  # type: ignore[valid-type]
    model_args: _Arguments | None = None
    global_pool: Literal["avg", "max"] = "avg"

    @cached_property
    def arguments(self) -> _Arguments:
        given = self.model_args.model_dump(exclude_unset=True) if self.model_args else {}
        return _Arguments(**ARCHITECTURES[self.architecture][1] | given)

    @property
    def pool(self) -> str:
        return f"global_{self.arguments.global_pool or self.global_pool}_pool"

    @property
    def units(self) -> int:
        """The classifier's width. For a model that was saved without one, Transformers' default."""
        return self.labels or 2

    @property
    def drop_rate(self) -> float:
        return self.arguments.drop_rate

    def block_entries(self) -> dict[str, list[Entry]]:
        return {kind: layers for _, kind, layers in self._residual_blocks()}

    def body_entries(self) -> list[Entry]:
        width, kind = self.arguments.stem_width, self.arguments.stem_type
        stem = _unit("stem", 64, 7, stride=2, relu=True)
        if kind:
            first = 3 * (width // 4) if kind == "deep_tiered" else width
            stem = _unit("stem1", first, 3, stride=2, relu=True)
            stem += _unit("stem2", width, 3, relu=True) + _unit("stem3", 2 * width, 3, relu=True)
        stem[0]["from"] = "pixel_values"
        stem.append({"type": "max_pool", "kernel": 3, "stride": 2, "padding": 1})
        return stem + [{"name": name, "type": block} for name, block, _ in self._residual_blocks()]

    def _residual_blocks(self) -> Iterator[tuple[str, str, list[Entry]]]:
        """The name, type and layers of each. Those of a stage that are alike have one type."""
        args = self.arguments
        channels = 2 * args.stem_width if args.stem_type else 64
        rates = iter(np.linspace(0, args.drop_path_rate, sum(args.layers)).tolist())
        for stage, (planes, count) in enumerate(zip(args.channels, args.layers, strict=True), 1):
            blocks = []
            for index in range(count):
                stride = 2 if stage > 1 and index == 0 else 1
                branch = self._branch(planes, stride)
                filters = branch[-2]["filters"]
                if rate := next(rates):
                    branch.append({"name": "dropped", "type": "stochastic_depth", "rate": rate})
                same_shape = (stride, filters) == (1, channels)
                shortcut = [] if same_shape else self._shortcut(filters, stride)
                ends = [branch[-1]["name"], "input" if same_shape else shortcut[-1]["name"]]
                branch[0]["from"], channels = "input", filters
                blocks.append([*shortcut, *branch, {"type": "add", "from": ends}, {"type": "relu"}])
                kind = f"layer{stage}_block{blocks.index(blocks[-1])}"
                yield f"layer{stage}/{index}", kind, blocks[-1]

    def _branch(self, planes: int, stride: int) -> list[Entry]:
        bottleneck, groups = ARCHITECTURES[self.architecture][0], self.arguments.cardinality
        if not bottleneck:
            return _unit("conv1", planes, 3, stride=stride, relu=True) + _unit("conv2", planes, 3)
        width = planes * self.arguments.base_width // 64 * groups
        return [
            *_unit("conv1", width, 1, relu=True),
            *_unit("conv2", width, 3, stride=stride, groups=groups, relu=True),
            *_unit("conv3", 4 * planes, 1),
        ]

    def _shortcut(self, filters: int, stride: int) -> list[Entry]:
        if not self.arguments.avg_down:
            return _unit("shortcut", filters, 1, stride=stride)
        pool = [{"type": "avg_pool", "kernel": 2, "ceil": True}] if stride > 1 else []
        return [*pool, *_unit("pooled", filters, 1)]
