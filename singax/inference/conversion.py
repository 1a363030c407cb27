"""``singax convert``: saving an imported model with the preprocessing that its files leave out."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.notices import note
from singax.base.position import Position
from singax.compiler import Net
from singax.data.encodings.channels_first import ChannelOrder
from singax.data.readers.mean_files import read_mean
from singax.data.sources.synthetic import Declared
from singax.importers.builder import table
from singax.importers.classifier_loss import with_classifier_loss
from singax.importers.request import Shape
from singax.inference.converted import check_empty, save_model
from singax.job import Job, build_net, job_data
from singax.job.load import build_job
from singax.job.overlay import with_override
from singax.prepare.warm_start import initial_weights

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Preprocessing:
    """How images become a net's input: ``(pixels - mean) * scale``, with pixels in 0..255.

    Attributes:
        mean: One value, a value for each channel, or the file of a mean image.
        size: The height and width to resize images to, before the centre crop.
    """

    mean: Path | tuple[float, ...] | None = None
    scale: float | None = None
    channel_order: ChannelOrder | None = None
    size: Shape | None = None


def convert(
    job: Job, folder: Path, preprocessing: Preprocessing, classes: Path | None = None
) -> Net:
    """Write an imported job and its weights as a converted folder, and return its net.

    Args:
        classes: A text file with the name of one class on each line.
    """
    check_empty(folder)
    overrides = _preprocessing_overrides(job, preprocessing)
    if classes:
        overrides["data.class_names"] = classes, "--classes"
    document = job.document
    for key, (value, flag) in overrides.items():
        document = with_override(document, (key, value), Problems(), flag)
    job = with_classifier_loss(build_job(lambda _: document))
    schema = job_data(job).schema
    net = build_net(job, schema)
    check_class_count(net, len(schema.class_names))
    weights = initial_weights(job, net)
    if net.parameters and not weights:
        log.warning("without --weights, the model is untrained")
    save_model(folder, job, weights, schema)
    return net


def _preprocessing_overrides(job: Job, given: Preprocessing) -> dict[str, tuple[Any, str]]:
    """The job keys that the preprocessing flags set, each with its value and the flag to blame."""
    if given == Preprocessing():
        return {}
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
    overrides: dict[str, tuple[Any, str]] = {}
    if transforms:
        if job.data.transforms:
            note("--mean and --scale replace all of the file's own preparation")
        overrides["data.transforms"] = transforms, "--mean, --scale"
    order, size = _image_format(job, source, given)
    if order:
        overrides["data.train.pixels"] = order, "--channel-order"
    if size:
        overrides["data.train.size"] = size * 2 if len(size) == 1 else size, "--size"
    return overrides


def _image_format(
    job: Job, source: Declared, given: Preprocessing
) -> tuple[ChannelOrder | None, Shape | None]:
    """The channel order and the size to resize images to, inferred where no flag gives them."""
    shape, order, size = next(iter(source.fields.values())), given.channel_order, given.size
    if len(shape) == 3 and shape[0] in (1, 3) and order is None:
        order = source.pixels or ("rgb" if job.origin and job.origin.format != "caffe" else "bgr")
        if shape[0] == 3:
            note(f"the channels are taken to be {order}; --channel-order changes that")
    if order and size is None and isinstance(given.mean, Path):
        # The mean image was computed before the crop, so it has the size of the resized images.
        mean_size = read_mean(given.mean).shape[1:]
        size = mean_size if mean_size > shape[1:] else None
    return order, size


def check_class_count(net: Net, count: int) -> None:
    """Refuse a list of class names whose length matches none of the net's outputs."""
    layers = [net.phases["test"].resolve(name).partition(":")[0] for name in net.predictions()]
    shapes = [output.shape for name in layers for output in net.signatures["test"][name].outputs]
    sizes = [max(shape[1], 2) for shape in shapes if len(shape) > 1]
    if count and count not in sizes:
        scores = " or ".join(map(str, dict.fromkeys(sizes))) or "no"
        raise InputError(f"--classes names {count} classes, and the net gives {scores} scores")
