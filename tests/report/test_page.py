import base64
import io
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix
from small_jobs import JOB, blobs, cli, cli_json, train, write, write_job

import singax
from singax.runs.checkpoints import Checkpoints

AWKWARD = "<script>a(\"'&amp;</td>--><img src=x>"


def parsed(html):
    """But for its two void elements, a page is XML, so a strict parser finds any stray markup."""
    html = re.sub(r"<(meta|img)([^>]*)>", r"<\1\2/>", html.removeprefix("<!doctype html>\n"))
    return ElementTree.fromstring(html.replace(' xmlns="http://www.w3.org/2000/svg"', ""))


def report(*words, timing=False):
    left_out = cli_json("report", *words, *["--no-timing"] * (not timing))["left_out"]
    return parsed(Path("report.html").read_text("utf-8")), "\n".join(left_out)


def text(element):
    return "".join(element.itertext())


def sections(page):
    return {found.find("h2").text: found for found in page.iter("section")}


def cells(element):
    return [[text(cell) for cell in row] for row in element.iter("tr")]


def counts(page):
    rows = cells(sections(page)["Confusion matrix"])[1:]
    return [[int(count or 0) for count in row[1:-1]] for row in rows]


def pictures(element):
    encoded = (image.get("src").partition(",")[2] for image in element.iter("img"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in encoded]


def classifier(x, y, classes, **data):
    np.savez("rows.npz", x=x, y=y)
    source = {"type": "npz", "path": "rows.npz"}
    return {
        "data": {"train": source, "test": source, **data},
        "net": ["flatten", {"name": "logits", "type": "dense", "units": classes}, "softmax_loss"],
        "train": {"steps": 1, "batch_size": 4},
    }


def test_the_matrix_and_the_mistakes_are_those_of_the_predictions():
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (40, 9, 8, 3)) / 255, np.arange(40) % 4
    logits = train(classifier(x, y, 4)).predict({"x": x})["logits"]
    page, left_out = report("run", timing=True)
    found = sections(page)
    assert not left_out and {"Curves", "Net", "Job"} < found.keys()
    assert counts(page) == confusion_matrix(y, logits.argmax(1)).tolist()
    given = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[np.arange(40), y]
    worst = [row for row in np.argsort(given) if logits[row].argmax() != y[row]][:18]
    np.testing.assert_array_equal(pictures(found["Worst mistakes"]), np.rint(255 * x[worst]))
    captions = map(text, found["Worst mistakes"].iter("figcaption"))
    for row, caption in zip(worst, captions, strict=True):
        assert re.fullmatch(rf"true {y[row]}predicted {logits[row].argmax()} .*row {row}", caption)
    assert [row[0] for row in cells(found["Time by layer"])[1:]] == [
        "flatten",
        "logits",
        "softmax_loss",
    ]
    assert "On 10 of the 40 test rows" in text(report("run", "--rows=10")[0])


@pytest.mark.slow
def test_one_logit_is_two_classes_and_pixels_are_counted_one_by_one():
    x = np.random.default_rng(0).normal(size=(4, 8, 8, 1))
    job = classifier(x, y := np.arange(4) % 2, 1)
    job["net"][2] = "sigmoid_loss"
    guesses = train(job, "rows").predict({"x": x})["logits"][:, 0] > 0
    assert counts(report("rows")[0]) == confusion_matrix(y, guesses).tolist()
    job = classifier(x, y := np.arange(256).reshape(4, 8, 8) % 3, 2)
    job["net"][::2] = "tanh", {"type": "softmax_loss", "ignore": 2}
    guesses = train(job, "pixels").predict({"x": x})["logits"].argmax(-1)
    assert counts(report("pixels")[0]) == confusion_matrix(y[y < 2], guesses[y < 2]).tolist()


def test_several_labels_in_a_row_get_a_table_of_labels_and_no_matrix():
    job = classifier(np.ones((4, 2)), np.ones((4, 3)), 3)
    job["net"][2] = "sigmoid_loss"
    train(job)
    page, left_out = report("run")
    assert not left_out and "Confusion matrix" not in sections(page)
    assert "label_2" in text(sections(page)["Labels"])


