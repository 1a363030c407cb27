"""Converting between an NNX module and the flat float32 arrays that a singax layer stores."""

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
_ALLOWED_DTYPES = {"param": [jnp.floating], "state": [jnp.floating, jnp.integer, jnp.bool_]}


class ModuleSpec:
    """The structure of an NNX module without its values, found by tracing its constructor.

    Each variable is named by its path in the module, such as ``fc/bias``.

    Args:
        build: Constructs the module from its random streams.
    """

    def __init__(self, build: Callable[[nnx.Rngs], Any]) -> None:
        self._build = build
        jax.eval_shape(self._record_structure)
        self.initial_arrays = jax.jit(self._initial_arrays)

    def _construct(self, key: Array) -> nnx.Module:
        """Run the constructor. Only what depends on the key is traced, so it may compute sizes."""
        # The job decides the sharding, so the module's own annotations are switched off.
        with nnx.use_eager_sharding(False), jax.ensure_compile_time_eval():
            module = self._build(nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise InputError(f"its function gives a {type(module).__name__}, not an nnx.Module")
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.core.Tracer):  # Flax would take it for a static setting
                    setattr(part, name, nnx.data(value))
        return module

    def _record_structure(self) -> None:
        module = self._construct(jax.random.key(0))
        self._graph, variables = nnx.split(module)
        self._tree = jax.tree.structure(variables)
        self._leaves = {name: _Leaf.of(name, kind, x) for name, kind, x in _named_arrays(variables)}

    def _initial_arrays(self, key: Array) -> dict[str, Array]:
        module = self._construct(key)
        return self.extract(module, "param") | self.extract(module, "state")

    @functools.cached_property
    def parameters(self) -> dict[str, Param]:
        return {k: Param(shape, self._initializer(k)) for k, shape in self._shapes("param")}

    @functools.cached_property
    def state(self) -> dict[str, State]:
        return {k: State(shape, init=self._initializer(k)) for k, shape in self._shapes("state")}

    def _initializer(self, name: str) -> "ModuleInitializer":
        return ModuleInitializer(module_spec=self, name=name)

    def _shapes(self, role: str) -> list[tuple[str, tuple[int, ...]]]:
        return [(name, leaf.shape) for name, leaf in self._leaves.items() if leaf.role == role]

    def assemble(self, arrays: Arrays, key: Callable[[], Array]) -> Any:
        """Build the module from a layer's stored arrays, with a new key for each random stream."""

        def value(name: str, leaf: _Leaf) -> Array:
            if leaf.role == "key":
                keys = jax.random.split(named_key(key(), name), math.prod(leaf.spec.shape))
                return keys.reshape(leaf.spec.shape)
            if leaf.role == "scratch":
                return jnp.zeros(leaf.spec.shape, leaf.spec.dtype)
            return leaf.from_float32(arrays[name])

        leaves = [value(name, leaf) for name, leaf in self._leaves.items()]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))

    def extract(self, module: Any, role: str) -> dict[str, Array]:
        """A module's arrays of one role, ``param`` or ``state``, in the form that a layer stores.

        Raises:
            InputError: Calling the module has added a variable, or changed one's shape or type.
        """
        found = {name: (kind, jnp.asarray(x)) for name, kind, x in _named_arrays(nnx.state(module))}
        for name, (kind, x) in found.items():
            leaf = self._leaves.get(name)
            if _role(kind, x) == role and not (leaf and leaf.accepts(x)):
                raise InputError(
                    f'its call creates the variable "{name}", or changes its shape or type',
                    hint="create each variable in the constructor, in the form that it keeps",
                )
        return {
            k: leaf.to_float32(found[k][1]) for k, leaf in self._leaves.items() if leaf.role == role
        }


class ModuleInitializer(JointInitializer):
    """Initializes one array as the NNX module's constructor does; XLA prunes the rest."""

    module_spec: InstanceOf[ModuleSpec]
    name: str

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.module_spec.initial_arrays(key)[self.name]


@dataclass(frozen=True)
class _Leaf:
    """The shape, type and role of one array of an NNX module.

    Attributes:
        role: ``param``, ``state``, ``key`` for a random stream's key, or ``scratch`` for an array
            that is not kept between calls.
    """

    role: str
    spec: Spec

    @classmethod
    def of(cls, name: str, kind: type, value: Any) -> "_Leaf":
        try:
            x = jnp.asarray(value)
        except TypeError:
            raise InputError(
                f'its variable "{name}" holds a {type(value).__name__}, not an array'
            ) from None
        role = _role(kind, x)
        allowed = _ALLOWED_DTYPES.get(role)
        if allowed and not any(jnp.issubdtype(x.dtype, dtype) for dtype in allowed):
            raise InputError(
                f'its variable "{name}" is of type {x.dtype}, which cannot be kept',
                hint="a parameter holds floats; other variables hold floats, integers or booleans; "
                "random keys belong in an nnx.Rngs",
            )
        return cls(role, Spec(x.shape, x.dtype))

    @property
    def _in_halves(self) -> bool:
        """Whether the array is stored as two 16-bit halves, since float32 holds only 24 bits."""
        return bool(jnp.issubdtype(self.spec.dtype, jnp.integer)) and self.spec.dtype.itemsize > 2

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.spec.shape, 2) if self._in_halves else self.spec.shape

    def accepts(self, x: Array) -> bool:
        """Whether ``x`` can be the array's new value: same shape, and no floats for an integer."""
        was_float = jnp.issubdtype(self.spec.dtype, jnp.floating)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x.shape == self.spec.shape and (was_float or not is_float)

    def to_float32(self, x: Array) -> Array:
        if self._in_halves:
            x = jnp.stack(jnp.divmod(x.astype(self.spec.dtype), _HALF), -1)
        return x.astype(jnp.float32)

    def from_float32(self, x: Array) -> Array:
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


def _named_arrays(variables: Any) -> Iterator[tuple[str, type, Any]]:
    """Yield ``(name, variable class, value)`` for each array of an NNX state, in leaf order."""
    found = jax.tree.leaves_with_path(variables, is_leaf=lambda x: isinstance(x, nnx.Variable))
    for path, variable in found:
        held = variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable
        for inner, x in jax.tree.leaves_with_path(held):
            name = jax.tree_util.keystr((*path, *inner), simple=True, separator="/")
            yield "/".join(re.findall(r"[\w-]+", name)), type(variable), x
