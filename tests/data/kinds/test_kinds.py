"""The kinds of column: any spelling gives the same fields, or an error that says why not."""

import csv as csv_module
import io
import logging
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import jax
import numpy as np
import pytest
from data.shorthand import csv, everything, opened, refusal, stored
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import RobustScaler, StandardScaler

from singax.data import DataSection, augment
from singax.data.columns import InvalidRows
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.date.calendar import month_and_day
from singax.data.kinds.fields import encoders, positions, settled_fields
from singax.data.kinds.number import Number
from singax.data.kinds.scaling import Scaling
from singax.data.table import Table


def source(cells, kind=None, file="t.csv", **keys):
    """A CSV file with the column a, or several columns by heading."""
    cells = cells if isinstance(cells, dict) else {"a": cells}
    text = io.StringIO()
    rows = zip(range(10**6), *cells.values(), strict=False)
    csv_module.writer(text, lineterminator="\n").writerows([["n", *cells], *rows])
    keys |= {"columns": {"a": kind}} if kind else {}
    return csv(text.getvalue(), file, **({"id": "n"} if "columns" in keys else {}), **keys)


def encoded(cells, kind):
    return {
        name: rows.tolist() for name, rows in everything(opened(source(cells, kind)).train).items()
    }


def column(cells):
    return Table({"a": np.array(cells, object)}, len(cells))


def fitted(cells, kind):
    (encoder,) = encoders(stored(opened(source(cells, kind)).schema).encodings)
    return encoder


def settled(cells, kind, chunks):
    """The encoder of ``cells``, for a new file that comes in these chunks."""
    fields = opened(source(cells, kind)).schema.encodings
    (encoder,) = encoders(settled_fields(fields, list(map(column, chunks))))
    return encoder


def later(cells, kind, new):
    """The fields of ``new`` cells, after training on ``cells``."""
    return everything(opened(source(cells, kind), test=source(new, file="new.csv")).tests["test"])


def refused_later(cells, kind, new):
    return refusal(later, cells, kind, new)


def test_a_long_column_is_scaled_as_if_all_its_rows_were_used():
    values = np.random.default_rng(0).lognormal(size=250_000)
    table = Table({"a": np.append(values, [np.nan, np.inf])}, len(values) + 2)
    encoder, exact = Number().fit(table, "a", table), Scaling.fit(values)
    found = encoder.scaling.centre, encoder.scaling.factor
    assert found == pytest.approx((exact.centre, exact.factor), rel=1e-3)
    assert encoder.bounds == (values.min(), values.max()) and encoder.flagged


NUMBERS = ["1234.56", "-30", "12", "", "0.5"]


@pytest.mark.parametrize(
    "spelled",
    [
        ["$1,234.56", "($30.00)", "USD 12", "NA", "$.50"],
        ["1.234,56 €", "-30 €", "12,00 EUR", "-", "0,5\N{NO-BREAK SPACE}€"],
        ["1\N{THIN SPACE}234.56", "\N{MINUS SIGN}30", "+12", "null", "5e-1"],
        ["£1,234.56", "£-30", "12", "<NA>", "£ 0.5"],
        ["CHF 1'234.56", "30-", "Fr. 12", "None", "0.50"],
    ],
)
def test_numbers_are_the_same_in_any_spelling(spelled):
    expected = encoded(NUMBERS, "number")
    assert encoded(spelled, "number") == expected
    assert later(NUMBERS, "number", spelled)["x"].tolist() == expected["x"]
    assert later(spelled, "number", NUMBERS)["x"].tolist() == expected["x"]


def test_a_percentage_is_a_fraction_and_a_bare_one_is_reported_or_refused(caplog):
    cells = ["12.3%", "(5%)", "40 %"]
    assert encoded(cells, "number") == encoded(["0.123", "-0.05", "0.4"], "number")
    assert later(cells, "number", ["0.123"])["x"][0].tolist() == encoded(cells, "number")["x"][0]
    assert "12% = 0.12" in caplog.text
    assert 'new.csv:2: "12.3" may be a percentage' in refused_later(cells, "number", ["12.3"])
    assert "may be a percentage" in refused_later(["12", "40"], "number", ["12%"])
    assert 't.csv:5: "50"' in refusal(encoded, [*cells, "50"], "number")


