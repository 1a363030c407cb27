"""Writing a trained model in the format that a file's suffix names."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from singax.base.errors import InputError
from singax.base.files import replacing, writing
from singax.runs.weights import safetensors_bytes

if TYPE_CHECKING:
    from singax.inference.run import Run

EXPORT_SUFFIXES = (".onnx", ".stablehlo", ".safetensors", ".caffemodel")


def export_run(run: "Run", path: Path, layers: Sequence[str] | None = None) -> list[Path]:
    """Write a program that computes ``layers``, or the weights alone. Returns the files written.

    Each format's writer is imported when it is asked for, since training needs none of them.
    """
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".stablehlo"):
        from singax.exporters.onnx import write_onnx
        from singax.exporters.stablehlo import write_stablehlo
        from singax.inference.portable import portable_run

        write = write_onnx if suffix == ".onnx" else write_stablehlo
        return write(portable_run(run, run.output_names(layers)), path)
    if layers:
        raise InputError(
            f"a {suffix} file holds all the weights and has no outputs, so layers cannot be chosen",
            hint="leave them out, or export .onnx or .stablehlo",
        )
    arrays = jax.device_get({**run.params, **run.state})
    if suffix == ".caffemodel":
        from singax.importers.caffe.weights import caffemodel_bytes

        content = caffemodel_bytes(run.net, run.job.origin, arrays)
    else:
        content = safetensors_bytes(arrays, {"step": str(run.step), "checkpoint": run.checkpoint})
    with writing(path), replacing(path) as scratch:
        scratch.write_bytes(content)
    return [path]
