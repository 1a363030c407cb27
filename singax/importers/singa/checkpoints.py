"""Reading weights for a SINGA net, by param name, from a SINGA checkpoint or another SINGA job's run.

In SINGA a weight is a matrix with a row for each output, unless its layer says ``transpose``.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.importers.request import Shape
from singax.importers.singa.schema import SCHEMA
from singax.job.sections.origin import Origin
from singax.runs.folder import RunFolder
from singax.runs.weights import read_weights

Arrays = dict[str, np.ndarray]

_OTHER_SUFFIXES = (".npz", ".safetensors", ".caffemodel")


def singa_weights(
    path: Path,
    shapes: Mapping[str, Shape],
    origin: Origin,
    fresh: Callable[[str], bool] = lambda _: False,
) -> tuple[Arrays, list[str]] | None:
    """Read the weights that a SINGA checkpoint, or the run of a SINGA job, has for a net.

    Args:
        shapes: The shape of each of the net's arrays.
        origin: The job's ``origin`` section, which gives the SINGA params behind each array.
        fresh: Says, given an array's name, whether to leave it out so that it is trained anew.

    Returns:
        The arrays, and the stored names that the net does not use. None if ``path`` is some other
        kind of weights, which are matched by singax's own names.
    """
    if path.is_dir():
        theirs = RunFolder(path).trained_job().origin
        if theirs is None or theirs.format != "singa" or theirs.params == origin.params:
            return None
        stored = as_singa(read_weights(path), theirs)
    elif path.suffix.lower() in _OTHER_SUFFIXES:
        return None
    else:
        stored = read_checkpoint(path)
    arrays, used, problems = {}, set[str](), Problems()
    for name, parts in origin.params.items():
        if name in shapes and not fresh(name) and any(part in stored for part in parts):
            with problems.gather(Position(display_path(path))):
                arrays[name] = _concatenate_parts(name, shapes[name], stored, origin)
            used.update(parts)
    problems.check()
    return arrays, [name for name in stored if name not in used]


def read_checkpoint(path: Path) -> Arrays:
    """Read the arrays of a SINGA checkpoint file, by param name."""
    with reading(path):
        checkpoint = SCHEMA.read_binary(path, "Checkpoint", "a SINGA checkpoint")
    at = Position(display_path(path))
    if not checkpoint.blob or len(checkpoint.blob) != len(checkpoint.name):
        raise InputError("the file is cut off, damaged or not a SINGA checkpoint", at)
    arrays = {}
    for given, blob in zip(checkpoint.name, checkpoint.blob, strict=True):
        name, shape = given.decode(errors="replace"), list(blob.shape)
        if not 0 < len(shape) <= 8 or min(shape) < 1 or math.prod(shape) != len(blob.data):
            message = f'param "{name}" has {len(blob.data)} values for the shape {shape[:8]}'
            raise InputError(message, at)
        arrays[name] = np.array(blob.data, np.float32).reshape(shape)
    return arrays


def as_singa(arrays: Mapping[str, np.ndarray], origin: Origin) -> Arrays:
    """Convert a run's arrays to SINGA's param names and layout."""
    found = {}
    for name, parts in origin.params.items():
        for part, array in zip(parts, np.split(arrays[name], len(parts), -1), strict=True):
            rows_first = array.transpose(_outputs_first(array.ndim))
            flat = rows_first.reshape(_singa_shape(array.shape))
            found[part] = array if _has_same_layout(name, origin) else flat
    return found


def _concatenate_parts(name: str, shape: Shape, stored: Arrays, origin: Origin) -> np.ndarray:
    """Build one singax array from its SINGA params. A GRU's three gates lie side by side."""
    parts, same_layout = origin.params[name], _has_same_layout(name, origin)
    each = (*shape[:-1], shape[-1] // len(parts))
    wanted, order = each if same_layout else _singa_shape(each), _outputs_first(len(each))
    pieces = []
    for part in parts:
        if part not in stored:
            raise InputError(f'{name} is made of {", ".join(parts)}, and the file lacks "{part}"')
        array = stored[part]
        if [n for n in array.shape if n != 1] != [n for n in wanted if n != 1]:
            raise InputError(
                f'param "{part}" is {list(array.shape)} here, and {list(wanted)} in the net',
                hint="to train it anew, rename the param. With partition_dim: 1, a worker's "
                "checkpoint has only its part",
            )
        if not np.isfinite(array).all():
            raise InputError(f'param "{part}" holds values that are not finite')
        spread = array.reshape([each[axis] for axis in order]).transpose(np.argsort(order))
        pieces.append(array.reshape(each) if same_layout else spread)
    return np.concatenate(pieces, -1)


def _has_same_layout(name: str, origin: Origin) -> bool:
    """Whether SINGA stores this array as ``[in, out]``, as singax does."""
    return name.rpartition(".")[0] in origin.transposed


def _outputs_first(ndim: int) -> list[int]:
    """The permutation of axes from ``[..., in, out]`` to ``[out, in, ...]``."""
    return [ndim - 1, ndim - 2, *range(ndim - 2)] if ndim > 1 else [0]


def _singa_shape(shape: Shape) -> Shape:
    """The shape of the ``[out, in]`` matrix in which SINGA stores a singax weight."""
    return (shape[-1], math.prod(shape[:-1])) if len(shape) > 1 else shape
