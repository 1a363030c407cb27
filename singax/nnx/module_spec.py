"""An NNX module taken apart into a layer's flat float32 arrays, and put together again."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import InstanceOf

from singax.base.errors import InputError
from singax.compiler.lower import named_key
from singax.layers.layer import Arrays, JointInitializer, Param, Spec, State

_HALF = 2**16
_TYPES = {"param": [jnp.floating], "state": [jnp.floating, jnp.integer, jnp.bool_]}


class Blueprint:
    """What a constructor builds, without its arrays. A variable's name is its path, as ``fc/bias``."""

    def __init__(self, build: Callable[[nnx.Rngs], Any]) -> None:
        self._build = build
        jax.eval_shape(self._survey)
        self.draw = jax.jit(self._drawn)
        """The first value of each array, from one key."""

    def _built(self, key: Array) -> nnx.Module:
        """Only what depends on the key is traced, so a constructor may compute sizes with JAX."""
        # Where a parameter lies is the job's to say, so a module's own annotations stay idle.
        with nnx.use_eager_sharding(False), jax.ensure_compile_time_eval():
            module = self._build(nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise InputError(f"its function gives a {type(module).__name__}, not an nnx.Module")
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.core.Tracer):  # Flax would take it for a static setting
                    setattr(part, name, nnx.data(value))
        return module

    def _survey(self) -> None:
        module = self._built(jax.random.key(0))
        self._graph, variables = nnx.split(module)
        self._tree = jax.tree.structure(variables)
        self._slots = {name: _Slot.of(name, kind, x) for name, kind, x in _arrays(variables)}

    def _drawn(self, key: Array) -> dict[str, Array]:
        module = self._built(key)
        return self.stored(module, "param") | self.stored(module, "state")

    @functools.cached_property
    def parameters(self) -> dict[str, Param]:
        return {
            k: Param(shape, AsFlax(blueprint=self, name=k)) for k, shape in self._shapes("param")
        }

    @functools.cached_property
    def state(self) -> dict[str, State]:
        drawn = self._shapes("state")
        return {k: State(shape, init=AsFlax(blueprint=self, name=k)) for k, shape in drawn}

    def _shapes(self, role: str) -> list[tuple[str, tuple[int, ...]]]:
        return [(name, slot.shape) for name, slot in self._slots.items() if slot.role == role]

    def module(self, arrays: Arrays, key: Callable[[], Array]) -> Any:
        """The module with these arrays, and with a key of its own for each random stream."""

        def leaf(name: str, slot: _Slot) -> Array:
            if slot.role == "key":
                keys = jax.random.split(named_key(key(), name), math.prod(slot.spec.shape))
                return keys.reshape(slot.spec.shape)
            if slot.role == "scratch":
                return jnp.zeros(slot.spec.shape, slot.spec.dtype)
            return slot.unpacked(arrays[name])

        leaves = [leaf(name, slot) for name, slot in self._slots.items()]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))

    def stored(self, module: Any, role: str) -> dict[str, Array]:
        """The module's parameters or its state, as a layer keeps them."""
        found = {name: (kind, jnp.asarray(x)) for name, kind, x in _arrays(nnx.state(module))}
        for name, (kind, x) in found.items():
            slot = self._slots.get(name)
            if _role(kind, x) == role and not (slot and slot.holds(x)):
                raise InputError(
                    f'its call creates the variable "{name}", or changes its shape or type',
                    hint="create each variable in the constructor, in the form that it keeps",
                )
        return {k: slot.packed(found[k][1]) for k, slot in self._slots.items() if slot.role == role}


class AsFlax(JointInitializer):
    """What the module's constructor gives. XLA drops the work for all its other arrays."""

    blueprint: InstanceOf[Blueprint]
    name: str

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.blueprint.draw(key)[self.name]


@dataclass(frozen=True)
class _Slot:
    """One array of a module: a ``param``, ``state``, a stream's ``key``, or ``scratch``."""

    role: str
    spec: Spec

    @classmethod
    def of(cls, name: str, kind: type, value: Any) -> "_Slot":
        try:
            x = jnp.asarray(value)
        except TypeError:
            raise InputError(
                f'its variable "{name}" holds a {type(value).__name__}, not an array'
            ) from None
        role = _role(kind, x)
        if role in _TYPES and not any(jnp.issubdtype(x.dtype, each) for each in _TYPES[role]):
            raise InputError(
                f'its variable "{name}" is of type {x.dtype}, which cannot be kept',
                hint="a parameter holds floats; other variables hold floats, integers or booleans; "
                "random keys belong in an nnx.Rngs",
            )
        return cls(role, Spec(x.shape, x.dtype))

    @property
    def _in_halves(self) -> bool:
        """A float32 holds 24 bits exactly, so a wider integer is kept as its two halves."""
        return bool(jnp.issubdtype(self.spec.dtype, jnp.integer)) and self.spec.dtype.itemsize > 2

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.spec.shape, 2) if self._in_halves else self.spec.shape

    def holds(self, x: Array) -> bool:
        """Whether ``x`` can take its place. A sum begun as an integer would lose its fraction."""
        had, has = (jnp.issubdtype(dtype, jnp.floating) for dtype in (self.spec.dtype, x.dtype))
        return x.shape == self.spec.shape and (had or not has)

    def packed(self, x: Array) -> Array:
        x = jnp.stack(jnp.divmod(x.astype(self.spec.dtype), _HALF), -1) if self._in_halves else x
        return x.astype(jnp.float32)

    def unpacked(self, x: Array) -> Array:
        if self.role == "param":  # it comes in the precision that the net computes in
            return x
        x = x.astype(self.spec.dtype)
        return x[..., 0] * _HALF + x[..., 1] if self._in_halves else x


def _role(kind: type, x: Array) -> str:
    if issubclass(kind, nnx.RngKey):
        return "key"
    if issubclass(kind, nnx.RngState | nnx.Intermediate | nnx.Perturbation):
        return "scratch"
    return "param" if issubclass(kind, nnx.Param) else "state"


def _arrays(variables: Any) -> Iterator[tuple[str, type, Any]]:
    """Each array's name, its variable's class and its value, in the order of the tree's leaves."""
    found = jax.tree.leaves_with_path(variables, is_leaf=lambda x: isinstance(x, nnx.Variable))
    for path, variable in found:
        held = variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable
        for inner, x in jax.tree.leaves_with_path(held):
            name = jax.tree_util.keystr((*path, *inner), simple=True, separator="/")
            yield "/".join(re.findall(r"[\w-]+", name)), type(variable), x
