"""Interchangeable implementations of the operations in which nets spend their time.

A layer calls a method of `Kernels`, such as ``context.kernels.conv``, and never knows which
implementation runs. Each operation has a module in ``operations/``. It holds a reference form in
plain JAX, which runs on every platform and is what gets exported. For float32 on a CPU it also
offers candidates, most of them C++ kernels in ``csrc/`` that are called through XLA's FFI.
``selection.py`` picks one for each shape while the net is traced, by estimated cost or by timing.

To add a kernel:

1. Define it with ``KERNEL(name)`` in a file under ``csrc/``.
2. Yield a ``Candidate`` for it from the operation's module. ``autodiff.differentiable`` joins its
   forward and backward passes.
3. Pass its name to the ``agree`` fixture in ``tests/kernels``, which compares it with the reference
   form.

``docs/kernels.md`` describes the algorithms and the choice among them.
"""

from singax.kernels.choice import Choice
from singax.kernels.dispatch import Kernels
from singax.kernels.xla_faults import avoid_faulty_fusions

__all__ = ["Choice", "Kernels"]

avoid_faulty_fusions()
