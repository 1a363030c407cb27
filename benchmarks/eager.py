"""The eager API's benchmark: examples/mnist_cnn.py run eagerly, traced and as a job file."""

import statistics
from contextlib import closing
from dataclasses import replace

from benchmarks.plan import Plan
from benchmarks.speed import torch_training
from benchmarks.tables import Row, Spread, Table
from benchmarks.workers import Contender, Pool
from benchmarks.workloads import GREY_IMAGES, JOBS, SGD, Workload

_MEMORY_STEPS = 100
_MEMORY_TURNS = 10


def eager(plan: Plan) -> Table:
    """Time the training step of an eager model, against PyTorch and the equivalent job file."""
    workload = plan.sized(Workload("mnist_cnn", JOBS / "mnist_cnn.yaml", SGD | GREY_IMAGES))
    net = plan.describe(workload)
    settings = torch_training(workload, net, compile=False)
    peers = {f"PyTorch {name}": contender for name, contender in settings.items()}
    ours = {
        "singax eager": Contender("eager", "training", workload, {"net": net}),
        "singax traced": Contender("eager", "traced", workload, {"net": net}),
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
    return Table("Training step of an eager model", rows, [_memory(plan, ours["singax eager"])])


def _memory(plan: Plan, contender: Contender) -> str:
    """A note with the peak memory over repeated eager steps, which would show a leak."""
    peaks = []
    with closing(Pool()) as fresh:
        contender = replace(contender, steps=_MEMORY_STEPS)
        (worker,) = fresh.start({"eager": contender}, plan.device).values()
        for _ in range(_MEMORY_TURNS):
            worker.turn(plan.seconds)
            peaks.append(f"{worker.peak_memory() / 2**20:,.0f}")
    return f"Peak resident MiB after each {_MEMORY_STEPS} eager steps: {', '.join(peaks)}."
