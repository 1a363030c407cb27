"""A compiled net: pure functions over dictionaries of arrays."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError, Problems, suggest
from singax.compiler.layout import lay_out
from singax.compiler.lower import Call, named_key
from singax.compiler.passes import optimize, remove_dead_layers
from singax.compiler.sharding import spell_out_placement
from singax.graph import Graph, Node, select_phase
from singax.graph.node import producer
from singax.graph.shapes import ShapeInference, Signature
from singax.graph.variables import gather_parameters, gather_state
from singax.kernels import Kernels
from singax.layers import Context, Flatten, Indices, Initializer, Loss, Metric, Permute, Reshape
from singax.layers.layer import PHASES, Arrays, JointInitializer, Phase, Spec
from singax.layers.measure import Sums

Precision: TypeAlias = Literal["f32", "bf16", "f16"]
DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}


class Net:
    """A graph with its shapes inferred. `init`, `apply` and `loss` can be transformed freely.

    ``params`` and ``state`` are flat dictionaries keyed ``<layer>.<name>``, and a batch is a
    dictionary of data fields with any number of rows.

    Args:
        graph: The declared layers.
        fields: The shape and type of each data field, batch axis included.
        kernels: Which implementations of the hot operations to use; the fastest by default.
        precision: What the layers compute in. Parameters and results are float32 regardless.
        problems: Gathers the mistakes instead; the net is then of use only if it is `complete`.

    Raises:
        InputError: With every independent mistake in the graph.
    """

    def __init__(
        self,
        graph: Graph,
        fields: Mapping[str, Spec],
        kernels: Kernels | None = None,
        precision: Precision = "f32",
        *,
        problems: Problems | None = None,
    ) -> None:
        self.graph = graph
        self.fields = dict(fields)
        self.kernels = kernels or Kernels()
        self.precision = precision
        found, infer = Problems(), ShapeInference(fields)
        self.phases = {phase: select_phase(graph, phase, found) for phase in PHASES}
        self.signatures = {p: infer(wired, p, found) for p, wired in self.phases.items()}
        layers = list(self._layers(PHASES))
        inferred = len(layers) == sum(len(wired.nodes) for wired in self.phases.values())
        self.parameters = gather_parameters(layers, found, complete=inferred)
        self.state = gather_state(layers)
        self.complete = inferred and not found.found
        if problems is None:
            found.check()
        else:
            problems.found.extend(found.found)

    def init(self, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """Fresh ``params`` and ``state``."""
        return {name: self.draw(key, name) for name in self.parameters}, self.statistics(key)

    def draw(self, key: Array, name: str) -> Array:
        """One of the parameters of `init`, for a model that no single device can hold."""
        return _first(self.parameters[name].init, self.parameters[name].shape, key, name)

    def statistics(self, key: Array) -> dict[str, Array]:
        """The ``state`` of `init`."""
        drawn = {k: _first(s.init, s.shape, key, k) for k, s in self.state.items() if s.init}
        return self._filled(carry=False) | drawn

    def carry(self, batch_size: int) -> dict[str, Array]:
        """Recurrent state at the start of a sequence. Merged into ``state``, it is handed on."""
        return self._filled(carry=True, batch_size=batch_size)

    def apply(
        self,
        params: Arrays,
        state: Arrays,
        batch: Arrays,
        *,
        phase: Phase = "test",
        key: Array | None = None,
        layers: Sequence[str] | None = None,
        rows: Array | None = None,
        weights: Array | None = None,
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        """The outputs of ``layers`` by name, and the new state.

        Args:
            batch: Only the fields that those layers depend on are needed.
            key: Needed in the training phase when a layer draws random numbers.
            layers: By default the `predictions`. A loss or metric gives its sums.
            rows: Each row's place in the global batch, when ``batch`` is a part of it.
            weights: How much each row counts in losses and metrics.
        """
        names = self.predictions(phase) if layers is None else tuple(layers)
        graph = self.optimized_graph(phase, names)
        if missing := [name for name in graph.fields if name not in batch]:
            raise InputError(f"the batch lacks {', '.join(missing)}; it has {', '.join(batch)}")
        call = self.call(Context(phase, rows=rows, weights=weights), key)
        values, state = call.run(graph, params, state, batch)
        outputs = {name: values[e].array for name, e in zip(names, graph.outputs, strict=True)}
        return widened(outputs), state

    def loss(
        self,
        params: Arrays,
        state: Arrays,
        batch: Arrays,
        key: Array | None = None,
        *,
        phase: Phase = "train",
        rows: Array | None = None,
        weights: Array | None = None,
    ) -> tuple[Array, tuple[dict[str, Array], dict[str, Sums]]]:
        """``objective, (state, sums)``, to suit ``jax.grad(net.loss, has_aux=True)``.

        The objective is the weighted sum of the losses' means, and ``sums`` holds each loss's and
        metric's share of this batch. Weight decay is the updater's part.
        """
        names = list(self.metrics(phase))
        sums, state = self.apply(
            params, state, batch, phase=phase, key=key, layers=names, rows=rows, weights=weights
        )
        return self.objective(sums, phase), (state, sums)

    def objective(self, sums: Mapping[str, Sums], phase: Phase = "train") -> Array:
        """The weighted sum of the losses' means. A loss that counted nothing is 0."""
        total = jnp.zeros(())
        for name, layer in self.metrics(phase).items():
            if isinstance(layer, Loss) and name in sums:
                count = sums[name]["count"]
                total += layer.weight * sums[name]["total"] / jnp.where(count > 0, count, 1)
        return total

    def metrics(self, phase: Phase) -> dict[str, Metric]:
        """The losses and metrics of a phase, by name."""
        return {n.name: n.layer for n in self._wired(phase) if isinstance(n.layer, Metric)}

    def objective_name(self, phase: Phase) -> str:
        """What the weighted sum of the losses is called among the results."""
        metrics = self.metrics(phase)
        losses = [name for name, layer in metrics.items() if isinstance(layer, Loss)]
        return "total_loss" if "loss" in metrics and losses != ["loss"] else "loss"

    def result_names(self, phase: Phase) -> list[str]:
        metrics = self.metrics(phase)
        has_loss = any(isinstance(layer, Loss) for layer in metrics.values())
        return list(dict.fromkeys([self.objective_name(phase)] * has_loss + list(metrics)))

    def results(self, sums: Mapping[str, Sums], phase: Phase) -> dict[str, float]:
        """The numbers that merged ``sums`` stand for: the objective, then each loss and metric."""
        metrics = {name: layer for name, layer in self.metrics(phase).items() if name in sums}
        values = {name: layer.value(sums[name]) for name, layer in metrics.items()}
        losses = [m.weight * values[name] for name, m in metrics.items() if isinstance(m, Loss)]
        return ({self.objective_name(phase): sum(losses)} if losses else {}) | values

    def predictions(self, phase: Phase = "test") -> tuple[str, ...]:
        """What each loss (or, if there is none, each metric) judges, and what nothing reads."""
        wired = self._wired(phase)
        judges = [node for node in wired if isinstance(node.layer, Loss)]
        judged = [node.inputs[0] for node in judges or [n for n in wired if n.measures]]
        ends = [name for name in wired.outputs if not wired.by_name[name].measures]
        return tuple(dict.fromkeys(e for e in judged + ends if producer(e) in wired.by_name))

    def optimized_graph(
        self, phase: Phase, layers: Iterable[str] | None = None, *, fused: bool = True
    ) -> Graph:
        """The graph that computes ``layers`` (by default the losses and metrics), after the passes."""
        wired = self._wired(phase)
        outputs = tuple(map(wired.resolve, self.metrics(phase) if layers is None else layers))
        for name in outputs:
            signature = self.signatures[phase].get(producer(name))
            index = int(name[len(producer(name)) + 1 :] or 0)
            if signature is None or index >= len(signature.outputs):
                message = f'the net has no layer "{name}" in the {phase} phase'
                raise InputError(message, hint=suggest(name, wired.by_name))
        graph = spell_out_placement(replace(wired, outputs=outputs), self.signatures[phase])
        graph = lay_out(remove_dead_layers(graph), self.signatures[phase])
        return optimize(graph, phase) if fused and self.kernels.mode != "reference" else graph

    def call(self, context: Context, key: Array | None = None) -> Call:
        """The means to run single nodes or graphs under this net's settings."""
        frozen = {name for name, parameter in self.parameters.items() if parameter.frozen}
        context = replace(context, kernels=self.kernels)
        return Call(context, key, DTYPES[self.precision], frozen, self.kernels.mesh)

    def index_fields(self, phase: Phase) -> list[tuple[str, Indices]]:
        """The data fields that are read as labels or tokens, each with its range."""
        found = (
            (_before_rearranging(self.phases[phase], node.inputs[slot]), indices)
            for node, signature in self._layers([phase])
            for slot, indices in signature.indices.items()
        )
        return [(name, indices) for name, indices in dict.fromkeys(found) if name in self.fields]

    def _repr_svg_(self) -> str:
        """The net's graph as an SVG image, for Jupyter's display hook."""
        # Imported here because the drawing package builds on this one.
        from singax.drawing.drawing import draw

        return draw(self).to_svg()

    def _wired(self, phase: Phase) -> Graph:
        if phase not in self.phases:
            raise InputError(f'there is no phase "{phase}"', hint=suggest(phase, PHASES))
        return self.phases[phase]

    def _layers(self, phases: Iterable[Phase]) -> Iterable[tuple[Node, Signature]]:
        for phase in phases:
            for name, signature in self.signatures[phase].items():
                yield self.phases[phase].by_name[name], signature

    def _filled(self, *, carry: bool, batch_size: int = 0) -> dict[str, Array]:
        return {
            name: jnp.full((batch_size, *s.shape[1:]) if carry else s.shape, s.fill, jnp.float32)
            for name, s in self.state.items()
            if s.carry == carry
        }


def _first(init: Initializer, shape: tuple[int, ...], key: Array, name: str) -> Array:
    owner = name.rpartition(".")[0] if isinstance(init, JointInitializer) else name
    return _draw(init, shape, named_key(key, owner))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(init: Initializer, shape: tuple[int, ...], key: Array) -> Array:
    """One small program for each initialiser and shape: a deep net has few that differ."""
    return init(key, shape)


def _before_rearranging(graph: Graph, name: str) -> str:
    """The earliest edge that holds the very same values."""
    while (node := graph.by_name.get(name)) and type(node.layer) in (Flatten, Reshape, Permute):
        name = node.inputs[0]
    return name


def widened(tree: Any) -> Any:
    """Results are float32, whatever the layers compute in."""
    narrow = jnp.bfloat16, jnp.float16
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype in narrow else x, tree)
