"""``singax convert``: write a Transformers, Caffe or SINGA model as a singax folder."""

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
        str | None,
        Option(
            metavar="H,W",
            help="Stretch images to this, then cut out the middle. For hf:NAME, the input's size.",
        ),
    ] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The names of the classes, one on each line.")
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="REV", help="For hf:NAME: a branch, tag or commit.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as a short job.yaml with its weights.

    JOB is hf:NAME for a model on huggingface.co, a Transformers folder, or a Caffe or SINGA file.
    """
    with command(as_json) as result:
        from singax.inference.conversion import Preprocessing, convert
        from singax.inference.model_conversion import convert_model
        from singax.pretrained.hub import is_model

        order: Any = channel_order and channel_order.lower()
        if order not in (None, "bgr", "rgb"):
            raise InputError(f'--channel-order takes bgr or rgb, not "{channel_order}"')
        preprocessing = Preprocessing(
            None if mean is None else _parse_mean(mean),
            None if scale is None else _parse_scale(scale),
            order,
            None if size is None else whole_numbers(size, "--size"),
        )
        if is_model(source.job):
            own = {"mean": mean, "scale": scale, "channel-order": order}
            _refuse_flags(source, own)
            net = convert_model(source.job, out, revision, preprocessing.size, classes)
        elif revision:
            raise InputError("--revision is for a model on huggingface.co, written as hf:NAME")
        elif re.fullmatch(r"[\w-]+/[\w.-]+", source.job) and not Path(source.job).parent.exists():
            hint = f"for a model on huggingface.co, write hf:{source.job}"
            raise InputError(f"{source.job} does not exist", hint=hint)
        else:
            net = convert(source.load(), out, preprocessing, classes)
        count = sum(math.prod(parameter.shape) for parameter in net.parameters.values())
        result.update(job=str(out / "job.yaml"), parameters=count)
        print(f"wrote {out / 'job.yaml'}, with {count:,} parameters")


def _refuse_flags(source: JobSource, own: dict[str, Any]) -> None:
    """Refuse the flags that describe a Caffe or SINGA model, for one that describes itself."""
    given = [f"--{name}" for name, value in own.items() if value is not None]
    if flags := given + [word.partition("=")[0] for word in source.argv()[1:]]:
        hint = "convert it as it is, then edit its job.yaml or give the flag to `singax train`"
        raise InputError(f"{flags[0]} cannot be used to convert a pretrained model", hint=hint)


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
