"""`singax.opt`, by the name that SINGA's older scripts import."""

from singax.opt import SGD, AdaGrad, Adam, Optimizer, RMSProp

__all__ = ["SGD", "AdaGrad", "Adam", "Optimizer", "RMSProp"]
