import logging

import numpy as np
import pytest
from data.shorthand import arrays, csv, everything, opened
from sklearn.model_selection import TimeSeriesSplit

from singax.base.errors import InputError
from singax.data import DataSection, open_data


def numbers(dataset):
    return everything(dataset)["x"].ravel().astype(int).tolist()


def folds(source, count, *, test=None, seed=0, **rule):
    return [
        opened(source, validation={"folds": count, "fold": n + 1, **rule}, test=test, seed=seed)
        for n in range(count)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_folds_partition_what_the_test_leaves_with_each_class_in_proportion(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(4), rng.integers(5, 60, 4)))
    source, count = arrays(x=np.arange(len(labels)), y=labels), int(rng.integers(2, 7))
    test = numbers(opened(source, validation=0.1, test=0.2, seed=seed).tests["test"])
    rest = sorted(set(range(len(labels))) - set(test))
    found = folds(source, count, test=0.2, seed=seed)
    held = [numbers(data.validation) for data in found]
    assert sorted(np.concatenate(held)) == rest and np.ptp(list(map(len, held))) <= 1
    for data, rows in zip(found, held, strict=True):
        assert sorted(numbers(data.train) + rows) == rest and numbers(data.tests["test"]) == test
        counts = np.bincount(labels[rows], minlength=4)
        assert np.abs(counts - np.bincount(labels[rest]) / count).max() < 1


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_share_out_a_rare_class(seed):
    groups = np.random.default_rng(seed).integers(0, 40, 400)
    labels = (groups < 4).astype(int)
    source = arrays(x=np.arange(400), y=labels, who=groups)
    held = [numbers(data.validation) for data in folds(source, 4, seed=seed, group="who")]
    assert sorted(np.concatenate(held)) == list(range(400))
    assert sum(len(set(groups[rows])) for rows in held) == len(set(groups))
    assert all(labels[rows].any() and abs(len(rows) - 100) < 15 for rows in held)


def test_folds_by_time_train_only_on_the_past():
    days = np.random.default_rng(0).permutation(20)
    found = folds(arrays(x=days, y=days / 7, day=days), 3, time="day")
    expected = [(a.tolist(), b.tolist()) for a, b in TimeSeriesSplit(3).split(days)]
    assert [(sorted(numbers(d.train)), sorted(numbers(d.validation))) for d in found] == expected


def test_each_fold_fits_its_own_preprocessing():
    values = np.arange(12) ** 2
    source = csv("v,y\n" + "".join(f"{v},{i}.5\n" for i, v in enumerate(values)), label="y")
    for data in folds(source, 3):
        trained = values[everything(data.train)["y"].astype(int)]
        assert data.schema.encodings["x"].columns[0].mean == pytest.approx(trained.mean())


def test_the_only_row_of_a_class_is_always_trained_on(caplog):
    with caplog.at_level(logging.INFO, "singax"):
        found = folds(arrays(x=np.arange(9), y=[*"aaaabbbb", "c"]), 2)
    assert all(8 in numbers(data.train) for data in found) and "1 row(s) are alone" in caplog.text


def test_the_only_row_with_a_quantity_is_validated_like_any_other():
    text = "v,y\n" + "".join(f"{n},{n % 2 if n else 90}\n" for n in range(12))
    source = csv(text, label="y", columns={"v": "number", "y": "number"})
    assert [len(data.validation) for data in folds(source, 2)] == [6, 6]


def test_the_datas_own_seed_fixes_the_held_out_rows():
    source = arrays(x=np.arange(50), y=np.linspace(0, 1, 50))
    section = DataSection(train=source, validation=0.2, seed=3)
    expected = numbers(opened(source, validation=0.2, seed=3).validation)
    assert numbers(open_data(section, seed=4).validation) == expected


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ({"folds": 3}, "go together"),
        ({"folds": 3, "fold": 4}, "no fold 4"),
        ({"folds": 3, "fold": 1, "fraction": 0.1}, "either"),
        ({"folds": 9, "fold": 1}, "8 rows cannot"),
        ({"folds": 3, "fold": 1, "group": "who"}, "too few"),
        ({"folds": 2, "fold": 2, "time": "who"}, "too few"),
    ],
)
def test_impossible_folds_are_refused(validation, message):
    with pytest.raises((InputError, ValueError), match=message):
        opened(arrays(x=np.arange(8), who=np.arange(8) % 2), validation=validation)
