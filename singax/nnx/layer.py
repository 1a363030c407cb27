"""Wrapping a Flax NNX module as a singax layer, for use in a job file or a graph."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array

from singax.base.errors import InputError, suggest
from singax.compiler.lower import named_key
from singax.compiler.row_prng import per_row_key
from singax.layers import Context, Indices, Layer, Param, State, register_layer
from singax.layers.layer import Arrays, Inputs, Result, Spec
from singax.nnx.module_spec import ModuleSpec
from singax.nnx.options import keyword_parameters, option_fields

Factory: TypeAlias = Callable[..., nnx.Module]
Size: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Factory)

_INPUT_SIZE_KEYWORDS = ("in_features", "num_features", "din")
_MODE_KEYWORDS = ("deterministic", "use_running_average")


def as_layer(
    factory: Factory, *, sizes: Mapping[str, Size] | None = None, tokens: str | None = None
) -> type[Layer]:
    """Make a layer class from an NNX module. The constructor's parameters become its job keys.

    Args:
        factory: The module's class, or a function that builds the module.
        sizes: Parameters that follow from the inputs, as in ``{"width": lambda x: x.shape[-1]}``.
            By default ``in_features``, ``num_features`` and ``din`` are the first input's last size.
        tokens: The key that says how many tokens there are, if the first input holds tokens. They
            then arrive as integers, and the data is checked against that number.
    """
    taken, bound = keyword_parameters(factory), getattr(factory, "keywords", {})
    if sizes is None:
        sizes = {
            name: _last_axis_size
            for name in _INPUT_SIZE_KEYWORDS
            if name in taken and name not in bound
        }
    fields = option_fields(factory, {*sizes, *_MODE_KEYWORDS, "rngs"})
    for name in sizes:
        _check_keyword(name, taken)
    if tokens:
        _check_keyword(tokens, fields)
    base: Any = factory.func if isinstance(factory, functools.partial) else factory
    layer: type[_ModuleLayer] = pydantic.create_model(
        base.__name__,
        __base__=_ModuleLayer,
        __module__=base.__module__,
        __doc__=base.__doc__,
        **fields,
    )
    layer._source = factory, dict(sizes), tokens
    return layer


def register_module(
    name: str, *, sizes: Mapping[str, Size] | None = None, tokens: str | None = None
) -> Callable[[F], F]:
    """A decorator that registers an NNX module as the layer ``type: <name>`` in job files.

    ``sizes`` and ``tokens`` are as in `as_layer`.
    """

    def register(factory: F) -> F:
        register_layer(name)(as_layer(factory, sizes=sizes, tokens=tokens))
        return factory

    return register


def _check_keyword(name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise TypeError(f'the module takes no "{name}"; {suggest(name, choices)}')


def _last_axis_size(x: Spec, *_: Spec) -> int:
    if x.ndim < 2:
        raise InputError("its input has no features", hint="it needs [batch, ..., features]")
    return x.shape[-1]


class _ModuleLayer(Layer):
    """The base of the classes that `as_layer` makes: it assembles the NNX module in each call."""

    arity: ClassVar = (1, None)
    _source: ClassVar[tuple[Factory, Mapping[str, Size], str | None]]

    def _module_spec(self, inputs: tuple[Any, ...]) -> ModuleSpec:
        return _module_spec(self, tuple(Spec((1, *x.shape[1:]), jnp.float32) for x in inputs))

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self._module_spec(inputs).parameters

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self._module_spec(inputs).state

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        *_, tokens = self._source
        return {0: Indices(getattr(self, tokens))} if tokens else {}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        spec = self._module_spec(inputs)
        key = functools.partial(_random_key, context, inputs[0].shape[0])
        first = context.filled(inputs[0].astype(jnp.int32) if self.indices() else inputs[0])
        updates_statistics = context.training and not context.frozen
        with _module_errors():
            module = spec.assemble({**params, **state}, key)
            if context.training:
                module.train()
            else:
                module.eval()
            module.set_attributes(
                use_running_average=not updates_statistics, raise_if_not_found=False
            )
            arguments = _call_arguments(module, context, updates_statistics, key)
            outputs = module(first, *inputs[1:], **arguments)
            new_state = jax.lax.stop_gradient(spec.extract(module, "state"))
        if not (arrays := tuple(jax.tree.leaves(outputs))):
            raise InputError("its call returns no array")
        return arrays, new_state if updates_statistics else state


def _call_arguments(
    module: Any, context: Context, updates_statistics: bool, key: Callable[[], Array]
) -> dict[str, Any]:
    """The keyword arguments that a module's ``__call__`` asks for: its mode, mask or ``rngs``."""
    offered: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("train", "training", "is_training"), lambda: context.training),
        "deterministic": lambda: not context.training,
        "use_running_average": lambda: not updates_statistics,
        "padding_mask": lambda: context.masks[0],
        "rngs": lambda: nnx.Rngs(named_key(key(), "call")),
    }
    return {
        name: offered[name]() for name in keyword_parameters(module.__call__) if name in offered
    }


def _random_key(context: Context, batch_size: int) -> Array:
    """The random key for one call of a module; in training, one that draws row by row."""
    if not context.training:
        return context.key() if context.key else jax.random.key(0)
    key, rows = replace(context, rows=None).random(lambda key: key, 1)[0], context.rows
    known = rows is not None and len(rows) == batch_size
    return per_row_key(key, jnp.asarray(rows) if known else jnp.arange(batch_size))


@functools.lru_cache(maxsize=1024)
def _module_spec(layer: _ModuleLayer, inputs: tuple[Spec, ...]) -> ModuleSpec:
    """The `ModuleSpec` for a layer's options and input shapes, cached so that it is traced once."""
    factory, sizes, _ = layer._source
    given = {
        field.alias or name: getattr(layer, name)
        for name, field in type(layer).model_fields.items()
    }

    def build(rngs: nnx.Rngs) -> nnx.Module:
        supplied = {name: size(*inputs) for name, size in sizes.items()}
        if "rngs" in keyword_parameters(factory):
            supplied["rngs"] = rngs
        return factory(**given, **supplied)

    with _module_errors():
        return ModuleSpec(build)


@contextmanager
def _module_errors() -> Iterator[None]:
    """Turn any exception of a user's module into an `InputError`, which gets the layer's line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())[:300]
        raise InputError(f"the module raised {type(error).__name__}: {cause}") from error
