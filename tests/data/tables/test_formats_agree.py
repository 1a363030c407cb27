"""One table gives the same model and the same predictions in every format."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.shorthand import everything, opened, refusal, write

import singax
from singax.data.readers.tables.by_suffix import table_format
from singax.inference.inputs import read_input

KEYS = {
    "label": "bought",
    "id": "order",
    "columns": {
        **dict.fromkeys(["price", "share", "visits", "weight"], "number"),
        **dict.fromkeys(["zip", "plan", "town"], "category"),
        **dict.fromkeys(["day", "at", "sent"], "date"),
        **{"opens": "time", "member": "boolean", "remark": "text", "bought": "boolean"},
    },
}
NET = [
    {"name": "both", "type": "concat", "from": ["x", "flags"]},
    {"name": "logits", "type": "dense", "units": 2},
    {"name": "loss", "type": "softmax_loss", "from": ["logits", "y"]},
]


def written_and_typed(rows=60):
    """A table as a person would write it in a CSV file, and as a frame with a type for each column."""
    rng = np.random.default_rng(0)
    at = pd.Timestamp("2024-01-13") + pd.to_timedelta(rng.integers(0, 10**7, rows), "s")
    typed = pd.DataFrame(
        {
            "order": np.arange(rows) + 1000,
            "price": rng.integers(0, 10**6, rows) / 100,
            "share": rng.integers(0, 1000, rows) / 1000,
            "visits": rng.choice([0, 1, 5, np.nan], rows),
            "weight": (rng.integers(0, 100, rows) / 10).astype(np.float32),
            "zip": rng.choice([np.nan, *range(495, 507)], rows),
            "plan": pd.Categorical(rng.choice(["basic", "Pro", None], rows)),
            "town": rng.choice(["Zürich", "New York", "020"], rows),
            "day": at.floor("D").where(np.arange(rows) != 3),
            "at": at,
            "sent": at.tz_localize("UTC").tz_convert("Europe/Zurich"),
            "opens": at.time,
            "member": pd.array(rng.choice([True, False, None], rows), "boolean"),
            "remark": rng.choice(["very good", "not good, late", None], rows),
            "bought": rng.random(rows) < 0.4,
        }
    )
    written = typed.assign(
        price=typed.price.map("${:,.2f}".format),
        share=typed.share.map("{:.1%}".format),
        visits=typed.visits.map("{:.0f}".format).replace("nan", "NA"),
        zip=typed.zip.map("{:05.0f}".format, na_action="ignore"),
        plan=typed.plan.astype(object).fillna("None"),
        day=typed.day.dt.strftime("%d/%m/%Y"),
        opens=at.strftime("%I:%M:%S %p"),
        member=typed.member.map({True: "Y", False: "N"}),
    )
    return written.to_csv(index=False), typed


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    text, typed = written_and_typed()
    write(folder / "t.csv", text)
    write(folder / "t.csv.gz", gzip.compress(text.encode()))
    typed.to_csv(folder / "pandas.csv", index=False)
    typed.to_parquet(folder / "t.parquet")
    polars = pl.from_pandas(typed)
    polars.write_ndjson(folder / "t.jsonl")
    # Neither a workbook nor Python has float32, and a workbook has no time zones.
    plain = typed.assign(weight=typed.weight.astype(float).round(1))
    plain.assign(sent=plain.sent.astype(str)).to_excel(folder / "t.xlsx", index=False)
    return {path.name: path for path in sorted(folder.iterdir())} | {
        "pandas": typed.set_index("order"),
        "read_csv": pd.read_csv(folder / "t.csv"),
        "polars": polars,
        "arrow": pa.table(typed),
        "records": plain.to_dict("records"),
        "columns": plain.to_dict("list"),
    }


def source(form):
    if isinstance(form, Path):
        return {"type": table_format(form), "path": form, **KEYS}
    return {"type": "frame", "rows": form, **KEYS}


def test_every_format_gives_the_same_training_and_validation_rows(forms):
    expected = opened(source(forms["t.csv"]), validation=0.2)
    assert set(expected.schema.fields) == {"x", "flags", "categories", "words", "y"}
    for name, form in forms.items():
        data = opened(source(form), validation=0.2)
        np.testing.assert_equal(everything(data.train), everything(expected.train), name)
        np.testing.assert_equal(everything(data.validation), everything(expected.validation), name)


@pytest.mark.parametrize("trained", ["t.csv", "pandas"])
def test_every_format_is_encoded_alike_whichever_was_trained_on(forms, trained):
    data = opened(source(forms[trained]))
    expected = everything(data.train)
    for name, form in forms.items():
        found = everything(read_input(form, data.schema, list(expected)))
        np.testing.assert_equal(found, expected, name)


@pytest.fixture
def job(forms):
    section = {"train": source(forms["t.csv"]) | {"delimiter": ","}, "validation": 0.2}
    return {"data": section, "net": NET, "train": {"steps": 6, "batch_size": 8}}


@pytest.mark.slow
def test_a_frame_in_place_of_the_file_gives_the_same_model_and_predictions(forms, job):
    from_file = singax.train(job, "file", progress=False)
    from_frame = singax.train(job, "frame", data=forms["polars"], progress=False)
    for name, array in from_file.params.items():
        np.testing.assert_array_equal(from_frame.params[name], array)
    assert from_frame.evaluate() == from_file.evaluate()
    expected = pd.DataFrame(from_file.predict_table(forms["t.csv"]))
    assert list(expected) == ["order", "class", "p_False", "p_True"]
    for form in forms.values():
        pd.testing.assert_frame_equal(pd.DataFrame(from_frame.predict_table(form)), expected)


@pytest.mark.slow
def test_a_run_needs_its_frame_again_to_resume_or_find_its_held_out_rows(forms, job):
    frame = forms["pandas"]
    whole = singax.train(job, "whole", data=frame, progress=False)
    singax.train(singax.load_job(job, {"train.steps": 3}), "run", data=frame, progress=False)
    assert "Zürich" not in Path("run/job.yaml").read_text()
    assert "singax.train(run, data=frame)" in refusal(singax.train, "run")
    assert "data.train.rows" in refusal(singax.load("run").evaluate)
    assert "data has changed" in refusal(singax.train, "run", data=frame.assign(share=0.5))
    singax.train(singax.load_job("run", {"train.steps": 6}, data=frame), "run", progress=False)
    last = singax.load("run", checkpoint="last", overrides={"data.train.rows": frame})
    assert last.step == whole.step == 6
    assert last.evaluate() == whole.evaluate()


def test_a_frame_cannot_replace_what_is_no_table(forms, job):
    job["data"]["train"] = "digits"
    assert "this job has none" in refusal(singax.load_job, job, data=forms["records"])


def test_the_cells_of_a_frame_are_not_taken_for_variables(job):
    job["vars"], job["train"]["steps"] = {"n": 3}, "$n"
    job["data"]["train"] = {"type": "frame", "rows": [{"a": "$n", "y": 1}], "label": "y"}
    assert singax.load_job(job).data.train.table()[0].text("a").tolist() == ["$n"]


@pytest.mark.parametrize("kind", ["category", "boolean"])
def test_classes_that_a_gap_has_made_floats_are_named_alike(kind):
    frame = pd.DataFrame({"a": [1, 2, 3], "y": [0, 1, None]})
    frame.to_csv("t.csv", index=False)
    keys = {"label": "y", "unlabelled": "drop", "columns": {"a": "number", "y": kind}}
    for rows in ({"type": "csv", "path": "t.csv"}, {"type": "frame", "rows": frame}):
        assert opened(rows | keys).schema.fields["y"].classes == ("0", "1")
