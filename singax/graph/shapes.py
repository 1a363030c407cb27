"""Shape inference and FLOP counts, by tracing each layer's own function."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from singax.base.errors import InputError, Problems, suggest
from singax.base.plugins import describe, is_plugin, plugin_problem
from singax.graph import views
from singax.graph.graph import Graph
from singax.graph.node import Node, Unreadable, edge, producer
from singax.layers.layer import Context, Indices, Layer, Param, Phase, Spec, State
from singax.layers.lora import adapted
from singax.layers.measure import Metric
from singax.layers.shapes import show

Masks = tuple[Spec | None, ...]

MAX_ARRAY_SIZE = 2**36
"""The most elements in one parameter or output. No device holds more, and XLA aborts on far more."""


@dataclass(frozen=True)
class Signature:
    """The inferred shapes of one layer's inputs, outputs, masks, parameters and state.

    ``flops`` counts the matrix products and convolutions of its forward pass.
    """

    inputs: tuple[Spec, ...]
    outputs: tuple[Any, ...]
    masks: Masks
    parameters: dict[str, Param]
    state: dict[str, State]
    indices: dict[int, Indices]
    flops: int


class ShapeInference:
    """Infers each layer's `Signature` from the shapes of the data fields.

    Equal layers with equal inputs are traced only once.
    """

    def __init__(self, fields: Mapping[str, Spec]) -> None:
        self._fields = fields
        self._traced: dict[tuple[Any, ...], Signature] = {}

    def __call__(self, graph: Graph, phase: Phase, problems: Problems) -> dict[str, Signature]:
        """Infer the signatures of a wired graph's layers, by name.

        Mistakes go to ``problems``. An invalid layer, and all that depend on it, are left out.
        """
        specs, masks = dict(self._fields), dict[str, Spec | None]()
        signatures: dict[str, Signature] = {}
        for node in graph:
            with problems.gather(node.position, node.subject):
                if self._has_inputs(node, graph, specs, signatures):
                    inputs = tuple(specs[name] for name in node.inputs)
                    found = self.signature(node, inputs, phase, tuple(map(masks.get, node.inputs)))
                    edges = [edge(node.name, index) for index in range(len(found.outputs))]
                    specs.update(zip(edges, found.outputs, strict=True))
                    masks.update(zip(edges, found.masks, strict=True))
                    signatures[node.name] = found
        return signatures

    def _has_inputs(
        self, node: Node, graph: Graph, specs: dict[str, Spec], known: dict[str, Signature]
    ) -> bool:
        """Whether a node's input shapes are known. Raises if an input does not exist at all."""
        if node.name in self._fields:
            specs.pop(node.name, None)
            raise InputError("a data field has the same name", hint="rename the layer")
        for name in node.inputs:
            source = producer(name)
            if name not in specs and source in known:
                count = len(known[source].outputs)
                raise InputError(f'it reads "{name}", but "{source}" has {count} output(s), from 0')
            if name not in specs and source not in graph.by_name:
                raise InputError(
                    f'it reads "{name}", which is neither a layer nor a data field',
                    detail=f"the data has {', '.join(self._fields)}",
                    hint=suggest(name, [*self._fields, *graph.by_name]),
                )
        return not isinstance(node.layer, Unreadable) and all(e in specs for e in node.inputs)

    def signature(
        self, node: Node, inputs: tuple[Spec, ...], phase: Phase, masks: Masks = ()
    ) -> Signature:
        """Infer one node's signature, with inputs and outputs in the layout that its neighbours see."""
        if node.lora:
            node = replace(node, layer=adapted(node.layer, node.lora))
        seen = views.inside(node, inputs)
        if node.channels == "last" and not node.whole_batch:
            return self._of_layer(node, inputs, seen, masks, phase)
        if any(mask is not None for mask in masks):
            hint = "leave channels and whole_batch out"
            raise InputError("its input is a padded sequence, whose time axis must stay", hint=hint)
        found = self._of_layer(node, inputs, seen, masks, phase)
        outputs = (y if node.measures else views.outside(node, y, inputs) for y in found.outputs)
        return replace(found, inputs=inputs, outputs=tuple(outputs))

    def _of_layer(
        self,
        node: Node,
        inputs: tuple[Spec, ...],
        seen: tuple[Spec, ...],
        masks: Masks,
        phase: Phase,
    ) -> Signature:
        key = (type(node.layer), repr(node.layer), seen, masks, phase == "train", node.frozen)
        if key not in self._traced:
            shapes = " and ".join(
                f"{name} is {show(x.shape)}" for name, x in zip(node.inputs, inputs, strict=True)
            )
            try:
                self._traced[key] = trace_layer(node.layer, seen, phase, node.frozen, masks)
            except InputError as error:
                first = error.problems[0]
                raise InputError(first.message, detail=shapes, hint=first.hint) from None
            except (TypeError, ValueError, IndexError, OverflowError, MemoryError) as error:
                # JAX's own complaint, from a layer whose `check` does not foresee these inputs.
                if problem := plugin_problem(error):
                    shapes += f"\n{problem}"
                raise InputError(str(error).partition("\n")[0], detail=shapes) from error
            except Exception as error:
                if not is_plugin(type(node.layer).__module__):
                    raise
                problem = plugin_problem(error)
                hint = None if problem else "does it define its method, and return an array?"
                detail = str(problem or describe(error))
                raise InputError("its plug-in failed", detail=detail, hint=hint) from error
        return self._traced[key]


