"""The context in which training and inference run: compilation cache and resource errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from singax.base.errors import RunError
from singax.compiler.cache import compilation_cache


@contextmanager
def managed_runtime() -> Iterator[None]:
    """Enable the compilation cache, and turn out-of-memory and disk errors into `RunError`."""
    try:
        with compilation_cache():
            yield
    except Exception as error:
        raise_resource_error(error)
        raise


def raise_resource_error(error: Exception) -> None:
    """Raise a `RunError` from ``error`` if it means that memory ran out or that a file failed."""
    cause = str(error).partition("\n")[0]
    exhausted = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
    if isinstance(error, MemoryError) or (
        exhausted and isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    ):
        raise RunError(
            f"out of memory: {cause[:200] or 'an allocation failed'}\n"
            "  hint: lower train.batch_size or train.eval_batch_size, raise train.accumulate, "
            "mark blocks with remat: true, or set train.precision: bf16. Once a run has results, all "
            "but eval_batch_size need a new folder"
        ) from error
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        raise RunError(
            f"{error.filename or 'a file of the run'}: {error.strerror or error}\n"
            "  hint: saved checkpoints are intact; remove the cause, then train again in that run folder"
        ) from error
