"""Warnings about losses and metrics that do not suit their labels, or each other."""

import logging
from collections.abc import Iterator

from singax.base.errors import Problem
from singax.compiler import Net
from singax.data import Data, Schema, Transform
from singax.data.transforms.base import random_moves
from singax.data.transforms.cutout_mixup import Mixup
from singax.data.transforms.normalization import Normalise
from singax.graph import Node
from singax.graph.tasks import Tasks, source
from singax.job import Job
from singax.job.sections.origin import block_prefix, is_imported
from singax.layers import Conv, Dense, Loss, NllLoss, SigmoidLoss, SoftmaxLoss
from singax.layers.metrics import ClassMetric
from singax.layers.targets import is_distribution

log = logging.getLogger("singax")

Finding = tuple[str, str]
"""A cause and its hint."""


def warn_of_labels(job: Job, data: Data, net: Net) -> None:
    """Warn of each loss whose inputs are not what it takes, and of metrics at odds with a loss."""
    train = net.phases["train"]
    losses = [node for node in train if isinstance(node.layer, Loss) and len(node.inputs) == 2]
    found = [(loss, each) for loss in losses for each in _unsuited(loss, job, data, net)]
    found += [(loss, each) for loss in losses for each in _other_classes(loss, job, data, net)]
    found += _without_multilabel_form(net)
    if not is_imported(job.origin):  # an imported job has the settings of its original
        metrics = {node.name: node for graph in net.phases.values() for node in graph}.values()
        found += [(node, each) for node in metrics for each in _counts_ignored(node, losses)]
    for node, (cause, hint) in found:
        log.warning("%s", Problem(f"{node.subject}: {cause}", node.position, hint=hint))


def _other_classes(loss: Node, job: Job, data: Data, net: Net) -> Iterator[Finding]:
    """A pretrained classifier whose classes, or their order, are not those of the data."""
    scores, target = (source(net.phases["train"], name) for name in loss.inputs)
    ours = data.schema.fields[target].classes if target in data.schema.fields else None
    for block, origin in job.origin.models.items() if job.origin and ours else ():
        if ours and scores == f"{block_prefix(block)}logits":
            from singax.pretrained.model import Model

            theirs = Model.from_texts(origin.files, origin.head).class_names or ours
            numbered = list(ours) == list(map(str, range(len(theirs))))
            if not numbered and [n.lower() for n in ours] != [n.lower() for n in theirs]:
                shown = [", ".join(names[:8]) for names in (ours, theirs)]
                cause = "the data's classes ({}) take the place of the model's ({})".format(*shown)
                yield cause, "if they do not correspond, train a new dense layer as the classifier"


def _unsuited(loss: Node, job: Job, data: Data, net: Net) -> Iterator[Finding]:
    graph, layer, schema = net.phases["train"], loss.layer, data.schema
    scores, target = (source(graph, name) for name in loss.inputs)
    before = graph.by_name.get(scores)
    if isinstance(layer, NllLoss) and before and type(before.layer) in (Dense, Conv):
        yield f'it takes probabilities, and "{scores}" gives logits', "use softmax_loss"
    if target not in schema.fields or target == schema.input_name:
        return
    if any(isinstance(t, Normalise) and target in t.targets(schema) for t in job.data.transforms):
        cause = f"{target} is normalised, so results and predictions are in its standard deviations"
        yield cause, f"leave {target} out of the transform; a table has `standardise` for labels"
    if isinstance(layer, Loss) and layer.predicts == "values":
        yield from _unmoved_coordinates(target, job, schema)
    if isinstance(layer, SoftmaxLoss | NllLoss) and schema.fields[target].role == "labels":
        one_hot = target in schema.summaries and schema.summaries[target].is_one_hot
        if not one_hot and is_distribution(*net.signatures["train"][loss.name].inputs):
            cause = f"it takes one class a row, and rows of {target} have several labels or none"
            yield cause, "use sigmoid_loss"
    elif isinstance(layer, SigmoidLoss) and target not in schema.transformed:
        yield from _outside_zero_to_one(target, layer.ignore, data)
        mixed = target == "y" and any(isinstance(t, Mixup) for t in job.data.transforms)
        if mixed and layer.ignore is not None and schema.fields[target].role == "labels":
            cause = f"mixup blends the label {layer.ignore} with others, and then it is not ignored"
            yield cause, "remove mixup"


def _unmoved_coordinates(target: str, job: Job, schema: Schema) -> Iterator[Finding]:
    """Find a target of pairs of numbers, as boxes and key points are, whose image moves at random."""
    field, image = schema.raw[target], schema.input_name
    if field.role != "values" or target in job.data.roles or len(field.shape) not in (1, 2):
        return
    pairs = field.shape[-1] % 2 == 0 if len(field.shape) == 1 else field.shape[-1] in (2, 4)
    moving = random_moves(job.data.transforms, schema)
    # A transform that overrides this method may adjust the target itself.
    moving = [t for t in moving if type(t).apply_to_others is Transform.apply_to_others]
    if pairs and moving:
        name = moving[0].type_name
        yield (
            f"{name} moves {image}, and {target} stays, which is wrong for boxes or key points",
            f"if {target} holds positions, remove {name}; if not, give data "
            f"`roles: {{{target}: values}}`",
        )


def _outside_zero_to_one(target: str, ignore: int | None, data: Data) -> Iterator[Finding]:
    """Find a floating-point target that is no probability. Integers are checked as labels."""
    if data.schema.fields[target].dtype.kind != "f" or target not in data.schema.summaries:
        return
    for _, values in data.train.chunks(target):
        if len(odd := values[((values < 0) | (values > 1)) & (values != ignore)]):
            hint = "write labels as 0 and 1, do not standardise them, or set ignore"
            yield f"its targets should be from 0 to 1, and {target} holds {odd[0]:g}", hint
            return


def _without_multilabel_form(net: Net) -> list[tuple[Node, Finding]]:
    tasks, found = Tasks(net.phases, net.signatures, net.fields, net.targets), {}
    for phase, graph in net.phases.items():
        for node in graph:
            what = node.layer.single_label_only if isinstance(node.layer, ClassMetric) else None
            if what and tasks.task(node, phase) == "multilabel":
                cause = f"{what} is for one class a row, so it has no meaning for several labels"
                found[node.name] = node, (cause, "use f1 or auc, or set task: multiclass")
    return list(found.values())


def _counts_ignored(node: Node, losses: list[Node]) -> Iterator[Finding]:
    if not isinstance(node.layer, ClassMetric) or node.layer.ignore is not None:
        return
    ignored = {getattr(loss.layer, "ignore", None) for loss in losses if loss.inputs == node.inputs}
    if len(ignored) == 1 and (label := ignored.pop()) is not None:
        yield f"it counts the label {label}, which the loss ignores", f"give it ignore: {label}"
