"""The context in which training and inference run: compilation cache and resource errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from singax.base.errors import RunError
from singax.compiler.cache import compilation_cache


@contextmanager
def managed_runtime() -> Iterator[None]:
    """Enable the compilation cache, and turn out-of-memory and disk errors into `RunError`."""
    with resource_errors(), compilation_cache():
        yield


@contextmanager
def resource_errors() -> Iterator[None]:
    """Turn out-of-memory and disk errors into `RunError`."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        exhausted = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        if not (exhausted or isinstance(error, MemoryError)):
            raise
        raise RunError(
            f"out of memory: {cause[:200] or 'an allocation failed'}\n"
            "  hint: lower train.batch_size or train.eval_batch_size, raise train.accumulate, "
            "mark blocks with remat: true, or set train.precision: bf16. Once a run has results, all "
            "but eval_batch_size need a new folder"
        ) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(
            f"{error.filename or 'a file of the run'}: {error.strerror or error}\n"
            "  hint: saved checkpoints are intact; remove the cause, then train again in that run folder"
        ) from error
