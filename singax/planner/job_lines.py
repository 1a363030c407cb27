"""Formatting a parallelism plan as YAML lines to paste into the job file."""

import re
from collections import defaultdict

from singax.base.position import Position
from singax.job import Job
from singax.prepare.plan import planned
from singax.sharding.planner import Plan

_ONE_LINE_ENTRY = re.compile(r"(\s*- +\{[^#]*?),? *\}\s*(#.*)?")


def plan_lines(job: Job, plan: Plan) -> str:
    """The YAML that applies a plan to a job: the ``cluster`` keys, and each layer line that changes.

    If a change does not fit one line, as when the uses of a block differ, the whole net is given.
    """
    lines = ["cluster:", f"  mesh: {plan.mesh}"]
    if plan.shard_state:
        lines.append("  shard_state: true")
    changed = planned(job, plan)
    changes: dict[Position | None, set[str | None]] = defaultdict(set)
    for before, after in zip(job.net, changed.net, strict=True):
        changes[before.position].add(after.partition if after != before else None)
    edits = [_edited_line(at, found) for at, found in changes.items() if found != {None}]
    if None in edits:
        net = re.search(r"^net:\n(?:[- ].*\n)+", changed.to_yaml(), re.MULTILINE)
        assert net
        lines += ["# in place of the sections net and blocks:", net[0].rstrip()]
    elif edits:
        lines += ["net:  # only these lines change", *map(str, edits)]
    return "\n".join(lines)


def _edited_line(at: Position | None, partitions: set[str | None]) -> str | None:
    """A layer's line in the job file with ``partition`` added, or None if one line cannot say it."""
    entry = _ONE_LINE_ENTRY.fullmatch(at.text or "") if at and at.line else None
    if not entry or len(partitions) > 1 or entry[1].count("{") != entry[1].count("}") + 1:
        return None
    return f"{entry[1]}, partition: {next(iter(partitions))}}}  # in place of {at}"
