"""Warm start (``train.init_from``): loading pretrained weights into a net, matched by name."""

import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from singax.base.errors import InputError, Problem, Problems, suggest
from singax.base.files import display_path
from singax.base.notices import note
from singax.compiler import Net
from singax.graph.lora import Adapter, adapters, merged_weights
from singax.graph.node import producer
from singax.job import Job
from singax.job.sections.origin import block_prefix
from singax.job.sections.train import InitFrom, StoredName
from singax.layers import Loss, StopGradient
from singax.layers.initializers import Bilinear, Constant
from singax.layers.lora import is_adapter
from singax.prepare import torch_layout
from singax.runs.weights import MODEL_WEIGHTS, read_adapters, read_weights

log = logging.getLogger("singax")

Arrays = dict[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]
Reach = Literal["all", "folders", "none"]


def initial_weights(job: Job, net: Net, *, quiet: bool = False, models: Reach = "all") -> Arrays:
    """Read the job's ``train.init_from`` weights, keyed by the net's names; empty if it has none.

    Unless ``quiet``, it logs what was loaded, skipped and left to its initializer.

    Args:
        models: Which pretrained models are read. Zeros stand for the weights of the others.
    """
    source, problems = job.train.init_from, Problems()
    if source is None:
        if not quiet:
            _warn_of_unloaded(job, net, ())
        return {}
    shapes = {name: parameter.shape for name, parameter in net.parameters.items()}
    shapes |= {name: state.shape for name, state in net.state.items() if not state.carry}
    by_name, skipped = Arrays(), list[str]()
    with problems.gather(job.at("train", "init_from"), "train.init_from"):
        for pattern in [*source.fresh, *source.map]:
            if not any(_match(pattern, name) is not None for name in shapes):
                hint = suggest(pattern, shapes)
                raise InputError(f'"{pattern}" matches nothing in the net', hint=hint)
        for given in _weight_sources(source):
            found = (
                _read_foreign(given, source, job, net, shapes) if isinstance(given, Path) else None
            )
            arrays, unused = found or _match_by_name(given, source, net, shapes)
            by_name, skipped = by_name | arrays, skipped + unused
        if shapes and not by_name and (skipped or not source.models):
            theirs, ours = _listed(skipped[:6]), _listed(list(shapes)[:6])
            raise InputError(
                "no name in the file is a name in the net",
                detail=f"the file has {theirs}, ...\nthe net has {ours}, ...",
                hint="name the layers alike, or give a map",
            )
    problems.check()
    loaded = _read_models(job, shapes, by_name, models, quiet=quiet) | by_name
    reordered = Arrays()
    if source.layout == "torch":
        torch_layout.warn_of_unconverted(net, by_name)
        reordered = torch_layout.reorder_features(net, by_name) if source.reorder else {}
    elif any(name.endswith(".running_mean") for name in skipped):
        cause = "the file has PyTorch's names, and its weights load without conversion"
        log.warning("%s", Problem(cause, job.at("train", "init_from"), hint="add layout: torch"))
    if not quiet:
        named = [*source.models.values(), *source.paths, *filter(None, [source.hub])]
        shown = [display_path(each) if isinstance(each, Path) else each for each in named]
        log.info("starting from %s", ", ".join(shown) or "arrays")
        pretrained = job.origin and job.origin.models
        log.info("  loaded: %s", f"{len(loaded)} arrays" if pretrained else _listed(loaded))
        fresh = {"LoRA's adapters" if is_adapter(k) else k: None for k in shapes if k not in loaded}
        log.info("  left fresh: %s", _listed(fresh))
        if by_name or not source.models:
            log.info("  skipped in the file: %s", _listed(skipped))
        if reordered:
            note(
                f"reordered from channels first to channels last: {_listed(reordered)}; "
                "if they are in that order already, set init_from.reorder: false"
            )
        _warn_of_unloaded(job, net, loaded)
        _warn_of_unused_initializers(job, net, loaded.keys() - by_name.keys())
    return loaded | reordered


