"""The sections that measure peak resident memory, each time in a new process."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from benchmarks.plan import Plan, shown
from benchmarks.speed import torch_training
from benchmarks.tables import Row, Table
from benchmarks.workers import Contender, Pool
from benchmarks.workloads import CLASSIC, JOBS, MODERN, Workload

_STEPS = 3
_BASELINE_LENGTH, _USUAL_LENGTH = 8, 1024


def memory(plan: Plan) -> Table:
    """Measure the peak resident memory of training in singax and in PyTorch."""
    rows = []
    for workload in plan.workloads(MODERN | CLASSIC):
        more = {}
        if workload.name not in MODERN:
            more["singax train, with a checkpoint,"] = Contender("singax", "trainer", workload)
        peaks = _peaks(plan, workload, _STEPS, more)
        row: Row = {"net": workload.name, **{f"{name} MiB": peak for name, peak in peaks.items()}}
        if "PyTorch" in peaks:
            row["PyTorch / singax"] = peaks["PyTorch"] / peaks["singax"]
        rows.append(shown(row))
    return Table("Peak resident memory of a training process", rows)


def attention(plan: Plan) -> Table:
    """Measure how the memory of training one attention layer grows with the sequence's length."""
    title = "Peak resident memory of training one causal attention layer"
    if plan.nets and not any(plan.describe(net).has("attention") for net in plan.nets):
        return Table(title, [])
    rows: list[Row] = []
    peaks = []
    for length in (_BASELINE_LENGTH, _USUAL_LENGTH, 10 * _USUAL_LENGTH):
        changes = {"data.train.shape": [length]}
        workload = plan.sized(Workload(f"attention{length}", JOBS / "attention.yaml", changes))
        peaks.append(_peaks(plan, workload, 1, {}))
        rows.append(shown({"tokens": length, **{f"{k} MiB": v for k, v in peaks[-1].items()}}))
    base, usual, long = peaks
    growth = ", ".join(
        f"{(long[name] - base[name]) / (usual[name] - base[name]):.1f} times in {name}"
        for name in long
        if name in base and usual.get(name, 0) > base[name]
    )
    note = (
        f"At ten times the length, the memory above that of {_BASELINE_LENGTH} tokens grows "
        f"{growth}. Linear growth is 10 times, and quadratic 100."
    )
    return Table(title, rows, [note] if growth else [])


def _peaks(
    plan: Plan, workload: Workload, steps: int, more: Mapping[str, Contender]
) -> dict[str, float]:
    """The peak MiB of singax, of eager PyTorch in its leaner layout, and of ``more`` contenders."""
    layouts = torch_training(workload, plan.describe(workload), compile=False)
    contenders = {"singax": Contender("singax", "training", workload), **layouts, **more}
    contenders = {name: replace(each, steps=steps) for name, each in contenders.items()}
    if not plan.pool.has_run(contenders["singax"]):
        plan.start({"singax": contenders["singax"]})  # fills the compilation cache
    with closing(Pool()) as fresh:
        peaks = {}
        for name, worker in fresh.start(contenders, plan.device).items():
            worker.turn(plan.seconds)
            peaks[name] = worker.peak_memory() / 2**20
    theirs = [peaks.pop(name) for name in layouts if name in peaks]
    return {"singax": peaks.pop("singax")} | ({"PyTorch": min(theirs)} if theirs else {}) | peaks
