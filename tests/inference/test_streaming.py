"""Predicting to a file part by part, and setting bad rows aside."""

import csv
import gzip
import json
import logging
import tracemalloc
from datetime import datetime
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from small_jobs import cli, cli_json, refusal, write

import singax
from singax.data import write_csv
from singax.inference.converted import save_model
from singax.inference.output import parts

HEADER = "id,size,ok,town,day"
KINDS = {"size": "number", "ok": "boolean", "town": "category", "day": "date"}


def lines(count, day="2024-{month:02}-{day:02}"):
    """Rows whose days pass 12 only after the first 30."""
    rng = np.random.default_rng(0)
    return [
        f"{row:05},{rng.normal():.2f},{row % 3 == 0},{['Bern', 'Genf', 'Chur'][row % 3]},"
        + day.format(month=row % 3 + 1, day=row % (28 if row > 30 else 12) + 1)
        for row in range(count)
    ]


def table(name, rows, header=HEADER):
    return write(name, "\n".join([header, *rows]) + "\n")


def untrained(folder, source, layers=(), **train):
    net = [*layers, {"name": "logits", "type": "dense", "units": 2}, "softmax_loss"]
    job = {"data": {"train": source}, "net": net, "train": {"steps": 1, "batch_size": 4, **train}}
    rng, shapes = np.random.default_rng(0), singax.compile(job).parameters
    weights = {k: rng.normal(0, 0.3, v.shape).astype(np.float32) for k, v in shapes.items()}
    save_model(folder / "model", job, weights)
    return singax.load(folder / "model")