def _warn_of_unused_initializers(job: Job, net: Net, pretrained: Collection[str]) -> None:
    """Warn of each rule whose ``init`` reaches only weights that a pretrained model supplies."""
    for rule in job.params:
        names = [k for k, each in net.parameters.items() if each.ruled_by.get("init") == rule.key]
        if names and all(name in pretrained for name in names):
            cause = (
                "init has no effect: all that the rule matches is loaded from a pretrained model"
            )
            hint = "to start those parameters anew, list them in train.init_from.fresh"
            log.warning("%s", Problem(f"{rule.label}: {cause}", rule.position, hint=hint))


def frozen_and_unloaded(job: Job, net: Net, loaded: Collection[str]) -> list[str]:
    """The arrays that neither load nor train, unless the job says that it means them so.

    It does by ``fresh`` or by a fixed initializer, and without ``init_from`` by any initializer.
    """
    source, names = job.train.init_from, []
    for name, parameter in net.parameters.items():
        owner = parameter.owner
        stated = owner is not None and owner.options(name.rpartition(".")[2]).init is not None
        stated = stated or "init" in parameter.ruled_by
        fixed = isinstance(parameter.init, Constant | Bilinear)
        meant = (stated and fixed) if source else (stated or fixed)
        if (parameter.frozen or parameter.lr_mult == 0) and not meant:
            names.append(name)
    if source is None:
        return names
    names += _behind_stop_gradient(net)
    for node in net.phases["train"]:
        state = net.signatures["train"][node.name].state
        names += [node.stored_name(k) for k, s in state.items() if node.frozen and not s.carry]
    return [k for k in dict.fromkeys(names) if k not in loaded and not _is_fresh(source, k)]


def _behind_stop_gradient(net: Net) -> list[str]:
    """The parameters that reach the losses only through ``stop_gradient`` layers."""
    graph, signatures = net.phases["train"], net.signatures["train"]
    read = {node.name for node in graph if isinstance(node.layer, Loss)}
    trained = set(read)
    for node in reversed(graph.nodes):
        if node.name in read:
            read.update(map(producer, node.inputs))
        if node.name in trained and not isinstance(node.layer, StopGradient):
            trained.update(map(producer, node.inputs))

    def parameters(layers: set[str]) -> list[str]:
        nodes = (node for node in graph if node.name in layers)
        return [node.stored_name(k) for node in nodes for k in signatures[node.name].parameters]

    learning = set(parameters(trained))
    return [name for name in parameters(read) if name not in learning]


def _warn_of_unloaded(job: Job, net: Net, loaded: Collection[str]) -> None:
    if not (names := frozen_and_unloaded(job, net, loaded)):
        return
    cause = f"FROZEN BUT NOT LOADED, so left at their initial values for good: {_listed(names)}"
    hint = "load them with train.init_from, unfreeze them, or state their init under params"
    if job.train.init_from:
        hint = "match their names with init_from.map, unfreeze them, or list them under fresh"
    owner = net.phases["train"].by_name.get(names[0].rpartition(".")[0])
    log.warning("%s", Problem(cause, owner.position if owner else None, hint=hint))


def _weight_sources(source: InitFrom) -> Sequence[Path | Arrays]:
    """The weight files that ``init_from`` names, downloaded if need be, or its in-memory arrays."""
    if isinstance(source.arrays, Mapping):
        return [{name: np.asarray(array) for name, array in source.arrays.items()}]
    if source.hub:
        from singax.pretrained.hub import Repository
        from singax.pretrained.weights import weight_files

        shards = map(read_weights, weight_files(Repository(source.hub)))
        return [{name: array for shard in shards for name, array in shard.items()}]
    if not source.paths and not source.models:
        hint = "arrays from a Python program are not kept in a job file"
        raise InputError("give either path or hub", hint=hint)
    return source.paths


