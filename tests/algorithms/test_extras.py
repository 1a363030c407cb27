"""What a custom algorithm returns besides the net's own sums."""

import jax.numpy as jnp
import pytest
from small_jobs import records, refusal, slow, train, write_job

import singax
from singax.algorithms import Algorithm
from singax.prepare import prepare


def job_with(change, **overrides):
    @singax.register_algorithm("extra")
    class Extra(Algorithm):
        def gradients(self, net, params, state, batch, step):
            grads, (state, sums) = step.grad(lambda p: net.loss(p, state, batch, step.key), params)
            change(grads, sums, batch)
            return grads, (state, sums)

    changes = {"train.algorithm": "extra", "train.steps": 5, "train.display_every": 5}
    return singax.load_job(write_job(), changes | overrides)


@pytest.mark.parametrize("accumulate", [1, slow(2)])
def test_extra_sums_are_logged_as_means(accumulate, caplog):
    def add(grads, sums, batch):
        sums["label"] = batch["y"].mean()
        sums["square"] = {"total": (batch["y"] ** 2).sum(), "count": len(batch["y"])}

    train(job_with(add, **{"train.accumulate": accumulate}))
    (record,) = records("run", "train")  # of one epoch: four 0s, three 1s and three 2s
    assert (record["metrics"]["label"], record["metrics"]["square"]) == pytest.approx((0.9, 1.5))
    assert not caplog.messages


def test_results_that_cannot_be_used_are_reported(caplog):
    def add(grads, sums, batch):
        grads["fc1.wieght"], sums["each"] = jnp.ones(2), batch["y"]

    prepare(job_with(add))
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["fc1.wieght", "each"]
    lacking = job_with(lambda grads, sums, batch: sums.pop("accuracy"))
    assert "its sums lack accuracy" in refusal(prepare, lacking)
