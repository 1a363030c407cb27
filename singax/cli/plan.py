"""``singax plan``: choosing data parallelism, tensor parallelism and FSDP for a job."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from singax.base.errors import InputError
from singax.base.units import show_bytes, show_count
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table

if TYPE_CHECKING:
    from singax.planner.check import CheckedPlan
    from singax.sharding.costs import Cost
    from singax.sharding.planner import Plan


@reads_job
def plan(
    source: JobSource,
    devices: Annotated[int, Option(metavar="N", min=1, max=2**20, help="The number of devices.")],
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Each device's memory, such as 16GiB.")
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
        limit = job.cluster.memory if memory is None else _parse_memory(memory)
        plans = compare_plans(job, devices, limit, compiles=not no_compile)
        chosen = plans["chosen"].plan
        result.update(_plan_json(plans["chosen"]), paste=plan_lines(job, chosen))
        result["layers"] = [
            {
                "name": layer.node.name,
                "partition": partition,
                "stage": layer.stage,
                **_cost_json(cost),
            }
            for layer, partition, cost in chosen.layers
        ]
        result["pure"] = {k: _plan_json(v) for k, v in plans.items() if k != "chosen"}
        _print_layers(chosen)
        _print_plans(plans, limit)
        print(f"\n{result['paste']}")


def _parse_memory(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from singax.base.options import Bytes

    try:
        return TypeAdapter[int](Bytes).validate_python(text.strip())
    except ValidationError:
        raise InputError(f'--memory should be a size such as 16GiB, not "{text}"') from None


def _cost_json(cost: "Cost") -> dict[str, int]:
    return {"flops": int(cost.flops), "bytes_sent": int(cost.sent), "memory": int(cost.memory)}


def _plan_json(checked: "CheckedPlan") -> dict[str, Any]:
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
        "estimate": _cost_json(plan.cost),
        "compiled": measured,
    }


def _print_layers(plan: "Plan") -> None:
    """Print the layers that have parameters or send more than 1% of the plan's bytes."""
    rows = []
    for layer, partition, cost in plan.layers:
        if layer.node.name in plan.partitions or cost.sent > plan.cost.sent / 100:
            split = f"{partition} (given)" if layer.node.partition else partition
            if plan.stage > 1:
                split += f", stage {layer.stage}"
            sizes = map(
                show_bytes, (layer.weight_bytes, layer.output_bytes, cost.sent, cost.memory)
            )
            rows.append([layer.node.name, layer.node.layer.type_name, split, *sizes])
    headings = ["layer", "type", "partition", "weights", "output", "sent", "memory"]
    print_table(headings, rows, range(3, 7))


def _plan_row(name: str, checked: "CheckedPlan", limit: int | None) -> list[str]:
    plan, compiled = checked.plan, checked.compiled
    mesh = f"{plan.data}x{plan.model}"
    if plan.stage > 1:
        mesh += f", {plan.stage} stages"
    if plan.shard_state:
        mesh += ", sharded state"
    sizes, memory = [plan.cost.sent, plan.cost.memory], plan.cost.memory
    if compiled:
        sizes += [compiled.sent, compiled.memory]
        memory = max(memory, compiled.memory)
    label = name if name == "chosen" else f"all {name}"
    note = "too large" if limit is not None and memory > limit else ""
    return [label, mesh, show_count(plan.cost.flops), *map(show_bytes, sizes), note]


def _print_plans(plans: Mapping[str, "CheckedPlan"], limit: int | None) -> None:
    headings = ["plan", "data x model", "FLOPs", "sent", "memory"]
    if compiled := plans["chosen"].compiled:
        headings += ["compiled: sent", "memory"]
    rows = [_plan_row(name, checked, limit) for name, checked in plans.items()]
    print()
    print_table([*headings, ""], rows, range(2, 7))
    print("FLOPs, sent and memory are those of one device in one step.")
    if compiled:
        kinds = (f"{kind} {show_bytes(size)}" for kind, size in compiled.collectives.items())
        print(f"The chosen plan's collectives: {', '.join(kinds) or 'none'}.")