def _read_models(
    job: Job, shapes: Shapes, loaded: Collection[str], reach: Reach, *, quiet: bool
) -> Arrays:
    """Read the weights of the models that ``init_from.models`` names, except the ``loaded`` ones."""
    source, arrays, problems = job.train.init_from, Arrays(), Problems()
    assert source
    for block, name in source.models.items():
        prefix = block_prefix(block)
        own = {k.removeprefix(prefix): v for k, v in shapes.items() if k.startswith(prefix)}
        left_out = {k for k in own if prefix + k in loaded or _is_fresh(source, prefix + k)}
        first = next((node for node in job.net if prefix and node.name.startswith(prefix)), None)
        at = first.position if first else job.at("train", "init_from")
        with problems.gather(at, f'layer "{block}"' if first else "train.init_from"):
            read = reach == "all" or (reach == "folders" and isinstance(name, Path))
            found = _read_model(job, block, name if read else None, own, left_out, quiet)
            arrays |= {prefix + k: array for k, array in found.items()}
    problems.check()
    return arrays


def _read_model(
    job: Job, block: str, name: str | Path | None, shapes: Shapes, left_out: set[str], quiet: bool
) -> Arrays:
    from singax.pretrained.hub import Repository
    from singax.pretrained.matching import load_arrays
    from singax.pretrained.model import Model

    origins = job.origin.models if job.origin else {}
    if block not in origins:
        hint = suggest(block, origins) or "use a model with {type: pretrained, model: NAME}"
        raise InputError(f'origin.models does not describe "{block}"', hint=hint)
    model = Model.from_texts(origins[block].files, origins[block].head)
    wanted = [k for k in shapes if k not in left_out and model.row(k)]
    if name is None or not wanted:
        return {k: np.broadcast_to(np.float32(0), shapes[k]) for k in wanted}
    return load_arrays(Repository(name), model, shapes, left_out, quiet=quiet)


def _read_foreign(
    path: Path, source: InitFrom, job: Job, net: Net, shapes: Shapes
) -> tuple[Arrays, list[str]] | None:
    """Read a Caffe or SINGA weights file: the net's arrays, and the file's unused names.

    Returns None for a file of another format.
    """
    suffixes, system = path.name.lower().split(".")[1:], job.origin and job.origin.format
    if "solverstate" in suffixes:
        raise InputError(
            f"{display_path(path)} is a .solverstate, the history of Caffe's solver, which is not read",
            hint="give the .caffemodel of the same snapshot; the momentum then starts from zero",
        )
    fresh, found = functools.partial(_is_fresh, source), None
    ours = path.is_dir() or path.suffix.lower() in (".npz", ".safetensors")
    if not ours and ("caffemodel" in suffixes or system == "caffe"):
        from singax.importers.caffe.weights import read_caffemodel

        weights = read_caffemodel(path, net, job.origin, fresh)
        found = dict(weights.arrays), list(weights.unused)
    elif job.origin and system == "singa" and not (path / MODEL_WEIGHTS).exists():
        from singax.importers.singa.checkpoints import singa_weights

        found = singa_weights(path, shapes, job.origin, fresh)
    if found and (source.map or source.layout != "singax"):
        raise InputError(
            f"map and layout do not apply to {display_path(path)}, which has its own names"
        )
    return found


def _match_by_name(
    given: Path | Arrays, source: InitFrom, net: Net, shapes: Shapes
) -> tuple[Arrays, list[str]]:
    """Match stored arrays to the net's by name: the net's arrays, and the unused stored names."""
    stored = read_weights(given) if isinstance(given, Path) else given
    if isinstance(given, Path) and any(map(is_adapter, stored)):
        stored = _merge_adapters(stored, read_adapters(given), source, net, shapes)
    sources, loaded, problems = _stored_names(source, list(shapes), list(stored)), {}, Problems()
    for name, theirs in sources.items():
        with problems.gather():
            array = stored[theirs.name]
            if source.layout == "torch":
                owner = net.parameters[name].owner if name in net.parameters else None
                array = torch_layout.from_torch_axes(owner, array, transposed=theirs.transpose)
            loaded[name] = _convert_array(name, shapes[name], theirs, array)
    problems.check()
    used = {theirs.name for theirs in sources.values()}
    unused = [name for name in stored if name not in used]
    halves = filter(is_adapter, unused)
    if lost := [name for name in halves if name.removesuffix("lora_b") + "weight" in used]:
        cause = f"the weights are loaded WITHOUT THEIR LoRA ADAPTERS: {_listed(lost)}"
        hint = "a file does not tell their scale; give the run folder or its export"
        log.warning("%s", Problem(cause, hint=hint))
    return loaded, unused


