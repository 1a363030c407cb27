"""The optimizers of `singax.opt`, under the module name that SINGA's older scripts import."""

from singax.eager.optimizers import SGD, AdaGrad, Adam, Optimizer, RMSProp

__all__ = ["SGD", "AdaGrad", "Adam", "Optimizer", "RMSProp"]
