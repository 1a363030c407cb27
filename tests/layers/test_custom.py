"""Slips that are easy to make in a layer or metric of one's own."""

import numpy as np
from small_jobs import JOB, cli, records, train, write_job

import singax
from singax.layers import Accuracy, Param, Tanh


def test_a_metric_may_return_a_numpy_number():
    @singax.register_layer("count")
    class Count(Accuracy):
        def value(self, sums):
            return np.float32(sums["count"])

    train(write_job(JOB.replace("type: accuracy", "type: count")))
    assert records("run", "test")[-1]["metrics"]["accuracy"] == 7


def test_an_initializers_name_in_place_of_the_object_is_refused_at_its_layer():
    @singax.register_layer("gain")
    class Gain(Tanh):
        def parameters(self, x):
            return {"gain": Param(x.shape[-1:], "xavier")}

    result = cli("check", write_job(JOB.replace("type: tanh", "type: gain")))
    assert result.exit_code == 2 and "job.yaml:6:" in result.stderr
    assert "its gain has 'xavier' in place of an initializer" in result.stderr