@pytest.mark.slow
def test_a_thousand_classes_give_a_map_and_the_commonest_confusions():
    x, y = np.ones((1200, 2), np.float32), np.minimum(np.arange(1200), 999)
    guess = train(classifier(x, y, 1000)).predict({"x": x[:1]})["logits"].argmax()
    matrix = sections(report("run")[0])["Confusion matrix"]
    assert cells(matrix)[1] == ["999", str(guess), "201 of 201"]
    assert set(pictures(matrix)[0][..., 3].nonzero()[1]) == {guess // 5}
    assert Path("report.html").stat().st_size < 50_000


@pytest.mark.slow
def test_a_channel_first_net_shows_its_images_in_their_colours():
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    for number, image in enumerate(images):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{number % 2}/{number}.png")
    write("list.txt", "".join(f"images/{n % 2}/{n}.png {c}\n" for n in range(4) for c in (0, 1)))
    write(
        "net.prototxt",
        """\
        layer { name: "d" type: "ImageData" top: "data" top: "label" transform_param { scale: 0.01 }
                image_data_param { source: "list.txt" batch_size: 4 } }
        layer { name: "c" type: "Convolution" bottom: "data" top: "c"
                convolution_param { num_output: 2 kernel_size: 8 weight_filler { type: "xavier" } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "c" bottom: "label" top: "loss" }
        """,
    )
    train("net.prototxt", overrides=["train.steps=1"])
    page, left_out = report("run")
    shown = pictures(sections(page)["Worst mistakes"])
    assert not left_out and {one.tobytes() for one in shown} == {one.tobytes() for one in images}
    assert cli("convert", "net.prototxt", "--out=model").exit_code == 0
    page, _ = report("model")
    assert "converted" in text(page) and {"Net", "Confusion matrix"} < sections(page).keys()


def test_a_regression_shows_its_worst_rows_in_the_tables_own_units():
    rows = [f"k{n},{n},{'ab'[n % 2]},{9000 if n == 7 else 1000 + n}" for n in range(20)]
    write("t.csv", "\n".join(["key,size,kind,price", *rows]))
    source = {
        "type": "csv",
        "path": "t.csv",
        "label": "price",
        "id": "key",
        "standardise": ["x", "y"],
    }
    net = [{"name": "value", "type": "dense", "units": 1}, "mse_loss"]
    run = train({"data": {"train": source}, "net": net, "train": {"steps": 1, "batch_size": 4}})
    found = sections(report("run")[0])
    headings, worst = cells(found["Worst mistakes"])[:2]
    assert headings == ["key", "true", "predicted", "size", "kind"]
    assert [*worst[:2], *worst[3:]] == ["k7", "9000", "7", "b"]
    assert float(worst[2]) == pytest.approx(run.predict("t.csv")["value"][7, 0], rel=1e-3)
    assert "all 20 training rows" in text(found["Predictions"])


def test_an_autoencoder_shows_its_reconstructions():
    x = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 1)) / 255
    job = classifier(x, np.zeros(4, int), 64)
    job["net"][2] = {"type": "sigmoid_loss", "from": ["logits", "flatten"]}
    logits = train(job).predict({"x": x})["logits"].reshape(4, 8, 8)
    shown = pictures(sections(report("run")[0])["Reconstructions"])
    np.testing.assert_array_equal(shown[::2], np.rint(255 * x[..., 0]))
    np.testing.assert_allclose(shown[1::2], 255 / (1 + np.exp(-logits)), atol=0.51)


