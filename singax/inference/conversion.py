"""``singax convert``: another system's model, with what its deploy file leaves unsaid."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.compiler import Net
from singax.data.encodings.channels_first import ChannelOrder
from singax.data.readers.mean_files import read_mean
from singax.data.sources.synthetic import Declared
from singax.importers.completion import with_classifier_loss
from singax.importers.translation import Shape, table
from singax.inference.converted import check_free, fitted_schema, save_model
from singax.job import Job, build_net
from singax.job.load import build_job
from singax.job.overlay import with_override
from singax.prepare.warm_start import initial_weights

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Preparation:
    """The net gets ``(pixels - mean) * scale``, with pixels from 0 to 255 in ``channel_order``."""

    mean: Path | tuple[float, ...] | None = None
    scale: float | None = None
    channel_order: ChannelOrder | None = None
    size: Shape | None = None


def convert(job: Job, folder: Path, preparation: Preparation, classes: Path | None = None) -> Net:
    """Write the job and its first weights as a folder that stands alone, and return its net."""
    check_free(folder)
    changes = _changes(job, preparation) if preparation != Preparation() else {}
    if classes:
        changes["data.class_names"] = classes, "--classes"
    document = job.document
    for key, (value, flag) in changes.items():
        document = with_override(document, (key, value), Problems(), flag)
    job = with_classifier_loss(build_job(lambda _: document))
    schema = fitted_schema(job)
    net = build_net(job, schema)
    _check_classes(net, len(schema.class_names))
    weights = initial_weights(job, net)
    if net.parameters and not weights:
        log.warning("without --weights, the model is untrained")
    save_model(folder, job, weights, schema)
    return net


def _changes(job: Job, given: Preparation) -> dict[str, tuple[Any, str]]:
    """Each key that says it, with its value and its flag."""
    if not isinstance(source := job.data.train, Declared):
        raise InputError(
            "--mean, --scale, --channel-order and --size are for a net without data",
            job.at("data"),
            hint="this net's data says how it is prepared; convert its deploy file, or leave them out",
        )
    transforms = []
    if given.mean is not None:
        key = "path" if isinstance(given.mean, Path) else "value"
        transforms.append(table(Position("--mean"), type="mean", **{key: given.mean}))
    if given.scale is not None:
        transforms.append(table(Position("--scale"), type="scale", factor=given.scale))
    changes: dict[str, tuple[Any, str]] = {}
    if transforms:
        if job.data.transforms:
            log.info("note: --mean and --scale replace all of the file's own preparation")
        changes["data.transforms"] = transforms, "--mean, --scale"
    row, order, size = next(iter(source.fields.values())), given.channel_order, given.size
    if len(row) == 3 and row[0] in (1, 3) and order is None:
        order = source.pixels or ("rgb" if job.origin and job.origin.format != "caffe" else "bgr")
        if row[0] == 3:
            log.info("note: the channels are taken to be %s; --channel-order changes that", order)
    if order and size is None and isinstance(given.mean, Path):
        # The mean was computed before the crop, so it has the size that images were brought to.
        stored = read_mean(given.mean).shape[1:]
        size = stored if stored != row[1:] and stored >= row[1:] else None
    if order:
        changes["data.train.pixels"] = order, "--channel-order"
    if size:
        changes["data.train.size"] = size * 2 if len(size) == 1 else size, "--size"
    return changes


def _check_classes(net: Net, count: int) -> None:
    ends = [net.phases["test"].resolve(name).partition(":")[0] for name in net.predictions()]
    shapes = [output.shape for end in ends for output in net.signatures["test"][end].outputs]
    sizes = [max(shape[1], 2) for shape in shapes if len(shape) > 1]
    if count and count not in sizes:
        scores = " or ".join(map(str, dict.fromkeys(sizes))) or "no"
        raise InputError(f"--classes names {count} classes, and the net gives {scores} scores")