@pytest.mark.parametrize("cells", [["$ -", "$ 5.00"], [" $-   ", "$5"], ["-   €", "5,00 €"]])
def test_a_dash_with_a_currency_is_zero_and_a_bare_one_a_gap(cells):
    assert encoded([*cells, "-"], "number") == encoded(["0", "5", ""], "number")


def test_another_currency_is_refused():
    assert 't.csv:3: "€2" is not in "$"' in refusal(encoded, ["$1", "€2", "$3"], "number")
    assert 'new.csv:2: "2 €" is not in "$"' in refused_later(["$1", "$3"], "number", ["2 €"])


def test_a_mark_that_may_set_off_thousands_is_settled_or_refused():
    expected = encoded(["1234", "950"], "number")
    assert encoded(["$1,234", "$950"], "number") == expected
    assert "decimals or for thousands" in refusal(encoded, ["1.234 €", "950 €"], "number")
    assert encoded(["1.234 €", "950 €"], {"type": "number", "decimal": ","}) == expected
    raw = {"type": "number", "scale": "none"}
    assert later(["1.000,50 €", "3 €"], raw, ["1.234 €"])["x"].tolist() == [[1234]]
    assert "decimals or for thousands" in refused_later(["€1,000.50", "€3"], raw, ["1.234 €"])
    counts = ["950", "1500", "2700"]
    assert 'new.csv:3: "1.234" may be in the thou' in refused_later(counts, raw, ["950", "1.234"])
    assert later(counts, raw, ["1.25", "950.125"])["x"].tolist() == [[1.25], [950.125]]


@pytest.mark.parametrize(
    ("kind", "good"),
    [
        ("number", ["1", "2"]),
        ("boolean", ["yes", "no"]),
        ("date", ["2024-01-01", "2024-02-02"]),
        ("time", ["10:00", "11:00"]),
    ],
)
def test_a_stray_word_is_an_error_with_its_line_or_a_counted_gap(kind, good, caplog):
    assert 't.csv:4: "tbd" is not a' in refusal(encoded, [*good, "tbd"], kind)
    with caplog.at_level(logging.INFO, "singax"):
        found = encoded([*good, "tbd"], {"type": kind, "unreadable": "missing"})
    assert found == encoded([*good, ""], kind)
    assert '1 in "a" (such as "tbd")' in caplog.text


def test_scaling_agrees_with_scikit_learn():
    values = 1.7e12 + np.random.default_rng(0).normal(size=(200, 1)).round(2)
    cells = list(map(str, values.ravel()))
    z = RobustScaler().fit_transform(values)
    np.testing.assert_allclose(encoded(cells, "number")["x"], z / np.hypot(1, z / 3), atol=1e-3)
    standard = encoded(cells, {"type": "number", "scale": "standard"})["x"]
    np.testing.assert_allclose(standard, StandardScaler().fit_transform(values), atol=1e-3)


@pytest.mark.parametrize(("zeros", "codes"), [(0, 10), (0, 400), (0, 5000), (9000, 0), (9000, 10)])
def test_zeros_and_sentinels_do_not_squash_the_other_values(zeros, codes):
    real = np.linspace(1, 100, 1000)
    scaling = Scaling.fit(np.concatenate([real, np.zeros(zeros), np.full(codes, 999999.0)]))
    assert 1 < np.ptp(scaling.apply(real)) < 3
    assert 2.9 < scaling.apply(np.array(1e38)) <= 3


def test_a_constant_column_stays_zero_and_infinities_are_the_extremes(caplog):
    assert later(["2021", "", "2021"], "number", ["0"])["x"].tolist() == [[0]]
    x = later(["1", "2", "5"], "number", ["inf", "5", "-Infinity", "1"])["x"].ravel()
    assert (x[0], x[2]) == (x[1], x[3])
    assert 'greatest or least training value: 2 in "a"' in caplog.text


