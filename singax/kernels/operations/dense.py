"""The dense layer's matrix product, whose native kernels other operations reuse."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import epilogue
from singax.kernels.operations.epilogue import Activation

# With fewer rows, packing the weights takes longer than XLA's whole product.
_MIN_ROWS = 2


def operation(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation | None,
    gate: Array | None,
    transposed: bool,
    needed: Array | None,
) -> Operation:
    """Describe a call of `Kernels.dense`. Rows where ``needed`` is false may be left out."""
    y = (*x.shape[:-1], weight.shape[0 if transposed else -1])

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        fits = weight.ndim == 2 and shapes_match((bias, y[-1:]), (residual, y), (gate, y))
        if library and fits and library.decoding and prod(shape[:-1]) == 1:
            yield Candidate("matvec", partial(_matvec, library, activation, transposed, y), 0)
        elif library and fits and (prod(shape[:-1]) >= _MIN_ROWS or library.fixed_weights):
            cost = prod(shape) * library.vectors(y[-1]) / 2
            yield Candidate("native", _native(library, activation, transposed), cost)

    # Stored runs know a product without these four by a key that leaves them out.
    rest: tuple[Array | None, ...]
    rest = () if residual is None and gate is None else (residual, gate)
    rest = rest if needed is None else (residual, gate, needed)
    specs = BY_BATCH, REPLICATED, REPLICATED, *(BY_BATCH for _ in rest)
    plain = partial(reference, activation=activation)
    if transposed:
        plain = partial(plain, transposed=True)
    return Operation(
        "dense", plain, (x, weight, bias, *rest), candidates, specs, integers=(needed,)
    )


def reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    gate: Array | None = None,
    needed: Array | None = None,
    *,
    activation: Activation | None,
    transposed: bool = False,
) -> Array:
    """The reference form, in plain JAX."""
    return epilogue.reference(
        x @ (weight.mT if transposed else weight), bias, residual, activation, gate
    )


def _native(library: Library, activation: Activation | None, transposed: bool) -> Any:
    def forward(x: Array, weight: Array, bias: Array | None, *rest: Any, saving: bool) -> Any:
        residual, gate, needed = (*rest, None, None, None)[:3]
        shape = (*x.shape[:-1], weight.shape[0 if transposed else 1])
        results = [shape, shape if saving and epilogue.needs_input(activation, gate) else None]
        operands = [x, weight, bias, residual, gate, needed]
        y, z = _project(library, operands, results, activation, transposed)
        # Of the residual, the backward pass needs to know only whether there was one.
        added = None if residual is None else ()
        return y, (x, weight, bias, epilogue.saved(activation, y, z, gate), added, gate, needed)

    def backward(saved: Any, dy: Array) -> tuple[Array | None, ...]:
        x, weight, bias, z, added, gate, needed = saved
        dz, dbias, dgate = epilogue.gradient(library, dy, bias, activation, z, gate)
        dx = input_gradient(library, dz, weight, needed, transposed)
        left, right = (dz, x) if transposed else (x, dz)
        dweight = weight_gradient(library, left, right, needed)
        return dx, dweight, dbias, None if added is None else dz, dgate

    return differentiable(forward, backward)


def _matvec(
    library: Library, activation: Activation | None, transposed: bool, y: Shape, *operands: Any
) -> Array:
    """A product with one row, which reads the weight once, as it is stored."""
    options = {"transposed": transposed, **epilogue.attribute(activation)}
    return library.call("matvec", (*operands, None, None)[:5], [y], **options)[0]


def affine(library: Library, x: Array, weight: Array, bias: Array | None) -> Array:
    """Compute ``x @ weight + bias`` natively."""
    shape = (*x.shape[:-1], weight.shape[1])
    return _project(library, [x, weight, bias, None, None, None], [shape, None])[0]


def packed(library: Library, weight: Array, transposed: bool = False) -> Array:
    """``weight``, or its transpose, in the layout that a product reads: ``[vectors, in, lanes]``.

    Leading axes of ``weight`` count as rows.
    """
    rows, columns = prod(weight.shape[:-1]), weight.shape[-1]
    depth, units = (columns, rows) if transposed else (rows, columns)
    shape = library.vectors(units), depth, library.lanes
    return library.call("pack_matrix", [weight], [shape], transpose=transposed)[0]


def input_gradient(
    library: Library,
    dy: Array,
    weight: Array,
    needed: Array | None = None,
    transposed: bool = False,
) -> Array:
    """The gradient of a dense layer's input: ``dy @ weight.T``, or if ``transposed`` ``dy @ weight``."""
    shape = (*dy.shape[:-1], weight.shape[1 if transposed else 0])
    operands = [dy, weight, None, None, None, needed]
    return _matmul(library, operands, [shape, None], transpose_b=not transposed)[0]


def weight_gradient(library: Library, x: Array, dy: Array, needed: Array | None = None) -> Array:
    """The gradient of a dense layer's weight: ``x.T @ dy``, with leading axes flattened to rows."""
    shape = (x.shape[-1], dy.shape[-1])
    return _matmul(library, [x, dy, None, None, None, needed], [shape, None], transpose_a=True)[0]


def _project(
    library: Library,
    operands: list[Any],
    results: list[Shape | None],
    activation: Activation | None = None,
    transposed: bool = False,
) -> Any:
    """A product whose second operand is a weight, and so can be packed ahead of time."""
    if not library.fixed_weights:
        return _matmul(library, operands, results, activation, transpose_b=transposed)
    x, weight, *rest = operands
    operands = [x, packed(library, weight, transposed), *rest]
    return _matmul(library, operands, results, activation, packed=True)


def _matmul(
    library: Library,
    operands: list[Array | None],
    results: list[Shape | None],
    activation: Activation | None = None,
    **flags: Any,
) -> Any:
    flags = {"transpose_a": False, "transpose_b": False, "packed": False} | flags
    return library.call("matmul", operands, results, **flags, **epilogue.attribute(activation))
