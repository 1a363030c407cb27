"""Checks of a batch that a net is called with: its keys, and its size under batch norm."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping

from singax.base.errors import InputError, Problem
from singax.graph import Graph, Node, views
from singax.graph.node import producer
from singax.graph.shapes import Signature
from singax.layers import BatchNorm
from singax.layers.layer import Phase

log = logging.getLogger("singax")


def refuse_layer_names(graph: Graph, keys: Iterable[object]) -> None:
    """Raise an `InputError` if one of a batch's spare ``keys`` names a layer of a wired graph."""
    for key in keys:
        if isinstance(key, str) and producer(graph.resolve(key)) in graph.by_name:
            raise InputError(
                f'"{key}" in the input names a layer, whose output cannot be given',
                hint="leave it out; to feed that value, make a net that reads it as a data field",
            )


class BatchChecks:
    """Checks the batches of one net, and gives each warning once.

    Args:
        fields: The names of the net's data fields.
    """

    def __init__(
        self,
        fields: Collection[str],
        phases: Mapping[Phase, Graph],
        signatures: Mapping[Phase, Mapping[str, Signature]],
    ) -> None:
        self._fields, self._phases, self._signatures = fields, phases, signatures
        self._warned: set[str] = set()

    def keys(self, phase: Phase, given: Collection[str], needed: Collection[str]) -> None:
        """Refuse a batch that lacks a field or names a layer, and warn of other spare keys."""
        if missing := [name for name in needed if name not in given]:
            raise InputError(f"the batch lacks {', '.join(missing)}; it has {', '.join(given)}")
        if spare := [key for key in given if key not in self._fields]:
            refuse_layer_names(self._phases[phase], spare)
            theirs, ours = ", ".join(map(str, spare)), ", ".join(self._fields)
            message = f"the net ignores {theirs} in the batch; its data fields are {ours}"
            self._warn(message, Problem(message))

    def one_row(self, phase: Phase, hint: str, among: Graph | None = None) -> None:
        """Warn if a batch of one row leaves a batch norm with a single value in each channel.

        Args:
            among: The part of the net that runs, if not all of it.
        """
        running = among and {name for node in among for name in node.covers}
        for node in self._phases[phase]:
            if (running is None or node.name in running) and self._needs_rows(node, phase):
                cause = (
                    f"{node.subject}: it gets one row at a time, so it normalises each value by "
                    "itself, and its output does not depend on its input"
                )
                self._warn(phase, Problem(cause, node.position, hint=hint))

    def _needs_rows(self, node: Node, phase: Phase) -> bool:
        """Whether a node takes statistics over the batch, to which each row gives one value."""
        signature, layer = self._signatures[phase].get(node.name), node.layer
        if not signature or node.frozen or not any(k.endswith("mean") for k in signature.state):
            return False
        if phase != "train" and not (isinstance(layer, BatchNorm) and layer.batch_statistics):
            return False
        return math.prod(views.inside(node, signature.inputs)[0].shape[1:-1]) == 1

    def _warn(self, topic: str, problem: Problem) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", problem)
