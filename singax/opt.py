"""Optimizers for the parameters of eager models."""

from singax.eager.optimizers import SGD, AdaGrad, Adam, Optimizer, RMSProp

__all__ = ["SGD", "AdaGrad", "Adam", "Optimizer", "RMSProp"]
