"""The mutants: edits to a job's bytes, to its lines and words, or to the keys of its parts."""

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from caffe_files import mutated
from mutations import mutant
from pydantic import BaseModel, ValidationError

from singax.base.registry import Registry
from singax.job.sections.net import ENTRY_KEYS, Entry
from singax.job.sections.train import TrainSection

_VALUES = [
    *[0, 1, 1, 2, 2, 3, 7, -1, 0.5, 1e-30, 1e30, 2**31 - 1, True, True, False, None],
    *["x", "y", "logits", "loss", "test", "first", "same", "mean", "rows.npz", "images"],
    *[[], [1], [2, 2], [0, 1], [3, 1, 2], [-1], ["x"], ["x", "y"], ["logits", "logits"], {}],
]
_NUMBERS = b"0 1 1 2 3 5 7 12 13 100 -1 0.5 1e-30 1e30 2147483647".split()
_OUTSIDE = re.compile(rb"""[\s:"'\[{,](/|~|\.\.)""")
"""The start of a path that leaves the campaign's folder."""


def draw_mutant(original: Path, seed: str) -> bytes:
    """A mutant of a job file, which names no file outside its folder."""
    rng, content = random.Random(seed), original.read_bytes()
    while True:
        kind = rng.random()
        if kind < 0.1:
            changed = mutated(content, np.random.default_rng(rng.getrandbits(64)))
        elif kind < 0.35:
            changed = mutant(content.decode(), rng).encode()
        elif kind < 0.5 or original.suffix != ".yaml":
            changed = _with_changed_number(content, rng)
        else:
            changed = _with_changed_key(content, rng, valid=kind > 0.6)
        if changed != content and not _OUTSIDE.search(changed):
            return changed


def _with_changed_number(content: bytes, rng: random.Random) -> bytes:
    start, end = rng.choice(list(re.finditer(rb"(?<=[ \[])\d[\d.e-]*", content))).span()
    return content[:start] + rng.choice(_NUMBERS) + content[end:]


def _with_changed_key(content: bytes, rng: random.Random, *, valid: bool) -> bytes:
    """Set one of the keys that a part has, even one that the file leaves out, or change its type.

    Args:
        valid: Whether to prefer a value that the part accepts, so that the job gets further.
    """
    job = yaml.safe_load(content)
    part, registry = rng.choice([*_parts(job), (job["train"], None)])
    if registry is None:
        keys = set(TrainSection.model_fields)
    else:
        # Some sources download their data, so a source keeps its type.
        if registry.kind != "source" and rng.random() < 0.4:
            part["type"] = rng.choice(sorted(registry))
            for key in part.keys() - {"type", *ENTRY_KEYS, *registry[part["type"]].model_fields}:
                del part[key]
        keys = set(registry[part["type"]].model_fields)
        if registry.kind == "layer" and rng.random() < 0.3:
            keys = ENTRY_KEYS - {"repeat"}
    if keys:
        key, model = rng.choice(sorted(keys)), registry[part["type"]] if registry else TrainSection
        for value in rng.sample(_VALUES, len(_VALUES)):
            part[key] = value
            if not valid or _accepts(model if key in model.model_fields else Entry, part):
                break
    return yaml.safe_dump(job, sort_keys=False, default_flow_style=None).encode()


def _accepts(model: type[BaseModel], part: dict[str, Any]) -> bool:
    keys = {field.alias or name for name, field in model.model_fields.items()}
    try:
        model.model_validate({key: value for key, value in part.items() if key in keys})
    except ValidationError:
        return False
    except Exception:  # the campaign should find this
        return True
    return True


def _parts(value: Any) -> Iterator[tuple[dict[str, Any], Registry[Any]]]:
    """Each mapping with a registered ``type``, and its registry."""
    if isinstance(value, dict):
        yield from ((value, r) for r in Registry.families.values() if value.get("type") in r)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _parts(item)
