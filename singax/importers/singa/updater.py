"""Translating a SINGA job's optimizer and learning-rate schedule to an ``updater`` section."""

from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.options import MAX_INT
from singax.importers.builder import with_type
from singax.importers.protobuf.fields import copy_fields, note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.importers.singa.dialects import SCHEDULE_BLOCKS
from singax.importers.singa.schema import read_enum
from singax.job.document import Table

_MOMENTUM = {"momentum": "momentum"}
_EPS = {"eps": "delta"}
_RHO = {"rho": "rho"}
_BETAS = {"beta1": "beta1", "beta2": "beta2"}
# For each SINGA updater: the singax type, the keys taken from the updater's own fields, the name of
# its block of settings, the keys taken from that block, and fixed keys.
_OPTIMIZERS: dict[str, tuple[str, dict[str, str], str, dict[str, str], dict[str, Any]]] = {
    "kSGD": ("sgd", _MOMENTUM, "", {}, {"momentum_rule": "caffe"}),
    "kNesterov": ("sgd", _MOMENTUM, "", {}, {"momentum_rule": "caffe", "nesterov": True}),
    "kAdaGrad": ("adagrad", _EPS, "", {}, {}),
    "kRMSProp": ("rmsprop", _EPS, "rmsprop_conf", _RHO, {}),
    "kAdaDelta": ("adadelta", _EPS, "adadelta_conf", _RHO, {}),
    "kAdam": ("adam", _EPS, "adam_conf", _BETAS, {"eps_in_sqrt": True, "bias_correction": "none"}),
    "kAdamMax": ("adamax", _EPS, "adammax_conf", _BETAS, {"bias_correction": "none"}),
}
_OPTIMIZER_FIELDS = (
    "momentum",
    "delta",
    "rmsprop_conf",
    "adadelta_conf",
    "adam_conf",
    "adammax_conf",
)
_CLIPPING = ("sgd", "adagrad", "rmsprop")
_SCHEDULE_FIELDS = {
    "fixedstep_conf": ("step", "step_lr"),
    "step_conf": ("change_freq", "gamma"),
    "linear_conf": ("change_freq", "final_lr"),
    "exponential_conf": ("change_freq",),
    "inverse_conf": ("gamma", "pow"),
    "inverset_conf": ("final_lr",),
}
_NO_EFFECT = "no effect with this type, as in SINGA"


def translate_updater(
    job: Message, groups: int, request: ImportRequest, problems: Problems
) -> Table:
    """The ``updater`` section for a SINGA job.

    Args:
        groups: The number of worker groups. singax counts the updates of every group as steps, so one
            of SINGA's steps is so many of its own.
    """
    given, updater = job.updater, with_type("sgd", Table(job.at("updater")))
    for part in (given, given.learning_rate):
        if part.has("user_type"):
            hint = "choose a built-in type, and then override it: see singax.register_updater"
            problems.add(f'"{part.user_type}" is C++ code', part.at("user_type"), hint=hint)
            given.skip()
            return updater
    before = len(problems.found)
    with problems.gather():
        updater = _optimizer(given, request)
    with problems.gather():
        rate = _learning_rate(given.learning_rate, job.train_steps, groups, request)
        for key, value in rate.items():
            updater.put(key, value, rate.at(key))
    note_ignored(given, ["param_type"], request, "no effect here")
    if len(problems.found) > before:
        given.skip()
    return updater


def _optimizer(given: Message, request: ImportRequest) -> Table:
    kind, fields, block, inner, others = read_enum(given, "type", _OPTIMIZERS)
    updater = with_type(kind, copy_fields(given, **fields), **others)
    if not updater.get("momentum"):
        updater.pop("nesterov", None)
    if kind == "rmsprop" and not given.rmsprop_conf.has("rho"):
        raise InputError("kRMSProp needs rmsprop_conf { rho: ... }", given.at("type"))
    for key, name in inner.items():
        updater.put(key, given[block][name], given[block].at(name))
    unused = [name for name in _OPTIMIZER_FIELDS if name not in (block, *fields.values())]
    if given.weight_decay > 0:
        updater.put("weight_decay", given.weight_decay, given.at("weight_decay"))
    if kind not in _CLIPPING:
        unused += ["clip_low", "clip_high"]
    elif (low := given.clip_low) < (high := given.clip_high):
        updater.put("clip_value", high if low == -high else [low, high], given.at("clip_high"))
    note_ignored(given, unused, request, _NO_EFFECT)
    return updater


