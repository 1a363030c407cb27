import threading
from itertools import islice

import numpy as np
import pytest
from data.shorthand import arrays, opened, refusal

from singax.data import eval_batches, prefetch, train_batches
from singax.data.shuffle import random_bits, shuffled


def counting(rows, width=1):
    return opened(arrays(x=np.zeros((rows, width), np.float32), y=np.arange(rows))).train


def order(dataset, steps, **options):
    options = {"batch_size": 2, "seed": 0, "shuffle": True} | options
    with prefetch(train_batches(dataset, ["x", "y"], **options), 4) as batches:
        return [batch["y"].tolist() for batch in islice(batches, steps)]


@pytest.mark.parametrize("width", [1, 100_000])
@pytest.mark.parametrize("stop", [5, 7, 13])
def test_a_resume_gives_the_rows_of_an_unbroken_run(stop, width):
    dataset = counting(20, width)
    assert order(dataset, stop) + order(dataset, 25 - stop, start=stop) == order(dataset, 25)


def test_an_epoch_has_each_row_once_and_drops_the_short_batch():
    epochs = np.reshape(order(counting(103), 18, batch_size=16), (3, 96))
    assert [len(set(epoch)) for epoch in epochs] == [96] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_the_seed_decides_the_order_unless_shuffling_is_off():
    dataset = counting(7)
    assert order(dataset, 3) != order(dataset, 3, seed=1)
    assert order(dataset, 4, shuffle=False) == [[0, 1], [2, 3], [4, 5], [0, 1]]


def test_the_order_is_the_same_on_every_installation():
    def splitmix(state):
        z = state % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert splitmix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # The published first output.
    seed = 0xBA7816BF8F01CFEA  # SHA-256 of "abc".
    expected = [splitmix(seed + i * 0x9E3779B97F4A7C15) for i in range(5)]
    assert random_bits(np.arange(5), "abc").tolist() == expected


@pytest.mark.parametrize("count", [1, 1000, 2**18 + 1, 600_001])
def test_a_shuffle_of_any_size_is_a_well_mixed_permutation(count):
    rows = shuffled(np.arange(count), count, 3)
    np.testing.assert_array_equal(np.sort(rows), np.arange(count))
    if count > 1:
        assert abs(np.corrcoef(rows, np.arange(count))[0, 1]) < 4 / count**0.5
        assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 4 / count**0.5


def test_a_batch_larger_than_the_data_is_refused_at_once():
    message = refusal(train_batches, counting(5), ["x"], batch_size=8, seed=0, shuffle=True)
    assert "batch size is 8" in message and "5 training rows" in message


@pytest.mark.parametrize("batch_size", [1, 2, 5, 13, 20])
def test_evaluation_weighs_every_row_once(batch_size):
    batches = list(eval_batches(counting(13), ["y"], batch_size=batch_size))
    assert {(b["y"].shape, w.dtype.name, *b) for b, w in batches} == {
        ((batch_size,), "float32", "y")
    }
    rows, weights = np.concatenate([(b["y"], w) for b, w in batches], axis=1)
    np.testing.assert_array_equal(np.bincount(rows.astype(int), weights), np.ones(13))


def test_a_capped_evaluation_spreads_over_the_set():
    batches = eval_batches(counting(13), ["y"], batch_size=2, rows=6)
    assert [batch["y"].tolist() for batch, _ in batches] == [[0, 2], [4, 6], [8, 10]]


def test_continuous_rows_carry_on_from_batch_to_batch():
    assert order(counting(7), 4, continuous=True) == [[0, 3], [1, 4], [2, 5], [0, 3]]


@pytest.mark.parametrize("depth", [1, 2, 16])
def test_prefetching_keeps_the_order_and_raises_an_error_in_its_place(depth):
    def items():
        yield from range(200)
        raise KeyError("late")

    seen = []
    with pytest.raises(KeyError, match="late"), prefetch(items(), depth) as fetched:
        for item in fetched:
            seen.append(item)
    assert seen == list(range(200))


def test_prefetching_runs_only_so_far_ahead_and_leaves_no_thread():
    before, source = threading.active_count(), iter(range(1000))
    with prefetch(source, 8) as fetched:
        assert next(fetched) == 0
    assert next(source) <= 10
    assert threading.active_count() == before
