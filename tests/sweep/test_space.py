import numpy as np
import pytest
from scipy import stats
from small_jobs import refusal

from singax.sweep.space import read_space, trial_values


def trials(*flags, count=None, seed=None, fixed=()):
    return trial_values(read_space(flags, fixed), count, seed)


def test_a_grid_has_every_combination_and_values_keep_their_text():
    found = trials("a= 1e-3 , 0.10", "b=[3,3],{type: x, y: 1},'p,q',null")
    values = ["[3,3]", "{type: x, y: 1}", "'p,q'", "null"]
    assert found == [{"a": a, "b": b} for a in ("1e-3", "0.10") for b in values]


def test_draws_follow_their_distributions():
    found = trials("u=uniform:-1:3", "l=LOG:1e-5:1e-1", "i=int:2:5", "c=0,1,2", count=1000)
    u, log, whole, choice = (np.array([float(t[key]) for t in found]) for key in "ulic")
    assert stats.kstest(u, stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert stats.kstest(log, stats.loguniform(1e-5, 1e-1).cdf).pvalue > 0.01
    for drawn, expected in ((whole, [2, 3, 4, 5]), (choice, [0, 1, 2])):
        values, counts = np.unique(drawn, return_counts=True)
        assert list(values) == expected and stats.chisquare(counts).pvalue > 0.01
    assert abs(np.corrcoef(u, np.log(log))[0, 1]) < 0.1


@pytest.mark.parametrize("ends", ["0.99991:0.99999", "1.23456:1.23457", "1e-300:1e300"])
@pytest.mark.parametrize("kind", ["uniform", "log"])
def test_draws_stay_within_any_range(kind, ends):
    low, high = map(float, ends.split(":"))
    assert all(low <= float(t["a"]) <= high for t in trials(f"a={kind}:{ends}", count=200))


def test_a_seed_repeats_and_more_trials_begin_with_the_same():
    flags = "a=log:1:100", "b=int:1:3"
    assert trials(*flags, count=9, seed=4)[:5] == trials(*flags, count=5, seed=4)
    assert trials(*flags, count=5, seed=4) != trials(*flags, count=5, seed=5)


def test_no_trial_is_drawn_twice():
    assert sorted(int(t["a"]) for t in trials("a=int:1:50", count=50)) == list(range(1, 51))


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ([], {}, "needs 1 to 32 --vary"),
        (["a"], {}, "KEY=VALUES"),
        (["a=1"], {}, "only one value"),
        (["a=[1,2]"], {}, "only one value"),
        (["a=0.1,1e-1"], {}, "the value 1e-1 twice"),
        (["a=1,[2"], {}, "invalid YAML"),
        (["a=1,2]: [3"], {}, "--vary a="),
        (["a=" + "[" * 50 + "]" * 50], {}, "nested"),
        (["a=1,2", "a=3,4"], {}, "give it once"),
        (["a.b=1,2", "a=x,y"], {}, "put this before a.b"),
        (["a=1,2"], {"fixed": ["a=3"]}, "--set gives a too"),
        (["a=1,2"], {"seed": 1}, "needs --trials"),
        (["a=log:1:2"], {}, "add --trials"),
        (["a=loguniform(1,2)"], {"count": 2}, "log:LOW:HIGH"),
        (["a=unifrom:1:2"], {"count": 2}, 'did you mean "uniform"'),
        (["a=uniform:2:1"], {"count": 2}, "lower one"),
        (["a=uniform:1:2x"], {"count": 2}, "numbers"),
        (["a=uniform:1:1e999"], {"count": 2}, "finite"),
        (["a=log:0:1"], {"count": 2}, "above 0"),
        (["a=int:1:2.5"], {"count": 2}, "whole numbers"),
        (["a=1,2"], {"count": 3}, "only 2 different trials"),
        (["a=log:1:2"], {"count": 10**9}, "limit of 1,000"),
        ([f"k{n}=1,2,3" for n in range(32)], {}, "limit of 1,000"),
    ],
)
def test_mistakes_are_refused(flags, options, words):
    assert words in refusal(trials, *flags, **options)
