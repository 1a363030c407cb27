"""Updaters, which are optax chains, and learning rate schedules."""

from singax.updaters.rules import AdaDelta, AdaGrad, Adam, AdaMax, AdamW, Optax, RmsProp, Sgd
from singax.updaters.schedules import SCHEDULES, Schedule, register_schedule
from singax.updaters.updater import UPDATERS, Updater, register_updater

__all__ = [
    "SCHEDULES",
    "UPDATERS",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Optax",
    "RmsProp",
    "Schedule",
    "Sgd",
    "Updater",
    "register_schedule",
    "register_updater",
]
