"""The kind that ``init`` guesses for an input column."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.shorthand import flat, refusal, write
from starter.tables.guessed import ROWS, guess, noise, rng, save, taken_for

from singax.starter.config import Choices
from singax.starter.infer_config import infer_config

N = np.arange(ROWS)
SHUFFLED = rng().permutation(ROWS)
DAYS = [datetime(2024, 1, 1, 9) + timedelta(days=int(n), minutes=7 * int(n)) for n in N]
ZIPS = rng().choice([501, 2134, 10001, 60614, 94110, 1003, 7030, 30301, 98101, 73301], ROWS)
WORDS = ["good", "bad", "film", "plot", "slow", "great", "actor", "music", "long", "fine"]
GAPS = {"unreadable": "missing"}


def pick(*values):
    return rng().choice(values, ROWS)


def with_some(cells, *words):
    return [words[n // 50 % len(words)] if n % 50 == 7 else cell for n, cell in enumerate(cells)]


def dates(form):
    return [day.strftime(form) for day in DAYS]


def kind(heading, cells, **choices):
    others = {"other": noise(len(cells)), "y": noise(len(cells), 2)}
    return taken_for(guess({heading: cells} | others, **choices))[heading]


CASES = [
    ("ticket", [f"A/5 {n % 90}" if n % 3 else 113803 + n % 70 for n in N], "category"),
    ("review", [" ".join(rng(n).choice(WORDS, 7)) for n in N], "text"),
    ("评论", ["".join(rng(n).choice(list("好坏电影情节慢棒演员音乐"), 12)) for n in N], "text"),
    ("tags", [";".join(rng(n).choice(WORDS, 3)) for n in N], "text"),
    ("method", pick("Bank transfer (automatic)", "Paid by card at the desk"), "category"),
    ("when", dates("%Y-%m-%d"), "date"),
    ("when", dates("%d %b %Y"), "date"),
    ("when", dates("%B %d, %Y"), "date"),
    ("when", dates("%Y-%m-%dT%H:%M:%SZ"), "date"),
    ("when", dates("%Y%m%d"), "date"),
    ("when", dates("%d.%m.%Y"), {"type": "date", "order": "dmy"}),
    ("when", dates("%m/%d/%y %I:%M %p"), {"type": "date", "order": "mdy"}),
    ("when", with_some(dates("%Y-%m-%d"), "never"), {"type": "date", **GAPS}),
    ("when", dates("%H:%M"), "time"),
    ("version", [f"{n % 3 + 1}.{n % 4 + 1}.{n % 5 + 10}" for n in N], "category"),
    ("version", pick("3.1", "3.9", "3.10"), "category"),
    ("latent code", np.sqrt(N + 0.5), "number"),
    ("icd_code", pick("250.01", "401.9", "38"), "category"),
    ("status", pick(200, 301, 404), "category"),
    ("paid", [f"${1000 + 7.31 * n:,.2f}" for n in N], "number"),
    ("share", [f"{n / 4}%" for n in N], "number"),
    ("profit", [f"({n})" if n % 2 else n for n in N], "number"),
    ("pulse", with_some(60 + N % 40, "unknown", "tbd"), {"type": "number", **GAPS}),
    ("pulse", with_some(60 + N % 40, "NA", "?"), "number"),
    ("dependents", pick("0", "1", "2", "3+"), "category"),
    ("where", [f"{each:05}" for each in ZIPS], "category"),
    ("where", ZIPS, "category"),
    ("plan", pick(500, 1000, 2500, 5000, 10000, 25000, 50000), "number"),
    ("Zip Code", ZIPS, "category"),
    ("postcode", ZIPS.astype(float), "category"),
    ("zip", with_some(ZIPS, "02134-1234", "K1A 0B1"), "category"),
    ("store_id", N % 40, "category"),
    ("MS SubClass", pick(20, 60, 120), "category"),
    ("lines of code", 10 + N % 40, "number"),
    ("MPG.city", 15 + N % 20, "number"),
    ("zip_population", ZIPS, "number"),
    ("month", [f"{n % 12 + 1:02}" for n in N], "number"),
    ("member", pick("Yes", "no", "NO"), "boolean"),
    ("member", pick("0", "1", ""), "boolean"),
    ("sex", pick("F", "M"), "category"),
    ("Order", N + 1, "id"),
    ("instant", N + 1, "id"),
    ("PID", 526301100 + 917 * SHUFFLED, "id"),
    ("PassengerId", SHUFFLED, "id"),
    ("Unnamed: 0", 3 * SHUFFLED, "id"),
    ("", N, "id"),
    ("zeile", N + 1, "id"),
    ("customer", [f"Customer {n}" for n in N], "id"),
    ("token", [f"{n * 2654435761 % 2**32:08x}-ab" for n in N], "id"),
    ("year", 1700 + N, "number"),
    ("x", N, "number"),
    ("dose", N + 1, "number"),
    ("population", 1000 + 917 * SHUFFLED, "number"),
    ("fnlwgt", np.sort(rng().choice(10**6, ROWS, replace=False)), "number"),
    ("uric acid", 100 + SHUFFLED, "number"),
    ("same", ["x"] * ROWS, "drop"),
    ("same", pick("5", "5.0"), "drop"),
    ("same", pick("Yes", "yes"), "drop"),
    ("nothing", pick("", "NA"), "drop"),
    ("seldom", [n if n < 3 else "" for n in N], "drop"),
    ("ratio", with_some(N % 40, "inf"), "number"),
    ("renovated", pick("2021", ""), "category"),
    ("photo", [f"https://example.org/{n}.jpg" for n in N], "drop"),
    ("file", [f"absent/{n}.jpg" for n in N], "id"),
]


@pytest.mark.parametrize(
    ("heading", "cells", "expected"), CASES, ids=[f"{n}-{case[0]}" for n, case in enumerate(CASES)]
)
def test_a_column_is_taken_for_what_it_is(heading, cells, expected):
    config = guess({heading: cells, "other": noise(), "y": noise(seed=2)})
    assert list(taken_for(config).values())[1] == expected and config.columns[1].reason


def test_dates_and_quantities_in_a_spelling_that_is_not_read_get_a_remark():
    columns = {
        "month": dates("%b-%y"),
        "logged": dates("%b %d %H:%M:%S"),
        "week": dates("%G-W%V"),
        "weight": [f"{n % 40} kg" for n in N],
        "revenue": [f"${n % 90 / 10}M" for n in N],
        "lap": [f"{20 + n // 7}:{n % 60:02}" for n in N],
        "shelf": [f"A/{n % 40}" for n in N],
    }
    reasons = [each.reason for each in guess(columns | {"y": noise()}).columns[1:]]
    remarks = [reason.partition("if these are ")[2].partition(",")[0] for reason in reasons]
    assert remarks == [*3 * ["dates"], *3 * ["quantities"], ""]


def test_dates_that_fit_both_orders_are_asked_about():
    cells = [f"{n % 12 + 1:02}/{n % 11 + 1:02}/2024" for n in N]
    message = refusal(kind, "sold", cells)
    assert 'column "sold"' in message and "--date-order dmy" in message
    assert kind("sold", cells, date_order="mdy") == {"type": "date", "order": "mdy"}
    assert kind("sold", cells, drop=["Sold"]) == "drop"
    assert kind("sold", [*cells, "13/01/2024"]) == {"type": "date", "order": "dmy"}


def test_a_date_order_that_has_no_effect_is_reported():
    config = guess({"when": dates("%d/%m/%Y"), "y": noise()}, date_order="mdy")
    assert taken_for(config)["when"]["order"] == "dmy"
    assert any("--date-order is not used" in each for each in config.guesses)


def test_a_column_that_only_unlabelled_rows_fill_is_dropped():
    columns = {
        "a": N % 7,
        "b": [n % 9 if n % 2 else "" for n in N],
        "y": ["" if n % 2 else n for n in N],
    }
    assert taken_for(guess(columns))["b"] == "drop"


def test_dates_that_are_saved_as_numbers_get_a_remark():
    config = guess({"order date": 45000 + N // 2, "price": 45000 + N // 2, "y": noise()})
    assert ["save them as dates" in column.reason for column in config.columns[1:]] == [True, False]


def test_one_stray_word_outside_any_sample_is_found():
    assert kind("size", [*range(5000, 0, -1), "tbd"]) == {"type": "number", **GAPS}


def test_the_first_column_of_images_is_read():
    paths = [str(write(f"pictures/{n}.png", flat(n, (8, 8, 3)))) for n in range(24)]
    config = guess({"front": paths, "back": paths[::-1], "y": N[:24] % 2})
    assert taken_for(config) == {"y": "boolean", "front": "image", "back": "drop"}
    Path(paths[5]).unlink()
    assert "t.csv:7: cannot read" in refusal(guess, {"front": paths, "y": N[:24] % 2})


def test_the_titanic_table():
    titles, places = pick("Mr.", "Mrs.", "Miss."), rng(3).integers(0, 140, ROWS)
    columns = {
        "PassengerId": N + 1,
        "Survived": rng(4).integers(0, 2, ROWS),
        "Pclass": pick(1, 2, 3),
        "Name": [f"{WORDS[n % 7]}{WORDS[n % 9]}, {titles[n]} {WORDS[n % 10]}" for n in N],
        "Sex": pick("male", "female"),
        "Age": [n % 70 + 0.5 * (n % 2) if n % 5 else "" for n in N],
        "SibSp": rng(5).poisson(0.6, ROWS),
        "Ticket": [f"STON/O2. {31012 + p}" if p % 4 == 0 else 113803 + p for p in places],
        "Cabin": [f"C{n % 47}" if n % 4 == 0 else "" for n in N],
        "Embarked": pick("S", "C", "Q", ""),
    }
    assert list(taken_for(guess(columns)).items()) == [
        *[("Survived", "boolean"), ("PassengerId", "id"), ("Pclass", "category"), ("Name", "text")],
        *[("Sex", "category"), ("Age", "number"), ("SibSp", "number"), ("Ticket", "category")],
        *[("Cabin", "category"), ("Embarked", "category")],
    ]


def test_a_typed_file_gets_the_guesses_of_its_csv():
    typed = {
        "PID": 526301100 + 917 * SHUFFLED,
        "zip": [None if n % 9 == 0 else int(each) for n, each in enumerate(ZIPS)],
        "hour": N % 24,
        "when": DAYS,
        "member": N % 3 == 0,
        "price": 1000 + 7.25 * SHUFFLED,
        "quality": pick(3, 4, 5, 6),
    }
    spelled = typed | {
        "PID": [f"{each:010}" for each in typed["PID"]],
        "zip": [f"{each:05}" if each else "" for each in typed["zip"]],
        "hour": [f"{each:02}" for each in typed["hour"]],
        "when": dates("%d %b %Y %H:%M"),
        "member": np.where(typed["member"], "Y", "N"),
        "price": [f"${each:,.2f}" for each in typed["price"]],
    }
    pq.write_table(pa.table(typed), "t.parquet")
    found = [taken_for(infer_config(path)) for path in (Path("t.parquet"), save(spelled))]
    assert found[0] == found[1] and found[0]["zip"] == "category"


def test_a_table_without_an_input_says_why_of_each_column():
    message = refusal(guess, {"id": N, "same": [1] * ROWS, "y": noise()})
    assert "no column is left" in message and '"same": it is always "1"' in message


@pytest.mark.parametrize(
    ("first", "header"),
    [
        ("5.1,0.5,p", False),
        ("2,2,p", False),
        ("0,1,2", True),
        ("2019,2021,kind", True),
        ("a,2,b", True),
    ],
)
def test_a_first_row_of_data_is_no_header(first, header, caplog):
    lines = [first, *(f"{n % 7},{n % 5},{'pq'[n % 2]}" for n in range(39))]
    config = infer_config(Path(write("t.csv", "\n".join(lines))))
    assert config.data["train"].get("header", True) == header
    assert config.rows == 32 - header and not caplog.text


def test_flags_for_tables_are_refused_elsewhere():
    text = Path(write("t.txt", "abc " * 300))
    assert "--drop is for a table" in refusal(infer_config, text, Choices(drop=["a"]))
    assert "--sheet is for" in refusal(infer_config, text, Choices(sheet="a"))
    assert "both --label and --drop" in refusal(guess, {"a": N, "y": N}, "y", drop=["Y"])
