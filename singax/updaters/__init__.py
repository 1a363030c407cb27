"""Optimizers, which a job file calls updaters, and learning rate schedules.

An updater is a class of options that builds an optax chain: gradient clipping, weight decay, its
update rule and the per-parameter learning rate multipliers. To add one, subclass `Updater` in
``rules.py``, define ``rule`` and register it with ``register_updater``. A schedule subclasses
`Schedule`, defines ``decayed`` and is registered with ``register_schedule``.
"""

from singax.updaters.muon import Muon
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
    "Muon",
    "Optax",
    "RmsProp",
    "Schedule",
    "Sgd",
    "Updater",
    "register_schedule",
    "register_updater",
]