def test_a_gap_is_the_median_and_is_flagged_only_if_training_had_some(caplog):
    assert encoded(["1", "", "3"], "number")["flags"] == [[0], [1], [0]]
    rows = later(["1", "2", "9"], "number", ["", "2"])
    assert list(rows) == ["x"] and rows["x"].tolist() == [[0], [0]]
    assert 'where training had none, given a typical value: 1 in "a"' in caplog.text


@pytest.mark.parametrize("pair", ["Y N", "TRUE false", "1 0", "1.0 0.0", "WAHR FALSCH"])
def test_booleans_are_the_same_in_any_spelling(pair):
    cells = [*pair.split(), "NA"]
    assert encoded(cells, "boolean") == {"flags": [[1, 0], [0, 0], [0, 1]]}
    assert later(["yes", "no", ""], "boolean", cells)["flags"].tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("others", [0, 10])
def test_categories_are_the_same_in_any_spelling(others):
    rest = [f"c{i}" for i in range(others)]
    one = 2 * ["00501", "Zürich", "New York", "1.50", "True", "None", *rest]
    two = 2 * ["501.0", "ZU\N{COMBINING DIAERESIS}RICH", "new  york", "1.5", "1", "", *rest]
    ((field, expected),) = encoded(one, "category").items()
    assert field == ("categories" if others else "flags")
    assert len(set(map(tuple, expected))) == 6 + others
    assert encoded(two, "category")[field] == expected
    assert later(one, "category", two)[field].tolist() == expected


def test_codes_that_differ_by_a_final_zero_are_apart_if_training_has_both():
    cells, new = ["3.1", "3.10", "3.20", "4", "4.0"], ["3.10", "3.1", "3.2", "4.00"]
    assert later(cells, "category", new)["flags"].argmax(1).tolist() == [1, 0, 2, 3]
    kinds = {"a": "number", "y": "category"}
    data = opened(source({"a": "12345", "y": cells}, label="y", columns=kinds))
    assert everything(data.train)["y"].tolist() == [0, 1, 2, 3, 3]


def test_columns_have_their_own_ranges_and_pool_their_rare_values():
    cells = [*2 * "abcdefghij", "j", "k", "l"]
    kinds = {"a": "category", "b": {"type": "category", "max": 9}}
    new = source({"a": ["k", "new", "", "j"], "b": ["i", "new", "", "j"]}, file="new.csv")
    data = opened(source({"a": cells, "b": cells}, columns=kinds), test=new)
    assert everything(data.tests["test"])["categories"].T.tolist() == [
        [0, 0, 0, 10],
        [11, 11, 11, 20],
    ]
    assert data.schema.encodings["categories"].size == 21


def test_the_pooled_index_is_trained_though_no_value_is_rare():
    section = DataSection(train=source([f"c{i % 10}" for i in range(5000)], "category"))
    data = opened(section.train)
    batch = everything(data.train)
    train = jax.jit(
        lambda b: augment(section, data.schema, b, key=jax.random.key(0), training=True)
    )
    changed = np.asarray(train(batch)["categories"])
    assert batch["categories"].min() == 1
    assert 0.01 < (changed == 0).mean() == (changed != batch["categories"]).mean() < 0.03
    assert augment(section, data.schema, batch, training=False)["categories"] is batch["categories"]


def test_the_fields_do_not_depend_on_the_split():
    cells = {"a": ["", *map(str, range(8))], "b": list("abcdefghi")}
    train = source(cells, columns={"a": "number", "b": "category"})
    for fold in range(1, 4):
        data = opened(train, validation={"folds": 3, "fold": fold})
        assert list(everything(data.train)) == ["x", "flags", "categories"]


