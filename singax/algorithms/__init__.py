"""Training algorithms: backpropagation, truncated BPTT and contrastive divergence.

An algorithm computes the gradients of one batch. To add one, subclass `Algorithm`, define
``gradients`` and register it with ``register_algorithm``.
"""

from singax.algorithms.algorithm import ALGORITHMS, Algorithm, Step, register_algorithm
from singax.algorithms.backprop import BackPropagation, TruncatedBptt
from singax.algorithms.contrastive import ContrastiveDivergence

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "BackPropagation",
    "ContrastiveDivergence",
    "Step",
    "TruncatedBptt",
    "register_algorithm",
]
