"""Benchmarks Flax as its examples use it: the whole step in one ``jit``, with donated buffers."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import optax
from jax import Array

from benchmarks.contenders import Run, timed
from benchmarks.contenders.flax_nets import NETS
from benchmarks.description import Description
from benchmarks.workloads import LEARNING_RATE, MOMENTUM, Workload
from singax.compiler.cache import compilation_cache
from singax.kernels.xla_faults import XLA_DEFAULTS


def objective(name: str, params: Any, statistics: Any, x: Array, y: Array) -> tuple[Array, Any]:
    """A Flax net's mean cross-entropy on a batch, and its new batch statistics."""
    logits, statistics = NETS[name]().apply(
        {"params": params, **statistics}, x, mutable="batch_stats"
    )
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), statistics


@contextmanager
def training(workload: Workload, device: str, *, net: Description) -> Iterator[Run]:
    if (name := workload.job.stem) not in NETS:
        raise LookupError(f"no {name} is written in Flax")
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    gradient = jax.grad(functools.partial(objective, name), has_aux=True)

    @jax.jit
    def initial(x: Array) -> Any:
        variables = dict(NETS[name]().init(jax.random.key(0), x))
        params = variables.pop("params")
        return params, variables, optimizer.init(params)

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=XLA_DEFAULTS)
    def update(state: Any, x: Array, y: Array) -> Any:
        params, statistics, velocity = state
        gradients, statistics = gradient(params, statistics, x, y)
        updates, velocity = optimizer.update(gradients, velocity)
        return optax.apply_updates(params, updates), statistics, velocity

    with compilation_cache():
        pairs = [(batch["x"], batch["y"]) for batch in net.batches(workload.batch)]
        batches = itertools.cycle(jax.device_put(pairs))
        state = initial(next(batches)[0])

        def step() -> None:
            nonlocal state
            state = update(state, *next(batches))

        yield timed(step, lambda: jax.block_until_ready(state))
