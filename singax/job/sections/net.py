"""The ``net`` section of a job: expanding its layers, blocks and repeats to a graph, and back."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import ONE_OR_LIST, Count, Name, Natural, Options, Scalar
from singax.base.plugins import NEEDS_PLUGIN
from singax.base.position import Position
from singax.graph import Graph, Node, ParamOptions
from singax.graph.lora import LoraEntry, add_adapters
from singax.graph.node import Channels, Partition, Unreadable, producer
from singax.job.blocks import Block
from singax.job.document import Table
from singax.job.sections.pretrained import TYPE as PRETRAINED
from singax.job.sections.train import dump
from singax.job.validation import validate
from singax.layers import LAYERS, Layer
from singax.layers.layer import PHASES, Phase
from singax.layers.lora import Lora

MAX_LAYERS = 20_000
MAX_BLOCK_DEPTH = 16


_ranked = BeforeValidator(
    lambda value: value if value is None or isinstance(value, Mapping | Lora) else {"rank": value},
    json_schema_input_type=int | Lora | None,
)


def _layer_name(name: str) -> str:
    if producer(name) != name or not name.isprintable() or len(name) > 200:
        raise ValueError("it should be a short printable name that does not end in :<number>")
    return name


class Entry(Options):
    """The keys that every entry of ``net`` accepts, besides the options of its layer or block."""

    name: Annotated[Name, AfterValidator(_layer_name)] | None = None
    """The layer's name. By default its type, then ``<type>_2`` and so on."""
    inputs: Annotated[tuple[Name, ...], ONE_OR_LIST] = Field(default=(), alias="from")
    """The layer's inputs: names of layers or data fields. By default the previous layer, and for a
    loss or metric also the labels ``y``.
    """
    phases: Annotated[tuple[Phase, ...], Field(min_length=1), ONE_OR_LIST] = PHASES
    """The phases (train, validation, test) that include the layer. Layers with the same name in
    different phases share their parameters.
    """
    alias: Annotated[tuple[Name | None, ...], ONE_OR_LIST] = ()
    """Another name for the layer's output, or one for each output, to use in ``--layer``. There it
    takes precedence over a layer of that name.
    """
    channels: Channels | None = None
    """With ``first``, the layer's images are NCHW: ``[batch, channels, height, width]``. Its
    options and parameters are still those of a channels-last layer.
    """
    whole_batch: bool = False
    """Pass the whole batch as one example of shape ``[1, batch, ...]``, so that the layer can mix
    examples.
    """
    params: Mapping[str, ParamOptions] = {}
    """Settings for the layer's parameters, by short name such as ``weight``: initializer, learning
    rate and decay multipliers, freezing and weight tying.
    """
    share: Name | None = None
    """Weight sharing: use the parameters and running statistics of the named layer, or of another
    use of the same block.
    """
    frozen: bool = False
    """Freeze the layer: training changes neither its parameters nor its running statistics."""
    lora: Annotated[Lora | None, _ranked] = None
    """Low-rank adaptation (LoRA): freeze the layer or block, and train adapters on its dense and
    attention layers. A number is their rank, as in ``lora: 8``.
    """
    partition: Partition | None = None
    """How the layer is split over devices: by batch (``data``, data parallelism), by output feature
    (``model``, tensor parallelism) or not at all (``none``). By default a layer with parameters is
    split by batch, and any other like its input.
    """
    stage: Natural | None = None
    """The layer's pipeline stage, counted from 0 along the mesh's ``stage`` axis. By default the
    latest stage among its inputs.
    """
    remat: Annotated[bool | Name, Field(union_mode="left_to_right")] = False
    """Gradient checkpointing (``jax.checkpoint``): save memory by recomputing the layer in the
    backward pass. ``true`` on a block checkpoints the whole block. To group adjacent layers, give
    them one name, as in ``remat: g1``.
    """
    repeat: Count | None = None
    """Stack this many copies of the layer or block, named ``<name>/0`` and so on, each with its own
    parameters.
    """


ENTRY_KEYS = {field.alias or name for name, field in Entry.model_fields.items()}
RESERVED = {
    "type",
    "name",
    "from",
    "phases",
    "params",
    "share",
    "frozen",
    "partition",
    "remat",
    "repeat",
}
"""The entry keys that no block argument or layer option can shadow. Any other may be shadowed, so
that adding an entry key breaks no job.
"""


@dataclass(frozen=True)
class _Scope:
    """The naming scope and inherited settings of a list of entries: the net, or one use of a block."""

    prefix: str = ""
    outer: "_Scope | None" = None
    inputs: tuple[str, ...] = ()
    use: Entry = field(default_factory=Entry)
    remat: str | None = None
    blocks: tuple[str, ...] = ()
    index: int = 0
    """The number of the copy under the nearest ``repeat``."""
    names: set[str] = field(default_factory=set)

    def resolve(self, reference: str, name: str) -> str:
        """The full name for a ``reference`` made in this scope to the layer or field ``name``."""
        if self.outer is None or name in self.names or name.partition("/")[0] in self.names:
            return self.prefix + reference
        if match := re.fullmatch(r"input(?::(\d{1,9}))?", reference):
            if int(match[1] or 0) >= len(self.inputs):
                raise InputError(f'it reads "{reference}", but the block got too few inputs')
            return self.inputs[int(match[1] or 0)]
        return self.outer.resolve(reference, name)

    def shared_name(self, name: str) -> str:
        """Map ``name`` into the use of this block whose parameters this use shares, if there is one."""
        inside = self.use.share and name.startswith(self.prefix)
        return f"{self.use.share}/{name.removeprefix(self.prefix)}" if inside else name


