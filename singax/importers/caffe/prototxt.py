"""Reading a Caffe net's prototxt: upgrading old syntax, and selecting the layers of a phase."""

from dataclasses import dataclass
from typing import Literal

from singax.base.errors import Problems
from singax.importers.caffe.schema import SCHEMA
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest

CaffePhase = Literal["TRAIN", "TEST"]

_DATA_TYPES = ("Data", "ImageData", "HDF5Data", "MemoryData", "DummyData", "Input")
_OLD_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
"""The V1 layer types whose current name is not simply the old one in title case."""
_OLD_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


@dataclass(frozen=True)
class NetState:
    """Caffe's ``NetState``: the phase, level and stages that select a net's layers.

    Without a ``level``, the net's own applies.
    """

    phase: CaffePhase
    level: int | None = None
    stages: tuple[str, ...] = ()

    @classmethod
    def of(cls, state: Message, phase: CaffePhase) -> "NetState":
        """Read the level and stages of a ``NetState`` message, for the given phase."""
        state.skip("phase")
        return cls(phase, state.level if state.has("level") else None, state.stage)

    def matches(self, rule: Message) -> bool:
        """Whether the state meets every condition of an ``include`` or ``exclude`` rule."""
        level, stages = self.level or 0, set(self.stages)
        conditions = {
            "phase": rule.phase == self.phase,
            "min_level": level >= rule.min_level,
            "max_level": level <= rule.max_level,
            "stage": stages.issuperset(rule.stage),
            "not_stage": stages.isdisjoint(rule.not_stage),
        }
        return all(met for name, met in conditions.items() if rule.has(name))


@dataclass(frozen=True)
class NetDefinition:
    """A Caffe net in current syntax, whose declared inputs have become an ``Input`` layer."""

    name: str
    state: NetState
    layers: tuple[Message, ...]

    def select(self, state: NetState) -> tuple[Message, ...]:
        """The layers whose ``include`` and ``exclude`` rules admit ``state`` plus the net's stages."""
        level = self.state.level if state.level is None else state.level
        merged = NetState(state.phase, level, self.state.stages + state.stages)

        def admitted(layer: Message) -> bool:
            included, excluded = ([*map(merged.matches, layer[k])] for k in ("include", "exclude"))
            return any(included) if included else not any(excluded)

        return tuple(filter(admitted, self.layers))


def read_net(net: Message, request: ImportRequest, problems: Problems) -> NetDefinition:
    """Read a ``NetParameter`` message, and report the mistakes that lie outside its layers."""
    if net.has("layer") and net.has("layers"):
        hint = "write all of them in one syntax"
        problems.add('the net has both "layer" and the old "layers"', net.at("layers"), hint=hint)
    layers = [*_declared_inputs(net, problems), *(layer for layer, _ in net.pop("layer"))]
    layers += filter(None, (_upgrade_v1_layer(old, problems) for old, _ in net.pop("layers")))
    for layer in layers:
        if layer.has("include") and layer.has("exclude"):
            message = f'layer "{layer.name}": it has both include and exclude rules'
            problems.add(message, layer.at("exclude"), hint="keep one kind")
    for hint in ("force_backward", "debug_info"):
        if net[hint]:
            request.note(f"{hint} has no effect here", net.at(hint))
    definition = NetDefinition(net.name, NetState.of(net.state, "TEST"), tuple(layers))
    net.report_unread(problems)
    return definition


def is_data(layer: Message, request: ImportRequest | None = None) -> bool:
    """Whether a Caffe layer's tops are data fields. With ``--data``, any without a bottom counts."""
    replaced = request is not None and request.data is not None and not layer.has("bottom")
    return layer.type in _DATA_TYPES or (replaced and layer.type != "Parameter")


def _declared_inputs(net: Message, problems: Problems) -> list[Message]:
    """The old ``input``, ``input_shape`` and ``input_dim`` fields as an ``Input`` layer."""
    names, shapes, sizes = (net.pop(key) for key in ("input", "input_shape", "input_dim"))
    if (sizes and shapes) or len(sizes) not in (0, 4 * len(names)):
        hint = "give four input_dim, or one input_shape, for each input"
        cause = f"there are {len(sizes)} input_dim for {len(names)} input(s)"
        problems.add(cause, sizes[0][1], hint=hint)
        sizes = []
    if shapes and len(shapes) != len(names):
        problems.add(f"there are {len(shapes)} input_shape for {len(names)} input(s)", shapes[0][1])
        shapes = []
    if not names:
        return []
    at = names[0][1]
    layer = SCHEMA.new("LayerParameter", at)
    layer.put("name", "input", at)
    layer.put("type", "Input", at)
    for name in names:
        layer.put("top", *name)
    for start in range(0, len(sizes), 4):
        shape = SCHEMA.new("BlobShape", sizes[start][1])
        shapes.append((shape, shape.position))
        for size in sizes[start : start + 4]:
            shape.put("dim", *size)
    for placed in shapes:
        layer.child("input_param").put("shape", *placed)
    return [layer]


def _upgrade_v1_layer(old: Message, problems: Problems) -> Message | None:
    """Convert a layer of the old ``layers`` syntax to a ``LayerParameter`` message."""
    if old.has("layer"):
        hint = "Caffe's upgrade_net_proto_text rewrites it"
        problems.add("Caffe's first syntax, from 2013, is not supported", old.position, hint=hint)
        return None
    layer = SCHEMA.new("LayerParameter", old.position)
    layer.unknown = old.unknown
    for kind, at in old.pop("type"):
        titled = kind.title().replace("_", "") if kind.isupper() else kind
        layer.put("type", _OLD_TYPES.get(kind, titled), at)
    specs: list[Message] = []
    for old_name, name in _OLD_PARAM_FIELDS.items():
        for index, placed in enumerate(old.pop(old_name)):
            if index == len(specs):
                specs.append(layer.child("param"))
            specs[index].put(name, *placed)
    for name in old.given():
        for placed in old.pop(name):
            layer.put(name, *placed)
    for name in {"data_param", "image_data_param", "window_data_param"} & set(layer.given()):
        for key in ("scale", "mean_file", "crop_size", "mirror"):
            for placed in layer.child(name).pop(key):
                layer.child("transform_param").put(key, *placed)
    return layer
