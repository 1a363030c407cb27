"""Warnings about jobs that train without an error but learn less than they should."""

import logging
import math
from collections.abc import Iterator

import numpy as np

from singax.base.errors import Problem
from singax.compiler import Net
from singax.compiler.net import warn_of_one_row
from singax.data import Data, Dataset
from singax.data.kinds.fields import table_fields
from singax.graph import Node, views
from singax.graph.variables import MAIN_UPDATER
from singax.job import Job
from singax.job.job import updaters_of
from singax.job.sections.origin import block_prefix, is_imported
from singax.layers import (
    Attention,
    AvgPool,
    BatchNorm,
    Conv,
    ConvTranspose,
    Dropout,
    Embed,
    Flatten,
    GroupNorm,
    LayerNorm,
    Mask,
    MaxPool,
    Mvn,
    Reshape,
    Sigmoid,
    SigmoidLoss,
    Softmax,
    SoftmaxLoss,
)
from singax.layers.layer import Layer
from singax.updaters.rules import Adam, Optax, optax_caveats

log = logging.getLogger("singax")

_BUILT_IN_ACTIVATION = {SoftmaxLoss: Softmax, SigmoidLoss: Sigmoid}
_WINDOWED = (Conv, ConvTranspose, MaxPool, AvgPool)
_SAMPLED_ROWS = 256


def warn_of_double_softmax(net: Net) -> None:
    """Warn of a softmax or sigmoid layer before a loss that takes logits: the gradients vanish."""
    layers = net.phases["train"].by_name
    for node in layers.values():
        before = layers.get(node.inputs[0]) if type(node.layer) in _BUILT_IN_ACTIVATION else None
        while before and type(before.layer) in (Dropout, Flatten, Reshape):
            before = layers.get(before.inputs[0])
        if before and type(before.layer) is _BUILT_IN_ACTIVATION.get(type(node.layer)):
            kind = before.layer.type_name
            cause = f'{node.subject}: it applies a {kind} itself, and "{before.name}" has done so'
            log.warning(
                "%s", Problem(cause, node.position, hint=f'let it read "{before.inputs[0]}"')
            )


