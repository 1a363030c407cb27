"""``train.init_from``: matching stored arrays to a net's, by name."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problems, import_extra, suggest
from singax.base.files import display_path
from singax.compiler import Net
from singax.job import Job
from singax.job.sections import InitFrom, StoredName
from singax.runs.weights import read_weights

log = logging.getLogger("singax")

_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


def initial_weights(job: Job, net: Net) -> dict[str, np.ndarray]:
    """The arrays that the job starts from. What was loaded, skipped and left fresh is logged."""
    source, problems = job.train.init_from, Problems()
    if source is None:
        return {}
    with problems.gather(job.at("train", "init_from"), "train.init_from"):
        stored = read_weights(source.path or _downloaded(str(source.hub)))
        shapes = {name: parameter.shape for name, parameter in net.parameters.items()}
        shapes |= {name: state.shape for name, state in net.state.items() if not state.carry}
        sources = _sources(source, list(shapes), list(stored))
        loaded = {}
        for name, theirs in sources.items():
            with problems.gather(job.at("train", "init_from"), "train.init_from"):
                owner = net.phases["train"].by_name.get(name.rpartition(".")[0])
                table = owner is not None and owner.layer.type_name.endswith("embed")
                torch_order = source.layout == "torch" and not table
                loaded[name] = _fitted(name, shapes[name], theirs, stored[theirs.name], torch_order)
    problems.check()
    used = {theirs.name for theirs in sources.values()}
    log.info("starting from %s", source.hub or display_path(source.path or ""))
    log.info("  loaded: %s", _listed(loaded))
    log.info("  left fresh: %s", _listed(name for name in shapes if name not in loaded))
    log.info("  skipped in the file: %s", _listed(name for name in stored if name not in used))
    return loaded


def _sources(source: InitFrom, ours: list[str], stored: list[str]) -> dict[str, StoredName]:
    """The stored array for each of our names that has one."""
    for pattern in [*source.fresh, *source.map]:
        if not any(_match(pattern, name) is not None for name in ours):
            raise InputError(f'"{pattern}" matches nothing in the net', hint=suggest(pattern, ours))
    found = {}
    for name in ours:
        if any(_match(pattern, name) is not None for pattern in source.fresh):
            continue
        mapped = _mapped(source, name)
        theirs = mapped or StoredName(name=name)
        if source.layout == "torch":
            theirs = StoredName(name=_torch_name(theirs.name), transpose=theirs.transpose)
        if theirs.name in stored:
            found[name] = theirs
        elif mapped:
            hint = suggest(theirs.name, stored)
            raise InputError(
                f'{name} is mapped to "{theirs.name}", which the file lacks', hint=hint
            )
    if not found:
        raise InputError(
            "no name in the file is a name in the net",
            detail=f"the file has {_listed(stored[:6])}, ...\nthe net has {_listed(ours[:6])}, ...",
            hint="name the layers alike, or give a map",
        )
    return found


def _match(pattern: str, name: str) -> tuple[str, ...] | None:
    """What each ``*`` stands for. A layer's or block's name matches all that is in it."""
    expression = "(.*?)".join(map(re.escape, re.split(r"\*+", pattern)))
    match = re.fullmatch(expression + "([./].*|)", name)
    return match.groups() if match else None


def _mapped(source: InitFrom, name: str) -> StoredName | None:
    for pattern, target in source.map.items():
        if (parts := _match(pattern, name)) is not None:
            first, *pieces = target.name.split("*")
            filled = first + "".join(
                part + piece for part, piece in zip(parts, pieces, strict=False)
            )
            return StoredName(name=filled + parts[-1], transpose=target.transpose)
    return None


def _torch_name(name: str) -> str:
    layer, dot, short_name = name.replace("/", ".").rpartition(".")
    return layer + dot + _TORCH_NAMES.get(short_name, short_name)


def _fitted(
    name: str, shape: tuple[int, ...], theirs: StoredName, array: np.ndarray, torch_order: bool
) -> np.ndarray:
    if torch_order and array.ndim > 1:
        array = array.transpose(*range(2, array.ndim), 1, 0)
    if theirs.transpose and array.ndim > 1:
        array = array.swapaxes(-1, -2)
    if array.shape != shape:
        raise InputError(
            f"{name} is {list(shape)}, and the stored {theirs.name} is {list(array.shape)}",
            hint=f'to train it anew, add fresh: ["{name.rpartition(".")[0]}"], or rename the layer',
        )
    if array.dtype.kind in "SUOcMm" or not np.isfinite(array.astype(np.float32)).all():
        raise InputError(f"the stored {theirs.name} holds values that are not finite numbers")
    return array.astype(np.float32)


def _listed(names: Iterable[str]) -> str:
    """Names grouped by layer: ``fc1.{weight,bias}``."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layer, dot, short_name = name.rpartition(".")
        layers.setdefault(layer + dot, []).append(short_name)
    groups = [k + (v[0] if len(v) == 1 else "{" + ",".join(v) + "}") for k, v in layers.items()]
    return " ".join(groups) or "nothing"


def _downloaded(model: str) -> Path:
    hub = import_extra("huggingface_hub", "hub", "init_from.hub")
    try:
        return Path(hub.hf_hub_download(model, "model.safetensors"))
    except Exception as error:  # its HTTP library's errors come through too
        raise InputError(
            f"cannot fetch model.safetensors of {model} from huggingface.co",
            detail=str(error).partition("\n")[0],
            hint="check the name, or download the file elsewhere and give its path",
        ) from None
