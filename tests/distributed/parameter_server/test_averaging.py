import numpy as np

from singax.distributed.parameter_server.averaging import average_replicas


def copy(weight, count, loss, diverged_at):
    return {
        "params/w": np.float32([weight, 0.1]),
        "updater/rule/mu/w": np.float32([-weight]),
        "updater/rule/count": np.array(count),
        "window/loss/total": np.array(loss, np.float32),
        "diverged_at": np.array(diverged_at),
    }


def test_a_copy_counts_by_its_updates_and_what_all_agree_on_keeps_its_bits():
    found = average_replicas(
        [copy(1, 7, 2, 0), copy(5, 9, 3, 12), copy(np.nan, 0, 4, 11)], [1, 3, 0]
    )
    np.testing.assert_equal(found, copy(4, 9, 9, 11))
    assert found["params/w"].dtype == np.float32


def test_copies_count_alike_just_after_an_averaging():
    np.testing.assert_equal(
        average_replicas([copy(1, 7, 0, 0), copy(5, 7, 0, 0)], [0, 0]), copy(3, 7, 0, 0)
    )