@pytest.mark.slow
def test_stacked_rbms_reconstruct_the_input_through_both():
    job = classifier(x := np.random.default_rng(0).random((4, 3)), np.zeros(4, int), 2)
    init = {"weight": {"init": {"type": "gaussian", "std": 1}}}
    job["net"] = [
        {"name": "a", "type": "rbm", "units": 5, "frozen": True, "params": init},
        {"name": "b", "type": "rbm", "units": 2, "params": init},
        {"type": "mse_loss", "from": ["b:1", "a"]},
    ]
    job["train"]["algorithm"] = "cd"
    params, values = train(job).params, x
    for name in "ab":
        values = 1 / (1 + np.exp(-values @ params[f"{name}.weight"] - params[f"{name}.bias"]))
    for name in "ba":
        values = values @ params[f"{name}.weight"].T + params[f"{name}.visible_bias"]
        values = 1 / (1 + np.exp(-values))
    rows = np.array(
        [row[2:] for row in cells(sections(report("run")[0])["Reconstructions"])[1:]], float
    )
    np.testing.assert_allclose([rows[::2], rows[1::2]], [x, values], rtol=1e-3)


@pytest.mark.slow
def test_a_language_model_gives_samples_also_without_its_text():
    write("text.txt", "a<b&c " * 20)
    net = [{"type": "embed", "vocab": 7, "units": 4}, {"type": "dense", "units": 7}, "softmax_loss"]
    data = {"train": {"type": "text", "path": "text.txt", "length": 6}}
    run = train({"data": data, "net": net, "train": {"steps": 1, "batch_size": 2}})
    samples = sections(report("run")[0])["Samples"]
    assert text(samples.findall("pre")[1]) == run.generate("a<b&c ", length=240)
    Path("text.txt").unlink()
    assert "Samples" in sections(report("run")[0])


def test_names_stay_text_and_the_page_refers_to_nothing():
    job = classifier(np.ones((6, 2)), np.array([AWKWARD, "=b"] * 3), 2)
    job["net"][2] = {"name": "<b>\"'&", "type": "softmax_loss"}
    job["data"]["test"] = {"<i>\"'": job["data"]["train"]}
    folders = [AWKWARD.replace("/", "") + end for end in "12"]
    for seed, folder in enumerate(folders):
        run = train(job | {"name": AWKWARD}, folder, {"train.seed": seed})
    pages = [report(folders[0], timing=True)[0], report(*folders)[0], parsed(run._repr_html_())]
    for page in pages:
        assert AWKWARD in map(text, page.iter("h1")) and "<b>\"'&" in text(page)
        assert not {"script", "i", "a", "link"} & {element.tag for element in page.iter()}
        assert all(image.get("src").startswith("data:image/png;") for image in page.iter("img"))
        assert not re.search(r"url\(|@import", "".join(map(text, page.iter("style"))))
    assert AWKWARD in {heading.get("title") for heading in pages[0].iter("th")}


def test_a_run_in_progress_is_reported_before_and_after_its_first_checkpoint():
    seen = []

    class Report(singax.Callback):
        def on_record(self, training, record):
            if record.step in (4, 15) and record.phase == "train":
                seen.append(report("run"))

    train(write_job(), overrides=["train.checkpoint_every=5"], callbacks=[Report()])
    (early, left_out), (late, _) = seen
    assert "no checkpoint yet" in left_out and "no checkpoint yet" in text(early)
    assert list(sections(early)) == ["Curves", "Net", "Job"] and "running" in text(early)
    assert "Confusion matrix" in sections(late)


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_next(monkeypatch):
    train(write_job(), overrides=["train.checkpoint_every=10"])
    Path("run/checkpoints/15").rename("later")
    load = Checkpoints.load

    def pruning(self, step, **options):
        if step == 10:
            Path("later").rename("run/checkpoints/15")
            shutil.rmtree("run/checkpoints/10")
        return load(self, step, **options)

    monkeypatch.setattr(Checkpoints, "load", pruning)
    page, left_out = report("run")
    assert not left_out and "checkpoint, step 15" in text(page)


def test_what_is_gone_is_left_out_with_the_reason():
    train(write_job(rows=20), overrides=["data.validation=0.3"])
    Path("test.npz").unlink()
    page, left_out = report("run")
    assert "test.npz does not exist" in left_out and "all 6 validation rows" in text(page)
    Path("train.npz").unlink()
    page, left_out = report("run")
    assert "train.npz does not exist" in text(page) and list(sections(page)) == [
        "Curves",
        "Net",
        "Job",
    ]
    write("run/run.json", "{")
    page, left_out = report("run", timing=True)
    assert "damaged" in left_out and list(sections(page)) == ["Curves"]