def _merge_adapters(
    stored: Arrays, theirs: Mapping[str, Adapter], source: InitFrom, net: Net, shapes: Shapes
) -> Arrays:
    """Merge a LoRA run's adapters into its weights, except those that the net can go on training."""
    names = {k: v.name for k, v in _stored_names(source, list(shapes), list(stored)).items()}
    ours, continued = adapters(net.graph), dict[str, bool]()
    for name, weight in names.items():
        own, adapter = ours.get(name), theirs.get(weight)
        alike = own and adapter == (names.get(own.a), names.get(own.b), own.scale)
        fits = bool(own and alike and stored[names[own.a]].shape == shapes[own.a])
        continued[weight] = continued.get(weight, True) and fits
    merged = {weight: adapter for weight, adapter in theirs.items() if not continued.get(weight)}
    if used := [weight for weight in merged if weight in continued]:
        note(f"merged the run's LoRA adapters into its weights: {_listed(used)}")
    return {name: jax.device_get(x) for name, x in merged_weights(stored, merged).items()}


def _is_fresh(source: InitFrom, name: str) -> bool:
    return any(_match(pattern, name) is not None for pattern in source.fresh)


def _stored_names(source: InitFrom, ours: list[str], stored: list[str]) -> dict[str, StoredName]:
    """For each of the net's arrays that is to be loaded, the name under which it is stored."""
    found = {}
    for name in ours:
        if _is_fresh(source, name):
            continue
        mapped = _mapped(source, name)
        theirs = mapped or StoredName(name=name)
        if source.layout == "torch":
            theirs = StoredName(
                name=torch_layout.torch_name(theirs.name), transpose=theirs.transpose
            )
        if theirs.name in stored:
            found[name] = theirs
        elif mapped and not is_adapter(theirs.name):  # mapping a layer asks for no adapters
            hint = suggest(theirs.name, stored)
            raise InputError(
                f'{name} is mapped to "{theirs.name}", which the file lacks', hint=hint
            )
    return found


def _match(pattern: str, name: str) -> tuple[str, ...] | None:
    """Match a name against a glob, and return what each ``*`` stood for and the rest of the name.

    The name of a layer or block matches everything inside it.
    """
    expression = "(.*?)".join(map(re.escape, re.split(r"\*+", pattern)))
    match = re.fullmatch(expression + "([./].*|)", name)
    return match.groups() if match else None


def _mapped(source: InitFrom, name: str) -> StoredName | None:
    """The stored name that ``init_from.map`` gives to one of the net's arrays, if any."""
    for pattern, target in source.map.items():
        if (parts := _match(pattern, name)) is not None:
            first, *pieces = target.name.split("*")
            filled = first + "".join(
                part + piece for part, piece in zip(parts, pieces, strict=False)
            )
            return StoredName(name=filled + parts[-1], transpose=target.transpose)
    return None


def _convert_array(
    name: str, shape: tuple[int, ...], theirs: StoredName, array: np.ndarray
) -> np.ndarray:
    """Transpose a stored array if ``map`` says so, check its shape and values, and cast to float32."""
    if theirs.transpose and array.ndim > 1:
        array = array.swapaxes(-1, -2)
    if array.shape != shape:
        raise InputError(
            f"{name} is {list(shape)}, and the stored {theirs.name} is {list(array.shape)}",
            hint=f'to train it anew, add fresh: ["{name.rpartition(".")[0]}"], or rename the layer',
        )
    if array.dtype.kind in "SUOcMm" or not np.isfinite(array := np.asarray(array, "float32")).all():
        raise InputError(f"the stored {theirs.name} holds values that are not finite numbers")
    return array


def _listed(names: Iterable[str]) -> str:
    """Format parameter names grouped by layer, as in ``fc1.{weight,bias}``."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layer, dot, short_name = name.rpartition(".")
        layers.setdefault(layer + dot, []).append(short_name)
    groups = [k + (v[0] if len(v) == 1 else "{" + ",".join(v) + "}") for k, v in layers.items()]
    return " ".join(groups) or "nothing"
