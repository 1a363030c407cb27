"""Autotuning: timing an operation's candidate kernels, and caching the times on disk."""

import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from singax.base.files import cache_folder, replacing
from singax.kernels.choice import BATCH_AXIS, Candidate

_ROUNDS = 5


def fastest(operation: str, candidates: Sequence[Candidate], operands: Any) -> Candidate:
    """The candidate whose forward and backward passes take the least time on this machine.

    The cache only saves time: when it is damaged or read-only, the candidates are timed again.
    """
    key = hashlib.sha256(repr((operation, _machine())).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{key}.json"
    seconds = _read(path)
    if any(candidate.name not in seconds for candidate in candidates):
        # The caller is being traced by JAX. Tracing is per thread, so another one can execute.
        with ThreadPoolExecutor(1) as thread:
            seconds |= thread.submit(measure, candidates, operands).result()
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_text(json.dumps({"operation": operation, "seconds": seconds}))
    return min(candidates, key=lambda candidate: seconds[candidate.name])


def measure(candidates: Sequence[Candidate], operands: Any) -> dict[str, float]:
    """Time each candidate's forward and backward pass on random operands; best seconds by name."""
    random = np.random.default_rng(0)
    values = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), operands)
    device = jax.local_devices(backend="cpu")[0]
    values = jax.device_put(values, device)
    steps = {
        candidate.name: _forward_and_backward(candidate.function, device)
        for candidate in candidates
    }
    seconds = dict.fromkeys(steps, math.inf)
    # Rounds alternate, so that a busy moment does not count against one candidate. The first round
    # compiles, and is never the best.
    for _ in range(1 + _ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*values))
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def _forward_and_backward(function: Callable[..., Any], device: Any) -> Callable[..., Any]:
    def step(*operands: Any) -> Any:
        if not np.issubdtype(operands[0].dtype, np.floating):  # random keys have no gradient
            return function(*operands)
        results, pullback = jax.vjp(function, *operands)
        return results, pullback(results)

    # A mesh of one device, for the kernels that sum over the batch's axis.
    mesh, whole = Mesh(np.array([device]), (BATCH_AXIS,)), PartitionSpec()
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))


def _read(path: Path) -> dict[str, float]:
    try:
        stored = json.loads(path.read_bytes())["seconds"]
        return {name: float(seconds) for name, seconds in stored.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _machine() -> list[object]:
    """The hardware and versions that key the cache, since machines may share a home folder."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts: list[object] = [platform.machine(), cores, os.environ.get("SINGAX_ISA"), jax.__version__]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        facts.append(next((line for line in lines if line.startswith("model name")), None))
    with suppress(PackageNotFoundError):
        facts.append(version("singax"))
    return facts
