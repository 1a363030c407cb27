"""Noise by row for a layer that draws from ``context.key()``, for its whole batch at once.

Every batch of an evaluation, and every micro-batch of a step, has the same key. Left alone, such a
layer would give each of them the same noise.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from singax.compiler.row_prng import per_row_key
from singax.kernels import Kernels
from singax.layers import Metric
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec

_TELLTALE_ROWS = 251
"""A prime batch size, by which the batch axis can be told from the others in a trace."""


def call_layer(
    layer: Layer, params: Arrays, state: Arrays, inputs: Inputs, context: Context
) -> Result:
    """Call a layer so that no two rows get the same noise, however they are cut into batches.

    Outside training, a row's noise depends only on the key and the row's index. A draw whose shape
    does not follow the batch size, such as noise on the weights, stays common to all rows.
    """
    if context.key is None:
        return layer(params, state, inputs, context)
    watched = _WatchedKey(context.key)
    result = layer(params, state, inputs, replace(_WatchedContext(**vars(context)), key=watched))
    if not watched.taken or not inputs or not inputs[0].ndim:
        return result
    key, size = context.key(), inputs[0].shape[0]
    rows = jnp.arange(size) if context.rows is None else context.rows
    has_rows = all(x.shape[:1] == rows.shape for x in inputs)  # not so under `whole_batch`
    context = replace(context, rows=rows)
    if has_rows and not _draws_for_each_row(layer, params, state, inputs, context):
        return result
    if has_rows and not context.training:
        if not (isinstance(layer, Metric) or _mixes_rows(layer, params, state, inputs, context)):
            return _row_by_row(layer, params, state, inputs, context, key)
        if isinstance(size, int):  # an export leaves it open
            by_row = per_row_key(key, rows)
            with suppress(NotImplementedError):  # jax.random.poisson takes only JAX's own keys
                return layer(params, state, inputs, replace(context, key=lambda: by_row))
    key = jnp.where(rows[0] == 0, key, jax.random.fold_in(key, rows[0]))
    return layer(params, state, inputs, replace(context, key=lambda: key))


@dataclass
class _WatchedKey:
    """A `Context.key` that notes whether it was called."""

    make: Callable[[], Array]
    taken: bool = False

    def __call__(self) -> Array:
        self.taken = True
        return self.make()


class _WatchedContext(Context):
    """A context whose `random`, which draws by row already, does not count as taking the key."""

    def random(self, draw: Callable[[Array], Array], batch_size: int) -> Array:
        by_row = self.rows is None or self.rows.shape[0] == batch_size
        key = self.key.make if by_row and isinstance(self.key, _WatchedKey) else self.key
        return Context(key=key, rows=self.rows).random(draw, batch_size)


def _draws_for_each_row(
    layer: Layer, params: Arrays, state: Arrays, inputs: Inputs, context: Context
) -> bool:
    """Whether the random numbers that a layer's results depend on grow with the batch size."""

    def draws(size: int) -> list[Any]:
        equations = _equations(_trace(layer, params, state, inputs, context, size))
        return [_shapes(e.outvars) for e in equations if e.primitive.name.startswith("random_")]

    return draws(inputs[0].shape[0]) != draws(2 * inputs[0].shape[0])


def _mixes_rows(
    layer: Layer, params: Arrays, state: Arrays, inputs: Inputs, context: Context
) -> bool:
    """Whether a layer needs its rows together, as to take their mean or to shuffle them."""
    jaxpr = _trace(layer, params, state, inputs, context, _TELLTALE_ROWS)
    if any(shape[:1] != (_TELLTALE_ROWS,) for shape in _shapes(jaxpr.outvars)):
        return True
    # The loop of a rejection sampler asks whether any row is left, which changes no row's result.
    return any(map(_works_across_rows, _equations(jaxpr, skip="while")))


def _works_across_rows(equation: core.JaxprEqn) -> bool:
    """Whether an operation removes the batch axis, has it twice, or moves values along it."""

    def batch_axes(variables: Sequence[Any]) -> list[set[int]]:
        shapes = _shapes(variables)
        return [{i for i, n in enumerate(shape) if n % _TELLTALE_ROWS == 0} for shape in shapes]

    given, name, options = batch_axes(equation.invars), equation.primitive.name, equation.params
    if not any(given):
        return False
    if max(map(len, batch_axes(equation.outvars)), default=1) != 1:
        return True
    if name == "gather":
        return not given[0].isdisjoint(options["dimension_numbers"].start_index_map)
    if name == "rev":
        return not given[0].isdisjoint(options["dimensions"])
    if name == "sort":
        return options["dimension"] in given[0]
    return name.startswith("cum") and options["axis"] in given[0]


def _trace(
    layer: Layer, params: Arrays, state: Arrays, inputs: Inputs, context: Context, size: int
) -> core.Jaxpr:
    """The operations that give a layer's outputs for a batch of ``size`` rows."""

    def call(params: Arrays, state: Arrays, by_row: Any) -> Any:
        arrays, carries, masks, rows = by_row
        own = _plain_context(context, jax.random.key(0), rows, masks)
        outputs, new = layer(params, {**state, **carries}, arrays, own)
        return outputs, [new[name] for name in carries if name in new]

    by_row = inputs, _carries(layer, state, inputs), context.masks, context.rows
    resized = jax.tree.map(lambda x: Spec((size, *x.shape[1:]), x.dtype), by_row)
    jaxpr = jax.make_jaxpr(call)(params, state, resized).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _equations(jaxpr: core.Jaxpr, skip: str | None = None) -> Iterator[core.JaxprEqn]:
    """A jaxpr's equations and those inside them, except inside the primitive named ``skip``."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != skip:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _equations(inner, skip)


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(variable.aval, "shape", ()) for variable in variables]


def _row_by_row(
    layer: Layer, params: Arrays, state: Arrays, inputs: Inputs, context: Context, key: Array
) -> Result:
    """Map a layer over batches of one row, each with a key of its own."""

    def one_row(row: Any) -> Any:
        arrays, carried, masks, rows = jax.tree.map(lambda x: x[None], row)
        own = _plain_context(context, jax.random.fold_in(key, rows[0]), rows, masks)
        outputs, new = layer(params, {**state, **carried}, arrays, own)
        carried = {name: new.get(name, old) for name, old in carried.items()}
        return jax.tree.map(lambda y: y[0], (tuple(outputs), carried))

    by_row = inputs, _carries(layer, state, inputs), context.masks, context.rows
    outputs, carries = jax.vmap(one_row)(by_row)
    return outputs, {**state, **carries}


def _plain_context(context: Context, key: Array, rows: Array, masks: Any) -> Context:
    """A context for another batch size, with the reference kernels, which `jax.vmap` can map."""
    kernels = Kernels("reference")
    return replace(context, key=lambda: key, rows=rows, weights=None, masks=masks, kernels=kernels)


def _carries(layer: Layer, state: Arrays, inputs: Inputs) -> Arrays:
    """The part of a layer's state that has a batch axis."""
    declared = layer.state(*(Spec(x.shape, x.dtype) for x in inputs))
    return {name: state[name] for name, spec in declared.items() if spec.carry}
