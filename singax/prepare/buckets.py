"""Choosing the lengths of batches: weighing a compilation against the padding that it saves."""

import bisect
import logging

import numpy as np

from singax import layers
from singax.base.errors import Problem
from singax.compiler import Net
from singax.data import Dataset
from singax.data.batches import train_rows
from singax.data.buckets import Buckets, best_lengths, rounded_up
from singax.graph import Node
from singax.job import Job
from singax.job.sections.train import TrainSection

log = logging.getLogger("singax")

# Compiling one layer takes as long as this many FLOPs on a CPU, and writing one value as these.
_COMPILE_FLOPS, _VALUE_FLOPS = 2e9, 30
# The choice must not depend on a run's length, or a run that is extended would get other batches.
_ASSUMED_EPOCHS = 3
# A program also takes memory, so a bucket must save this share of the positions, however many.
_LEAST_SAVING = 0.03
_MULTIPLE = 8
_WINDOWS = (layers.Conv, layers.MaxPool, layers.AvgPool)


def training_buckets(net: Net, dataset: Dataset, train: TrainSection) -> Buckets | None:
    """The lengths of a job's training batches, or None if the net has no padded field."""
    if not net.lengths.padded:
        return None
    needed, size = dataset.lengths, train.batch_size
    if (train.algorithm.continuous or not train.shuffles) and len(dataset) >= size:
        rows = train_rows(
            np.arange(len(dataset) // size),
            len(dataset),
            batch_size=size,
            seed=train.seed,
            shuffle=False,
            continuous=train.algorithm.continuous,
        )
        needed = np.append(needed[rows].max(1).repeat(size), needed.max())
    limit = net.lengths.limit
    allowed = [*range(_MULTIPLE, limit, _MULTIPLE), limit]
    return Buckets(_lengths(net, rounded_up(needed, allowed)), dataset.lengths)


def fixing_layer(net: Net, buckets: Buckets) -> Node | None:
    """The layer that keeps all batches at the full length, if shorter ones would hold every row."""
    limit, needed = net.lengths.limit, max(int(buckets.row_lengths.max()), 1)
    if buckets.lengths != (limit,) or needed > limit - _MULTIPLE:
        return None
    return net.lengths.cut(needed + -needed % _MULTIPLE).obstacle


def warn_of_full_length(job: Job, net: Net, buckets: Buckets) -> None:
    """Warn if a layer makes most of every batch padding, which a lower ``length`` would avoid."""
    longest = int(buckets.row_lengths.max())
    if 2 * longest <= net.length and not job.lacks_data and (node := fixing_layer(net, buckets)):
        cause = (
            f"{node.subject}: its result may depend on the length, so every batch is padded to "
            f"{net.length:,} tokens, though the longest training row has {longest:,}"
        )
        log.warning("%s", Problem(cause, node.position, hint="lower data.train.length"))


def warn_of_short_rows(job: Job, net: Net, buckets: Buckets) -> None:
    """Warn of rows that are shorter than a layer's window, since all of its output is masked."""
    nodes, rows = net.phases["train"].nodes, buckets.row_lengths

    def too_wide(length: int) -> Node | None:
        inferred = net.lengths.cut(max(length, 1)).signatures["train"]
        failed = next((node for node in nodes if node.name not in inferred), None)
        return failed if failed and isinstance(failed.layer, _WINDOWS) else None

    has_windows = any(isinstance(node.layer, _WINDOWS) for node in nodes)
    if job.lacks_data or not has_windows or not too_wide(int(rows.min())):
        return
    least = bisect.bisect(range(net.length), False, int(rows.min()), key=lambda n: not too_wide(n))
    node = too_wide(least - 1)
    assert node is not None
    cause = (
        f"{node.subject}: {np.count_nonzero(rows < least):,} of {len(rows):,} training rows have "
        f"fewer than the {least} tokens that it needs, so it passes nothing of them on"
    )
    hint = "give the conv layers `padding: same`, and the pools `ceil: true`"
    log.warning("%s", Problem(cause, node.position, hint=hint))


def evaluation_buckets(net: Net, row_lengths: np.ndarray) -> Buckets:
    """The lengths of the batches for rows that are sorted by length.

    They are among 16, 32, 48, 64, 96, 128, 192 and so on, so that later calls reuse the programs.
    """
    limit = net.lengths.limit
    usual = sorted({16, *(first << shift for first in (32, 48) for shift in range(32))})
    allowed = [*(length for length in usual if length < limit), limit]
    return Buckets(_lengths(net, rounded_up(row_lengths, allowed)), row_lengths)


def _lengths(net: Net, needed: np.ndarray) -> tuple[int, ...]:
    """The best bucket lengths that the net can take, for rows that need these lengths."""
    longest = net.lengths.at_least(int(needed.max()))
    if needed.min() == needed.max():
        return (longest,)
    compiling = _COMPILE_FLOPS * len(net.phases["train"].nodes)
    price = compiling / (_ASSUMED_EPOCHS * _position_flops(net.at_length(longest)))
    chosen = best_lengths(needed, max(price, _LEAST_SAVING * needed.sum()))
    return tuple(sorted({min(net.lengths.at_least(length), longest) for length in chosen}))


def _position_flops(net: Net) -> float:
    """About what one padded position costs the forward pass: half, since products skip it."""
    signatures = net.signatures["train"].values()
    values = sum(getattr(y, "size", 0) for each in signatures for y in each.outputs)
    flops = sum(each.flops for each in signatures) + _VALUE_FLOPS * values
    return max(flops / 2 / (net.fields[net.lengths.padded[0]].shape[0] * net.length), 1)
