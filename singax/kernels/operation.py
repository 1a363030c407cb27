"""`Operation`: one call of a `Kernels` method, described for the selection of its kernel."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from singax.kernels.choice import BATCH_AXIS, Candidate
from singax.kernels.native import Library, Shape

BY_BATCH, REPLICATED = PartitionSpec(BATCH_AXIS), PartitionSpec()


@dataclass(frozen=True)
class Operation:
    """One call of an operation, with all that is needed to select and shard its kernel.

    The first operand has the batch as its first axis.
    """

    name: str
    reference: partial[Any]
    operands: tuple[Any, ...]
    candidates: Callable[[Library | None, Shape], Iterable[Candidate]]
    """Lists the optimized implementations, given the first operand's shape on one device."""
    specs: tuple[PartitionSpec, ...]
    """How each operand is sharded over a mesh."""
    result_specs: Any = BY_BATCH
    integers: tuple[Array | None, ...] = ()
    """The operands that are not floating-point, such as masks."""
    needs_shard_map: bool = False
    """True if even the reference form needs ``shard_map``. For a grouped conv's gradient XLA would
    all-gather the batch, and it aborts when that is sharded by feature.
    """
    anywhere: Callable[[Shape], Iterable[Candidate]] = lambda shape: ()
    """As ``candidates``, for the forms that run on every platform and with every dtype."""
    reference_workspace: int = 0
    """Bytes of scratch memory that the reference form needs, for the whole batch."""

    def __str__(self) -> str:
        """The operation's key in a `Choice`. Runs store it, so its format must not change."""

        def show(value: Any) -> str:
            return str(np.asarray(value).tolist()).replace(" ", "")

        def option(name: str, value: Any) -> str:
            if name == "activation" and value in (None, "relu"):
                return f"relu={value is not None}"
            return f"{name}={show(value)}"

        arrays = jax.tree.leaves(self.operands, is_leaf=lambda leaf: leaf is None)
        shapes = ["-" if array is None else show(array.shape) for array in arrays]
        options = [option(*pair) for pair in self.reference.keywords.items()]
        return " ".join([self.name, str(arrays[0].dtype), *shapes, *options])


def shapes_match(*expected: tuple[Array | np.ndarray | None, Shape]) -> bool:
    """Whether each array is None or has exactly its expected shape; native kernels cannot broadcast."""
    return all(array is None or array.shape == shape for array, shape in expected)


def accumulator(x: Array) -> np.dtype:
    """The dtype in which to sum values of ``x``: float32 or wider."""
    return jnp.promote_types(x.dtype, jnp.float32)
