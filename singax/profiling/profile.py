"""``singax profile``: where the time of a training step goes.

FLOPs are those of the textbook matrix products and convolutions, two for each multiply-add,
whichever kernel runs. Winograd's makes fewer multiplications, so its share of the peak can pass 1.
The backward pass counts the forward products again for each of their two factors that needs a
gradient, so only once in a first layer.
"""

import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from singax.algorithms import BackPropagation
from singax.base.errors import InputError
from singax.base.files import create_parent, write_file
from singax.base.json_text import to_json
from singax.compiler import Net
from singax.compiler.runtime import managed_runtime
from singax.data import write_csv
from singax.graph.node import producer
from singax.job import Job
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.train import TrainSection
from singax.layers import Loss
from singax.layers.layer import Arrays
from singax.layers.lora import is_adapter
from singax.prepare import PreparedJob, prepare
from singax.profiling.bench import bench, typical_rows
from singax.profiling.nodes import NodeCall, node_calls
from singax.profiling.peak import peak_flops
from singax.sharding import MeshAxes
from singax.training.state import abstract_state, trainable
from singax.training.step import Gradients, apply_gradients

_BURST_SECONDS = 0.002
_FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class LayerProfile:
    """The time and FLOPs of one layer, or of fused layers (joined by +), on one batch.

    Work that the forward pass does only for the backward pass counts as backward time. A share is
    the fraction of the device's measured peak FLOP/s, and None for a layer without products.
    """

    name: str
    type: str
    kernel: str
    forward_ms: float
    forward_flops: int
    forward_share: float | None
    backward_ms: float
    backward_flops: int
    backward_share: float | None


@dataclass(frozen=True)
class Profile:
    """A training step's profile: each layer and the optimizer timed alone, and the whole step.

    Attributes:
        peak_flops: The FLOP/s of the fastest float32 matrix product.
        update_ms: The updater's time.
        sum_ms: The layers' and the updater's times together.
        step_ms: The whole step, as `singax bench` gives it. Unlike the sum, it has the data's feed
            and transforms in it, and gains from what XLA merges across layers.
    """

    device: str
    batch_size: int
    peak_flops: float
    layers: list[LayerProfile]
    update_ms: float
    sum_ms: float
    step_ms: float
    step_flops: int
    step_share: float | None


@managed_runtime()
def profile(job: Job, seconds: float = 3.0) -> Profile:
    """Profile a job's training step on one device, measuring for about ``seconds`` after compiling.

    If batches differ in length, the step is that of the median batch.
    """
    prepared = prepare(
        replace(job, cluster=ClusterSection(device=job.cluster.device, mesh=MeshAxes()))
    )
    device = prepared.placement.mesh.devices.flat[0]
    net, median = prepared.net, typical_rows(prepared, 1)
    if prepared.buckets and median is not None:
        net = net.at_length(prepared.buckets.of_batch(median))
    with jax.default_device(device):
        peak = peak_flops(device)
        layers = layer_times(net, job.train, 0.6 * seconds, peak)
        update_ms = 1e3 * _update_seconds(prepared, seconds / 15)
    step_ms = bench(prepared, seconds / 3, typical=1).step_ms
    flops = sum(layer.forward_flops + layer.backward_flops for layer in layers)
    return Profile(
        device=device.device_kind,
        batch_size=job.train.batch_size,
        peak_flops=peak,
        layers=layers,
        update_ms=update_ms,
        sum_ms=update_ms + sum(layer.forward_ms + layer.backward_ms for layer in layers),
        step_ms=step_ms,
        step_flops=flops,
        step_share=_share(flops, step_ms / 1e3, peak),
    )


@managed_runtime()
def layer_times(
    net: Net, train: TrainSection, seconds: float, peak: float = math.inf
) -> list[LayerProfile]:
    """Time each layer's forward and backward passes on random inputs; ``peak`` is in FLOP/s."""
    works = list(_layer_work(net, backward=isinstance(train.algorithm, BackPropagation)))
    distinct = {work.kind: work for work in works}
    measured = {k: _measure(net, work, seconds / len(distinct)) for k, work in distinct.items()}
    return [_row(net, work, measured[work.kind], train.accumulate, peak) for work in works]


def step_flops(net: Net) -> int:
    """The FLOPs of the forward and backward passes on the batch that the net was compiled for."""
    return sum(work.call.flops + work.backward_flops for work in _layer_work(net, backward=True))


def profile_writer(output: str | os.PathLike[str]) -> Callable[[Profile], None]:
    """Return a function that saves a profile to a ``.json`` or ``.csv``; a bad path fails at once."""
    path = Path(output)
    write = {".json": _write_json, ".csv": _write_csv}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"cannot write {output}: its suffix should be .json or .csv")
    create_parent(path)
    return functools.partial(write, path)


def _write_json(path: Path, found: Profile) -> None:
    write_file(path, to_json(asdict(found)) + "\n")


def _write_csv(path: Path, found: Profile) -> None:
    table = {}
    for field in fields(LayerProfile):
        values = [getattr(layer, field.name) for layer in found.layers]
        cells = ["" if value is None else str(value) for value in values]
        table[field.name] = np.array(cells, object)
    write_csv(path, table)


