"""Counting the bytes that a compiled program's collectives send, from its HLO text."""

import functools
import math
import re
from collections import Counter

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("
)
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def bytes_sent(hlo: str, devices: int) -> dict[str, int]:
    """The bytes that one device sends in one call of an HLO program, by kind of collective.

    Collectives are assumed to use ring algorithms, and a loop's body counts once for each trip.
    """
    computations = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[3] for match in computations}

    @functools.cache
    def sent_in(name: str) -> Counter[str]:
        sent: Counter[str] = Counter()
        for line in bodies.get(name, "").splitlines():
            # Metadata holds the names of layers, which may look like anything.
            line = re.sub(r'\bop_name="(?:[^"\\]|\\.)*"', "", line)
            if found := _COLLECTIVE.search(line):
                share = _ring_factor(found[2], _group_size(line, devices))
                sent[found[2]] += round(share * _shape_bytes(found[1]))
            trips = int(match[1]) if (match := _TRIPS.search(line)) else 1
            for called in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line))):
                sent.update({kind: trips * size for kind, size in sent_in(called).items()})
        return sent

    return dict(sorted(sent_in(next(match[2] for match in computations if match[1])).items()))


def _ring_factor(kind: str, group: int) -> float:
    """The bytes that each of ``group`` devices sends in a ring collective, per byte of its result."""
    others = (group - 1) / group
    shares = {"all-reduce": 2 * others, "reduce-scatter": group - 1, "collective-permute": 1}
    return shares.get(kind, others)


def _shape_bytes(shapes: str) -> int:
    """The bytes of the arrays in an HLO shape such as ``(f32[10,2], bf16[10])``."""
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in _ARRAY.findall(shapes)
    )


def _group_size(line: str, devices: int) -> int:
    """The number of devices in each replica group of the collective on one line of HLO."""
    # XLA writes groups as lists, as [groups,size]<=[...], or as axes of a mesh.
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if meshed := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", meshed[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", meshed[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return devices
