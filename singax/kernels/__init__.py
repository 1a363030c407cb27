"""Interchangeable implementations of convolution, pooling, dense, batch norm and LSTM.

A layer calls a method of `Kernels`, such as ``context.kernels.conv``, and never knows which
implementation runs. Each operation has a reference form in plain JAX (``reference.py``), which runs
on every platform and is what gets exported. For float32 on a CPU, the operation's module
(``conv.py``, ``pool.py`` and so on) also offers candidates, most of them C++ kernels in ``csrc/``
that are called through XLA's FFI. ``dispatch.py`` picks one for each shape while the net is traced,
by estimated cost or by timing.

To add a kernel:

1. Write it in a file under ``csrc/``, and list it in ``SINGAX_KERNELS`` in ``csrc/call.h``.
2. Yield a ``Candidate`` for it from the operation's module. ``autodiff.differentiable`` joins its
   forward and backward passes.
3. Pass its name to the ``agree`` fixture in ``tests/kernels``, which compares it with the reference
   form.

``docs/kernels.md`` describes the algorithms and the choice among them.
"""

from singax.kernels.choice import Choice
from singax.kernels.dispatch import Kernels

__all__ = ["Choice", "Kernels"]
