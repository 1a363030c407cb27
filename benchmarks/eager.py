"""The eager API's benchmark: examples/mnist_cnn.py run eagerly, traced and as a job file."""

import statistics
from contextlib import closing

from benchmarks.plan import Plan
from benchmarks.tables import Row, Spread, Table
from benchmarks.workers import Contender, Pool
from benchmarks.workloads import Workload

_MEMORY_STEPS = 100
_MEMORY_TURNS = 10


def eager(plan: Plan) -> Table:
    """Time the training step of an eager model, against PyTorch and the equivalent job file."""
    workload = Workload("mnist_cnn", plan.batch or 100, (28, 28, 1), 10)
    peers = {
        f"PyTorch eager, {layout}": Contender(
            "torch", "training", workload, {"channels_last": last, "compiled": False}
        )
        for layout, last in [("default layout", False), ("channels_last", True)]
    }
    ours = {
        "singax eager": Contender("eager", "training", workload),
        "singax traced": Contender("eager", "traced", workload),
        "singax job file": Contender("singax", "training", workload),
    }
    times = plan.measure(ours | peers)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    best = min((name for name in peers if name in times), key=medians.__getitem__, default=None)
    rows: list[Row] = [
        {
            "contender": name,
            "ms": 1e3 * medians[name],
            "/ job file": Spread.of_ratios(seconds, times["singax job file"]),
            **({"/ PyTorch's best": Spread.of_ratios(seconds, times[best])} if best else {}),
        }
        for name, seconds in times.items()
    ]
    return Table("Training step of an eager model", rows, [_memory(plan, workload)])


def _memory(plan: Plan, workload: Workload) -> str:
    """A note with the peak memory over repeated eager steps, which would show a leak."""
    peaks = []
    with closing(Pool()) as fresh:
        contender = Contender("eager", "training", workload, steps=_MEMORY_STEPS)
        (worker,) = fresh.start({"eager": contender}, plan.device).values()
        for _ in range(_MEMORY_TURNS):
            worker.turn(plan.seconds)
            peaks.append(f"{worker.peak_memory() / 2**20:,.0f}")
    return f"Peak resident MiB after each {_MEMORY_STEPS} eager steps: {', '.join(peaks)}."
