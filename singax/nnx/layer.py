"""An NNX module as a layer."""

import functools
from collections.abc import Callable, Iterator, Mapping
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
from singax.layers import Context, Indices, Layer, Param, State, register_layer
from singax.layers.layer import Arrays, Inputs, Result, Spec
from singax.nnx.module_spec import Blueprint
from singax.nnx.options import keywords, option_fields
from singax.nnx.randomness import key_over_rows

Factory: TypeAlias = Callable[..., nnx.Module]
Size: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Factory)

_FEATURES = ("in_features", "num_features", "din")
_MODES = ("deterministic", "use_running_average")


def as_layer(
    factory: Factory, *, sizes: Mapping[str, Size] | None = None, tokens: str | None = None
) -> type[Layer]:
    """A layer class for an NNX module, whose keys are the constructor's parameters.

    Args:
        factory: The module's class, or a function that builds the module.
        sizes: Parameters that follow from the inputs, as in ``{"width": lambda x: x.shape[-1]}``.
            By default ``in_features``, ``num_features`` and ``din`` are the first input's last size.
        tokens: The key that says how many tokens there are, if the first input holds tokens. They
            then arrive as integers, and the data is checked against that number.
    """
    taken, bound = keywords(factory), getattr(factory, "keywords", {})
    if sizes is None:
        sizes = {name: _features for name in _FEATURES if name in taken and name not in bound}
    fields = option_fields(factory, {*sizes, *_MODES, "rngs"})
    for name, choices in [*((name, taken) for name in sizes), *([(tokens, fields)] * bool(tokens))]:
        if name not in choices:
            raise TypeError(f'the module takes no "{name}"; {suggest(str(name), choices)}')
    base: Any = factory.func if isinstance(factory, functools.partial) else factory
    layer: type[_Module] = pydantic.create_model(
        base.__name__, __base__=_Module, __module__=base.__module__, __doc__=base.__doc__, **fields
    )
    layer._source = factory, dict(sizes), tokens
    return layer


def register_module(
    name: str, *, sizes: Mapping[str, Size] | None = None, tokens: str | None = None
) -> Callable[[F], F]:
    """A decorator that makes ``type: <name>`` mean an NNX module. See `as_layer` for the keywords."""

    def register(factory: F) -> F:
        register_layer(name)(as_layer(factory, sizes=sizes, tokens=tokens))
        return factory

    return register


def _features(x: Spec, *_: Spec) -> int:
    if x.ndim < 2:
        raise InputError("its input has no features", hint="it needs [batch, ..., features]")
    return x.shape[-1]


class _Module(Layer):
    arity: ClassVar = (1, None)
    _source: ClassVar[tuple[Factory, Mapping[str, Size], str | None]]

    def _blueprint(self, inputs: tuple[Any, ...]) -> Blueprint:
        return _blueprint(self, tuple(Spec((1, *x.shape[1:]), jnp.float32) for x in inputs))

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self._blueprint(inputs).parameters

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self._blueprint(inputs).state

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        *_, tokens = self._source
        return {0: Indices(getattr(self, tokens))} if tokens else {}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        blueprint = self._blueprint(inputs)
        key = functools.partial(_key, context, inputs[0].shape[0])
        first = context.filled(inputs[0].astype(jnp.int32) if self.indices() else inputs[0])
        learning = context.training and not context.frozen
        with _reported():
            module = blueprint.module({**params, **state}, key)
            (module.train if context.training else module.eval)()
            module.set_attributes(use_running_average=not learning, raise_if_not_found=False)
            outputs = module(first, *inputs[1:], **_arguments(module, context, learning, key))
            new = jax.lax.stop_gradient(blueprint.stored(module, "state"))
        if not (arrays := tuple(jax.tree.leaves(outputs))):
            raise InputError("its call returns no array")
        return arrays, new if learning else state


def _arguments(
    module: Any, context: Context, learning: bool, key: Callable[[], Array]
) -> dict[str, Any]:
    """What the module's call asks for by name."""
    offered: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("train", "training", "is_training"), lambda: context.training),
        "deterministic": lambda: not context.training,
        "use_running_average": lambda: not learning,
        "padding_mask": lambda: context.masks[0],
        "rngs": lambda: nnx.Rngs(named_key(key(), "call")),
    }
    return {name: offered[name]() for name in keywords(module.__call__) if name in offered}


def _key(context: Context, batch_size: int) -> Array:
    if context.key is None and not context.training:
        return jax.random.key(0)
    key, rows = replace(context, rows=None).random(lambda key: key, 1)[0], context.rows
    if not context.training:
        return key
    known = rows is not None and len(rows) == batch_size
    return key_over_rows(key, jnp.asarray(rows) if known else jnp.arange(batch_size))


@functools.lru_cache(maxsize=1024)
def _blueprint(layer: _Module, inputs: tuple[Spec, ...]) -> Blueprint:
    factory, sizes, _ = layer._source
    given = {
        field.alias or name: getattr(layer, name)
        for name, field in type(layer).model_fields.items()
    }

    def build(rngs: nnx.Rngs) -> nnx.Module:
        supplied = {name: size(*inputs) for name, size in sizes.items()}
        return factory(
            **given, **supplied, **({"rngs": rngs} if "rngs" in keywords(factory) else {})
        )

    with _reported():
        return Blueprint(build)


@contextmanager
def _reported() -> Iterator[None]:
    """A module has no `check`, and may raise anything about its options or inputs."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())[:300]
        raise InputError(f"the module raised {type(error).__name__}: {cause}") from error