@pytest.mark.slow
def test_a_long_log_keeps_its_spike_and_survives_damaged_lines():
    train(write_job())
    losses = {20_000: 9.0, 30_000: None}
    lines = [
        json.dumps({"step": step, "phase": "train", "metrics": {"loss": losses.get(step, 1.0)}})
        for step in range(1, 50_001)
    ]
    odd = ["[]", "\0", '{"step": 1, "phase": "train", "metrics": {"loss": "x"}}', ""]
    debug = '{"step": 4, "phase": "debug", "metrics": {"fc1/gradient": 1}}'
    write("run/metrics.jsonl", "\n".join([*odd, debug, *lines, lines[0][:20]]))
    page, left_out = report("run")
    (chart,) = sections(page)["Curves"].iter("figure")
    assert left_out.startswith("3 line(s)") and "not finite" in text(chart)
    assert {"8", "50k"} <= {label.text for label in chart.iter("text")}
    band = next(path for path in chart.iter("path") if path.get("opacity"))
    heights = [float(y) for y in re.findall(r",([\d.]+)", band.get("d"))]
    assert sum(height < 20 for height in heights) == 1 and len(heights) == 600


@pytest.mark.parametrize("values", [[0, 0], [1e-320, 1], [-1e299, 1e299], [None], [5, 5 + 1e-15]])
def test_any_numbers_can_be_drawn(values):
    write("run/run.json", "{")
    lines = ({"step": n, "phase": "train", "metrics": {"m": v}} for n, v in enumerate(values))
    write("run/metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    paths = [path.get("d") for path in report("run")[0].iter("path")]
    assert len(paths) > 2 and not re.search("nan|inf", "".join(paths))


@pytest.mark.slow
def test_several_runs_show_their_curves_together_and_what_differs():
    train(write_job(), "runs/a")
    train("job.yaml", "runs/b", ["updater.lr=0.2", "net.dropout=null"])
    np.savez("test.npz", **blobs(7, seed=2))
    train(write("job.yaml", JOB), "runs/c")
    page, _ = report("runs/a", "runs/b", "runs/c", "runs/a")
    found = sections(page.find(".//article"))
    rows = {name: values for name, *values in cells(found["What differs"])}
    assert list(rows) == ["", "data.test (hash)", "net.dropout.type", "net.order", "updater.lr"]
    assert rows[""] == ["a", "b", "c"] and rows["updater.lr"] == ["0.1", "0.2", "0.1"]
    chart = next(found["Curves"].iter("figure"))
    assert [title.text[0] for title in chart.iter("title")] == ["a", "b", "c"]
    assert len(page.findall(".//article")) == 4


@pytest.mark.slow
def test_unlike_runs_show_their_curves_first_and_their_nets_in_one_row():
    train(write_job(), "a")
    deep = JOB.replace("{type: tanh}", "{type: relu, repeat: 30}").replace("name: loss, ", "")
    train(write("deep.yaml", deep), "b")
    found = sections(report("a", "b")[0].find(".//article"))
    assert list(found) == ["Curves", "What differs"]
    assert "not set" not in "".join(found["What differs"].itertext())
    assert "2 dense, 30 relu" in "".join(found["What differs"].itertext())
    assert "softmax_loss" not in "".join(found["Curves"].itertext())


def test_mistakes_on_the_command_line_are_refused():
    write("runs/a/run.json", "{")
    for words, message in [
        (["nowhere"], "no such folder"),
        (["runs"], "singax report runs/a"),
        (["runs/a", "--output=runs/a/run.json"], ".html"),
        (["runs/a"] * 25, "limit of 24"),
    ]:
        result = cli("report", *words)
        assert result.exit_code == 2 and message in result.stderr
    assert not Path("report.html").exists()
