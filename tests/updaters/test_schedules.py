import numpy as np
import pytest

from singax.updaters import SCHEDULES

t = np.arange(12)
p = np.minimum(t / 10, 1)
CASES = {
    "constant": ({"warmup": 4}, 2 * np.minimum((t + 1) / 4, 1)),
    "fixed": ({}, 2 + 0 * t),
    "plateau": ({}, 2 + 0 * t),
    "step": ({"every": 5, "gamma": 0.5}, [2] * 5 + [1] * 5 + [0.5] * 2),
    "multistep": ({"steps": [2, 9]}, [2] * 2 + [0.2] * 7 + [0.02] * 3),
    "piecewise": ({"steps": [2, 9], "factors": [3, 0.5]}, [2] * 2 + [6] * 7 + [1] * 3),
    "exponential": ({"gamma": 0.5, "every": 4}, 2 / 2 ** (t / 4)),
    "inverse": ({"gamma": 0.1, "power": 0.75}, 2 * (1 + 0.1 * t) ** -0.75),
    "inverse_t": ({"half_life": 4}, 2 / (1 + t / 4)),
    "sigmoid": ({"gamma": -1, "midpoint": 5}, 2 / (1 + np.exp(t - 5))),
    "linear": ({"final_lr": 1, "steps": 4}, [2, 1.75, 1.5, 1.25] + [1] * 8),
    "polynomial": ({"power": 0.5}, 2 * (1 - p) ** 0.5),
    "cosine": ({"warmup": 2}, [1, 2, *(1 + np.cos(np.pi * np.arange(9) / 8)), 0]),
    "one_cycle": ({"peak": 0.2}, [0.08, 1.04, *(1 + np.cos(np.pi * np.arange(9) / 8)), 0]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_matches_its_formula(name):
    options, expected = CASES[name]
    schedule = SCHEDULES.parse({"type": name, **options})
    np.testing.assert_allclose([schedule(2.0, int(step), 10) for step in t], expected, 1e-5, 1e-6)


@pytest.mark.parametrize(("share", "total", "steps"), [("20%", 10, 2), ("2.5 %", 400, 10)])
def test_a_warm_up_can_be_a_share_of_the_run(share, total, steps):
    given, plain = (SCHEDULES.parse({"type": "cosine", "warmup": n}) for n in (share, steps))
    stored = SCHEDULES.parse(given.to_dict())
    np.testing.assert_array_equal(stored(2.0, t, total), plain(2.0, t, total))


@pytest.mark.parametrize(
    ("warmup", "cause"), [("0.05", "such as 5%"), ("-5%", "such as 5%"), ("100%", "less than 100%")]
)
def test_a_warm_up_that_is_no_share_is_refused(warmup, cause):
    with pytest.raises(ValueError, match=cause):
        SCHEDULES.parse({"type": "cosine", "warmup": warmup})
