"""What a validation result decides: the best checkpoint, the plateau schedule, early stopping."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from singax.layers.metrics import ClassMetric
from singax.prepare import PreparedJob
from singax.prepare.monitor import monitored
from singax.runs.checkpoints import Progress
from singax.updaters.schedules import Plateau

log = logging.getLogger("singax")


def after_validation(
    progress: Progress, results: Mapping[str, float], prepared: PreparedJob, *, regular: bool
) -> Progress:
    """Update the best checkpoint and the counters of the plateau schedule and early stopping.

    Args:
        regular: False for the extra validation at the end of a run. That can find a new best, but
            it does not steer training, so a run that is made longer goes as if it had never ended.
    """
    train, updater = prepared.job.train, prepared.job.updater
    name, higher_is_better = monitored(prepared.job, prepared.net)
    value, sign = results[name], 1 if higher_is_better else -1

    def beats(earlier: float | None, margin: float) -> bool:
        return math.isfinite(value) and (earlier is None or sign * (value - earlier) > margin)

    if not math.isfinite(value) and progress.best_value is None and not progress.stale:
        log.warning('the validation "%s" is %s, so it cannot pick a best checkpoint', name, value)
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


def best_may_be_outdated(progress: Progress, prepared: PreparedJob) -> bool:
    """Whether an earlier singax, which took all scores for logits of classes, may have set the best."""
    if progress.best_value is None or finished(progress, prepared):
        return False
    name, _ = monitored(prepared.job, prepared.net)
    metric = prepared.net.metrics("validation").get(name)
    return isinstance(metric, ClassMetric) and bool(metric.task or metric.probabilities)


def with_best_remeasured(
    progress: Progress, results: Mapping[str, float], prepared: PreparedJob
) -> Progress:
    """Start the counters again from the best checkpoint's ``results``, if it had another value."""
    name, _ = monitored(prepared.job, prepared.net)
    value, stored = results[name], progress.best_value
    if stored is None or not math.isfinite(value) or math.isclose(value, stored, rel_tol=1e-3):
        return progress
    message = 'the best checkpoint was saved with a validation "%s" of %.4g, and measures %.4g; '
    log.warning(message + "later ones are compared with that", name, stored, value)
    return replace(
        progress, best_value=value, settled_value=value, stale=0, plateau_value=value, plateau=0
    )


def stopped_early(progress: Progress, prepared: PreparedJob) -> bool:
    """Whether early stopping has run out of patience."""
    stopping = prepared.job.train.early_stopping
    return stopping is not None and progress.stale >= stopping.patience


def finished(progress: Progress, prepared: PreparedJob) -> bool:
    """Whether the run has reached and validated its last step, or has stopped early."""
    if progress.validation_pending:
        return False
    return progress.step >= prepared.total_steps or stopped_early(progress, prepared)