def on_table(folder, layers=(), **keys):
    rows = [f"{line},{'ab'[at % 2]}" for at, line in enumerate(lines(60))]
    path = table(folder / "train.csv", rows, f"{HEADER},y")
    return untrained(folder, {"type": "csv", "path": str(path), "label": "y", **keys}, layers)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A job without ``columns``."""
    return on_table(tmp_path_factory.mktemp("old"), id="id", drop=["day"])


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    joined = [{"type": "concat", "from": ["x", "flags"]}]
    return on_table(tmp_path_factory.mktemp("new"), joined, id="id", columns=KINDS)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for name in "ab":
        picture(folder / f"images/{name}/1.png")
    return untrained(folder, {"type": "images", "path": str(folder / "images")}, ["flatten"])


def picture(path, level=9, size=2, mode="L"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (size, size), level).save(path)


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(parts, "MAX_ROWS", 8)


def read(name):
    text = Path(name).read_text("utf-8-sig")
    return list(csv.DictReader(text.splitlines(True), delimiter=";" if ";" in text[:12] else ","))


def assert_streams_as_a_whole(run, data, caplog):
    """The same bytes and the same messages. Returns the messages."""
    caplog.set_level(logging.INFO, "singax")
    caplog.clear()
    write_csv(Path("whole.csv"), run.predict_table(data))
    messages = sorted(caplog.messages)
    caplog.clear()
    run.predict_to_file(data, "parts.csv")
    assert Path("parts.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert sorted(caplog.messages) == messages
    return "\n".join(messages)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "parquet"])
@pytest.mark.parametrize("job", ["old", "new"])
def test_parts_give_the_file_of_the_whole(request, caplog, job, suffix):
    rows = lines(41, "{day:02}/{month:02}/2024")
    rows[-1] = f"Zoë{rows[-1]}"
    if job == "new":
        rows[3], rows[35] = (
            rows[at].replace(",Bern", ",Zug").replace("Chur", "Zug") for at in (3, 35)
        )
    records = read(table("in.csv", rows))
    Path("in.csv.gz").write_bytes(gzip.compress(Path("in.csv").read_bytes()))
    write("in.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), "in.parquet", row_group_size=7)
    messages = assert_streams_as_a_whole(request.getfixturevalue(job), f"in.{suffix}", caplog)
    assert ('2 in "town" (such as "Zug")' in messages) == (job == "new")


def test_a_decimal_comma_that_only_the_last_row_shows_holds_for_all(old, caplog):
    rows = [f"{at};1.00{at % 9};true;Bern" for at in range(20)] + ["20;0,5;0;Bern"]
    rows += ["21;1,25;0;Bern", "22;1,5;0;Bern"]
    assert_streams_as_a_whole(old, table("in.csv", rows, "id;size;ok;town"), caplog)


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([None, *range(9), 2**62 + 1]),
        pa.array([None, *range(10)], pa.int16()),
        pa.array([datetime(2024, 1, 1 + n, n // 10) for n in range(11)]),
        pa.array(["=1", None, *map("{:03}".format, range(9))]),
    ],
    ids=lambda ids: str(ids.type),
)
def test_parquet_keeps_the_ids_and_has_types(new, caplog, ids):
    given = pa.Table.from_pylist(read(table("in.csv", lines(11)))).set_column(0, "id", ids)
    pq.write_table(given, "in.parquet")
    assert_streams_as_a_whole(new, "in.parquet", caplog)
    assert "nan" not in [row["id"] for row in read("parts.csv")]
    assert new.predict_to_file("in.parquet", "out.parquet") == 11
    found, expected = pq.read_table("out.parquet"), new.predict_table("in.csv")
    assert found.schema.types == [ids.type, pa.string(), pa.float32(), pa.float32()]
    assert found.to_pydict() == {k: list(v) for k, v in expected.items()} | {"id": ids.to_pylist()}


def test_ids_of_several_types_in_json_are_text_in_parquet(new):
    ids = [*range(8), None, 2**63 + 1, "007"]
    records = read(table("in.csv", lines(11)))
    write(
        "in.jsonl", "\n".join(json.dumps(r | {"id": i}) for r, i in zip(records, ids, strict=True))
    )
    new.predict_to_file("in.jsonl", "out.parquet")
    assert pq.read_table("out.parquet")["id"].to_pylist() == [
        "" if i is None else str(i) for i in ids
    ]


def test_rows_keep_their_noise_and_their_batches(tmp_path):
    @singax.layers.register_layer("noisy")
    class Noisy(singax.layers.Layer):
        def __call__(self, params, state, inputs, context):
            return (inputs[0] + context.random(jax.random.normal, len(inputs[0]))[:, None],), state

    layers = [{"type": "batch_norm", "batch_statistics": True}, "noisy"]
    run = untrained(tmp_path, {"type": "random", "shape": [3], "classes": 2}, layers, batch_size=3)
    np.save("in.npy", np.random.default_rng(0).normal(size=(20, 3)))
    run.predict_to_file("in.npy", "out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), run.predict("in.npy"))


def test_remarks_on_images_are_counted_over_all_parts(pictures, caplog):
    for at in range(19):
        picture(f"in/{at:02}.png", at, 2 + (at < 8), "RGB" if at % 9 == 1 else "L")
    messages = assert_streams_as_a_whole(pictures, "in", caplog)
    assert '2 of 19 images, such as "01.png", are in colour' in messages
    assert '8 of 19 images, such as "00.png", have another size' in messages


def test_float_pixels_stay_floats_in_a_part_of_zeros_and_ones(pictures, caplog):
    assert_streams_as_a_whole(
        pictures, table("in.csv", ["0,1,1,0"] * 8 + ["0,1,0.5,0"], "a,b,c,d"), caplog
    )


def test_true_is_1_whatever_the_other_cells_of_a_column_of_0_and_1_are(tmp_path):
    source = {"type": "csv", "path": str(table("t.csv", ["0,a", "1,b"], "on,y")), "label": "y"}
    run = untrained(tmp_path, source)
    run.predict_to_file(table("in.csv", ["true", "1", "0.5", "x"], "on"), "o.csv", rejects="b.csv")
    true, one, half = (row["p_a"] for row in read("o.csv"))
    assert true == one != half and [row["on"] for row in read("b.csv")] == ["x"]


def test_a_late_bad_row_names_its_line_and_the_flag_and_leaves_the_output(old):
    rows = lines(30)
    rows[2], rows[20], rows[29] = '"a\nb",1,true,Bern,', "x,many,true,Bern,", "y,1"
    table("in.csv", rows), write("out.csv", "earlier")
    message = refusal(old.predict_to_file, "in.csv", "out.csv")
    assert 'in.csv:23: "many" is not a number' in message and "in.csv:32: this row has 2" in message
    assert message.count("hint: --rejects FILE.csv") == 1
    assert Path("out.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 2


def test_bad_rows_are_set_aside_and_can_be_corrected_and_fed_back(old):
    good = [line.partition(",")[2] for line in lines(60)]
    rows = [f"-,{line.partition(',')[2]}" if 8 <= at < 40 else line for at, line in enumerate(good)]
    rows[1], rows[2], rows[59] = "=A1,true,Zug,", "1,true", f"{good[59]},x,y"
    table("in.csv", rows, HEADER[3:]), table("good.csv", good, HEADER[3:])
    words = "predict", old.path, "in.csv", "--output", "out.csv", "--rejects", "bad.csv"
    result = cli_json(*words)
    assert (result["rows"], result["rejected"], result["rejects"]) == (25, 35, "bad.csv")
    assert result["warnings"] == ["35 of 60 rows are bad, and are set aside in bad.csv"]
    bad = read("bad.csv")
    assert [int(row["input_line"]) - 2 for row in bad] == [1, 2, *range(8, 40), 59]
    assert list(bad[0].values())[2:] == ["'=A1", "true", "Zug", "", ""]
    assert '"=A1" is not a number' in (cause := bad[0]["reject_cause"]) and '"Zug"' in cause
    assert "has 2 cells" in bad[1]["reject_cause"] and bad[-1]["unread_text"] == "x, y"
    assert "every row is bad" in refusal(old.predict_to_file, "bad.csv", "no.csv", rejects="2.csv")
    assert not Path("no.csv").exists() and not Path("2.csv").exists()

    fixed = [f"{row['input_line']},,{good[int(row['input_line']) - 2]}," for row in bad]
    table("fixed.csv", fixed, ",".join(bad[0]))
    old.predict_to_file("fixed.csv", "rest.csv")
    old.predict_to_file("good.csv", "all.csv", rejects="bad.csv")
    together = sorted(read("out.csv") + read("rest.csv"), key=lambda row: int(row["input_line"]))
    assert together == read("all.csv")
    assert Path("bad.csv").read_text() == f"input_line,reject_cause,{HEADER[3:]},unread_text\n"


def test_cells_and_the_decimal_comma_survive_a_rejects_file(new):
    rows = ["a;-1,5;true;Bern;2024-01-02", "=b;1.250;true;'-x;soon", "c;-2,5;true;Bern;never"]
    table("in.csv", rows, HEADER.replace(",", ";"))
    table("good.csv", [r.replace("soon", "2024-01-03") for r in rows[:2]], HEADER.replace(",", ";"))
    new.predict_to_file("in.csv", "out.csv", rejects="bad.csv")
    write("bad.csv", Path("bad.csv").read_text().replace(";soon", ";2024-01-03"))
    new.predict_to_file("bad.csv", "rest.parquet", rejects="worse.csv")
    assert [(row["input_line"], row["size"]) for row in read("worse.csv")] == [("4", "-2,5")]
    expected = {name: [column[1]] for name, column in new.predict_table("good.csv").items()}
    assert pq.read_table("rest.parquet").to_pydict() == expected


def test_a_row_that_is_set_aside_still_shows_the_order_of_the_dates(new):
    table("in.csv", ["a,1,true,Bern,01/02/2024", "b,many,true,Bern,01/31/2024"])
    new.predict_to_file("in.csv", "out.csv", rejects="bad.csv")
    new.predict_to_file(table("iso.csv", ["a,1,true,Bern,2024-01-02"]), "expected.csv")
    assert read("out.csv") == read("expected.csv")


def test_a_parquet_file_without_rows_is_refused(new):
    pq.write_table(pa.Table.from_pylist(read(table("in.csv", lines(1))))[:0], "in.parquet")
    assert refusal(new.predict_to_file, "in.parquet", "out.csv") == "in.parquet: there are no rows"


def test_bad_json_lines_and_bad_rows_of_typed_tables_are_set_aside(new):
    records = read(table("in.csv", lines(12)))
    records[9]["day"] = "soon"
    write("in.jsonl", "\n".join(["{oops", "", *map(json.dumps, records)]))
    new.predict_to_file("in.jsonl", "out.npz", rejects="bad.csv")
    assert np.load("out.npz")["input_line"].tolist() == [*range(3, 12), 13, 14]
    found = [(row["input_line"], row["day"], row["unread_text"]) for row in read("bad.csv")]
    assert found == [("1", "", "{oops"), ("12", "soon", "")]
    assert '"unread_text" is not empty' in refusal(new.predict_to_file, "bad.csv", "no.csv")
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    for data in ("in.parquet", records):
        assert new.predict_to_file(data, "out.parquet", rejects="bad.csv") == 11
        (row,) = read("bad.csv")
        assert (
            row.pop("reject_cause").startswith('"soon"') and row == {"input_row": "9"} | records[9]
        )
        assert "00009" not in pq.read_table("out.parquet")["id"].to_pylist()


def test_broken_images_are_set_aside_and_not_counted(pictures, caplog):
    for at in range(10):
        picture(f"in/{at}.png", at, mode="RGB")
    Path("in/8.png").write_bytes(b"none")
    assert pictures.predict_to_file("in", "out.csv", rejects="bad.csv") == 9
    cause = "this is not an image, or it is corrupt"
    assert read("bad.csv") == [{"input_row": "8", "reject_cause": cause, "file": "8.png"}]
    assert "9 of 9 images" in caplog.text and read("out.csv")[-1]["file"] == "9.png"


def test_the_tries_do_not_grow_with_the_bad_rows(old, monkeypatch):
    monkeypatch.setattr(parts, "MAX_ROWS", 1000)
    tries, encode = [], parts.Dataset
    monkeypatch.setattr(parts, "Dataset", lambda *given: tries.append(1) or encode(*given))
    table("in.csv", [f"{at},{['1', f'x{at}', '1e99', ''][at % 4]},1,Bern," for at in range(400)])
    assert old.predict_to_file("in.csv", "out.csv", rejects="bad.csv") == 100
    assert len(read("bad.csv")) == 300 and len(tries) == 4


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("in.csv --output out.csv --rejects in.csv", "is also the input"),
        ("in.csv --output out.csv --rejects ./out.csv", "is also the output"),
        ("in.csv --output out.csv --rejects bad.txt", "should be .csv"),
        ("in.csv --output out.csv --rejects bad.csv", 'there is no column "town"'),
    ],
)
def test_faults_of_the_whole_file_stop_even_with_rejects(old, words, expected):
    table("in.csv", lines(3), HEADER.replace("town", "city"))
    result = cli("predict", old.path, *words.split())
    assert result.exit_code == 2 and expected in result.stderr
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_ten_times_the_rows_take_no_more_memory(old, monkeypatch, suffix):
    monkeypatch.setattr(parts, "MAX_ROWS", 128)
    peaks = []
    for count in (130, 600, 6000):
        pq.write_table(pa.Table.from_pylist(read(table("in.csv", lines(count)))), "in.parquet")
        tracemalloc.start()
        old.predict_to_file(f"in.{suffix}", "out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