def read_net(
    entries: list[Any], blocks: dict[str, Block | None], at: Position | None, problems: Problems
) -> Graph:
    """Expand the entries of ``net`` to a declared graph. An invalid one becomes `Unreadable`."""
    reader = _Reader(blocks, problems)
    reader.read(entries, _Scope(), at, ())
    return add_adapters(Graph(tuple(reader.nodes)), reader.adapted, problems)


class _Reader:
    """Expands a net's entries, with their blocks and repeats, into the flat list ``nodes``."""

    def __init__(self, blocks: dict[str, Block | None], problems: Problems) -> None:
        self.blocks, self.problems = blocks, problems
        self.nodes: list[Node] = []
        self.adapted: list[LoraEntry] = []
        self._unknown_types: set[str] = set()

    def read(
        self, entries: list[Any], scope: _Scope, at: Position | None, first_inputs: tuple[str, ...]
    ) -> None:
        tables, names = [as_table(entry, at) for entry in entries], entry_names(entries)
        scope.names.update(names)
        for index, (name, table) in enumerate(zip(names, tables, strict=True)):
            self._entry(scope.prefix + name, table, scope, () if index else first_inputs)

    def _entry(self, name: str, table: Table, scope: _Scope, default: tuple[str, ...]) -> None:
        kind = table.get("type")
        subject = f'layer "{name}"' + (f" ({kind})" if isinstance(kind, str) else "")
        at, before = table.position, len(self.nodes)
        keys = ENTRY_KEYS - (self._own_keys(kind) - RESERVED)
        entry = validate(Entry.model_validate, table.pick(keys), subject, at, self.problems)
        own = table.pick(key for key in table if key not in keys)
        body, scope = None, replace(scope, index=0) if entry and entry.repeat else scope
        with self.problems.gather(at, subject):
            read = self._block if isinstance(kind, str) and kind in self.blocks else self._layer
            found = read(own, subject, scope)
            if entry is not None:
                if isinstance(found, Layer):
                    _node(name, found, entry, None, at)  # it refuses keys that do not go together
                entry, body = _inherited(name, entry, scope, default), found
        if entry is not None and body is not None:
            for index, (suffix, copy) in enumerate(_copies(name, entry)):
                if index and isinstance(body, list):
                    scope = replace(scope, index=index)
                    with self.problems.gather(at, subject):
                        body = self._block(own, subject, scope) or body
                self._add(name + suffix, body, copy, scope, table)
        if len(self.nodes) == before:
            phases = entry.phases if entry else PHASES
            self._append(Node(name, Unreadable(), phases=phases, position=at))
        if entry is not None and entry.lora:
            nodes = range(before, len(self.nodes))
            self.adapted.append(LoraEntry(name, entry.lora, nodes, table.at("lora")))

    def _own_keys(self, kind: Any) -> set[str]:
        """The option names of the layer type, or the argument names of the block, called ``kind``."""
        if not isinstance(kind, str):
            return set()
        block, layer = self.blocks.get(kind), None if kind in self.blocks else LAYERS.find(kind)
        return set(block.args if block else layer.model_fields if layer else ())

    def _layer(self, own: Table, subject: str, scope: _Scope) -> Layer | None:
        kind = own.get("type")
        if not isinstance(kind, str):
            raise InputError("it needs a type", hint="write it as {type: dense, units: 10}")
        if (layer := LAYERS.find(kind)) is None:
            if kind in self._unknown_types:  # its first use is reported
                return None
            self._unknown_types.add(kind)
            hint = suggest(kind, [*LAYERS, *self.blocks, PRETRAINED])
            raise InputError(f'unknown type "{kind}"', detail=NEEDS_PLUGIN, hint=hint)
        options = own.pick(key for key in own if key != "type")
        parse = layer.model_validate
        return validate(parse, options, subject, own.position, self.problems, other_keys=ENTRY_KEYS)

    def _block(self, own: Table, subject: str, scope: _Scope) -> list[Any] | None:
        kind = own["type"]
        if kind in scope.blocks or len(scope.blocks) >= MAX_BLOCK_DEPTH:
            raise InputError(f"a block uses itself, or blocks nest over {MAX_BLOCK_DEPTH} deep")
        block, given = self.blocks[kind], own.pick(key for key in own if key != "type")
        return block.filled(given, scope.index) if block else None

    def _add(
        self,
        name: str,
        body: Layer | list[Any],
        entry: Entry,
        scope: _Scope,
        table: Table,
    ) -> None:
        """Append a layer's node, or read a block's layers in a scope of their own."""
        inputs = entry.inputs
        remat = scope.remat or (name if entry.remat is True else entry.remat or None)
        if isinstance(body, Layer):
            self._append(_node(name, body, entry, remat, table.position))
            return
        for key in ("params", "alias", "channels", "whole_batch"):
            if getattr(entry, key):
                message = f'layer "{name}": {key} belongs on the layers inside the block'
                self.problems.add(message, table.at(key))
        blocks = (*scope.blocks, table["type"])
        sources = inputs or (f"{name}/input",)
        inner = _Scope(f"{name}/", scope, sources, entry, remat, blocks, scope.index)
        self.read(body, inner, table.position, inputs[:1])

    def _append(self, node: Node) -> None:
        if len(self.nodes) >= MAX_LAYERS:
            raise InputError(f"the net has more than {MAX_LAYERS:,} layers", node.position)
        self.nodes.append(node)


