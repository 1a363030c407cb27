"""ONNX rules for JAX's calls, branches and loops."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from singax.exporters.onnx.rules.shapes import arange
from singax.exporters.onnx.tensors import Body, constant, multi_output_node, placeholder
from singax.exporters.onnx.translation import Equation, rule, translate, translate_function
from singax.exporters.onnx.views import View, view


@rule("jit", "closed_call", "checkpoint", "remat2", "composite", folds=True)
@rule("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", folds=True)
def _call(equation: Equation, *operands: View) -> list[View]:
    key = next(key for key in ("jaxpr", "call_jaxpr", "call") if key in equation.params)
    return translate(equation.params[key], operands)


@rule("platform_index", folds=True)
def _platform(equation: Equation) -> View:
    """Resolve ``platform_index`` to the branch that suits any platform, or else to the CPU's."""
    branches = list(equation.params["platforms"])
    on_cpu = (i for i, names in enumerate(branches) if "cpu" in names)
    return view(constant(branches.index(None) if None in branches else next(on_cpu, 0), np.int32))


@rule("cond", folds=True)
def _branch(equation: Equation, index: View, *operands: View) -> list[View]:
    """Translate ``cond`` by computing every branch and selecting one result, as `jax.vmap` does."""
    results = [translate(branch, operands) for branch in equation.params["branches"]]
    return [
        translate_function(lax.select_n, index, *cases)[0] for cases in zip(*results, strict=True)
    ]


def _placeholders(like: Sequence[View], *, stacked: bool = False) -> list[View]:
    """Loop-body inputs shaped like these views, without the leading axis if ``stacked``."""
    return [view(placeholder(x.shape[1:] if stacked else x.shape, x.dtype)) for x in like]


def _body(inputs: Sequence[View], outputs: Sequence[View]) -> Body:
    return Body(tuple(x.tensor for x in inputs), tuple(y.full() for y in outputs))


@rule("scan", folds=True)
def _scan(equation: Equation, *operands: View) -> list[View]:
    given = equation.params
    if "ft_in" in given:  # newer releases of JAX group the operands in place of counting them
        first, carried, _ = map(len, given["ft_in"].unpack())
    else:
        first, carried = given["num_consts"], given["num_carry"]
    fixed, start = operands[:first], operands[first : first + carried]
    sequences = operands[first + carried :]
    # ONNX takes the number of iterations from a sequence, so there must be one.
    scanned = sequences or [view(arange(given["length"], np.int32))]
    inputs = _placeholders(start) + _placeholders(scanned, stacked=True)
    outputs = translate(given["jaxpr"], [*fixed, *inputs[: carried + len(sequences)]])
    shapes = [variable.aval.shape for variable in equation.outvars]
    settings = {"num_scan_inputs": len(scanned), "body": _body(inputs, outputs)}
    if given["reverse"]:
        counts = {"input": len(scanned), "output": len(outputs) - carried}
        settings |= {f"scan_{side}_directions": (1,) * n for side, n in counts.items() if n}
    results = zip(shapes, (y.dtype for y in outputs), strict=True)
    return list(
        map(
            view,
            multi_output_node("Scan", [x.full() for x in (*start, *scanned)], results, **settings),
        )
    )


@rule("while", folds=True)
def _while(equation: Equation, *operands: View) -> list[View]:
    given = equation.params
    first, second = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
    start = operands[second:]

    def condition(carry: Sequence[View]) -> list[View]:
        return translate(given["cond_jaxpr"], [*operands[:first], *carry])

    loop_control = [view(constant(np.iinfo(np.int64).max)), *condition(start)]
    inputs = _placeholders([*loop_control, *start])
    carry = translate(given["body_jaxpr"], [*operands[first:second], *inputs[2:]])
    body, results = _body(inputs, [*condition(carry), *carry]), [(x.shape, x.dtype) for x in start]
    return list(
        map(
            view,
            multi_output_node(
                "Loop", [x.full() for x in (*loop_control, *start)], results, body=body
            ),
        )
    )
