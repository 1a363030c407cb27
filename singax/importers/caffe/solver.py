"""Reading a Caffe solver file: its optimizer, learning-rate policy, intervals and nets."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import MAX_INT
from singax.importers.builder import with_type
from singax.importers.caffe.prototxt import NetState
from singax.importers.caffe.schema import SCHEMA
from singax.importers.protobuf.fields import (
    copy_fields,
    keep_every_checkpoint,
    note_ignored,
    training_length,
)
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.job.document import Table

_TRAINING_NETS = ("net", "net_param", "train_net", "train_net_param")
_OPTIMIZER_FIELDS = ("momentum", "momentum2", "delta", "rms_decay")
_POLICY_FIELDS = ("gamma", "power", "stepsize", "stepvalue")
# For each solver type: the updater's type, the solver field behind each key, and fixed keys.
_OPTIMIZERS: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "SGD": ("sgd", {"momentum": "momentum"}, {"momentum_rule": "caffe"}),
    "Nesterov": ("sgd", {"momentum": "momentum"}, {"momentum_rule": "caffe", "nesterov": True}),
    "AdaGrad": ("adagrad", {"eps": "delta"}, {"eps_in_sqrt": False}),
    "RMSProp": ("rmsprop", {"rho": "rms_decay", "eps": "delta"}, {"eps_in_sqrt": False}),
    "AdaDelta": ("adadelta", {"rho": "momentum", "eps": "delta"}, {}),
    "Adam": (
        "adam",
        {"beta1": "momentum", "beta2": "momentum2", "eps": "delta"},
        {"bias_correction": "rate"},
    ),
}
# For each lr_policy: the schedule's type, and the solver field behind each of its keys.
_POLICIES: dict[str, tuple[str, dict[str, str]]] = {
    "fixed": ("constant", {}),
    "step": ("step", {"every": "stepsize", "gamma": "gamma"}),
    "exp": ("exponential", {"gamma": "gamma"}),
    "inv": ("inverse", {"gamma": "gamma", "power": "power"}),
    "multistep": ("multistep", {"steps": "stepvalue", "gamma": "gamma"}),
    "poly": ("polynomial", {"power": "power"}),
    "sigmoid": ("sigmoid", {"gamma": "gamma", "midpoint": "stepsize"}),
}
_IGNORED_FIELDS = {
    ("solver_mode", "device_id"): "a hint only; cluster.device chooses the device",
    ("snapshot_prefix", "snapshot_format", "snapshot_diff", "snapshot_after_train"): (
        "checkpoints go to the run folder, and `singax export` writes a .caffemodel"
    ),
    ("average_loss",): "the displayed loss is the mean since the last display",
    ("test_compute_loss",): "a test always reports its losses",
    ("layer_wise_reduce",): "no effect here",
}


@dataclass(frozen=True)
class SolverNet:
    """A net that a solver names, with the state that selects its layers.

    Attributes:
        batches: For a test net, its ``test_iter``.
    """

    net: Message
    state: NetState
    batches: int | None = None


@dataclass(frozen=True)
class Solver:
    """A Caffe solver, as a job's ``updater`` and ``train`` sections and the nets and weights named.

    ``train`` lacks the batch sizes, which come from the nets' data layers.
    """

    updater: Table
    train: Table
    net: SolverNet
    tests: tuple[SolverNet, ...]
    weights: tuple[Path, ...]


def read_solver(request: ImportRequest, problems: Problems) -> Solver | None:
    """Read a solver file, with mistakes going to ``problems``. Returns None if it gives no net."""
    solver = SCHEMA.read_text(request.file, "SolverParameter", problems)
    updater, train, solver_nets = with_type("sgd", Table()), _train(solver, request), None
    with problems.gather():
        updater = _updater(solver, request, problems)
    with problems.gather():
        solver_nets = _NetLoader(solver, request, problems).load()
    if solver_nets and any(solver.test_iter):
        _add_tests(solver, train, problems)
    elif solver_nets:
        unused = ("test_interval", "test_initialization")
        note_ignored(solver, unused, request, "no effect without a test_iter above 0, as in Caffe")
    names = [name.strip() for given in solver.weights for name in given.split(",")]
    weights = tuple(request.path(name) for name in names if name)
    for fields, cause in _IGNORED_FIELDS.items():
        note_ignored(solver, fields, request, cause)
    # Every known field was handled above, and inline nets report their own unread fields.
    for name in solver.given():
        if not (solver_nets and name.endswith("_state")):
            solver.pop(name)
    solver.report_unread(problems)
    return Solver(updater, train, solver_nets[0], solver_nets[1:], weights) if solver_nets else None


def _updater(solver: Message, request: ImportRequest, problems: Problems) -> Table:
    schedule = None
    with problems.gather():
        schedule = _schedule(solver, request)
    name = _solver_type(solver)
    kind, fields, others = _OPTIMIZERS[
        "SGD" if name == "Nesterov" and not solver.momentum else name
    ]
    updater = with_type(kind, copy_fields(solver, **fields), **others)
    unused = [field for field in _OPTIMIZER_FIELDS if field not in fields.values()]
    if name in ("AdaGrad", "RMSProp") and solver.momentum:
        problems.add(f"{name} takes no momentum", solver.at("momentum"), hint="remove the line")
    note_ignored(solver, unused, request, f"no effect under {name}, as in Caffe")
    updater.put("lr", solver.base_lr, solver.at("base_lr"))
    if schedule:
        updater.put("schedule", schedule, solver.at("lr_policy"))
    decay = {"L2": "weight_decay", "L1": "l1_decay"}.get(solver.regularization_type)
    if decay is None:
        message = f'regularization_type should be "L1" or "L2", not "{solver.regularization_type}"'
        problems.add(message, solver.at("regularization_type"))
    elif solver.weight_decay:
        updater.put(decay, solver.weight_decay, solver.at("weight_decay"))
    if solver.clip_gradients >= 0:
        # Caffe clips the sum over the accumulated batches, and singax their mean.
        limit = solver.clip_gradients / max(solver.iter_size, 1)
        updater.put("clip_norm", limit, solver.at("clip_gradients"))
    return updater


def _solver_type(solver: Message) -> str:
    if not solver.has("solver_type"):
        name = solver.type
    elif solver.has("type"):
        raise InputError("give type or the older solver_type, not both", solver.at("solver_type"))
    else:
        name = solver.solver_type
    for known in _OPTIMIZERS:
        if known.lower() == name.lower():
            return known
    raise InputError(
        f'unknown solver type "{name}"', solver.at("type"), hint=suggest(name, _OPTIMIZERS)
    )


def _schedule(solver: Message, request: ImportRequest) -> Table | None:
    """The learning-rate schedule for a solver's ``lr_policy``, or None if the rate is constant."""
    policy = solver.lr_policy.lower()
    if policy not in _POLICIES:
        message = f'unknown lr_policy "{policy}"' if policy else "lr_policy is missing"
        raise InputError(message, solver.at("lr_policy"), hint=suggest(policy, _POLICIES))
    kind, fields = _POLICIES[policy]
    unused = [name for name in _POLICY_FIELDS if name not in fields.values()]
    note_ignored(solver, unused, request, f'no effect under lr_policy "{policy}", as in Caffe')
    constant = {"fixed": True, "multistep": not solver.stepvalue, "poly": not solver.power}
    if constant.get(policy):
        return None
    needed = {"step": ("stepsize", "gamma"), "exp": ("gamma",), "multistep": ("gamma",)}
    if missing := [name for name in needed.get(policy, ()) if not solver.has(name)]:
        message = f'lr_policy "{policy}" needs {" and ".join(missing)}'
        raise InputError(message, solver.at("lr_policy"))
    schedule = with_type(kind, copy_fields(solver, **fields))
    if policy == "multistep":
        # Caffe reaches the step values in the order written, and at most one in an iteration.
        due = itertools.accumulate(solver.stepvalue, lambda last, step: max(step, last + 1))
        schedule["steps"] = list(due)
    return schedule


