"""The ``params`` section of a job: rules that give settings to parameters by name and shape."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Name, Natural, NonNegative, Options
from singax.base.position import Position
from singax.compiler import Net
from singax.graph.node import blocks_around
from singax.graph.variables import Parameter, check_initializer
from singax.job.document import Table
from singax.job.sections.train import dump
from singax.job.validation import validate
from singax.layers import Initializer
from singax.updaters import Updater
from singax.updaters.groups import has_schedule
from singax.updaters.schedules import Plateau

SETTINGS = ("lr_mult", "decay_mult", "init", "frozen", "updater")
_OF_MAIN_UPDATER = ("clip_norm", "clip_value", "average")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class RuleOptions(Options):
    """One rule of ``params``: which parameters it matches, and the settings that it gives them."""

    match: Annotated[
        tuple[Name, ...],
        Field(min_length=1),
        BeforeValidator(_listed, json_schema_input_type=str | list[str]),
    ] = ("*",)
    """A glob for full names, such as ``h/0/*`` or ``*.bias``, or the name of a layer or block. In a
    list, any may match.
    """
    ndim: Annotated[
        tuple[Natural, ...], BeforeValidator(_listed, json_schema_input_type=int | list[int])
    ] = ()
    """Match only parameters with this many axes: 1 for biases and norms, 2 for matrices. In a list,
    any may match.
    """
    lr_mult: NonNegative | None = None
    """A multiplier on the learning rate."""
    decay_mult: NonNegative | None = None
    """A multiplier on the weight decay."""
    init: Initializer | None = None
    """The initializer."""
    frozen: bool | None = None
    """Do not train these parameters; or with ``false``, train them though their layer is frozen."""
    updater: Updater | None = None
    """Another optimizer for these parameters. Without a ``schedule`` it follows the main one."""

    @field_validator("updater")
    @classmethod
    def _leaves_shared_settings(cls, updater: Updater | None) -> Updater | None:
        for key in _OF_MAIN_UPDATER:
            if getattr(updater, key, None) is not None:
                raise ValueError(f"{key} is for all parameters together; give it as updater.{key}")
        if updater and isinstance(updater.schedule, Plateau):
            raise ValueError("only the main updater can have a plateau schedule; this one follows")
        return updater

    @model_validator(mode="after")
    def _sets_something(self) -> Self:
        if not self.settings:
            raise ValueError(f"the rule sets nothing; give it one of {', '.join(SETTINGS)}")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTINGS if getattr(self, key) is not None}

    def to_dict(self) -> dict[str, Any]:
        """The rule as a job file's mapping. An updater's ``schedule`` is there only if it is its own."""
        written = self.model_dump(mode="json", exclude_none=True)
        if self.updater:
            written["updater"] = dump(self.updater)
            if not has_schedule(self.updater):
                del written["updater"]["schedule"]
        return {key: value for key, value in written.items() if value != []}


@dataclass(frozen=True)
class Rule:
    """A rule of a job.

    Attributes:
        key: Its place in the stored job, such as ``params.0``, which also names its optimizer state.
        label: Its place in the job as written, for messages. It differs from ``key`` where the
            ``lr_mult`` of a pretrained model has put rules in front.
    """

    key: str
    options: RuleOptions
    label: str = field(compare=False)
    position: Position | None = field(default=None, compare=False)

    @property
    def selector(self) -> str:
        """What the rule matches, as in ``h/*, ndim 2``."""
        patterns, ndim = self.options.match, " or ".join(map(str, self.options.ndim))
        parts = [] if ndim and patterns == ("*",) else [" or ".join(patterns)]
        return ", ".join([*parts, f"ndim {ndim}"] if ndim else parts)


def read_rules(
    entries: Any, at: Position | None, problems: Problems, implied: int = 0
) -> tuple[Rule, ...]:
    """Validate the ``params`` section. A rule with a mistake is left out.

    Args:
        implied: How many of the first rules come from ``pretrained`` entries, and not from the user.
    """
    if not isinstance(entries, list | None):
        hint = "write each on a line of its own, as in: - {ndim: 1, decay_mult: 0}"
        problems.add("params should be a list of rules", at, hint=hint)
        return ()
    rules = []
    for index, entry in enumerate(entries or ()):
        label = "pretrained" if index < implied else f"params.{index - implied}"
        position = (entry.position if isinstance(entry, Table) else None) or at
        if options := validate(RuleOptions.model_validate, entry, label, position, problems):
            rules.append(Rule(f"params.{index}", options, label, position))
    return tuple(rules)


def apply_rules(net: Net, rules: Sequence[Rule], problems: Problems) -> None:
    """Give a net's parameters the settings of the rules, in order, over those of their layers."""
    for rule in rules if net.complete else ():
        with problems.gather(rule.position, rule.label):
            for name in _matches(rule, net):
                net.parameters[name] = _with_rule(name, net.parameters[name], rule)


def _with_rule(name: str, parameter: Parameter, rule: Rule) -> Parameter:
    settings = rule.options.settings
    if "updater" in settings:
        settings["updater"] = rule.key
    # An adapter must start at zero, so only a rule that names it may change that.
    if parameter.adapter and not any("lora" in p and _fits(p, name) for p in rule.options.match):
        settings.pop("init", None)
    if "init" in settings:
        problems = Problems()
        with problems.gather(subject=name):
            check_initializer(settings["init"], parameter.shape)
        problems.check()
    ruled = {**parameter.ruled_by, **dict.fromkeys(settings, rule.key)}
    return replace(parameter, **settings, ruled_by=ruled)


def matched(rule: Rule, parameters: Mapping[str, Parameter]) -> list[str]:
    """The names of the parameters that a rule matches."""
    patterns, ndim = rule.options.match, rule.options.ndim
    return [
        name
        for name, parameter in parameters.items()
        if (not ndim or len(parameter.shape) in ndim) and any(_fits(p, name) for p in patterns)
    ]


def _fits(pattern: str, name: str) -> bool:
    """Whether a glob matches a parameter's full name, or that of its layer or a block around it."""
    layer = name.rpartition(".")[0]
    names = (name, layer, *blocks_around(layer))
    return pattern in names or any(fnmatch.fnmatchcase(each, pattern) for each in names)


def _matches(rule: Rule, net: Net) -> list[str]:
    """The parameters that a rule matches. Each of its patterns must match some."""
    names = matched(rule, net.parameters)
    for pattern in rule.options.match:
        if not any(_fits(pattern, name) for name in names):
            ndim = " or ".join(map(str, rule.options.ndim))
            message = f'"{pattern}" matches no parameter' + (f" with ndim {ndim}" if ndim else "")
            raise InputError(message, hint=_why_no_match(pattern, net))
    return names


def _why_no_match(pattern: str, net: Net) -> str | None:
    if named := [name for name in net.parameters if _fits(pattern, name)]:
        return ", ".join(f"{k} has ndim {len(net.parameters[k].shape)}" for k in named[:4])
    for phase, wired in net.phases.items():
        for node in wired:
            for short in net.signatures[phase][node.name].parameters:
                if _fits(pattern, name := f"{node.name}.{short}"):
                    return f"{name} is tied to {node.stored_name(short)}; match that"
    return suggest(pattern, net.parameters)
