"""Exporting a model as StableHLO, serialized by `jax.export`."""

import json
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

from singax.base.errors import InputError, Problem
from singax.base.files import replacing, writing
from singax.exporters.portable import Portable, allowing_float64, scope_of
from singax.layers.layer import Arrays, Spec

PLATFORMS = ("cpu", "cuda", "tpu")
MAX_BYTES = 2**31 - 2**24
"""The most weight bytes that a file holds: it is a flatbuffer, whose offsets are 32 bits."""

_EXPORT_ERRORS = (NotImplementedError, ValueError)


def write_stablehlo(model: Portable, path: Path) -> list[Path]:
    """Write a model as StableHLO, and its metadata as JSON beside it. Returns both paths."""
    if (size := sum(constant.nbytes for constant in model.jaxpr.consts)) > MAX_BYTES:
        raise InputError(
            f"the weights take {size / 2**30:.1f} GiB, and a StableHLO file holds less than 2",
            hint="export .onnx, which then keeps them in a second file, or .safetensors",
        )

    def predict(batch: Arrays) -> Arrays:
        outputs = core.jaxpr_as_fun(model.jaxpr)(*(batch[name] for name in model.inputs))
        return dict(zip(model.outputs, outputs, strict=True))

    try:
        with allowing_float64(model.has_float64):
            content = _serialised(predict, dict(model.inputs))
    except _EXPORT_ERRORS as error:
        found = [p for equation in model.jaxpr.eqns if (p := _equation_problem(model, equation))]
        raise InputError.of(found or [model.problem("", _cause(error))]) from error
    metadata_path = path.with_name(f"{path.name}.json")
    with writing(path), replacing(path) as scratch, replacing(metadata_path) as metadata_scratch:
        scratch.write_bytes(content)
        metadata_scratch.write_text(json.dumps(model.metadata, indent=2) + "\n", "utf-8")
    return [path, metadata_path]


def _serialised(function: Any, *specs: Any) -> bytearray:
    return jax.export.export(jax.jit(function), platforms=PLATFORMS)(*specs).serialize()


def _equation_problem(model: Portable, equation: core.JaxprEqn) -> Problem | None:
    """Export one equation alone, and return why that fails. JAX's error does not locate it."""
    variables = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))

    def alone(_: Arrays, *operands: Any) -> Any:  # the model's inputs give the batch size
        jaxpr = model.jaxpr.jaxpr.replace(
            constvars=[],
            invars=variables,
            outvars=equation.outvars,
            eqns=[equation],
            effects=equation.effects,
            debug_info=model.jaxpr.jaxpr.debug_info.with_unknown_names(),
        )
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*operands)

    avals: list[Any] = [variable.aval for variable in variables]
    try:
        _serialised(alone, dict(model.inputs), *(Spec(a.shape, a.dtype) for a in avals))
    except _EXPORT_ERRORS as error:
        return model.problem(scope_of(equation), _cause(error))
    return None


def _cause(error: Exception) -> str:
    return "it cannot be written as portable StableHLO: " + str(error).partition("\n")[0]
