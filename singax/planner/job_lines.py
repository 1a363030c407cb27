"""The lines that put a plan into a job file."""

import re
from collections import defaultdict

from singax.base.position import Position
from singax.job import Job
from singax.prepare.plan import planned
from singax.sharding.planner import Plan

_ONE_LINE_ENTRY = re.compile(r"(\s*- +\{[^#]*?),? *\}\s*(#.*)?")


def plan_lines(job: Job, plan: Plan) -> str:
    """The keys for ``cluster``, and each layer's line that changes.

    Where a change is not that of one line, as when the uses of a block differ, they hold the net.
    """
    lines = ["cluster:", f"  mesh: {plan.mesh}", *["  shard_state: true"] * plan.shard_state]
    changed = planned(job, plan)
    changes: dict[Position | None, set[str | None]] = defaultdict(set)
    for before, after in zip(job.net, changed.net, strict=True):
        changes[before.position].add(after.partition if after != before else None)
    edits = [_edited(at, found) for at, found in changes.items() if found != {None}]
    if None in edits:
        net = re.search(r"^net:\n(?:[- ].*\n)+", changed.to_yaml(), re.MULTILINE)
        assert net
        return "\n".join([*lines, "# in place of the sections net and blocks:", net[0].rstrip()])
    return "\n".join([*lines, *["net:  # only these lines change"] * bool(edits), *map(str, edits)])


def _edited(at: Position | None, partitions: set[str | None]) -> str | None:
    entry = _ONE_LINE_ENTRY.fullmatch(at.text or "") if at and at.line else None
    if not entry or len(partitions) > 1 or entry[1].count("{") != entry[1].count("}") + 1:
        return None
    return f"{entry[1]}, partition: {next(iter(partitions))}}}  # in place of {at}"
