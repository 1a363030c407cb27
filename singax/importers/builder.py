"""`NetBuilder`, through which every importer writes the ``net`` and ``origin`` of a job.

The builder knows nothing of any source format. An importer gives it names, job entries and, where
the source is text, the line that each entry came from, so that errors point at the user's own file.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.graph import Node
from singax.graph.node import producer
from singax.graph.shapes import ShapeInference, Signature
from singax.job.document import Table
from singax.job.sections.net import ENTRY_KEYS, read_net
from singax.layers.layer import PHASES, Phase, Spec


class InputCountError(InputError):
    """A layer was given more or fewer inputs than its type takes."""


@dataclass(frozen=True)
class EmittedNode:
    """A job entry that an importer wrote, with its parsed graph node and its inferred shapes.

    An importer may go on to add keys such as ``params`` to ``entry``; ``node`` does not follow.
    """

    entry: Table
    node: Node
    signature: Signature

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def has_weights(self) -> bool:
        """Whether the layer has parameters or running statistics."""
        return bool(self.signature.parameters or self.signature.state)

    def drop_defaults(self) -> None:
        """Remove from the entry every option that has its default value, for a readable job."""
        options = self.node.layer.model_dump(mode="json", exclude_defaults=True)
        common = {key: value for key, value in self.entry.items() if key in ENTRY_KEYS}
        common["params"] = {name: own for name, own in common.get("params", {}).items() if own}
        self.entry.clear()
        self.entry.update(name=self.name, type=self.node.layer.type_name)
        self.entry.update(_with_integers(options))
        self.entry.update({key: _with_integers(value) for key, value in common.items() if value})


@dataclass(eq=False)
class MergedEntry:
    """One entry of the finished ``net`` section, and the phases in which it exists."""

    entry: Table
    phases: list[Phase] = field(default_factory=list)


class NetBuilder:
    """Collects the job entries of an imported net, names them and infers their shapes.

    A source net may differ between training and testing, so it is translated one phase at a time,
    and `merge_phases` then joins the entries that came out equal.

    >>> builder = NetBuilder("caffe", source_names=["fc:1"])
    >>> builder.begin_phases(PHASES, fields=["x"])
    >>> name = builder.layer_name("fc:1")
    >>> entry = builder.add(name, table(None, type="dense", units=3), ["x"])
    >>> builder.infer(entry, [Spec((8, 5), "float32")], "test").signature.outputs[0].shape
    (8, 3)
    >>> builder.record_name(name, "fc:1")
    >>> [merged.entry for merged in builder.merge_phases()]
    [{'name': 'fc_1', 'type': 'dense', 'units': 3, 'from': ['x']}]
    >>> builder.origin()
    {'format': 'caffe', 'names': {'fc_1': 'fc:1'}}

    Args:
        source_format: The job's ``origin.format``.
        source_names: Every name that the source uses. No generated name takes one of them.

    Attributes:
        entries: The entries of the current phase by name, in the order in which they were added.
    """

    def __init__(self, source_format: str, source_names: Iterable[str]) -> None:
        self.entries: dict[str, Table] = {}
        self._format, self._source_names = source_format, frozenset(source_names)
        self._entries_by_phase: dict[Phase, dict[str, Table]] = {}
        self._fields: frozenset[str] = frozenset()
        self._taken: set[str] = set()
        self._inference = ShapeInference({})
        self._renamed: dict[str, str] = {}
        self._transposed: list[str] = []
        self._params: dict[str, list[str]] = {}

    def begin_phases(self, phases: Iterable[Phase], fields: Iterable[str]) -> None:
        """Start an empty list of entries, which serves all of ``phases`` and reads ``fields``."""
        self.entries = {}
        self._entries_by_phase.update(dict.fromkeys(phases, self.entries))
        self._fields = frozenset(fields)
        self._taken = set(self._fields)

    def layer_name(self, source_name: str) -> str:
        """Claim a source layer's own name, or a similar one if that is taken or illegal in a job."""
        # In a job `a:1` is an output of a, and `a` would mean the last of the layers `a/...`.
        if producer(source_name) != source_name or source_name.partition("/")[0] in self._fields:
            return self.unique_name(re.sub("[:/]", "_", source_name))
        if source_name in self._taken:
            return self.unique_name(source_name)
        self._taken.add(source_name)
        return source_name

    def unique_name(self, stem: str) -> str:
        """Claim a new name: the first of ``stem``, ``stem_2``, ``stem_3`` and so on that is free."""
        name, number = stem, 1
        while name in self._taken or name in self._source_names:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def reusable_name(self, stem: str) -> str:
        """A generated name that is the same on every call, for an entry that several layers need."""
        name = stem
        while name in self._source_names:
            name += "_"
        self._taken.add(name)
        return name

    def add(
        self, name: str, options: Table, inputs: Sequence[str], position: Position | None = None
    ) -> Table:
        """Add an entry to the current phase, in the place of any of that name, and return it.

        Args:
            options: The layer's ``type`` and options. Each keeps its own source line, if it has one.
            inputs: The layers or data fields that it reads.
            position: Where the source declares the layer.
        """
        entry = table(position, name=name)
        entry.update(options, name=name)
        entry.positions.update(options.positions)
        entry["from"] = list(inputs)
        self.entries[name] = entry
        return entry

    def infer(self, entry: Table, inputs: Sequence[Spec], phase: Phase) -> EmittedNode:
        """Validate an entry, and infer the shapes of its outputs and parameters.

        Args:
            inputs: The shape and type of each input, with the batch axis.

        Raises:
            InputCountError: If the layer's type does not take that many inputs.
            InputError: If an option is wrong, or the inputs' shapes do not suit the layer.
        """
        problems, single = Problems(), entry.pick(key for key in entry if key != "repeat")
        (node,) = read_net([single], {}, entry.position, problems)
        problems.check()
        fewest, most = node.layer.arity
        if not fewest <= len(inputs) <= (most or len(inputs)):
            raise InputCountError(f"{entry['type']} cannot take {len(inputs)} input(s)")
        return EmittedNode(entry, node, self._inference.signature(node, tuple(inputs), phase))

    def merge_phases(self, ignored_keys: Collection[str] = ()) -> list[MergedEntry]:
        """Join the entries that are equal across phases, and give the others a ``phases`` key.

        Args:
            ignored_keys: Keys in which two entries may differ. Those of the first are kept.

        Returns:
            The entries in the order in which their names first appeared.
        """

        def compared(entry: Table) -> Table:
            return entry.pick(key for key in entry if key not in ignored_keys)

        by_name: dict[str, list[MergedEntry]] = {}
        for phase, entries in self._entries_by_phase.items():
            for name, entry in entries.items():
                versions = by_name.setdefault(name, [])
                equal = next((v for v in versions if compared(v.entry) == compared(entry)), None)
                if equal is None:
                    equal = MergedEntry(entry)
                    versions.append(equal)
                equal.phases.append(phase)
        merged = [version for versions in by_name.values() for version in versions]
        for version in merged:
            if len(version.phases) < len(PHASES):
                version.entry["phases"] = [phase for phase in PHASES if phase in version.phases]
        return merged

    def record_name(self, layer: str, source_name: str) -> None:
        """Record that the source stores a layer's weights under another name."""
        self._renamed[layer] = source_name

    def record_transposed(self, layer: str) -> None:
        """Record that the source stores a layer's weight as ``[in, out]``, as singax does."""
        if layer not in self._transposed:
            self._transposed.append(layer)

    def record_param(self, param: str, source_names: Sequence[str]) -> None:
        """Record the source's arrays that, joined along the last axis, make up a parameter."""
        self._params[param] = list(source_names)

    def origin(self, position: Position | None = None) -> Table:
        """The job's ``origin`` section, by which weight files are matched to the net."""
        return table(
            position,
            format=self._format,
            names=self._renamed or None,
            transposed=self._transposed or None,
            params=self._params or None,
        )


def table(position: Position | None, /, **values: Any) -> Table:
    """A job mapping whose keys all come from one source line. Keys set to None are left out."""
    result = Table(position)
    result.update((key, value) for key, value in values.items() if value is not None)
    return result


def with_type(kind: str, options: Table, /, **more: Any) -> Table:
    """The job mapping ``{type: kind, **options, **more}``, with the source lines of ``options``."""
    result = Table(options.position)
    result.update({"type": kind, **options, **more})
    result.positions.update(options.positions)
    return result


def _with_integers(value: Any) -> Any:
    """A copy of nested options in which whole floats, such as ``2.0``, have become integers."""
    if isinstance(value, Mapping):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e9:
        return int(value)
    return value
