"""The sections that time singax against the other frameworks: training and inference."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks.description import Description
from benchmarks.plan import Plan, shown
from benchmarks.tables import Row, Spread, Table, compared, geometric_means
from benchmarks.workers import Contender, Worker, alternate, ranked
from benchmarks.workloads import ACCELERATOR_ONLY, CLASSIC, GROUPS, MODERN, OTHERS, Workload

KEPT_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "100000000000",
    "MALLOC_ARENA_MAX": "1",
}
"""With these, glibc never returns memory to the system, so a step has no page faults."""

_PRODUCT_SIZE = 1024
_LONG_CALL_FLOPS = 5e10
_LONG_CALL_ROUNDS = 3


def training(plan: Plan) -> Table:
    """Time each net's training step in singax, PyTorch's fastest setting and Flax."""
    usual = MODERN | CLASSIC | OTHERS | (ACCELERATOR_ONLY if plan.device != "cpu" else {})
    rows, peaks = [], dict[str, float]()
    for workload in plan.workloads(usual):
        net = plan.describe(workload)
        workers, setting = _training_workers(plan, workload, net)
        times = alternate(workers, plan.rounds, plan.seconds)
        speeds = _speeds(net.flops * workload.batch, times["singax"], times.pop("products", None))
        rows.append(shown({"net": workload.name, **compared(times), **setting, **speeds}))
        # A shared machine's speed drifts, so the peak is sampled all through the run.
        products = {"singax or XLA": workers["singax"], "NumPy": plan.pool.worker("numpy")}
        products |= {"PyTorch": workers["PyTorch"]} if "PyTorch" in workers else {}
        for name, worker in products.items():
            peaks[name] = max(peaks.get(name, 0), worker.peak_flops(plan.device) / 1e9)
    peak = max(peaks.values())
    for row in rows:
        row["% of peak"] = 100 * row["GFLOP/s"] / peak
    each = ", ".join(f"{name} {speed:,.0f}" for name, speed in peaks.items())
    note = f"The peak is {peak:,.0f} GFLOP/s, the run's best float32 matrix product ({each})."
    return Table("Training step", rows + _means(rows), [note])


def inference(plan: Plan) -> Table:
    """Time a prediction at batch sizes 1 and 64 in singax, ONNX Runtime and PyTorch."""
    by_batch: dict[int, list[Row]] = {1: [], 64: []}
    rows: list[Row] = []
    for workload in plan.workloads(MODERN | CLASSIC):
        net = plan.describe(workload)
        for batch, group in by_batch.items():
            rows.append(shown(_inference_row(plan, replace(workload, batch=batch), net)))
            group.append(rows[-1])
    means = [row | {"batch": size} for size, group in by_batch.items() for row in _means(group)]
    return Table("Inference", rows + means + [row | {"batch": "both"} for row in _means(rows)])


def torch_layouts(net: Description) -> dict[str, bool]:
    """PyTorch's memory layouts that are worth trying on a net, and whether each is channels-last."""
    return {"default": False} | ({"channels_last": True} if net.has("conv") else {})


def torch_training(workload: Workload, net: Description, *, compile: bool) -> dict[str, Contender]:
    """PyTorch's settings for training, by name."""
    settings = [("eager", *layout) for layout in torch_layouts(net).items()]
    if compile:  # Inductor makes convolutions channels-last, whatever it is given.
        settings.append(("compiled", *settings[-1][1:]))
    return {
        f"{mode}, {layout}": Contender(
            "torch",
            "training",
            workload,
            {"net": net, "channels_last": last, "compiled": mode == "compiled"},
        )
        for mode, layout, last in settings
    }


def _speeds(flops: float, steps: Sequence[float], products: Sequence[float] | None) -> Row:
    """A step's speed, and its share of the speed that plain products kept up in the same rounds."""
    row: Row = {"GFLOP/s": flops / statistics.median(steps) / 1e9}
    if products:
        ratio = Spread.of_ratios(products, steps).median
        row["% of sustained"] = 100 * ratio * flops / (2 * _PRODUCT_SIZE**3)
    return row


def _training_workers(
    plan: Plan, workload: Workload, net: Description
) -> tuple[dict[str, Worker], Row]:
    """Start the contenders of one net, and return them with a cell that names PyTorch's setting."""
    settings = torch_training(workload, net, compile=plan.compile)
    contenders = {"singax": Contender("singax", "training", workload), **settings}
    if workload.name in CLASSIC | OTHERS | ACCELERATOR_ONLY:
        contenders["Flax"] = Contender("flax", "training", workload, {"net": net})
    if plan.device == "cpu":
        contenders["products"] = Contender("numpy", "products", workload, {"size": _PRODUCT_SIZE})
    workers = plan.start(contenders)
    ranking = keep_fastest(plan, workers, settings, "PyTorch")
    if not ranking:
        return workers, {}
    if plan.device == "cpu":
        # Eager steps allocate the most, so with the heap kept they can overtake a compiled one.
        names = [ranking[0], *[name for name in ranking if name.startswith("eager")][:1]]
        kept = {name: replace(settings[name], environment=KEPT_HEAP) for name in names}
        workers |= plan.start(kept)
        keep_fastest(plan, workers, kept, "PyTorch, heap kept")
    return workers, {"PyTorch's best setting": ranking[0]}


def _inference_row(plan: Plan, workload: Workload, net: Description) -> Row:
    long = net.flops / 3 * workload.batch > _LONG_CALL_FLOPS and plan.device == "cpu"
    ours = Contender("singax", "inference", workload, {"net": net}, steps=1 if long else None)
    layouts = {
        f"PyTorch, {name}": replace(
            ours, framework="torch", options={"net": net, "channels_last": last}
        )
        for name, last in torch_layouts(net).items()
        if workload.name in CLASSIC | OTHERS
    }
    onnx = replace(ours, framework="onnxruntime")
    workers = plan.start({"singax": ours, "ONNX Runtime": onnx, **layouts})
    keep_fastest(plan, workers, layouts, "PyTorch")
    rounds = min(plan.rounds, _LONG_CALL_ROUNDS) if long else plan.rounds
    times = alternate(workers, rounds, plan.seconds / 3)
    return {"net": workload.name, "batch": workload.batch, **compared(times)}


def keep_fastest(
    plan: Plan, workers: dict[str, Worker], settings: Mapping[str, Contender], name: str
) -> list[str]:
    """Replace the workers of ``settings`` with the fastest, as ``name``, and return their ranking."""
    started = {setting: workers.pop(setting) for setting in settings if setting in workers}
    if ranking := ranked(started, plan.seconds / 3):
        workers[name] = started[ranking[0]]
    return ranking


def _means(rows: Sequence[Row]) -> list[Row]:
    """The geometric means of each group of nets that is complete, and of all that were run."""
    names = {row["net"] for row in rows}
    groups = {f"{label} nets": group for label, group in GROUPS.items() if group.keys() <= names}
    if len(names) > 1 and all(names != group.keys() for group in groups.values()):
        groups[f"all {len(names)} nets"] = names
    return [
        geometric_means(f"geometric mean, {label}", [row for row in rows if row["net"] in group])
        for label, group in groups.items()
    ]
