"""Batch norm statistics for the averaged weights of ``updater.average``.

The running statistics describe the activations of the weights that are being trained, and the
averaged weights give others. So those get their own, measured on some training batches.
"""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from singax.compiler import Net
from singax.compiler.hoisting import Weights
from singax.compiler.lower import Value
from singax.kernels.weak import weak
from singax.layers import BatchNorm
from singax.layers.layer import Arrays, Spec
from singax.prepare import PreparedJob
from singax.runs.checkpoints import Checkpoint
from singax.sharding.stages import Segment, split_into_segments
from singax.training.loader import Loader, gather_batch, in_one_process
from singax.training.state import TrainState, to_arrays
from singax.training.step import split_batch, step_key

log = logging.getLogger("singax")

_ROWS = 1024
_FEWEST_BATCHES, _MOST_BATCHES = 4, 50
_HUGE = 2.0**60
"""A start value that dwarfs any statistic, so that what an update leaves of it is the momentum."""

HostArrays = dict[str, np.ndarray]
_Part = tuple[Arrays, Array, Array]


class AveragedStatistics:
    """Measures the running means and variances that suit a training state's averaged weights.

    A layer's update is ``momentum * old + (1 - momentum) * batch``. Starting from 0 and dividing by
    ``1 - momentum`` thus gives one batch's statistics, in a built-in layer or any other.

    Args:
        resumed: The checkpoint that the run resumes from. If that has no such statistics, none are
            measured, so that all of the run's validation results stay comparable.
    """

    def __init__(self, prepared: PreparedJob, loader: Loader, resumed: Checkpoint | None) -> None:
        self._prepared, self._loader = prepared, loader
        self._names = _running_statistics(prepared.net) if prepared.job.updater.average else []
        if resumed and not resumed.group("average_state"):
            warn_if_unmeasured(prepared.net, resumed)
            self._names = []
        self._split, self._forward = jax.jit(weak(self._parts)), jax.jit(weak(self._new_state))

    def measure(self, state: TrainState, *, hurried: bool = False) -> HostArrays:
        """The statistics by name, or none if there is no average. Every process must call this.

        Args:
            hurried: Use the fewest batches, since the run has been told to stop.
        """
        if not self._names:
            return {}
        live = to_arrays({name: state.state[name] for name in self._names})
        if not int(state.step):  # the average still is the initial weights
            return live
        zero, huge = self._starting_from(state, 0), self._starting_from(state, _HUGE)
        found, momentum = [], None
        for step in self._steps(hurried):
            for part in self._batch(step):
                found.append(self._updated(zero, part))
                momentum = momentum or {
                    name: (array - found[0][name]) / _HUGE
                    for name, array in self._updated(huge, part).items()
                }
        assert momentum is not None
        mean = {name: np.mean([each[name] for each in found], 0) for name in live}
        return {
            name: np.divide(mean[name], 1 - momentum[name], out=array, where=momentum[name] < 1)
            for name, array in live.items()
        }

    def _steps(self, hurried: bool) -> list[int]:
        """The steps whose batches to use, spread over an epoch, since the rows may be sorted."""
        epoch, size = self._prepared.steps_per_epoch, self._prepared.job.train.batch_size
        wanted = 0 if hurried else min(math.ceil(_ROWS / size), _MOST_BATCHES)
        count = min(max(wanted, _FEWEST_BATCHES), epoch)
        return [(2 * index + 1) * epoch // (2 * count) for index in range(count)]

    def _starting_from(self, state: TrainState, value: float) -> Weights:
        """The averaged parameters, with ``value`` in place of each running statistic."""
        params, statistics = state.weights()
        start = {name: np.full(statistics[name].shape, value, np.float32) for name in self._names}
        counts = {f"{name.rpartition('.')[0]}.count" for name in self._names} & statistics.keys()
        start |= {name: np.zeros(statistics[name].shape, np.float32) for name in counts}
        return params, {**statistics, **self._prepared.placement.put(start)}

    def _batch(self, step: int) -> list[_Part]:
        placement, batch = (
            self._prepared.placement,
            self._loader.read(self._loader.row_numbers(step)),
        )
        if not in_one_process(placement):
            batch = placement.put_rows(batch, self._prepared.job.train.batch_size)
        return self._split(np.int32(step), batch)

    def _parts(self, step: Array, batch: Arrays) -> list[_Part]:
        """A batch as training augments and cuts it, each part with its rows and its random key."""
        prepared, key = self._prepared, step_key(self._prepared, step, "net")
        count = prepared.job.train.accumulate * prepared.micro_batches
        parts = split_batch(prepared, step, gather_batch(prepared.placement, batch, {}), count)
        return [(fields, rows, key) for fields, rows in parts]

    @functools.cached_property
    def _segments(self) -> list[Segment]:
        net, placement = self._prepared.net, self._prepared.placement
        return split_into_segments(net, placement, "train", net.optimized_graph("train"))

    def _updated(self, weights: Weights, part: _Part) -> HostArrays:
        """The running statistics after one forward pass in the training phase."""
        staged = len(self._prepared.placement.stages) > 1
        forward: Any = self._through_stages if staged else self._forward
        new = forward(*weights, *part)
        return to_arrays({name: new[name] for name in self._names})

    def _new_state(
        self, params: Arrays, state: Arrays, batch: Arrays, rows: Array, key: Array
    ) -> Arrays:
        return self._prepared.net.loss(params, state, batch, key, rows=rows)[1][0]

    def _through_stages(
        self, params: Arrays, state: Arrays, batch: Arrays, rows: Array, key: Array
    ) -> Arrays:
        values, state = {name: Value(array) for name, array in batch.items()}, dict(state)
        for segment in self._segments:
            given = segment.receive(({name: values[name] for name in segment.inputs}, key, rows))
            made, new = segment.compiled(*segment.weights(params, state), *given)
            values, state = values | made, state | new
        return state


def warn_if_unmeasured(net: Net, checkpoint: Checkpoint) -> None:
    """Warn of a checkpoint that has averaged weights, and no batch norm statistics for them."""
    learns = any(isinstance(n.layer, BatchNorm) and not n.frozen for n in net.phases["train"])
    if learns and checkpoint.group("average") and not checkpoint.group("average_state"):
        log.warning(
            "this run's batch norm statistics are not those of its averaged weights, which can cost "
            "accuracy; to measure them, train a new run from it with train.init_from, for one step "
            "at updater.lr 0"
        )


def _running_statistics(net: Net) -> list[str]:
    """The means and variances that training updates and does not read. It warns of other state."""
    state = {
        name: Spec(s.shape, jnp.float32) for name, s in sorted(net.state.items()) if not s.carry
    }
    updated = {
        node.stored_name(name): None
        for node in net.phases["train"]
        for name, spec in net.signatures["train"][node.name].state.items()
        if not (node.frozen or spec.carry or name.endswith("count"))
    }
    if not updated:
        return []
    params = {name: Spec(p.shape, jnp.float32) for name, p in net.parameters.items()}

    def sums(state: Arrays, params: Arrays, batch: Arrays) -> Mapping[str, Any]:
        return net.loss(params, state, batch, jax.random.key(0))[1][1]

    jaxpr = jax.make_jaxpr(sums)(state, params, net.fields).jaxpr
    read = dict(zip(state, dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1], strict=False))
    names = [name for name in updated if name.endswith(("mean", "var")) and not read[name]]
    if others := [name for name in updated if name not in names]:
        message = "updater.average: the averaged weights use the trained weights' %s"
        log.warning(message, ", ".join(others))
    return names