def _learning_rate(rate: Message, steps: int, groups: int, request: ImportRequest) -> Table:
    """The updater's ``lr`` and ``schedule`` keys, for SINGA's ``learning_rate`` block."""
    block = read_enum(rate, "type", {"kFixed": "", **SCHEDULE_BLOCKS})
    note_ignored(rate, [name for name in _SCHEDULE_FIELDS if name != block], request, _NO_EFFECT)
    keys = copy_fields(rate, lr="base_lr")
    if not block:
        return keys
    change, used = rate[block], _SCHEDULE_FIELDS[block]
    note_ignored(change, [name for name in change.given() if name not in used], request, _NO_EFFECT)
    if missing := [name for name in used if not change.has(name) and name not in ("gamma", "pow")]:
        raise InputError(f"{rate.type} needs {' and '.join(missing)} in {block}", rate.at("type"))
    if "change_freq" in used and change.change_freq < 1:
        raise InputError("change_freq should be 1 or more", change.at("change_freq"))
    if block == "fixedstep_conf":
        note_ignored(rate, ["base_lr"], request, _NO_EFFECT)
        lr, schedule = _piecewise_schedule(change, groups)
        keys.put("lr", lr, change.at("step_lr"))
    elif block == "linear_conf":
        schedule = _linear_schedule(change, rate.base_lr, steps, groups, request)
    else:
        schedule = _formula_schedule(block, change, groups)
    kind = schedule.pop("type")
    keys.put("schedule", with_type(kind, Table(change.position), **schedule), rate.at("type"))
    return keys


def _formula_schedule(block: str, change: Message, groups: int) -> dict[str, Any]:
    if block == "inverse_conf":
        return {"type": "inverse", "gamma": change.gamma / groups, "power": change.pow}
    if block == "inverset_conf":
        return {"type": "inverse_t", "half_life": change.final_lr * groups}
    every = min(change.change_freq * groups, MAX_INT)
    if block == "exponential_conf":
        return {"type": "exponential", "gamma": 0.5, "every": every}
    return {"type": "step", "every": every, "gamma": change.gamma}


def _piecewise_schedule(change: Message, groups: int) -> tuple[float, dict[str, Any]]:
    """The base learning rate and the ``piecewise`` schedule for SINGA's ``kFixedStep``."""
    steps, rates = change.step, change.step_lr
    if len(steps) != len(rates):
        message = f"there are {len(steps)} of step and {len(rates)} of step_lr"
        raise InputError(message, change.at("step"), hint="give a rate for each step")
    lr = next(filter(None, rates), 1.0)
    factors = [float(f"{rate / lr:.7g}") for rate in rates]
    starts = [0, *(step * groups for step in steps[1:])]
    return lr, {"type": "piecewise", "steps": starts, "factors": factors}


def _linear_schedule(
    change: Message, lr: float, steps: int, groups: int, request: ImportRequest
) -> dict[str, Any]:
    """The ``linear`` schedule for SINGA's ``kLinear``.

    SINGA's line goes on past ``change_freq`` and singax's levels off, so it is drawn to the last step.
    """
    end = max(steps, change.change_freq)
    final = lr + (change.final_lr - lr) * end / change.change_freq
    if final < 0 < lr and change.final_lr >= 0:
        end, final = round(lr * end / (lr - final)), 0.0
        request.note(f"the rate stays 0 from step {end}; SINGA's turns negative", change.position)
    return {"type": "linear", "steps": end * groups, "final_lr": float(f"{final:.7g}")}
