"""The command that chooses how a job is split over devices."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from singax.base.errors import InputError
from singax.base.units import show_bytes, show_count
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table

if TYPE_CHECKING:
    from singax.planner.check import Checked
    from singax.sharding.costs import Cost
    from singax.sharding.planner import Plan


@reads_job
def plan(
    source: JobSource,
    devices: Annotated[int, Option(metavar="N", min=1, max=2**20, help="How many there will be.")],
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="What each of them holds, such as 16GiB.")
    ] = None,
    no_compile: Annotated[
        bool, Option("--no-compile", help="Trust the cost model, and compile nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Choose a mesh and each layer's partition, for devices that need not be here."""
    with command(as_json) as result:
        from singax.planner.check import compare_plans
        from singax.planner.job_lines import plan_lines

        job = source.load()
        limit = job.cluster.memory if memory is None else _size(memory)
        plans = compare_plans(job, devices, limit, compiles=not no_compile)
        chosen = plans["chosen"].plan
        result.update(_described(plans["chosen"]), paste=plan_lines(job, chosen))
        result["layers"] = [
            {"name": work.node.name, "partition": partition, "stage": work.stage, **_costs(cost)}
            for work, partition, cost in chosen.layers
        ]
        result["pure"] = {k: _described(v) for k, v in plans.items() if k != "chosen"}
        _print_layers(chosen)
        _print_plans(plans, limit)
        print(f"\n{result['paste']}")


def _size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from singax.base.options import Bytes

    try:
        return TypeAdapter[int](Bytes).validate_python(text.strip())
    except ValidationError:
        raise InputError(f'--memory should be a size such as 16GiB, not "{text}"') from None


def _costs(cost: "Cost") -> dict[str, int]:
    return {"flops": int(cost.flops), "bytes_sent": int(cost.sent), "memory": int(cost.memory)}


def _described(checked: "Checked") -> dict[str, Any]:
    plan, compiled = checked.plan, checked.compiled
    measured = compiled and {
        "bytes_sent": compiled.sent,
        "memory": compiled.memory,
        "collectives": dict(compiled.collectives),
    }
    return {
        "mesh": {"data": plan.data, "model": plan.model, "stage": plan.stage},
        "shard_state": plan.shard_state,
        "partitions": dict(plan.partitions),
        "estimate": _costs(plan.cost),
        "compiled": measured,
    }


def _print_layers(plan: "Plan") -> None:
    rows = []
    for work, partition, cost in plan.layers:
        if work.node.name in plan.partitions or cost.sent > plan.cost.sent / 100:
            split = partition + " (given)" * bool(work.node.partition)
            split += f", stage {work.stage}" * (plan.stage > 1)
            sizes = map(show_bytes, (work.weights, work.output_size, cost.sent, cost.memory))
            rows.append([work.node.name, work.node.layer.type_name, split, *sizes])
    headings = ["layer", "type", "partition", "weights", "output", "sent", "memory"]
    print_table(headings, rows, range(3, 7))


def _print_plans(plans: Mapping[str, "Checked"], limit: int | None) -> None:
    rows = []
    for name, checked in plans.items():
        plan, compiled = checked.plan, checked.compiled
        mesh = f"{plan.data}x{plan.model}" + f", {plan.stage} stages" * (plan.stage > 1)
        sizes = [plan.cost.sent, plan.cost.memory]
        sizes += [compiled.sent, compiled.memory] if compiled else []
        over = "too large" * (limit is not None and max(sizes[1::2]) > limit)
        label = name if name == "chosen" else f"all {name}"
        cells = [label, mesh + ", sharded state" * plan.shard_state, show_count(plan.cost.flops)]
        rows.append([*cells, *map(show_bytes, sizes), over])
    measured = ["compiled: sent", "memory"] * (len(rows[0]) > 6)
    print()
    print_table(
        ["plan", "data x model", "FLOPs", "sent", "memory", *measured, ""], rows, range(2, 7)
    )
    print("FLOPs, sent and memory are those of one device in one step.")
    if compiled := plans["chosen"].compiled:
        kinds = (f"{kind} {show_bytes(size)}" for kind, size in compiled.collectives.items())
        print(f"The chosen plan's collectives: {', '.join(kinds) or 'none'}.")