def _node(name: str, layer: Layer, entry: Entry, remat: str | None, at: Position | None) -> Node:
    same = ("inputs", "phases", "params", "share", "frozen", "partition", "stage", "whole_batch")
    settings = {key: getattr(entry, key) for key in same}
    settings |= {"channels": entry.channels or "last", "aliases": entry.alias}
    return Node(name, layer, remat=remat, position=at, **settings)


def as_table(entry: Any, at: Position | None) -> Table:
    """An entry of ``net`` as a mapping, if it is only the name of a type."""
    if isinstance(entry, Table):
        return entry
    if isinstance(entry, Scalar):
        at = entry.position
    table = Table(at)
    table.put("type", entry, at)  # `- relu` is short for {type: relu}
    return table


def entry_names(entries: list[Any]) -> list[str]:
    """The name of each entry of ``net``: as given, or its type, numbered from the second use on."""
    tables = [as_table(entry, None) for entry in entries]
    given = [table.get("name") for table in tables]
    taken = {name for name in given if isinstance(name, str)}
    uses: Counter[str] = Counter()
    names = []
    for name, table in zip(given, tables, strict=True):
        kind = table["type"].lower() if isinstance(table.get("type"), str) else "layer"
        while not isinstance(name, str):
            uses[kind] += 1
            numbered = kind if uses[kind] == 1 else f"{kind}_{uses[kind]}"
            name = None if numbered in taken else numbered
        names.append(str(name))
    return names


def _inherited(name: str, entry: Entry, scope: _Scope, default: tuple[str, ...]) -> Entry:
    """Resolve an entry's references to full names, and apply its enclosing block's settings."""
    use = scope.use
    phases = tuple(phase for phase in PHASES if phase in entry.phases and phase in use.phases)
    if not phases:
        raise InputError("it is in none of the phases of its block")
    owner = entry.share and scope.resolve(entry.share, entry.share)
    params = {short: _tied(options, scope) for short, options in entry.params.items()}
    if use.share:  # the other use of the block owns the parameters, and their settings
        owner = scope.shared_name(owner or name)
        params = {short: options for short, options in params.items() if options.share}
    changes = {
        "inputs": tuple(scope.resolve(edge, producer(edge)) for edge in entry.inputs) or default,
        "phases": phases,
        "params": params,
        "share": owner,
        "frozen": entry.frozen or use.frozen,
        "partition": entry.partition or use.partition,
        "stage": use.stage if entry.stage is None else entry.stage,
    }
    return entry.model_copy(update=changes)


def _tied(options: ParamOptions, scope: _Scope) -> ParamOptions:
    """Resolve the ``share`` of a parameter's settings to a full name."""
    if options.share is None:
        return options
    owner = scope.resolve(options.share, options.share.rpartition(".")[0])
    return options.model_copy(update={"share": scope.shared_name(owner)})


def _copies(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield a name suffix and an entry for each ``repeat``; each copy reads the previous one."""
    if entry.repeat is None:
        yield "", entry
        return
    others = entry.inputs[1:]
    for i in range(entry.repeat):
        chained = (f"{name}/{i - 1}", *others) if others else ()
        share = entry.share and f"{entry.share}/{i}"
        yield (
            f"/{i}",
            entry.model_copy(update={"inputs": chained if i else entry.inputs, "share": share}),
        )


def write_net(graph: Graph) -> list[dict[str, Any]]:
    """Serialize a graph as the entries of a ``net`` section, which read back as the same graph."""
    return [_written(node) for node in graph]


def _written(node: Node) -> dict[str, Any]:
    params = {
        name: options.model_dump(mode="json", exclude_defaults=True)
        for name, options in node.params.items()
    }
    settings = {
        "from": list(node.inputs),
        "phases": None if set(node.phases) == set(PHASES) else list(node.phases),
        "alias": list(node.aliases),
        "channels": "first" if node.channels == "first" else None,
        "whole_batch": node.whole_batch,
        "params": params,
        "share": node.share,
        "frozen": node.frozen,
        "lora": node.lora and node.lora.model_dump(mode="json", exclude_none=True),
        "partition": node.partition,
        "remat": node.remat,
    }
    given = {key: value for key, value in settings.items() if value}
    stage = {} if node.stage is None else {"stage": node.stage}
    return {"name": node.name, **dump(node.layer), **given, **stage}