def moments(count=60, unit=60):
    steps = np.random.default_rng(0).integers(0, 10**8 // unit, count)
    return [datetime(2022, 1, 1, tzinfo=UTC) + timedelta(seconds=int(s) * unit) for s in steps]


@pytest.mark.parametrize(
    "form",
    [
        *["%d %b %Y", "%B %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%-d.%-m.%y", "%-m/%-d/%y", "%Y%m%d"],
        *["%d-%b-%y", "%A, %d %B %Y", "%Y/%m/%d", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %-I:%M %p"],
        *["%d.%m.%Y %H:%M:%S,000", "%a %b %d %H:%M:%S %Y", "%Y%m%d%H%M%S", "%Y-%m-%d %H:%M%z"],
        *["[%d/%b/%Y:%T %z]", "%d%b%Y:%T", "%d-%b-%y %I.%M.%S.000 %p", "%F %T %z XST", "%F %T BST"],
        *["%a %b %d %Y %T GMT%z (Standard Time)", "%FT%T%z[Etc/Some_Where]"],
    ],
)
def test_dates_are_the_same_in_any_spelling(form):
    times = moments(unit=60 if "%M" in form or "%T" in form else 86400)
    iso = [time.replace(tzinfo=None).isoformat() for time in times]
    zone = timezone(timedelta(hours=-5.5) if "%z" in form else timedelta(0))
    cells = [time.replace(tzinfo=zone).strftime(form) for time in times]
    assert encoded(cells, "date") == encoded(iso, "date")
    seconds = fitted(iso, "date").read(column(cells), Substitutions())
    assert seconds.tolist() == [time.timestamp() for time in times]


def test_day_and_month_are_settled_by_the_rows_then_by_order_or_else_refused(caplog):
    iso, cells = ["2024-03-01", "2024-04-02"], ["01/03/2024", "02/04/2024"]
    assert 't.csv:2: "01/03/2024" is ambiguous' in refusal(encoded, cells, "date")
    assert encoded(cells, {"type": "date", "order": "dmy"}) == encoded(iso, "date")
    found = encoded([*cells, "13/04/2024"], {"type": "date", "order": "mdy"})
    assert found == encoded([*iso, "2024-04-13"], "date")
    assert "is read with the day first" in caplog.text
    mixed = ["13/04/2024", "14/04/2024", "04/15/2024"]
    assert 't.csv:4: "04/15/2024" is not a date' in refusal(encoded, mixed, "date")
    assert "ambiguous" in refusal(encoded, ["24-03-01", "24-03-15", "24-03-30"], "date")
    assert "not a date" in refusal(encoded, [*iso, "2023-02-29"], "date")


def test_new_rows_take_the_order_of_training_only_if_they_look_like_its_dates(caplog):
    cells = ["01/03/2024", "13/04/2024"]
    expected = encoded(cells, "date")["x"]
    assert later(cells, "date", cells[:1])["x"].tolist() == expected[:1]
    assert 'read as in training: 1 in "a"' in caplog.text
    assert later(cells, "date", ["03/01/2024", "04/13/2024"])["x"].tolist() == expected
    assert "ambiguous" in refused_later(["1.3.2024", "13.4.2024"], "date", ["03/01/2024"])
    assert "ambiguous" in refused_later(["2024-03-01", "2024-04-13"], "date", ["03/01/2024"])


def test_a_stated_order_is_reported_for_dates_with_another_separator(caplog):
    cells, kind = ["1.3.2024", "13.4.2024"], {"type": "date", "order": "dmy"}
    expected = encoded(cells, kind)["x"][:1]
    assert later(cells, kind, cells[:1])["x"].tolist() == expected and not caplog.text
    assert later(cells, kind, ["01/03/2024"])["x"].tolist() == expected
    assert 'read as in training: 1 in "a"' in caplog.text


def test_a_lone_date_whose_year_may_come_first_is_refused():
    cells = ["2024-03-18", "2024-04-13"]
    assert "ambiguous" in refused_later(cells, "date", ["24-03-18"])
    assert later(cells, "date", ["18-03-24"])["x"].tolist() == encoded(cells, "date")["x"][:1]


@pytest.mark.parametrize(
    ("kind", "trained", "first", "second", "expected"),
    [
        ("date", ["13/04/2024", "14/04/2024"], "01/02/1970", "01/13/1970", 86400),
        ("number", ["€1,000.50", "€3"], "1.234 €", "2,50 €", 1234),
    ],
)
def test_a_later_chunk_settles_how_the_first_is_read(kind, trained, first, second, expected):
    encoder = settled(trained, kind, [[first], [second]])
    assert encoder.read(column([first]), Substitutions()).tolist() == [expected]


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([["7"], ["$1", "$2"], ["3 €"]], [7, 1, 2, None]),
        ([["$1"], ["2 €", "3 €"]], [None, 2, 3]),
        ([["1.5 €", "2.5 €"], ["3,5 €"]], [1.5, 2.5, None]),
        ([["1.5", "2.5"], ["7"], ["3,5"]], [1.5, 2.5, 7, None]),
        ([["1,250"], ["7"], ["3,5"]], [1.25, 7, 3.5]),
    ],
)
def test_numbers_in_chunks_have_the_currency_and_the_mark_of_most_of_the_file(chunks, expected):
    def value(cell):
        with suppress(InvalidRows):
            return encoder.read(column([cell]), Substitutions()).item()

    encoder = settled(["1.5", "2"], "number", chunks)
    assert [value(cell) for chunk in chunks for cell in chunk] == expected


