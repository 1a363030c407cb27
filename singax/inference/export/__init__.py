"""Exporting a saved model as a program (ONNX, StableHLO), as weights, or for Transformers.

Each format's writer is imported only when it is asked for, since training needs none of them.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax

from singax.base.errors import InputError, suggest
from singax.base.files import write_file
from singax.compiler.net import merge_adapters
from singax.inference.saved_model import SavedModel
from singax.prepare.heads import describe_calibration
from singax.runs.weights import safetensors_bytes

log = logging.getLogger("singax")

_PROGRAM_SUFFIXES = (".onnx", ".stablehlo")
EXPORT_SUFFIXES = (*_PROGRAM_SUFFIXES, ".safetensors", ".caffemodel")
FORMATS = ("transformers", *(suffix[1:] for suffix in EXPORT_SUFFIXES))
_SECOND_FILES = {".onnx": ".data", ".stablehlo": ".json"}
"""What a format adds to the output's name for the second file that it may write."""


def export_model(
    model: SavedModel,
    path: Path,
    layers: Sequence[str] | None = None,
    *,
    float64: bool = False,
    format: str | None = None,
) -> list[Path]:
    """Write a model in a format, by default that of the path's suffix; return the files written.

    Args:
        layers: The outputs of an exported program; by default the net's predictions.
        float64: See `Run.export`.
    """
    if format == "transformers":
        if float64:
            raise InputError("float64 is for a program's inputs, and this folder has only weights")
        from singax.inference.export.model_folder import export_folder

        _warn_of_calibration(model)
        return export_folder(model, path, layers)
    suffix = _checked_suffix(model, path, format)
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
    _warn_of_calibration(model)
    _write_weights(model, path)
    return [path]


def _warn_of_calibration(model: SavedModel) -> None:
    if stated := model.stated_calibration:
        cause = "a file of weights holds no calibration or threshold, so apply them to its logits"
        log.warning("%s", "\n  ".join([cause, *describe_calibration(stated)]))


def _checked_suffix(model: SavedModel, path: Path, format: str | None) -> str:
    if format is not None and format not in FORMATS:
        raise InputError(f'there is no format "{format}"', hint=suggest(format, FORMATS))
    suffixes = (f".{format}",) if format else EXPORT_SUFFIXES
    if path.suffix.lower() in suffixes:
        return path.suffix.lower()
    pretrained = format is None and model.job.origin and model.job.origin.models
    raise InputError(
        f"cannot write {path}: its suffix should be {' or '.join(suffixes)}",
        hint="for a folder that Transformers loads, add --format transformers"
        if pretrained
        else None,
    )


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