def _train(solver: Message, request: ImportRequest) -> Table:
    train = training_length(solver, "max_iter", request)
    if solver.iter_size != 1:
        train.put("accumulate", solver.iter_size, solver.at("iter_size"))
    if solver.random_seed >= 0:
        train.put("seed", solver.random_seed % (MAX_INT + 1), solver.at("random_seed"))
    if solver.debug_info:
        train.put("debug", True, solver.at("debug_info"))
    if solver.display:
        train.put("display_every", solver.display, solver.at("display"))
    if solver.snapshot:
        train.put("checkpoint_every", solver.snapshot, solver.at("snapshot"))
        keep_every_checkpoint(train)
    return train


def _add_tests(solver: Message, train: Table, problems: Problems) -> None:
    if not solver.has("test_interval"):
        problems.add("test_iter needs a test_interval", solver.at("test_iter"))
        return
    train.put("test_every", solver.test_interval, solver.at("test_interval"))
    train.put("eval_batches", max(solver.test_iter), solver.at("test_iter"))
    if solver.test_initialization:
        train.put("test_first", 0, solver.at("test_initialization"))


class _NetLoader:
    """Loads the nets that a solver names or holds inline, reading each file once."""

    def __init__(self, solver: Message, request: ImportRequest, problems: Problems) -> None:
        self._solver, self._request, self._problems = solver, request, problems
        self._files: dict[Path, Message] = {}

    def load(self) -> tuple[SolverNet, ...]:
        """The training net, and then the test nets in the order that ``test_iter`` counts them."""
        solver = self._solver
        given = [name for name in _TRAINING_NETS if solver.has(name)]
        if len(given) != 1:
            found = f"has {' and '.join(given)}" if given else "has none"
            message = f"a solver needs one of {', '.join(_TRAINING_NETS)}, and this {found}"
            raise InputError(message, solver.at(given[-1] if given else "net"))
        (name,) = given
        net = self._net(solver[name], name)
        tests = [*solver.test_net_param]
        tests += [self._net(path, "test_net", i) for i, path in enumerate(solver.test_net)]
        if name in ("net", "net_param"):
            tests += [net] * (len(solver.test_iter) - len(tests))
        states = solver.test_state or [SCHEMA.new("NetState", solver.position)] * len(tests)
        for field, count in (("test_iter", len(solver.test_iter)), ("test_state", len(states))):
            if count != len(tests):
                message = f"there are {len(tests)} test nets and {count} of {field}"
                named = next(filter(solver.has, (field, "test_net", "test_net_param")))
                raise InputError(message, solver.at(named), hint="give one for each test net")
        return SolverNet(net, NetState.of(solver.train_state, "TRAIN")), *(
            SolverNet(test, NetState.of(state, "TEST"), batches)
            for test, state, batches in zip(tests, states, solver.test_iter, strict=True)
        )

    def _net(self, given: Message | str, field: str, index: int = 0) -> Message:
        if isinstance(given, Message):
            return given
        path, found = self._request.path(given), Problems()
        with found.gather(self._solver.at(field, index), field):
            if path not in self._files:
                self._files[path] = SCHEMA.read_text(path, "NetParameter", self._problems)
        found.check()
        return self._files[path]