@pytest.mark.parametrize(("kind", "day"), [("date", "%F "), ("time", "")])
@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/New_York"])
def test_times_are_read_on_the_local_clock(kind, day, zone, caplog):
    times = [time.astimezone(ZoneInfo(zone)) for time in moments()]
    zoned, bare = ([time.strftime(day + form) for time in times] for form in ("%R%z", "%R"))
    utc = [time.strftime(f"{day}%RZ") for time in moments()]
    expected = encoded(bare, kind)
    assert encoded(zoned, kind) == expected
    assert later(zoned, kind, bare)["x"].tolist() == expected["x"] and not caplog.text
    assert later(bare, kind, zoned)["x"].tolist() == expected["x"]
    assert 'as their own clock shows them: 60 in "a"' in caplog.text
    if zone == "Asia/Kolkata":
        assert later(zoned, kind, utc)["x"].tolist() == expected["x"]
        assert 'converted to theirs: 60 in "a"' in caplog.text
    else:
        assert f'new.csv:2: "{utc[0]}" is in UTC' in refused_later(zoned, kind, utc)


def test_a_bad_time_among_the_held_out_rows_has_its_own_line():
    cells = [*(f"2024-03-0{day} 10:00+01:00" for day in range(1, 6)), "soon"]
    found = refusal(opened, source(cells, "date"), test={"fraction": 0.3, "time": "n"})
    assert 't.csv:7: "soon" is not a date' in found


def test_the_calendar_agrees_with_numpy():
    days = np.arange(np.datetime64("1599-01-01"), np.datetime64("2401-01-01"))
    months = days.astype("M8[M]")
    found = month_and_day(days.astype(float) * 86400 + 86399.5)
    np.testing.assert_array_equal(found, [months.astype(int) % 12, (days - months).astype(int)])


@pytest.mark.parametrize("part", ["weekday", "month", "hour"])
def test_a_calendar_label_can_be_learned_for_later_dates(part):
    times = sorted(moments(600))
    y = [
        np.sin(7 * (time.weekday() if part == "weekday" else getattr(time, part))) for time in times
    ]
    cells = {"a": [time.strftime("%m/%d/%Y %I:%M %p") for time in times], "y": y}
    data = opened(source(cells, "date", label="y"), test={"fraction": 0.2, "time": "a"})
    train, test = (everything(each) for each in (data.train, data.tests["test"]))
    np.testing.assert_allclose(test["y"], y[-120:], atol=1e-6)
    inputs = [np.hstack([rows["x"], rows["flags"]]).astype(float) for rows in (train, test)]
    assert LinearRegression().fit(inputs[0], train["y"]).score(inputs[1], test["y"]) > 0.999
    assert test["x"][:, 0].max() == train["x"][:, 0].max()


def test_only_what_varies_in_training_is_a_feature_and_the_rest_is_its_nearest():
    mondays = ["2024-03-04", "2024-03-11"]
    assert positions(opened(source(mondays, "date")).schema.encodings) == {"a": {"x": slice(0, 2)}}
    flags = later(["09:00", "17:30"], "time", ["5:30 PM", "23:00", "4 am"])["flags"]
    assert flags.tolist() == [[0, 1], [0, 1], [1, 0]]


TEXTS = ["The cat sat.", "the dog, the CAT", "dog sat on", "", "Straße on STRASSE", "strasse"]


