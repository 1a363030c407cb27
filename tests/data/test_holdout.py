import numpy as np
import pytest
from data.shorthand import arrays, csv, everything, opened, refusal, stored

from singax.data import Schema


def parts(data):
    return [everything(d)["x"] for d in (data.train, data.validation, *data.tests.values())]


@pytest.mark.parametrize("seed", range(20))
def test_each_class_is_held_out_in_proportion(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(4), rng.integers(5, 80, 4)))
    source = arrays(x=np.arange(len(labels)), y=labels)
    data = opened(source, validation=rng.uniform(0.1, 0.5), seed=seed)
    train, held = parts(data)
    assert sorted([*train, *held]) == list(range(len(labels)))
    expected = np.bincount(labels) * len(held) / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=4) - expected).max() < 1


def test_the_parts_are_a_function_of_the_seed_and_fractions_of_the_whole():
    source = arrays(x=np.arange(100), y=np.linspace(0, 1, 100))
    a, b, c = (parts(opened(source, validation=0.2, test=0.1, seed=s)) for s in (1, 1, 2))
    assert [len(part) for part in a] == [70, 20, 10]
    assert len(set(np.concatenate(a))) == 100
    assert a[1].tolist() == b[1].tolist() != c[1].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_a_class_of_one_row_stays_in_training(seed):
    data = opened(arrays(x=np.arange(9), y=[*"aaaabbbb", "c"]), validation=0.5, seed=seed)
    assert data.schema.fields["y"].classes == ("a", "b", "c")


def test_a_group_stays_on_one_side():
    text = "x,who,y\n" + "".join(f"{i},p{i % 10},{i % 2}\n" for i in range(60))
    source = csv(text, label="y", drop="who", standardise=[])
    train, held = parts(opened(source, validation={"fraction": 0.2, "group": "who"}))
    assert len(held) == 12
    assert not set(train.ravel() % 10) & set(held.ravel() % 10)


def test_the_latest_rows_are_the_test_and_those_before_them_the_validation():
    days = np.random.default_rng(0).permutation(10) + 1
    text = "x,day,y\n" + "".join(f"{day},2024-03-{day:02},0.5\n" for day in days)
    by_time = {"fraction": 0.2, "time": "day"}
    data = opened(
        csv(text, label="y", drop="day", standardise=[]), validation=by_time, test=by_time
    )
    assert [sorted(part.ravel()) for part in parts(data)][1:] == [[7, 8], [9, 10]]


def test_a_date_that_could_be_read_two_ways_is_refused():
    source = csv("x,day\n1,2024-01-05\n2,01/02/2024\n3,2024-01-06\n", drop="day")
    message = refusal(opened, source, validation={"fraction": 0.4, "time": "day"})
    assert 't.csv:3: "01/02/2024"' in message


def test_a_split_that_leaves_a_side_empty_is_refused():
    source = arrays(x=np.arange(4), site=np.zeros(4))
    assert "one side would be empty" in refusal(opened, source, validation=0.95)
    assert 'by "site"' in refusal(opened, source, test={"fraction": 0.5, "group": "site"})
    assert 'did you mean "site"' in refusal(opened, source, test={"fraction": 0.5, "group": "sit"})


IDS = [2**62 + row // 4 for row in range(40)]


def id_table(ids=IDS, **options):
    text = "row,key,a\n" + "".join(f"{row},{key},{row}\n" for row, key in enumerate(ids))
    return csv(text, **{"id": "row", "drop": "key", **options})


def held_rows(data):
    return data.validation.rows.ids[1][np.arange(len(data.validation))].astype(int).tolist()


@pytest.mark.parametrize("rule", ["group", "time"])
def test_long_ids_split_the_rows_as_short_ones_do(rule):
    validation = {"fraction": 0.2, rule: "key"}
    expected = held_rows(opened(id_table([key - 2**62 for key in IDS]), validation=validation))
    data = opened(id_table(), validation=validation)
    again = opened(id_table(), validation=validation, schema=stored(data.schema))
    assert len(expected) == 8 and held_rows(data) == held_rows(again) == expected


def test_a_stored_run_that_merged_long_ids_finds_its_split_again():
    ids = [2**62 + 2**20 * (row // 8) + row % 2 for row in range(40)]
    validation = {"fraction": 0.3, "group": "key"}
    schema = opened(id_table(ids), validation=validation).schema.to_json()
    del schema["exact_keys"]
    data = opened(id_table(ids), validation=validation, schema=Schema.from_json(schema))
    merged = opened(id_table([row // 8 for row in range(40)]), validation=validation)
    assert held_rows(data) == held_rows(merged)


def test_groups_may_be_named_by_numbers_and_words():
    ids = ["A7" if row < 4 else row // 4 for row in range(40)]
    held = held_rows(opened(id_table(ids), validation={"fraction": 0.2, "group": "key"}))
    assert len(held) == 8 and len({ids[row] for row in held}) == 2


def test_long_class_ids_make_the_same_pairs_as_short_ones():
    def pairs(ids):
        source = id_table(ids, drop=[], label="key", categorical="key")
        return everything(opened({"type": "pairs", "source": source}).train)

    np.testing.assert_equal(pairs(IDS), pairs([key - 2**62 for key in IDS]))


@pytest.mark.parametrize("ids", [IDS, [f"p{key}" for key in IDS]])
def test_an_array_of_long_ids_or_names_can_group_the_rows(ids):
    source = arrays(x=np.arange(40), patient=np.array(ids))
    _, held = parts(opened(source, validation={"fraction": 0.2, "group": "patient"}))
    assert np.unique(held // 4, return_counts=True)[1].tolist() == [4, 4]


def test_a_word_among_numeric_times_is_named():
    source = id_table([1, 2, "soon", 4, 5])
    message = refusal(opened, source, validation={"fraction": 0.2, "time": "key"})
    assert '"soon" in column "key"' in message and '"4"' not in message
