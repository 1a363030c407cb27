"""``singax convert``: write a Caffe or SINGA model as a singax folder."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from singax.base.errors import InputError
from singax.cli.options import AsJson, JobSource, reads_job, whole_numbers
from singax.cli.output import command

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


@reads_job
def convert(
    source: JobSource,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the job and its weights.")],
    mean: Annotated[
        str | None,
        Option(
            metavar="N,N,N|FILE",
            help="Subtract this, in the net's channel order, or a .binaryproto or .npy image.",
        ),
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="N", help="Then multiply by this: 0.017, or 1/255.")
    ] = None,
    channel_order: Annotated[
        str | None, Option(metavar="bgr|rgb", help="How the net takes pixels, which are 0 to 255.")
    ] = None,
    size: Annotated[
        str | None, Option(metavar="H,W", help="Stretch images to this, then cut out the middle.")
    ] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The names of the classes, one on each line.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a Caffe or SINGA model as a short job.yaml with its weights."""
    with command(as_json) as result:
        from singax.inference.conversion import Preprocessing, convert

        order: Any = channel_order and channel_order.lower()
        if order not in (None, "bgr", "rgb"):
            raise InputError(f'--channel-order takes bgr or rgb, not "{channel_order}"')
        preprocessing = Preprocessing(
            None if mean is None else _parse_mean(mean),
            None if scale is None else _parse_scale(scale),
            order,
            None if size is None else whole_numbers(size, "--size"),
        )
        net = convert(source.load(), out, preprocessing, classes)
        count = sum(math.prod(parameter.shape) for parameter in net.parameters.values())
        result.update(job=str(out / "job.yaml"), parameters=count)
        print(f"wrote {out / 'job.yaml'}, with {count:,} parameters")


def _parse_mean(text: str) -> Path | tuple[float, ...]:
    """The value of ``--mean``: a list of numbers, or else the path of a mean image."""
    parts = re.split(r"\s*,\s*|\s+", text.strip("[]() "))
    numbers = all(re.fullmatch(_NUMBER, part) for part in parts)
    return tuple(map(float, parts)) if numbers else Path(text).absolute()


def _parse_scale(text: str) -> float:
    """The value of ``--scale``: a number, or a fraction such as ``1/255``."""
    match = re.fullmatch(rf"({_NUMBER})(?:/({_NUMBER}))?", text.strip())
    if not match or not float(match[1]) or not float(match[2] or 1):
        raise InputError(
            f'--scale takes a number other than 0, such as 0.017 or 1/255, not "{text}"'
        )
    return float(match[1]) / float(match[2] or 1)