def test_words_are_those_that_scikit_learn_finds():
    encoder = fitted(TEXTS, "text")
    counter = CountVectorizer(min_df=2, preprocessor=str.casefold).fit(TEXTS)
    expected = [set(words) for words in counter.inverse_transform(counter.transform(TEXTS))]
    rows = encoded(TEXTS, "text")["words"]
    assert [{encoder.vocabulary[i] for i in row if i >= 0} for row in rows] == expected


def test_scripts_without_spaces_give_characters_and_pairs():
    encoder = fitted(2 * ["很好用iPhone", "हिन्दी भाषा"], "text")
    assert set(encoder.vocabulary) == {"很", "好", "用", "很好", "好用", "iphone", "हिन्दी", "भाषा"}


def test_long_texts_are_cut_and_counted(caplog):
    with caplog.at_level(logging.INFO, "singax"):
        assert len(encoded(TEXTS, {"type": "text", "length": 2})["words"][0]) == 2
    assert 'cut to the first: 3 in "a"' in caplog.text


@pytest.mark.parametrize("kinds", [{}, {"y": "number"}])
def test_a_label_with_a_currency_is_a_number_in_its_units(kinds):
    values = np.random.default_rng(0).normal(0, 2000, 30).round(2)
    cells = [f"${v:,.2f}" if v > 0 else f"(${-v:,.2f})" for v in values]
    keys = {"label": "y", "columns": {"a": "number"} | kinds}
    data = opened(source({"a": values, "y": cells}, **keys), validation=0.3)
    plain = opened(source({"a": values, "y": values}, **keys), validation=0.3)
    held = data.validation.rows.ids[1][np.arange(9)].astype(int)
    restored = stored(data.schema).restore("y", everything(data.validation)["y"])
    np.testing.assert_allclose(restored, values[held], rtol=1e-5)
    assert everything(data.validation)["x"].tolist() == everything(plain.validation)["x"].tolist()
    assert everything(data.train)["y"].std() == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "cells", "names"),
    [
        ("boolean", ["Yes", "N", "Yes", "true"], ("N", "Yes")),
        ("category", ["None", "mild", "NONE", "None"], ("mild", "None")),
        ("category", ["10", "9", "10.0", "10"], ("9", "10")),
    ],
)
def test_a_class_has_its_most_frequent_spelling(kind, cells, names):
    data = opened(source({"a": "1234", "y": cells}, label="y", columns={"a": "number", "y": kind}))
    assert stored(data.schema).fields["y"].classes == names
    assert everything(data.train)["y"].tolist() == [1, 0, 1, 1]


def test_rows_without_a_label_are_refused_or_dropped():
    cells = {"a": "123", "y": ["$1", "NA", "$3"]}
    assert "t.csv:3:" in refusal(opened, source(cells, "number", label="y"))
    assert len(opened(source(cells, "number", label="y", unlabelled="drop")).train) == 2


@pytest.mark.parametrize(
    "keys",
    [
        *[{"categorical": "a"}, {"missing": "drop"}, {"unseen": "zeros"}, {"text": "a"}],
        *[{"standardise": ["x", "y"]}, {"length": 5}, {"standardise": []}],
        *[{"missing": "error"}, {"unseen": "error"}, {"standardise": ["x"]}],
    ],
)
def test_older_keys_do_not_go_with_columns(keys):
    with pytest.raises(ValueError, match='does not go with "columns"'):
        DataSection(train=source("12", "number", **keys))


def test_the_listed_columns_must_exist_and_the_others_are_reported(caplog):
    cells = {"a": "12", "b": "34"}
    assert list(everything(opened(source(cells, "number")).train)) == ["x"]
    assert '`columns` does not list them: "b"' in caplog.text
    assert 'there is no column "c"' in refusal(opened, source(cells, columns={"c": "number"}))
    assert "both `columns` and `drop`" in refusal(opened, source(cells, "number", drop="a"))
    assert "no column is left" in refusal(opened, source(cells, "number", label="a"))
    assert 'column "a" has no values' in refusal(encoded, ["", "NA"], "number")