def warn_of_settings(job: Job, data: Data, net: Net, micro_batches: int) -> None:
    """Warn of the settings that blank a norm layer, or that have no effect or an unlikely one."""
    train, parts = job.train, job.train.accumulate * micro_batches
    if train.batch_size == parts:
        hint = "raise train.batch_size, or use layer_norm"
        cut = f"each batch of {parts} is cut into {parts}; {hint}"
        warn_of_one_row(net, "train", cut if parts > 1 else hint)
    found = [*_norms_of_one_value(net), *_padding_before_windows(net, data.train)]
    found += _unread_columns(job, data, net)
    if not is_imported(job.origin):  # an imported job has the settings of its original
        batches = parts * train.total_steps(max(len(data.train) // train.batch_size, 1))
        found += [*_odd_momentum(net, batches, job), *_idle_settings(job, data)]
        found += default_rate(job, net)
    found += [*_optax_caveats(job, net), *_idle_rules(job, net), *_unfrozen_statistics(net)]
    for problem in found:
        log.warning("%s", problem)


def _unread_columns(job: Job, data: Data, net: Net) -> Iterator[Problem]:
    """Each field that a table's listed columns fill, and that no layer reads."""
    for name, field in table_fields(data.schema.encodings).items():
        lost = [f'"{column.name}"' for column in field.columns if name in column.widths]
        if lost and name not in net.phases["train"].fields:
            shown = ", ".join(lost[:10]) + (", ..." if len(lost) > 10 else "")
            cause = f'no layer reads the field "{name}", which has all or part of {shown}'
            hint = "embed it" if field.size else "join it to the other inputs with concat"
            yield Problem(cause, job.at("net"), hint=f"{hint}, or `drop` those columns")


def default_rate(job: Job, net: Net) -> Iterator[Problem]:
    """Each pretrained transformer that trains at Adam's default rate, which is meant for new layers."""
    if not (job.origin and isinstance(job.updater, Adam)) or "lr" in job.updater.model_fields_set:
        return
    owners = [
        each.owner
        for each in net.parameters.values()
        if each.updater == MAIN_UPDATER and each.lr_mult == 1 and not (each.frozen or each.adapter)
    ]
    attention = [node for node in owners if node and isinstance(node.layer, Attention)]
    for block in job.origin.models:
        if inside := [node for node in attention if node.name.startswith(block_prefix(block))]:
            cause = (
                f'"{block}" trains at the default rate of {job.updater.lr}, '
                "which often undoes what a pretrained transformer has learned"
            )
            hint = "give the entry lr_mult: 0.05 or lora: 8, or state updater.lr"
            yield Problem(cause, inside[0].position, hint=hint)


def _optax_caveats(job: Job, net: Net) -> Iterator[Problem]:
    labels = {rule.key: rule.label for rule in job.params}
    for key, updater in updaters_of(job).items():
        if isinstance(updater, Optax):
            own = {name: each for name, each in net.parameters.items() if each.updater == key}
            label, at = labels.get(key, key), job.at(key.partition(".")[0])
            yield from (Problem(f"{label}: {caveat}", at) for caveat in optax_caveats(updater, own))


def _idle_rules(job: Job, net: Net) -> Iterator[Problem]:
    """The rates and updaters of ``params`` rules that reach no parameter that trains."""
    trained = [each for each in net.parameters.values() if not each.frozen]
    reached = {(key, setting) for each in trained for setting, key in each.ruled_by.items()}
    for rule in job.params:
        for setting in ("lr_mult", "updater"):
            if setting in rule.options.settings and (rule.key, setting) not in reached:
                cause = "all that the rule matches is frozen, or gets another from a later rule"
                yield Problem(f"{rule.label}: {setting} has no effect: {cause}", rule.position)


def _unfrozen_statistics(net: Net) -> Iterator[Problem]:
    """The first batch norm whose parameters a rule freezes, while its statistics still move."""
    for node in net.phases["train"]:
        if isinstance(node.layer, BatchNorm) and not node.frozen:
            names = map(node.stored_name, net.signatures["train"][node.name].parameters)
            own = [net.parameters[name] for name in names]
            if own and all(each.frozen and "frozen" in each.ruled_by for each in own):
                cause = "a rule freezes its parameters, but its running statistics still change"
                hint = "to fix those too, give the layer or its block frozen: true"
                yield Problem(f"{node.subject}: {cause}", node.position, hint=hint)
                return


def _norms_of_one_value(net: Net) -> Iterator[Problem]:
    for node in net.phases["train"]:
        inputs = views.inside(node, net.signatures["train"][node.name].inputs)
        if inputs and _values_in_a_mean(node.layer, inputs[0].shape) == 1:
            cause = "it normalises each value by itself, so its output does not depend on its input"
            yield Problem(f"{node.subject}: {cause}", node.position, hint="remove the layer")


def _values_in_a_mean(layer: Layer, shape: tuple[int, ...]) -> int | None:
    """How many values a per-example norm centres together; None for any other layer."""
    if isinstance(layer, LayerNorm):
        return shape[-1]
    if isinstance(layer, GroupNorm):
        return math.prod(shape[1:]) // layer.groups
    if isinstance(layer, Mvn):
        return math.prod(shape[1:] if layer.across_channels else shape[1:-1])
    return None


def _padding_before_windows(net: Net, rows: Dataset) -> Iterator[Problem]:
    """The first convolution or pool that gets sequences with padding at the front or inside."""
    sources: dict[str, Node] = {}  # for each masked layer, the one that made its mask
    for node in net.phases["train"]:
        source = next((sources[name] for name in node.inputs if name in sources), None)
        if source and isinstance(node.layer, _WINDOWED):
            if _has_gaps(source, rows):
                cause = f'"{source.inputs[-1]}" has padding before real values, which shifts its windows'
                yield Problem(f"{node.subject}: {cause}", node.position, hint="pad at the end")
                return
        elif any(mask is not None for mask in net.signatures["train"][node.name].masks):
            sources[node.name] = source or node


def _has_gaps(source: Node, rows: Dataset) -> bool:
    """Whether the mask that a layer makes from a data field has gaps, in a sample of the rows."""
    layer, field = source.layer, source.inputs[-1]
    if not isinstance(layer, Embed | Mask) or field not in rows.encodings:
        return False
    values = rows.take(np.arange(0, len(rows), len(rows) // _SAMPLED_ROWS + 1), [field])[field]
    valid = values != (layer.padding if isinstance(layer, Embed) else 0)
    return valid.ndim == 2 and bool((valid[:, 1:] > valid[:, :-1]).any())


def _odd_momentum(net: Net, batches: int, job: Job) -> Iterator[Problem]:
    """The first batch norm whose running statistics follow the last batch alone, or hardly move."""
    for node in net.phases["train"]:
        if not isinstance(layer := node.layer, BatchNorm) or node.frozen or layer.debias:
            continue
        momentum, left = layer.momentum, layer.momentum**batches
        if 0 < momentum <= 0.2:
            cause = "its running statistics will be those of about one batch"
            hint = f"PyTorch's momentum of {momentum:g} is {1 - momentum:g} here"
        elif momentum > BatchNorm().momentum and left > 0.1 and not job.train.init_from:
            cause = f"its running statistics will end up {left:.0%} their initial values"
            hint = "lower its momentum, or set debias: true"
        else:
            continue
        yield Problem(f"{node.subject}: {cause}", node.position, hint=hint)
        return


def _idle_settings(job: Job, data: Data) -> Iterator[Problem]:
    train, dropped = job.train, len(data.train) % job.train.batch_size
    tests = train.test_every or train.test_first is not None
    if train.eval_batches and data.validation is None and not tests:
        cause = "train.eval_batches has no effect, since nothing is evaluated before the end"
        yield Problem(cause, job.at("train", "eval_batches"))
    if train.workspace and train.kernels == "reference":
        cause = "train.workspace has no effect on the reference kernels"
        yield Problem(cause, job.at("train", "workspace"))
    if train.wrap_around and train.algorithm.continuous:
        cause = f"train.wrap_around has no effect under {train.algorithm.type_name}"
        yield Problem(cause, job.at("train", "wrap_around"))
    if dropped and not (train.shuffles or train.wrap_around or train.algorithm.continuous):
        cause = f"without shuffling, the last {dropped} training row(s) are never trained on"
        yield Problem(cause, job.at("train", "shuffle"), hint="set train.wrap_around: true")
