"""The `Net` class: a graph compiled to pure functions over dictionaries of arrays."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError, Problems, suggest
from singax.compiler.batch_checks import BatchChecks
from singax.compiler.layout import lay_out
from singax.compiler.lower import Call, Value, named_key
from singax.compiler.passes import attach_adapters, optimize, remove_dead_layers
from singax.compiler.sharding import spell_out_placement
from singax.graph import Graph, Node, select_phase
from singax.graph.lora import adapters, merged_weights, without_adapters
from singax.graph.node import producer
from singax.graph.padded import Lengths, check_readers, mask_padding, with_position_limits
from singax.graph.shapes import ShapeInference, Signature
from singax.graph.tasks import FieldSpecs, Tasks
from singax.graph.variables import gather_parameters, gather_state
from singax.kernels import Kernels
from singax.layers import Context, Flatten, Indices, Initializer, Loss, Metric, Permute, Reshape
from singax.layers.label_units import InUnits
from singax.layers.layer import PHASES, Arrays, JointInitializer, Phase, Spec
from singax.layers.masks import fill
from singax.layers.measure import Sums

Precision: TypeAlias = Literal["f32", "bf16", "f16"]
DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}


class Net:
    """A neural net as pure JAX functions: `init`, `apply` and `loss`.

    They work under ``jax.jit``, ``jax.grad`` and ``jax.vmap``. ``params`` (the trainable
    parameters) and ``state`` (running statistics) are flat dictionaries keyed ``<layer>.<name>``. A
    batch is a dictionary of data fields, of any batch size. Tokenized text is padded with -1, and
    may have any length up to the field's; an output is 0 at the padded positions.

    Args:
        graph: The declared layers.
        fields: The shape and dtype of each data field, with the batch axis.
        kernels: The implementations of convolution and the like. By default the fastest.
        precision: The compute dtype, for mixed precision. Parameters and results stay float32.
        problems: Collects mistakes instead of raising them. Use the net only if it is ``complete``.

    Attributes:
        parameters: Each parameter's shape, initializer and training settings, by name.
        state: The spec of each running statistic and recurrent state, by name.
        phases: The wired graph of each phase.
        signatures: Each layer's inferred shapes, by phase and layer name.
        lengths: The lengths that batches of padded fields can be cut to.
        complete: Whether the graph is free of mistakes, so that every shape is known.

    Raises:
        InputError: Listing every independent mistake in the graph.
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
        self.targets = fields.targets if isinstance(fields, FieldSpecs) else {}
        found, infer = Problems(), ShapeInference(fields)
        self.phases = {phase: select_phase(graph, phase, found) for phase in PHASES}
        padded = tuple(name for name, target in self.targets.items() if target.padded)
        self.phases = {phase: mask_padding(wired, padded) for phase, wired in self.phases.items()}
        self._infer_shapes(infer, found)
        for phase, wired in self.phases.items() if padded else ():
            check_readers(wired, self.signatures[phase], padded, found)
            self.phases[phase] = with_position_limits(wired, self.signatures[phase])
        self.lengths = Lengths(self.phases, self.signatures, self.fields, padded)
        self._checks = BatchChecks(self.fields, self.phases, self.signatures)
        layers = list(self._layers(PHASES))
        inferred = len(layers) == sum(len(wired.nodes) for wired in self.phases.values())
        self.parameters = gather_parameters(layers, found, complete=inferred)
        self.state = gather_state(layers)
        self.complete = inferred and not found.found
        if problems is None:
            found.check()
        else:
            problems.found.extend(found.found)

    def _infer_shapes(self, infer: ShapeInference, problems: Problems) -> None:
        """Set the ``signatures``, and infer them again if that tells a metric its task."""
        found = Problems()
        self.signatures = {p: infer(wired, p, found) for p, wired in self.phases.items()}
        tasks = Tasks(self.phases, self.signatures, self.fields, self.targets)
        if (bound := {phase: tasks.bound(phase) for phase in PHASES}) != self.phases:
            self.phases, found = bound, Problems()
            self.signatures = {p: infer(wired, p, found) for p, wired in bound.items()}
        problems.found.extend(found.found)

    @property
    def length(self) -> int:
        """The length of the padded ``fields``, which ``signatures`` are for; 0 if there are none."""
        return max((self.fields[name].shape[1] for name in self.lengths.padded), default=0)

    def at_length(self, length: int) -> "Net":
        """The same net, with the shapes and FLOPs of batches that are cut to one of its ``lengths``."""
        if length == self.length:
            return self
        net, cut = copy.copy(self), self.lengths.cut(length)
        net.fields, net.signatures = cut.fields, cut.signatures
        return net

    def init(self, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """Draw the initial parameters and running statistics, as ``(params, state)``."""
        return {name: self.draw(key, name) for name in self.parameters}, self.statistics(key)

    def draw(self, key: Array, name: str) -> Array:
        """Draw one parameter as `init` would, for a model too large for a single device."""
        return _initial_value(self.parameters[name].init, self.parameters[name].shape, key, name)

    def statistics(self, key: Array) -> dict[str, Array]:
        """The initial running statistics, which `init` returns as ``state``."""
        drawn = {
            k: _initial_value(s.init, s.shape, key, k) for k, s in self.state.items() if s.init
        }
        return self._filled(carry=False) | drawn

    def carry(self, batch_size: int) -> dict[str, Array]:
        """The initial hidden state of the recurrent layers, for a batch of this size.

        Merge it into ``state`` to carry it from one call to the next.
        """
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
        """Run the forward pass, and return the outputs of ``layers`` by name and the new state.

        Args:
            batch: The data fields. Only those that ``layers`` depend on are needed.
            phase: ``train`` turns on dropout and updates the running statistics.
            key: A random key, needed in the training phase if a layer such as dropout draws from
                it.
            layers: The layers to compute; by default the `predictions`. A loss or metric gives its
                sums.
            rows: Each example's index in the global batch, when ``batch`` is only a part of it.
            weights: Each example's weight in the losses and metrics.
        """
        names = self.predictions(phase) if layers is None else tuple(layers)
        graph = self.optimized_graph(phase, names)
        self._checks.keys(phase, batch, graph.fields)
        if all(np.shape(batch[name])[:1] == (1,) for name in graph.fields):
            self._checks.one_row(phase, "give it several rows, or use layer_norm", graph)
        call = self.call(Context(phase, rows=rows, weights=weights), key)
        values, state = call.run(graph, params, state, batch)
        outputs = {k: self.output(values[e]) for k, e in zip(names, graph.outputs, strict=True)}
        return outputs, state

    def output(self, value: Value) -> Any:
        """What a caller gets for the value of an edge: float32, and 0 in the padding of text."""
        return widened(fill(value.array, value.mask) if self.lengths.padded else value.array)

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
        """Compute a batch's training loss, for use with ``jax.grad(net.loss, has_aux=True)``.

        Returns:
            ``loss, (state, sums)``. ``loss`` is the weighted sum of the loss layers' means, without
            weight decay, which the updater adds. ``sums`` holds this batch's partial sums for each
            loss and metric; `results` turns them into numbers.
        """
        names = list(self.metrics(phase))
        sums, state = self.apply(
            params, state, batch, phase=phase, key=key, layers=names, rows=rows, weights=weights
        )
        return self.objective(sums, phase), (state, sums)

    def objective(self, sums: Mapping[str, Sums], phase: Phase = "train") -> Array:
        """The total loss: the weighted sum of the loss layers' means, from their ``sums``.

        A loss layer that counted no examples contributes 0.
        """
        total = jnp.zeros(())
        for name, layer in self.metrics(phase).items():
            if isinstance(layer, Loss) and name in sums:
                count = sums[name]["count"]
                total += layer.weight * sums[name]["total"] / jnp.where(count > 0, count, 1)
        return total

    def metrics(self, phase: Phase) -> dict[str, Metric]:
        """The loss and metric layers of a phase, by name."""
        return {n.name: n.layer for n in self._wired(phase) if isinstance(n.layer, Metric)}

    def objective_name(self, phase: Phase) -> str:
        """The total loss's key in the results: ``loss``, or ``total_loss`` if that is ambiguous."""
        metrics = self.metrics(phase)
        losses = [name for name, layer in metrics.items() if isinstance(layer, Loss)]
        return "total_loss" if "loss" in metrics and losses != ["loss"] else "loss"

    def result_names(self, phase: Phase) -> list[str]:
        """The keys of a phase's `results`, in order."""
        metrics = self.metrics(phase)
        names = list(metrics)
        for name, layer in metrics.items():
            if isinstance(layer, InUnits):
                names += layer.names_in_units(name)
        if not any(isinstance(layer, Loss) for layer in metrics.values()):
            return names
        return list(dict.fromkeys([self.objective_name(phase), *names]))

    def results(self, sums: Mapping[str, Sums], phase: Phase) -> dict[str, float]:
        """Turn partial ``sums`` into numbers by name: the total loss, then each loss and metric."""
        metrics = {name: layer for name, layer in self.metrics(phase).items() if name in sums}
        values = {name: float(layer.value(sums[name])) for name, layer in metrics.items()}
        for name, layer in metrics.items():
            if isinstance(layer, InUnits):
                values |= layer.results_in_units(name, sums[name])
        losses = [m.weight * values[name] for name, m in metrics.items() if isinstance(m, Loss)]
        return ({self.objective_name(phase): sum(losses)} if losses else {}) | values

    def predictions(self, phase: Phase = "test") -> tuple[str, ...]:
        """The names of the net's outputs: each loss's first input, and the layers that nothing reads.

        A net without a loss uses each metric's first input instead.
        """
        wired = self._wired(phase)
        losses = [node for node in wired if isinstance(node.layer, Loss)]
        scored = [node.inputs[0] for node in losses or [n for n in wired if n.measures]]
        ends = [name for name in wired.outputs if not wired.by_name[name].measures]
        return tuple(dict.fromkeys(e for e in scored + ends if producer(e) in wired.by_name))

    def optimized_graph(
        self, phase: Phase, layers: Iterable[str] | None = None, *, fused: bool = True
    ) -> Graph:
        """The graph that computes ``layers`` in a phase, after the compiler's passes.

        ``layers`` defaults to the losses and metrics. With ``fused=False``, or with reference
        kernels, no layers are fused or reordered.
        """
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
        if not fused or self.kernels.mode == "reference":
            return attach_adapters(graph)
        return optimize(graph, phase, native=self.kernels.on_cpu and self.precision == "f32")

    def call(self, context: Context, key: Array | None = None) -> Call:
        """A `Call` that runs single nodes or graphs with this net's kernels, precision and mesh."""
        frozen = {name for name, parameter in self.parameters.items() if parameter.frozen}
        context = replace(context, kernels=self.kernels)
        return Call(context, key, DTYPES[self.precision], frozen, self.kernels.mesh)

    def index_fields(self, phase: Phase) -> list[tuple[str, Indices]]:
        """The data fields that a phase reads as class labels or token ids, each with its valid range."""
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


def warn_of_one_row(net: Net, phase: Phase, hint: str) -> None:
    """Warn, once, if a batch of one row would blank the output of one of the net's batch norms."""
    net._checks.one_row(phase, hint)


def with_fixed_weights(net: Net) -> Net:
    """A copy of a net for `Hoisted`, whose kernels do their work on weights in separate calls."""
    net = copy.copy(net)
    net.kernels = net.kernels.with_fixed_weights()
    return net


def merge_adapters(net: Net, params: Arrays) -> tuple[Net, Arrays]:
    """A net without LoRA adapters and its parameters, which give the same outputs as these do.

    Under `Hoisted` the weights are merged once, and kept only in the form that the kernels read.
    """
    if not (found := adapters(net.graph)):
        return net, params
    plain = copy.copy(net)
    plain.graph = without_adapters(net.graph)
    plain.phases = {phase: without_adapters(wired) for phase, wired in net.phases.items()}
    plain.parameters = {name: each for name, each in net.parameters.items() if not each.adapter}
    plain._infer_shapes(ShapeInference(net.fields), Problems())
    return plain, merged_weights(params, found)


def _initial_value(init: Initializer, shape: tuple[int, ...], key: Array, name: str) -> Array:
    """Draw the initial value of the parameter or statistic ``name``, from a key of its own."""
    owner = name.rpartition(".")[0] if isinstance(init, JointInitializer) else name
    return _run_initializer(init, shape, named_key(key, owner))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_initializer(init: Initializer, shape: tuple[int, ...], key: Array) -> Array:
    """Run an initializer, compiled once for each shape, of which even a deep net has few."""
    return init(key, shape)


def free_initializers() -> None:
    """Free the compiled initializers, which take a few megabytes each."""
    _run_initializer.clear_cache()  # type: ignore[attr-defined]


def _before_rearranging(graph: Graph, name: str) -> str:
    """Follow an edge back through flatten, reshape and permute layers to its source."""
    while (node := graph.by_name.get(name)) and type(node.layer) in (Flatten, Reshape, Permute):
        name = node.inputs[0]
    return name


def widened(tree: Any) -> Any:
    """Cast a pytree's half-precision arrays to float32, the dtype of all results."""
    narrow = jnp.bfloat16, jnp.float16
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype in narrow else x, tree)
