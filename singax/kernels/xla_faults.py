"""Keeps XLA away from a fusion that gives wrong results in jaxlib 0.10.2.

On a CPU, that release hands a reduction and the operations before it to YNNPACK. When those include
a matrix product, as in ``((g @ w.T) * x).sum(0)``, the result can be wrong from index 32,768 on.
jaxlib 0.11 is right, but needs Python 3.12. Delete this file when 0.10.2 is no longer supported.
"""

import functools
import logging
import os
import re
from typing import Any

import jaxlib.version
from jax._src import compiler

log = logging.getLogger("singax")

FAULTY = jaxlib.version.__version__ == "0.10.2"
_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_SAFE = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"

XLA_DEFAULTS = {_OPTION: f"{_SAFE},LIBRARY_FUSION_TYPE_REDUCE"} if FAULTY else {}
"""The ``compiler_options`` with which ``jax.jit`` compiles as it would without singax."""


def avoid_faulty_fusions() -> None:
    """Turn YNNPACK's reductions off in every CPU program that this process compiles from now on.

    ``XLA_FLAGS`` is read only when JAX starts, and ``compiler_options`` only by the outermost
    ``jit``. Neither would protect a library user's own ``jax.jit(net.loss)``, so this changes JAX's
    default options instead.
    """
    if not FAULTY:
        return
    if chosen := re.search(rf"--{_OPTION}=(\S*)", os.environ.get("XLA_FLAGS", "")):
        if chosen[1] not in ("", "-reduce"):
            log.warning(
                "XLA_FLAGS has %s. jaxlib 0.10.2 can then give wrong results; "
                "remove that flag, or upgrade JAX",
                chosen[0],
            )
        return
    default_options = compiler.get_compile_options

    @functools.wraps(default_options)
    def safe_options(*args: Any, **kwargs: Any) -> Any:
        options, backend = default_options(*args, **kwargs), kwargs.get("backend")
        if backend is not None and backend.platform == "cpu":
            overrides = {_OPTION: _SAFE} | dict(options.env_option_overrides)
            options.env_option_overrides = list(overrides.items())
        return options

    compiler.get_compile_options = safe_options
