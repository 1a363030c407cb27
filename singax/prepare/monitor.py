"""The validation result that picks the best checkpoint, and the direction in which it improves."""

import logging

from singax.base.errors import Problem, Problems, suggest
from singax.compiler import Net
from singax.job.job import Job
from singax.layers import Loss, Metric

log = logging.getLogger("singax")

_STATE_IT = "set train.monitor_mode to max or min, or higher_is_better in the metric's class"


def monitored(job: Job, net: Net) -> tuple[str, bool]:
    """The name of the monitored result, and whether higher is better.

    Only a stored run can leave the direction unstated. It keeps the one that it was started with.
    """
    name, mode = _name(job, net), job.train.monitor_mode
    layer = net.metrics("validation").get(name)
    return name, mode == "max" if mode else bool(layer and layer.higher_is_better)


def check_monitor(job: Job, net: Net, problems: Problems, *, resumed: bool) -> None:
    """Check that validation gives the monitored result, and that its direction is stated."""
    if job.data.validation is None:
        return
    name, results, mode = _name(job, net), net.result_names("validation"), job.train.monitor_mode
    if name not in results:
        problems.add(
            f'validation gives no result "{name}" to choose the best checkpoint by',
            job.at("train", "monitor"),
            hint=suggest(name, results) or "keep a loss in the validation phase",
        )
        return
    stated = _stated_direction(net, name)
    if mode and stated is not None and stated != (mode == "max"):
        cause = f'monitor_mode is {mode}, though "{name}" is better when {_higher(stated)}'
        log.warning("%s", Problem(cause, job.at("train", "monitor_mode")))
    elif resumed:
        warn_of_unstated_direction(job, net)
    elif not mode and stated is None:
        problems.add(_unstated(name), job.at("train", "monitor"), hint=_STATE_IT)


def warn_of_unstated_direction(job: Job, net: Net) -> None:
    """Warn if a stored run's best checkpoint is chosen in a direction that nobody has stated."""
    name, higher = monitored(job, net)
    if not job.train.monitor_mode and _stated_direction(net, name) is None:
        cause = f"{_unstated(name)}; this run takes {_higher(higher)} for better"
        hint = f"{_STATE_IT}; --checkpoint last uses the last weights"
        log.warning("%s", Problem(cause, job.at("train", "monitor"), hint=hint))


def _name(job: Job, net: Net) -> str:
    return job.train.monitor or net.objective_name("validation")


def _unstated(name: str) -> str:
    return f'the metric "{name}" does not say whether a higher or a lower value is better'


def _higher(higher: bool) -> str:
    return "higher" if higher else "lower"


def _stated_direction(net: Net, name: str) -> bool | None:
    """Whether a higher result is better. The total loss and errors in units have no layer."""
    layer = net.metrics("validation").get(name)
    if layer is None:
        return False
    return None if _redefines_a_built_in(layer) else layer.higher_is_better


def _redefines_a_built_in(layer: Metric) -> bool:
    """Whether a metric computes a value of its own, but only inherits a built-in's direction."""
    own = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith("singax.")]
    names = {name for kind in own for name in vars(kind)} | type(layer).model_fields.keys()
    stated = "higher_is_better" in names or isinstance(layer, Loss)
    return not stated and bool(names & {"sums", "value"})
