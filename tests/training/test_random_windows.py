import numpy as np
import pytest
from small_jobs import StopAt, assert_same_run, refusal, train

import singax
from singax.prepare import prepare
from singax.training.loader import Loader, gather_batch


@pytest.fixture
def job():
    np.save("ids.npy", np.arange(42))  # ten rows of four, and one token left over
    source = {"type": "tokens", "path": "ids.npy", "length": 4, "windows": "random"}
    return {
        "data": {"train": source, "validation": 0.2},
        "net": [{"type": "embed", "vocab": 42, "units": 42}, "softmax_loss"],
        "train": {"epochs": 2, "batch_size": 2},
    }


@pytest.mark.parametrize("on_device", [False, True])
def test_windows_start_at_every_training_token_and_stop_before_the_held_out_text(job, on_device):
    prepared = prepare(singax.load_job(job, {"train.data_on_device": on_device}))
    loader = Loader(prepared)
    with loader.batches(0, transfer=False) as batches:
        found = [
            gather_batch(prepared.placement, next(batches), loader.device_data) for _ in range(56)
        ]
    x, y = (np.concatenate([batch[name] for batch in found]) for name in "xy")
    np.testing.assert_array_equal(x, x[:, :1] + np.arange(4))
    np.testing.assert_array_equal(y, x + 1)
    assert set(x[:, 0]) == set(range(29)) and prepared.steps_per_epoch == 4
    assert prepared.data.validation.take(np.arange(2))["x"].ravel().tolist() == [*range(32, 40)]


@pytest.mark.slow
def test_a_resumed_run_reads_the_same_windows(job):
    train(job, "whole")
    train(job, "parts", callbacks=[StopAt(4)])
    train(job, "parts")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"train.shuffle": False}, "`shuffle: false` reads the text in order"),
        (
            {"data.test": {"type": "tokens", "path": "ids.npy", "windows": "random"}},
            "training data",
        ),
    ],
)
def test_random_windows_are_refused_where_text_is_read_in_order(job, overrides, cause):
    assert cause in refusal(prepare, singax.load_job(job, overrides))