@dataclass(frozen=True)
class _LayerWork:
    """A node, and the parameters and inputs for which training needs its gradients."""

    call: NodeCall
    trained: tuple[str, ...]
    inputs: tuple[int, ...]

    @property
    def kind(self) -> tuple[Any, ...]:
        params = self.call.arguments[0]
        return self.call.kind, tuple(name in self.trained for name in params), self.inputs

    @property
    def backward_flops(self) -> int:
        if self.call.arguments[0]:
            embeds = bool(self.trained) and 0 in self.call.indices  # the input is a fused table's
            return round(self.call.flops * (self._trained_share + (0 in self.inputs or embeds)))
        return self.call.flops * min(len(self.inputs), 2)

    @property
    def _trained_share(self) -> float:
        """The share of the node's products whose weights train: with LoRA, the adapters'."""
        params = self.call.arguments[0]
        if not any(map(is_adapter, self.trained)):
            return bool(self.trained)
        return sum(params[k].size for k in self.trained) / sum(x.size for x in params.values())

    def differentiated(self, outputs: list[Any]) -> list[Any]:
        """The outputs that get a cotangent: all floats, but for the metrics fused with a loss."""
        return _floats(outputs[:1] if self.call.node.measures else outputs)

    def both_passes(self, params: Arrays, state: Arrays, inputs: Any, cotangents: Any) -> Any:
        def outputs(trained: Arrays, varied: dict[int, Any]) -> Any:
            merged = [varied.get(index, x) for index, x in enumerate(inputs)]
            return self.differentiated(self.call.function({**params, **trained}, state, merged))

        wanted = {k: params[k] for k in self.trained}, {i: inputs[i] for i in self.inputs}
        results, pullback = jax.vjp(outputs, *wanted)
        return results, pullback(cotangents)


def _layer_work(net: Net, *, backward: bool) -> Iterator[_LayerWork]:
    """Yield each node with the gradients it needs: those between a trained weight and a loss."""
    losses = [name for name, layer in net.metrics("train").items() if isinstance(layer, Loss)]
    feeds_loss = net.optimized_graph("train", losses if backward else (), fused=False).by_name
    varying: set[str] = set()
    for call in node_calls(net):
        params, _, specs = call.arguments
        trained = tuple(name for name in params if not net.parameters[name].frozen)
        inputs = tuple(
            index
            for index, name in enumerate(call.node.inputs)
            if producer(name) in varying and index not in call.indices and _floats(specs[index])
        )
        if trained or inputs:
            varying.add(call.node.name)
        yield (
            _LayerWork(call, trained, inputs)
            if call.node.name in feeds_loss
            else _LayerWork(call, (), ())
        )


@dataclass(frozen=True)
class _Measured:
    kernel: str
    forward: float
    backward: float


def _measure(net: Net, work: _LayerWork, seconds: float) -> _Measured:
    call = work.call
    with net.kernels.recording() as choices:
        outputs = jax.eval_shape(call.function, *call.arguments)
    kernel = ", ".join(dict.fromkeys(choice.kernel for choice in choices))
    params, state, specs = call.arguments
    inputs = [_filled(x, 0) if i in call.indices else _noise(x) for i, x in enumerate(specs)]
    arguments = _noise(params), _filled(state, 1), inputs
    timers = [_timer(call.function, *arguments)]
    if work.trained or work.inputs:
        timers.append(_timer(work.both_passes, *arguments, _noise(work.differentiated(outputs))))
    medians = _medians(timers, seconds)
    return _Measured(kernel, medians[0], max(medians[-1] - medians[0], 0.0))


def _update_seconds(prepared: PreparedJob, seconds: float) -> float:
    state = _filled(abstract_state(prepared), 1)
    gradients = Gradients(_noise(trainable(prepared.net, state.params)), state.metric_sums())
    timer = _timer(functools.partial(apply_gradients, prepared), state, gradients)
    return _medians([timer], seconds)[0]


def _row(net: Net, work: _LayerWork, found: _Measured, parts: int, peak: float) -> LayerProfile:
    names, declared = work.call.node.covers, net.phases["train"].by_name
    return LayerProfile(
        name=" + ".join(names),
        type=" + ".join(declared[name].layer.type_name for name in names),
        kernel=found.kernel,
        forward_ms=1e3 * parts * found.forward,
        forward_flops=parts * work.call.flops,
        forward_share=_share(work.call.flops, found.forward, peak),
        backward_ms=1e3 * parts * found.backward,
        backward_flops=parts * work.backward_flops,
        backward_share=_share(work.backward_flops, found.backward, peak),
    )


def _share(flops: int, seconds: float, peak: float) -> float | None:
    return flops / seconds / peak if flops and seconds else None


def _timer(function: Callable[..., Any], *arguments: Any) -> Callable[[], float]:
    """Return a timer for a function, less the overheads that it would not have inside a step.

    Its results overwrite those of the call before, so that no memory is allocated. Short calls go in
    bursts, which share one wait. The time of an empty program with the same arguments is taken off.
    """
    jit = functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    full, empty = jit(lambda _, *given: function(*given)), jit(lambda results, *_: results)
    results = _filled(jax.eval_shape(function, *arguments), 0)

    def seconds(program: Callable[..., Any], calls: int = 1) -> float:
        nonlocal results
        started = time.perf_counter()
        for _ in range(calls):
            results = program(results, *arguments)
        jax.block_until_ready(results)
        return (time.perf_counter() - started) / calls

    seconds(full), seconds(empty)  # compile
    calls = math.ceil(_BURST_SECONDS / min(seconds(full), seconds(full)))
    return lambda: seconds(full, calls) - seconds(empty, calls)


def _medians(timers: list[Callable[[], float]], seconds: float) -> list[float]:
    """Each timer's median. They take turns, so that a busy moment falls on all of them alike."""
    deadline, rounds = time.perf_counter() + seconds, list[list[float]]()
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([timer() for timer in timers])
    return [max(statistics.median(times), 0.0) for times in zip(*rounds, strict=True)]


def _floats(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def _filled(specs: Any, value: int) -> Any:
    return jax.tree.map(lambda x: jnp.array(np.full(x.shape, value, x.dtype)), specs)


def _noise(specs: Any) -> Any:
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.array(random.normal(0, 0.1, x.shape).astype(x.dtype)), specs)
