"""The ``net`` section: entries, blocks and repeats to a flat graph, and back."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Count, Name, Natural, Options
from singax.base.position import Position
from singax.graph import Graph, Node, ParamOptions
from singax.graph.node import Channels, Partition, Unreadable, producer
from singax.job.blocks import Block
from singax.job.document import Table
from singax.job.sections.train import dump
from singax.job.validation import validate
from singax.layers import LAYERS, Layer
from singax.layers.layer import PHASES, Phase

MAX_LAYERS = 20_000
MAX_BLOCK_DEPTH = 16

_listed = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value,
    json_schema_input_type=str | list[str],
)


def _layer_name(name: str) -> str:
    if producer(name) != name or not name.isprintable() or len(name) > 200:
        raise ValueError("it should be a short printable name that does not end in :<number>")
    return name


class Entry(Options):
    """The keys that any layer, or use of a block, may have beside its own."""

    name: Annotated[Name, AfterValidator(_layer_name)] | None = None
    """By default its type, then ``<type>_2`` and so on."""
    inputs: Annotated[tuple[Name, ...], _listed] = Field(default=(), alias="from")
    """Layers or data fields. By default the layer above, and for a loss or metric also ``y``."""
    phases: Annotated[tuple[Phase, ...], Field(min_length=1), _listed] = PHASES
    """Where it exists. Layers of one name in different phases share their parameters."""
    alias: Annotated[tuple[Name | None, ...], _listed] = ()
    """Another name for its output, or one for each, in ``--layer``; there it wins over a layer's."""
    channels: Channels | None = None
    """With ``first``, its images are ``[batch, channels, height, width]``. Its options and
    parameters stay those of a channel-last layer."""
    whole_batch: bool = False
    """It sees the batch as a single row, so that its axis 1 is the batch and rows can meet."""
    params: Mapping[str, ParamOptions] = {}
    """Settings for its parameters, by short name."""
    share: Name | None = None
    """Use the parameters and statistics of that layer, or of that use of the same block."""
    frozen: bool = False
    """Its parameters and statistics keep their first values."""
    partition: Partition | None = None
    """Split it by batch (``data``), by feature (``model``) or not at all. By default a layer with
    parameters is split by batch, and any other like its input."""
    stage: Natural | None = None
    """Its place on the mesh's stage axis. By default the latest stage among its inputs."""
    remat: Annotated[bool | Name, Field(union_mode="left_to_right")] = False
    """Compute it again in the backward pass, to save memory. Neighbours that give the same name
    here, and the layers of a block, are recomputed together."""
    repeat: Count | None = None
    """Chain this many copies, ``<name>/0`` and so on, each with its own parameters."""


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
"""A block's argument or a layer's option may hide any other entry key, so a new one breaks no job."""


@dataclass(frozen=True)
class _Scope:
    """A list of entries being read: the net, or one use of a block."""

    prefix: str = ""
    outer: "_Scope | None" = None
    inputs: tuple[str, ...] = ()
    use: Entry = field(default_factory=Entry)
    remat: str | None = None
    blocks: tuple[str, ...] = ()
    names: set[str] = field(default_factory=set)

    def resolve(self, reference: str, name: str) -> str:
        """``reference``, which starts with ``name``, as seen from outside all blocks."""
        if self.outer is None or name in self.names or name.partition("/")[0] in self.names:
            return self.prefix + reference
        if match := re.fullmatch(r"input(?::(\d{1,9}))?", reference):
            if int(match[1] or 0) >= len(self.inputs):
                raise InputError(f'it reads "{reference}", but the block got too few inputs')
            return self.inputs[int(match[1] or 0)]
        return self.outer.resolve(reference, name)

    def twin(self, name: str) -> str:
        """If this use of a block shares another's parameters, the same name in that one."""
        inside = self.use.share and name.startswith(self.prefix)
        return f"{self.use.share}/{name.removeprefix(self.prefix)}" if inside else name


def read_net(
    entries: list[Any], blocks: dict[str, Block | None], at: Position | None, problems: Problems
) -> Graph:
    """The declared graph. An entry with a mistake becomes an `Unreadable` node."""
    reader = _Reader(blocks, problems)
    reader.read(entries, _Scope(), at, ())
    return Graph(tuple(reader.nodes))


