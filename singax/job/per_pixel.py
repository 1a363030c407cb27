"""Checking the guess of which fields move with the image against the net that reads them."""

import logging
from collections.abc import Mapping

from singax.base.errors import Problem, Problems
from singax.compiler import Net
from singax.data import Data, Schema
from singax.data.schema import PerPixel, batch_specs
from singax.data.transforms.base import followers, random_moves
from singax.data.transforms.cutout_mixup import Mixup
from singax.data.transforms.per_pixel import find_per_pixel
from singax.data.transforms.pipeline import with_per_pixel
from singax.graph.node import Node, producer
from singax.job.job import Job
from singax.layers import DiceLoss, InfogainLoss, Loss, NllLoss, SoftmaxLoss
from singax.layers.targets import is_binary, is_distribution

log = logging.getLogger("singax")


def settle_per_pixel(job: Job, data: Data) -> Schema:
    """The data's schema, with the per-pixel fields that suit the job's net.

    A schema that was stored without any gets them here, unless they would change its shapes.
    """
    section, schema = job.data, data.schema
    grids = [name for name, field in schema.raw.items() if len(field.shape) > 1]
    if len(grids) < 2 or not any(t.geometric or isinstance(t, Mixup) for t in section.transforms):
        return schema
    if schema.per_pixel is not None:
        return _suited_to_net(job, schema)
    found, problems = find_per_pixel({}, section.transforms, schema, data.train), Problems()
    with problems.gather():
        moved = _suited_to_net(job, with_per_pixel(section.transforms, schema, found))
        net = _net(job, moved)
        if net and found.keys() & _targets(net) and _shapes(moved) == _shapes(schema):
            return moved
    return schema


def _suited_to_net(job: Job, schema: Schema) -> Schema:
    """Leave in place the guessed fields that the net cannot take moved, or takes for no map."""
    transforms, found = job.data.transforms, dict(schema.per_pixel or {})
    doubtful = found.keys() - job.data.roles.keys()
    if net := _net(job, schema):
        maps = _feature_maps(net, schema.input_name)
        doubtful &= {name for name, loss in _targets(net).items() if not _reads_map(loss, maps)}
    if doubtful:
        fewer = with_per_pixel(
            transforms, schema, {n: found[n] for n in found if n not in doubtful}
        )
        if other := _net(job, fewer):
            net, schema = other, fewer
    if net is None:
        return schema
    _warn_of_unmoved(job, schema, net, doubtful)
    read = {n: _as_read(net, n, field) for n, field in (schema.per_pixel or {}).items()}
    return with_per_pixel(transforms, schema, read)


def _shapes(schema: Schema) -> dict[str, tuple[int, ...]]:
    return {name: field.shape for name, field in schema.fields.items()}


def _net(job: Job, schema: Schema) -> Net | None:
    """The job's net on these fields, or None if it has mistakes, which are reported later."""
    net = Net(job.net, batch_specs(schema.fields, job.train.rows_per_part), problems=Problems())
    return net if net.complete else None


def _targets(net: Net) -> dict[str, Node]:
    """The loss that has each data field as its target."""
    losses = (n for n in net.phases["train"] if isinstance(n.layer, Loss) and len(n.inputs) > 1)
    return {node.inputs[1]: node for node in losses if node.inputs[1] in net.fields}


def _feature_maps(net: Net, image: str) -> set[str]:
    """The image, and the layers that it reaches without being flattened to a vector."""
    maps = {image}
    for node in (node for node in net.phases["train"] if not node.measures):
        outputs = net.signatures["train"][node.name].outputs
        if maps.intersection(map(producer, node.inputs)) and any(o.ndim > 2 for o in outputs):
            maps.add(node.name)
    return maps


def _reads_map(loss: Node, maps: set[str]) -> bool:
    return producer(loss.inputs[0]) in maps


def _warn_of_unmoved(job: Job, schema: Schema, net: Net, doubtful: set[str]) -> None:
    """Warn of a target that may have a value for each pixel, and stays while the image moves."""
    image, maps = schema.input_name, _feature_maps(net, schema.input_name)
    moving = random_moves(job.data.transforms, schema)
    for name, loss in _targets(net).items():
        shape = schema.raw[name].shape
        suspect = name in doubtful or (_reads_map(loss, maps) and sum(n > 1 for n in shape) > 1)
        missed = [t for t in moving if name not in followers(t, schema)]
        if not suspect or not missed or name == image or job.data.roles.get(name) == "values":
            continue
        remedy = f"give data `roles: {{{name}: mask}}`"
        if missed[0].fields:
            remedy = f"add {name} to the transform's `fields`"
        problem = Problem(
            f"{missed[0].type_name} moves {image}, and its target {name}, {list(shape)}, stays",
            job.at("data", "transforms"),
            hint=f"if it has a value for each pixel, {remedy}; if not, `roles: {{{name}: values}}`",
        )
        log.warning("%s", problem)


def _as_read(net: Net, name: str, field: PerPixel) -> PerPixel:
    """Add the label that all readers of a mask ignore, and the classes that its loss tells apart."""
    if field.role != "mask":
        return field
    readers = [node.layer for node in net.phases["train"] if name in node.inputs]
    ignored = {getattr(layer, "ignore", None) for layer in readers}
    found: Mapping[str, int | None] = {"ignore": ignored.pop() if len(ignored) == 1 else None}
    if loss := _targets(net).get(name):
        scores, labels = net.signatures["train"][loss.name].inputs[:2]
        indices = isinstance(loss.layer, SoftmaxLoss | NllLoss | InfogainLoss | DiceLoss)
        indices = indices and not is_distribution(scores, labels) and not is_binary(scores)
        classes = scores.shape[1 if loss.channels == "first" else -1]
        found = {**found, "classes": classes if indices else None}
    return field.model_copy(update=found)
