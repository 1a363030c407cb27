"""Exporting a saved model as a program (ONNX, StableHLO) or as weights (safetensors, Caffe).

Each format's writer is imported only when it is asked for, since training needs none of them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax

from singax.base.errors import InputError
from singax.base.files import write_file
from singax.compiler.net import merge_adapters
from singax.inference.saved_model import SavedModel
from singax.runs.weights import safetensors_bytes

_PROGRAM_SUFFIXES = (".onnx", ".stablehlo")
EXPORT_SUFFIXES = (*_PROGRAM_SUFFIXES, ".safetensors", ".caffemodel")
_SECOND_FILES = {".onnx": ".data", ".stablehlo": ".json"}
"""What a format adds to the output's name for the second file that it may write."""


def export_model(
    model: SavedModel, path: Path, layers: Sequence[str] | None = None, *, float64: bool = False
) -> list[Path]:
    """Write a model in the format that the path's suffix names, and return the files written.

    Args:
        layers: The outputs of an exported program; by default the net's predictions.
        float64: See `Run.export`.
    """
    suffix = path.suffix.lower()
    model.prepare_output(path)
    net, params = merge_adapters(model.net, model.params)
    model = replace(model, net=net, params=params)
    if suffix in _PROGRAM_SUFFIXES:
        model.prepare_output(path.with_name(path.name + _SECOND_FILES[suffix]))
        return _write_program(model, path, model.output_names(layers), float64)
    if layers:
        raise InputError(
            f"a {suffix} file holds all the weights and has no outputs, so layers cannot be chosen",
            hint="leave them out, or export .onnx or .stablehlo",
        )
    if float64:
        raise InputError(f"float64 is for inputs and outputs, and a {suffix} file has only weights")
    _write_weights(model, path)
    return [path]


def _write_program(
    model: SavedModel, path: Path, layers: Sequence[str], float64: bool
) -> list[Path]:
    from singax.exporters.onnx import write_onnx
    from singax.exporters.stablehlo import write_stablehlo
    from singax.inference.export.tracing import trace_model

    write = write_onnx if path.suffix.lower() == ".onnx" else write_stablehlo
    return write(trace_model(model, layers, float64=float64), path)


def _write_weights(model: SavedModel, path: Path) -> None:
    arrays = jax.device_get({**model.params, **model.state})
    if path.suffix.lower() == ".caffemodel":
        from singax.exporters.caffemodel import caffemodel_bytes

        content = caffemodel_bytes(model.net, model.job.origin, arrays)
    else:
        metadata = {"step": str(model.step), "checkpoint": model.checkpoint}
        content = safetensors_bytes(arrays, metadata)
    write_file(path, content)
