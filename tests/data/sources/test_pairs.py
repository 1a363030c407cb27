import numpy as np
import pytest
from data.shorthand import arrays, csv, everything, opened, refusal


@pytest.mark.parametrize("seed", range(5))
def test_half_of_the_pairs_match_and_no_row_crosses_the_split(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat([3, 5, 9], [8, 12, 20]))
    source = {"type": "pairs", "source": arrays(x=np.arange(40), y=classes)}
    data = opened(source, validation=0.25, seed=seed)
    train, held = everything(data.train), everything(data.validation)
    for rows in (train, held):
        np.testing.assert_array_equal(rows["y"], classes[rows["x"]] == classes[rows["x2"]])
        assert rows["y"].mean() == 0.5 and (rows["x"] != rows["x2"]).all()
    assert (len(train["y"]), len(held["y"])) == (120, 40)
    assert not {*train["x"], *train["x2"]} & {*held["x"], *held["x2"]}


def test_the_test_pairs_may_be_of_new_classes():
    train = {"type": "pairs", "source": csv("a,y\n1,u\n1,u\n3,v\n3,v\n", label="y")}
    test = {"type": "pairs", "source": csv("y,a\np,2\np,2\nq,4\nq,4\n", "o.csv")}
    assert set(everything(opened(train, test=test).tests["test"])["x2"].flat) == {0, 2}


def test_pairs_need_classes():
    assert "two or more classes" in refusal(opened, {"type": "pairs", "source": arrays(x=[1, 2])})