class _Reader:
    def __init__(self, blocks: dict[str, Block | None], problems: Problems) -> None:
        self.blocks, self.problems = blocks, problems
        self.nodes: list[Node] = []

    def read(
        self, entries: list[Any], scope: _Scope, at: Position | None, first_inputs: tuple[str, ...]
    ) -> None:
        tables, names = [_as_table(entry, at) for entry in entries], entry_names(entries)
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
        body = None
        with self.problems.gather(at, subject):
            read = self._block if isinstance(kind, str) and kind in self.blocks else self._layer
            found = read(own, subject, scope)
            if entry is not None:
                if isinstance(found, Layer):
                    _node(name, found, entry, None, at)  # it refuses keys that do not go together
                entry, body = _inherited(name, entry, scope, default), found
        if entry is not None and body is not None:
            for suffix, copy in _copies(name, entry):
                self._add(name + suffix, body, copy, scope, table)
        if len(self.nodes) == before:
            phases = entry.phases if entry else PHASES
            self._append(Node(name, Unreadable(), phases=phases, position=at))

    def _own_keys(self, kind: Any) -> set[str]:
        if not isinstance(kind, str):
            return set()
        block, layer = self.blocks.get(kind), None if kind in self.blocks else LAYERS.find(kind)
        return set(block.args if block else layer.model_fields if layer else ())

    def _layer(self, own: Table, subject: str, scope: _Scope) -> Layer | None:
        kind = own.get("type")
        if not isinstance(kind, str):
            raise InputError("it needs a type", hint="write it as {type: dense, units: 10}")
        if (layer := LAYERS.find(kind)) is None:
            raise InputError(f'unknown type "{kind}"', hint=suggest(kind, [*LAYERS, *self.blocks]))
        options = own.pick(key for key in own if key != "type")
        parse = layer.model_validate
        return validate(parse, options, subject, own.position, self.problems, other_keys=ENTRY_KEYS)

    def _block(self, own: Table, subject: str, scope: _Scope) -> list[Any] | None:
        kind = own["type"]
        if kind in scope.blocks or len(scope.blocks) >= MAX_BLOCK_DEPTH:
            raise InputError(f"a block uses itself, or blocks nest over {MAX_BLOCK_DEPTH} deep")
        block = self.blocks[kind]
        return block.filled(own.pick(key for key in own if key != "type")) if block else None

    def _add(
        self,
        name: str,
        body: Layer | list[Any],
        entry: Entry,
        scope: _Scope,
        table: Table,
    ) -> None:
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
        inner = _Scope(f"{name}/", scope, inputs or (f"{name}/input",), entry, remat, blocks)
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


def _as_table(entry: Any, at: Position | None) -> Table:
    if isinstance(entry, Table):
        return entry
    table = Table(at)
    table.put("type", entry, at)  # `- relu` is short for {type: relu}
    return table


def entry_names(entries: list[Any]) -> list[str]:
    """Each entry's name: the given one, or else its type, numbered from the second use on."""
    tables = [_as_table(entry, None) for entry in entries]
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
    """The entry with whole names, and with the settings of the block around it."""
    use = scope.use
    phases = tuple(phase for phase in PHASES if phase in entry.phases and phase in use.phases)
    if not phases:
        raise InputError("it is in none of the phases of its block")
    owner = entry.share and scope.resolve(entry.share, entry.share)
    params = {short: _tied(options, scope) for short, options in entry.params.items()}
    if use.share:  # the other use of the block owns the parameters, and their settings
        owner = scope.twin(owner or name)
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
    if options.share is None:
        return options
    owner = scope.resolve(options.share, options.share.rpartition(".")[0])
    return options.model_copy(update={"share": scope.twin(owner)})


def _copies(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """The name's suffix and the entry of each repeat; a copy's first input is the copy before."""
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
    """Entries that read back as the same graph."""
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
        "partition": node.partition,
        "remat": node.remat,
    }
    given = {key: value for key, value in settings.items() if value}
    stage = {} if node.stage is None else {"stage": node.stage}
    return {"name": node.name, **dump(node.layer), **given, **stage}
