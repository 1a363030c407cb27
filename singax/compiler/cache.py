"""JAX's persistent compilation cache, set up so that a cache failure never stops a run."""

import glob
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from singax.base.files import cache_folder

log = logging.getLogger("singax")

_FOLDER = "jax_compilation_cache_dir"
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"
_warned: set[str] = set()


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Enable JAX's on-disk compilation cache, in singax's cache folder unless the user has set one.

    JAX warns about every entry that it cannot read or write, and never replaces a damaged one,
    which a kill during a write can leave. Here only the first failure is logged, and damaged
    entries are deleted.
    """
    if jax.config.values[_FOLDER] is None:
        jax.config.update(_FOLDER, str(cache_folder() / "compiled"))
    folder, threshold = jax.config.values[_FOLDER], jax.config.values[_THRESHOLD]
    show = warnings.showwarning

    def intercept(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (failure := re.match(_FAILURE, str(message))):
            return show(message, *args, **kwargs)
        if failure[1] == "reading":
            with suppress(OSError):
                for entry in Path(folder).glob(f"{glob.escape(failure[2])}-*-cache"):
                    entry.unlink()
        if folder not in _warned:
            _warned.add(folder)
            log.warning(
                "the compilation cache %s is damaged or cannot be written, so programs are "
                "compiled anew; SINGAX_CACHE moves it",
                folder,
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _FAILURE)
        warnings.showwarning = intercept
        jax.config.update(_THRESHOLD, 0)  # many short compilations add up to the wait for step 1
        try:
            yield
        finally:
            jax.config.update(_THRESHOLD, threshold)
