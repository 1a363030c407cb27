"""``singax check``: validate a job against its data, and list its layers, sizes and memory."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from singax.compiler import Net
from singax.graph import Node
from singax.job import Job
from singax.job.sections.origin import is_imported
from singax.job.sections.params import Rule, matched
from singax.layers.layer import Phase
from singax.prepare import PreparedJob, prepare
from singax.prepare.buckets import fixing_layer
from singax.prepare.warm_start import frozen_and_unloaded, initial_weights
from singax.profiling.memory import estimate_memory
from singax.profiling.nodes import node_calls
from singax.training.loader import Loader
from singax.training.state import abstract_state


@dataclass(frozen=True)
class LayerRow:
    """One layer's row in the table of ``singax check``.

    Attributes:
        flops: The FLOPs of the forward pass's products, for one example.
        kernel: The kernel that runs the layer in training, or the layer that it is fused into.
    """

    name: str
    type: str
    inputs: list[str]
    shape: list[int] | None
    parameters: int
    flops: int
    kernel: str


@dataclass(frozen=True)
class RuleRow:
    """What one rule of ``params`` matched.

    Attributes:
        label: Its place in the job, such as ``params.0``, or ``pretrained`` for a model's ``lr_mult``.
        rule: The rule, as the stored job has it.
        matched: The names of the parameters, which together hold ``parameters`` values.
        overrides: The settings that it replaces in layers, such as ``fc.bias.lr_mult``.
    """

    label: str
    rule: dict[str, Any]
    selector: str
    matched: list[str]
    parameters: int
    overrides: list[str]


@dataclass(frozen=True)
class LengthSummary:
    """How training batches rows of different lengths.

    Attributes:
        mean: The mean length of a training row, and ``longest`` the greatest.
        batches: For each length that the first epoch's batches are cut to, their number.
        padding: The share of those batches' positions that hold no token.
        fixed_by: The layer that keeps every batch at the full length, if one does.
    """

    mean: float
    longest: int
    batches: dict[int, int]
    padding: float
    fixed_by: str | None


@dataclass(frozen=True)
class Overview:
    """What ``singax check`` reports about a valid job.

    Attributes:
        rows: The size of each data set.
        fields: The shape of each data field in a batch.
        flops: Of the forward pass, for one example.
        memory: The estimated bytes of one training step on one device, by their use.
        lengths: For rows of different lengths, how they are batched. The shapes, FLOPs and memory
            are then those of the longest batch.
    """

    name: str | None
    rows: dict[str, int]
    fields: dict[str, list[int]]
    steps: int
    layers: list[LayerRow]
    parameters: int
    trainable_parameters: int
    flops: int
    memory: dict[str, int]
    frozen_and_unloaded: list[str]
    lengths: LengthSummary | None
    rules: list[RuleRow]


def check_job(job: Job) -> Overview:
    """Do everything that training does before its first step, write nothing, and describe the job.

    An imported net, or one that only declares its data's shapes, need not have a loss. The weights
    of a model on the hub are not downloaded.
    """
    prepared = prepare(job, trains=job.has_loss or not (is_imported(job.origin) or job.lacks_data))
    started = job._opened.run_schema(job.data)
    loaded = initial_weights(job, prepared.net, models="none" if started else "folders")
    return _overview(prepared, frozen_and_unloaded(job, prepared.net, loaded))


def _overview(prepared: PreparedJob, unloaded: list[str]) -> Overview:
    net, data = prepared.net, prepared.data
    kernels, rows = _kernels(net), prepared.job.train.rows_per_part
    seen: dict[tuple[str, Any], LayerRow] = {}
    for phase, wired in net.phases.items():
        for node in wired:
            if (key := (node.name, node.phases)) not in seen:
                seen[key] = _row(net, node, phase, rows, kernels if phase == "train" else {})
    sets = {"train": data.train, "validation": data.validation, **data.tests}
    sizes = {name: math.prod(parameter.shape) for name, parameter in net.parameters.items()}
    trainable = sum(size for name, size in sizes.items() if not net.parameters[name].frozen)
    return Overview(
        name=prepared.job.name,
        rows={name: len(dataset) for name, dataset in sets.items() if dataset is not None},
        fields={name: list(spec.shape) for name, spec in net.fields.items()},
        steps=prepared.total_steps,
        layers=list(seen.values()),
        parameters=sum(sizes.values()),
        trainable_parameters=trainable,
        flops=sum(signature.flops for signature in net.signatures["train"].values()) // rows,
        memory=estimate_memory(prepared, abstract_state(prepared)),
        frozen_and_unloaded=unloaded,
        lengths=_length_summary(prepared),
        rules=[_rule_row(rule, net) for rule in prepared.job.params],
    )


def _rule_row(rule: Rule, net: Net) -> RuleRow:
    names, overrides = matched(rule, net.parameters), []
    for name in names:
        parameter = net.parameters[name]
        assert parameter.owner
        own = parameter.owner.options(name.rpartition(".")[2]).model_dump(exclude_defaults=True)
        overrides += [f"{name}.{key}" for key in own if parameter.ruled_by.get(key) == rule.key]
    values = sum(math.prod(net.parameters[name].shape) for name in names)
    return RuleRow(rule.label, rule.options.to_dict(), rule.selector, names, values, overrides)


def _length_summary(prepared: PreparedJob) -> LengthSummary | None:
    buckets, net = prepared.buckets, prepared.net
    if buckets is None or prepared.job.lacks_data:
        return None
    rows = Loader(prepared).row_numbers(np.arange(prepared.steps_per_epoch))
    cuts, own = buckets.of_rows(rows).max(1), buckets.row_lengths
    return LengthSummary(
        mean=float(own.mean()),
        longest=int(own.max()),
        batches=dict(sorted(Counter(cuts.tolist()).items())),
        padding=float(1 - own[rows].mean() / cuts.mean()),
        fixed_by=node.subject if (node := fixing_layer(net, buckets)) else None,
    )


def _row(net: Net, node: Node, phase: Phase, rows: int, kernels: dict[str, str]) -> LayerRow:
    signature = net.signatures[phase][node.name]
    own = [p for name, p in signature.parameters.items() if not node.options(name).share]
    return LayerRow(
        name=node.name,
        type=node.layer.type_name,
        inputs=list(node.inputs),
        shape=None if node.measures else list(signature.outputs[0].shape),
        parameters=sum(math.prod(parameter.shape) for parameter in own),
        flops=signature.flops // rows,
        kernel=kernels.get(node.name, ""),
    )


def _kernels(net: Net) -> dict[str, str]:
    """The kernel that each layer runs on in training, by the layer's name."""
    found, traced = dict[str, str](), dict[Any, str]()
    for call in node_calls(net):
        if call.kind not in traced:
            with net.kernels.recording() as choices:
                jax.eval_shape(call.function, *call.arguments)
            traced[call.kind] = ", ".join(dict.fromkeys(choice.kernel for choice in choices))
        first, *fused = call.node.covers
        found |= {first: traced[call.kind]} | dict.fromkeys(fused, f"in {first}")
    return found
