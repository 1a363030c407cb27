"""The direction in which the monitored result improves is stated, never guessed."""

import numpy as np
import pytest
from small_jobs import JOB, cli_json, records, refusal, train, write_job

import singax
from singax.layers import LAYERS, Accuracy, Metric, mean_of
from singax.prepare import prepare
from singax.prepare.monitor import monitored
from singax.sweep.repeats import Repeat
from singax.sweep.trials import checked_trials

SETTINGS = ["data.validation=0.3", "train.monitor=accuracy", "train.validate_every=3"]


def job_with(base=Metric, **attributes):
    """A job that monitors the mean margin of the true class, which rises in training."""

    @singax.register_layer("margin")
    class Margin(base):
        def sums(self, inputs, context):
            logits, labels = inputs
            own = (logits * (labels[:, None] == np.arange(3))).sum(1)
            return mean_of(own - logits.mean(1), context)

    for name, value in attributes.items():
        setattr(Margin, name, value)
    return write_job(JOB.replace("type: accuracy", "type: margin"), rows=30)


def direction(path, *more):
    prepared = prepare(singax.load_job(path, [*SETTINGS, *more]))
    return monitored(prepared.job, prepared.net)[1]


@pytest.mark.parametrize("base", [Metric, Accuracy])
def test_a_metric_of_ones_own_must_state_its_direction(base):
    message = refusal(direction, job_with(base))
    assert "does not say whether a higher or a lower" in message and "monitor_mode" in message


def test_the_class_or_the_job_states_the_direction(caplog):
    assert direction(job_with(higher_is_better=True)) is True
    assert direction(job_with(higher_is_better=False)) is False
    assert direction(job_with(), "train.monitor_mode=max") is True
    assert not caplog.text
    assert direction(write_job(), "train.monitor_mode=min") is False
    assert 'monitor_mode is min, though "accuracy" is better when higher' in caplog.text


def test_every_built_in_metric_knows_its_direction():
    own = {k: v for k, v in LAYERS.items() if issubclass(v, Metric) and "singax." in v.__module__}
    rising = {name for name, kind in own.items() if kind.higher_is_better is not False}
    assert rising == {"accuracy", "precision", "recall", "f1", "iou", "auc", "r2"}
    assert all(own[name].higher_is_better for name in rising)


@pytest.mark.slow
def test_a_rising_metric_keeps_its_highest_checkpoint_and_does_not_stop_early():
    more = ["train.monitor_mode=max", "train.early_stopping=3", "updater.schedule=plateau"]
    run = train(job_with(), overrides=[*SETTINGS, *more, "updater.lr=0.02"])
    margins = {r["step"]: r["metrics"]["accuracy"] for r in records("run", "validation")}
    assert run.step == max(margins, key=margins.get) == 15


@pytest.mark.slow
def test_a_stored_run_without_a_direction_opens_and_resumes_with_a_warning(caplog):
    settings = [*SETTINGS, "updater.lr=0.02"]
    assert train(job_with(higher_is_better=False), overrides=settings).step == 3
    path = job_with()
    (warning,) = cli_json("eval", "run")["warnings"]
    assert "this run takes lower for better" in warning
    assert train(path, overrides=[*settings, "train.steps=18"]).step == 3
    assert "this run takes lower for better" in caplog.text
    assert train(path, overrides=[*settings, "train.steps=21", "train.monitor_mode=max"]).step == 21


def test_a_sweep_needs_one_direction_and_warns_of_losses_that_differ(caplog):
    def trials(key, *values, fixed=SETTINGS):
        def load(varied):
            return singax.load_job(path, [*fixed, *varied])

        return checked_trials(load, [({key: value}, Repeat()) for value in values])

    path = job_with()
    assert "does not say whether" in refusal(trials, "updater.lr", "0.1", "0.2")
    assert 'by the lowest "accuracy"' in refusal(trials, "train.monitor_mode", "max", "min")
    trials("updater.lr", "0.1", "0.2", fixed=SETTINGS[:1])
    assert not caplog.text
    trials("net.loss.label_smoothing", "0", "0.2", fixed=SETTINGS[:1])
    assert 'differ in how "loss" is computed' in caplog.text
