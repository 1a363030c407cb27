"""The batch sizes that prediction uses. Each needs a program of its own, so there are few."""

import functools
import math
from collections.abc import Callable

from singax.compiler import Net
from singax.layers import BatchNorm

# What one more batch costs a CPU, in FLOPs: for the call, and for each weight that it reads again.
_CALL_FLOPS, _WEIGHT_FLOPS = 4e6, 8
# A CPU gains nothing from batches whose arrays outgrow its caches, and they take more memory.
_LARGEST_ARRAY = 8 << 20  # elements


def size_chooser(net: Net, limit: int, platform: str) -> Callable[[int], int]:
    """A function from a number of rows to the size of the batches that they are cut and padded to.

    The sizes are the powers of 4 below ``limit``, and ``limit``. The choice does not depend on what
    has been compiled, since another size may round differently.
    """
    graph, signatures = net.phases["test"], net.signatures["test"].values()
    if net.graph.mixes_rows:
        return lambda rows: limit
    sizes = [limit, *(4**k for k in reversed(range(limit.bit_length())) if 4**k < limit)]
    # Batch statistics leave the padding out, but depend on where the rows are cut. An accelerator
    # gets padding almost for free.
    if platform != "cpu" or any(
        isinstance(node.layer, BatchNorm) and node.layer.batch_statistics for node in graph
    ):
        return lambda rows: min(size for size in sizes if size >= min(rows, limit))
    compiled_for = next(iter(net.fields.values())).shape[0]
    largest = max((getattr(y, "size", 0) for each in signatures for y in each.outputs), default=0)
    sizes = [size for size in sizes if size * largest <= _LARGEST_ARRAY * compiled_for] or [1]
    per_row = max(sum(signature.flops for signature in signatures) / compiled_for, 1)
    weights = sum(math.prod(parameter.shape) for parameter in net.parameters.values())
    per_batch = _CALL_FLOPS + _WEIGHT_FLOPS * weights

    @functools.lru_cache(1024)
    def cheapest(rows: int) -> int:
        return min(sizes, key=lambda size: -(-rows // size) * (per_batch + size * per_row))

    return cheapest