def trace_layer(
    layer: Layer, inputs: tuple[Spec, ...], phase: Phase, frozen: bool, masks: Masks = ()
) -> Signature:
    """Check a layer against its input shapes, and trace it abstractly to find its `Signature`."""
    layer.check(*inputs)
    parameters, state = layer.parameters(*inputs), layer.state(*inputs)
    indices = layer.indices(*inputs)
    for name, param in parameters.items():
        if not callable(param.init):
            hint = "give its Param an object such as singax.layers.Xavier()"
            raise InputError(f"its {name} has {param.init!r} in place of an initializer", hint=hint)
    _check_sizes((f"its {name}", param.shape) for name, param in parameters.items())
    seen = tuple(
        x if i in indices or layer.moves_only else Spec(x.shape, jnp.float32)
        for i, x in enumerate(inputs)
    )

    def call(params: Any, variables: Any, arrays: Any, masks: Any) -> Any:
        context = Context(phase, lambda: jax.random.key(0), masks=masks, frozen=frozen)
        outputs = tuple(layer(params, variables, arrays, context)[0])
        measures = isinstance(layer, Metric)
        return outputs, tuple(None if measures else layer.mask(y, arrays, context) for y in outputs)

    arrays = [{k: Spec(v.shape, jnp.float32) for k, v in d.items()} for d in (parameters, state)]
    masks = masks or (None,) * len(inputs)
    jaxpr, traced = jax.make_jaxpr(call, return_shape=True)(*arrays, seen, masks)
    outputs, masks = jax.tree.map(lambda y: Spec(y.shape, y.dtype), traced)
    # A padded sequence is as long as the longest row allowed, and its batches may be far shorter.
    sized = [
        y if mask is None or not y.size else Spec((y.shape[0], 1, *y.shape[2:]), y.dtype)
        for y, mask in zip(outputs, masks, strict=True)
    ]
    _check_sizes(("its output", y.shape) for y in jax.tree.leaves(sized))
    return Signature(inputs, outputs, masks, parameters, state, indices, _flops(jaxpr.jaxpr))


def _check_sizes(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> None:
    for what, shape in shapes:
        if math.prod(shape) == 0:
            raise InputError(f"{what} would be {show(shape)}, which holds no values")
        if math.prod(shape) > MAX_ARRAY_SIZE:
            raise InputError(f"{what} would be {show(shape)}, past the limit of 2^36 values")


def _flops(jaxpr: core.Jaxpr) -> int:
    """The FLOPs of a jaxpr's matrix products and convolutions, at two for each multiply-add."""
    total = 0
    for equation in jaxpr.eqns:
        shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
        if equation.primitive is jax.lax.dot_general_p:
            (summed, _), _ = equation.params["dimension_numbers"]
            total += 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in summed)
        elif equation.primitive is jax.lax.conv_general_dilated_p:
            filters = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
            taps = math.prod(shapes[1]) // filters
            total += 2 * math.prod(shapes[-1]) * taps // math.prod(equation.params["lhs_dilation"])
        inner = sum(map(_flops, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total
