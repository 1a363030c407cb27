"""The batches that a compiled net is called with: spare keys, no rows, and no transforms."""

import jax
import numpy as np
import pytest
from small_jobs import arrays, blobs, refusal, train, write_job

import singax
from singax.data import open_data

BATCH = blobs(2)


@pytest.fixture
def net():
    return singax.compile(singax.load_job(write_job()))


def traced(function, net, batch, **options):
    return jax.eval_shape(
        lambda key: function(*net.init(key), batch, key=key, **options), jax.random.key(0)
    )


@pytest.mark.parametrize("key", ["fc1", "tanh", "dropout", "logits:0"])
def test_a_key_that_names_a_layer_is_refused(net, key):
    for function in (net.apply, net.loss):
        found = refusal(traced, function, net, BATCH | {key: np.ones((2, 8))})
        assert f'"{key}" in the input names a layer' in found


def test_a_misspelt_key_is_refused_and_a_spare_one_is_reported_once(net, caplog):
    assert "lacks y; it has x, Y" in refusal(traced, net.loss, net, {"x": BATCH["x"], "Y": 0})
    traced(net.apply, net, BATCH)
    assert not caplog.messages
    for _ in range(2):
        traced(net.loss, net, BATCH | {"weights": np.ones(2)})
    assert caplog.messages == ["the net ignores weights in the batch; its data fields are x, y"]


def test_a_data_field_with_a_layers_name_is_refused():
    job = singax.load_job(write_job(), {"data": {"train": arrays(**BATCH, fc1=np.ones((2, 8)))}})
    assert "a data field has the same name" in refusal(singax.compile, job)


@pytest.mark.slow
def test_prediction_refuses_a_key_that_names_a_layer():
    run = train(write_job())
    for function in (run.predict, run.predict_table):
        assert "names a layer" in refusal(function, BATCH | {"fc1": np.ones((2, 8))})


def test_a_batch_may_have_no_rows():
    net = singax.compile(singax.Graph([singax.Node("out", singax.layers.Flatten())]), {"x": (2, 3)})
    assert traced(net.apply, net, {"x": np.ones((0, 2, 3))})[0]["out"].shape == (0, 6)


def test_compile_warns_of_the_transforms_unless_the_caller_has_opened_the_data(caplog):
    job = singax.load_job(write_job(), {"data.transforms": [{"type": "scale", "factor": 2}]})
    opened = singax.compile(job, open_data(job.data, seed=0).schema)
    singax.compile(job, {"x": (4,), "y": ()})
    assert not caplog.messages
    assert singax.compile(job).fields == opened.fields
    assert "does not apply data.transforms: scale" in caplog.text
