"""What a validation result decides: the best checkpoint, the plateau schedule, early stopping."""

import math
from collections.abc import Mapping
from dataclasses import replace

from singax.prepare import PreparedJob
from singax.runs.checkpoints import Progress
from singax.updaters.schedules import Plateau


def monitored(prepared: PreparedJob) -> tuple[str, bool]:
    """The name of the validation metric that picks the best checkpoint, and whether higher is better."""
    name = prepared.job.train.monitor or prepared.net.objective_name("validation")
    layer = prepared.net.metrics("validation").get(name)
    return name, bool(layer and layer.higher_is_better)


def after_validation(
    progress: Progress, results: Mapping[str, float], prepared: PreparedJob, *, regular: bool
) -> Progress:
    """Update the best checkpoint and the counters of the plateau schedule and early stopping.

    Args:
        regular: False for the extra validation at the end of a run. That can find a new best, but
            it does not steer training, so a run that is made longer goes as if it had never ended.
    """
    train, updater = prepared.job.train, prepared.job.updater
    name, higher_is_better = monitored(prepared)
    value, sign = results[name], 1 if higher_is_better else -1

    def beats(earlier: float | None, margin: float) -> bool:
        return math.isfinite(value) and (earlier is None or sign * (value - earlier) > margin)

    if beats(progress.best_value, 0):
        progress = replace(progress, best_step=progress.step, best_value=value)
    if not regular:
        return progress
    if beats(progress.plateau_value, 0):
        progress = replace(progress, plateau_value=value, plateau=0)
    else:
        progress = replace(progress, plateau=progress.plateau + 1)
    if beats(progress.settled_value, train.early_stopping.min_delta if train.early_stopping else 0):
        progress = replace(progress, settled_value=value, stale=0)
    else:
        progress = replace(progress, stale=progress.stale + 1)
    schedule = updater.schedule
    if isinstance(schedule, Plateau) and progress.plateau >= schedule.patience and updater.lr:
        factor = max(progress.rate_factor * schedule.gamma, min(schedule.final_lr / updater.lr, 1))
        progress = replace(progress, rate_factor=factor, plateau=0)
    return progress


def stopped_early(progress: Progress, prepared: PreparedJob) -> bool:
    """Whether early stopping has run out of patience."""
    stopping = prepared.job.train.early_stopping
    return stopping is not None and progress.stale >= stopping.patience


def finished(progress: Progress, prepared: PreparedJob) -> bool:
    """Whether the run has reached its last step or has stopped early."""
    return progress.step >= prepared.total_steps or stopped_early(progress, prepared)
