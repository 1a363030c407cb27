"""The README and the manual are true: their examples run, and give the results that they state."""

import csv
import re
import shlex
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.metrics import jaccard_score
from small_jobs import ROOT, cli, cli_json, copy_examples, example_shapes, records, write, write_job

import singax
from singax.algorithms import ALGORITHMS
from singax.cli.app import app
from singax.graph import ParamOptions
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import Entry
from singax.job.sections.params import RuleOptions
from singax.job.sections.train import InitFrom, TrainSection
from singax.layers import LAYERS
from singax.updaters import SCHEDULES, UPDATERS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
DIGITS = ROOT / "configs/digits.yaml"


def blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [text for kind, text in blocks(page) if kind == language]


def file_name(text):
    """A block that the reader should save starts with the file's name as a comment."""
    match = re.match(r"# (\w+\.(?:yaml|py))\n", text)
    return match and match[1]


def run_commands(text):
    """Run each line of a shell block in this process, and return what they print."""
    printed = ""
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        done = cli(*arguments)
        assert (program, done.exit_code) == ("singax", 0), f"{line}\n{done.output}"
        printed += done.output
    return printed


def follow(page):
    """Do as a reader of the page would, and return the variables of its Python.

    A ``text`` block must be a part of what the shell block before it printed.
    """
    variables, printed = {"__name__": "guide"}, ""
    for language, text in blocks(page):
        if name := file_name(text):
            write(name, text)
        elif language == "python":
            exec(text, variables)
        elif language == "sh":
            printed = run_commands(text)
        elif language == "text":
            assert text.strip() in printed
    return variables


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def in_the_clone():
    Path("configs").symlink_to(ROOT / "configs")


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/jobs.md", "docs/training.md", "docs/cluster.md", "docs/asynchronous.md"],
)
def test_the_jobs_are_sound(page):
    assert examples(page, "yaml")
    for text in examples(page, "yaml"):
        if {"net", "extends"} & yaml.safe_load(text).keys():
            assert cli("check", write(file_name(text) or "example.yaml", text)).exit_code == 0
        else:
            singax.load_job(write("part.yaml", f"extends: {DIGITS}\n{text}"))


def readme_training_command():
    """The arguments of the README's first command, and the accuracy that its comment promises."""
    line = examples("README.md", "sh")[0].splitlines()[0]
    program, *arguments = shlex.split(line, comments=True)
    assert program == "scripts/singax"
    return arguments, int(re.search(r"about (\d+)%", line)[1]) / 100


def test_the_readme_shows_the_job_that_its_command_trains():
    (command, job), _ = readme_training_command()
    (shown,) = examples("README.md", "yaml")
    assert command == "train"
    assert yaml.safe_load(shown) == yaml.safe_load((ROOT / job).read_text())


@pytest.mark.optimized
@pytest.mark.slow
def test_the_readmes_command_reaches_the_accuracy_that_it_states(in_the_clone):
    arguments, accuracy = readme_training_command()
    assert cli_json(*arguments)["metrics"]["test"]["accuracy"] > accuracy - 0.01


def test_the_readmes_picture_is_of_its_job():
    picture = singax.draw(write("job.yaml", examples("README.md", "yaml")[0])).to_svg()
    assert picture == (ROOT / "docs/images/readme.svg").read_text("utf-8")


def test_the_readmes_speed_figures_are_those_of_the_performance_page():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/performance.md"))

    def figures(row):
        """The mean, lowest and highest of each ratio in a row of geometric means."""
        line = re.search(rf"^\| geometric mean, {row} \|.*", page, re.MULTILINE)[0]
        return re.findall(r"\*\*([\d.]+)\*\* \(([\d.]+) to ([\d.]+)\)", line)

    for group in ("modern", "classic", "other", "all 19"):
        mean, low, high = figures(f"{group} nets")[0]
        assert re.search(rf"{group}[^|]*\| {mean} \| {low} to {high} \|", readme)
    for row, column, words in [
        ("all 19 nets", 0, "{0:.1f} times as fast as PyTorch's"),
        ("all 19 nets", 0, "range from {1:.1f} to {2:.1f} times"),
        ("classic nets", 2, "{0:.1f} times as fast as Flax ({1:.1f} to {2:.1f})"),
        (r"all 16 nets \| 1", 0, "at batch size 1 ({1:.1f} to {2:.1f})"),
        (r"all 16 nets \| 64", 0, "{0:.1f} times as fast at batch size 64 ({1:.1f} to {2:.1f})"),
    ]:
        assert words.format(*map(float, figures(row)[column])) in readme


@pytest.mark.slow
def test_the_readmes_commands_run():
    iris = load_iris()
    rows = [
        f"{a},{b},{c},{d},{iris.target_names[y]}"
        for (a, b, c, d), y in zip(iris.data, iris.target, strict=True)
    ]
    write("iris.csv", "\n".join(["a,b,c,d,species", *rows]))
    write("new.csv", "d,c,b,a\n0.2,1.4,3.5,5.1\n")
    run_commands(examples("README.md", "sh")[1])
    assert [row["class"] for row in read_csv("predictions.csv")] == ["setosa"]
    assert "setosa" in Path("report.html").read_text() and Path("model.onnx").exists()


@pytest.mark.slow
def test_the_library_guide_runs(in_the_clone):
    assert follow("docs/library.md")["run"].path == Path("runs/student").absolute()


def test_the_jobs_page_overrides_an_inherited_job():
    follow("docs/jobs.md")
    job = singax.load_job("longer.yaml")
    assert (job.train.epochs, job.train.steps, job.train.batch_size) == (None, 2000, 32)


@pytest.mark.slow
def test_the_pages_on_runs_reports_and_debugging_can_be_followed():
    write_job()
    follow("docs/runs.md")
    assert [record["step"] for record in records("runs/first", "test")] == [5, 10]

    cli_json("train", "job.yaml", "--out", "runs/wider", "--set", "net.fc1.units=16")
    follow("docs/report.md")
    assert "net.fc1.units" in Path("both.html").read_text()

    listed = run_commands(examples("docs/sweeps.md", "sh")[-1].splitlines()[0])
    assert listed.count("finished") == 2

    printed = run_commands(examples("docs/debugging.md", "sh")[0])
    for line in examples("docs/debugging.md", "")[0].splitlines():
        assert re.search(re.sub(r"(\d\.\d+e-\d+| )+", ".+", line), printed), line


def test_the_debugging_page_shows_a_real_report_of_divergence():
    np.savez("train.npz", x=np.array([[1.0]] * 6 + [[9], [-1]]), y=np.zeros(8))
    job = """\
        data:
          train: {type: npz, path: train.npz}
        train: {steps: 8, batch_size: 2, shuffle: false, checkpoint_every: 2}
        net:
          - {type: log}
          - {type: dense, units: 1}
          - mse_loss
        """
    done = cli("train", write("job.yaml", job))
    assert done.exit_code == 1 and examples("docs/debugging.md", "")[1] in done.output


def test_the_drawing_page_makes_its_own_picture(in_the_clone):
    # The drawing needs only the shapes of Fashion-MNIST, which may not be on this machine.
    noise = "{type: pairs, source: {type: random, shape: [28, 28, 1], classes: 10}}"
    (command,) = examples("docs/drawing.md", "sh")
    run_commands(f"{command.strip()} --set 'data.train={noise}' --set data.test=null")
    assert Path("siamese.svg").read_bytes() == (ROOT / "docs/images/siamese.svg").read_bytes()


@pytest.mark.slow
def test_the_csv_recipe_labels_new_customers():
    follow("docs/how-to/csv.md")
    results = cli_json("eval", "runs/churn")
    assert results["metrics"]["test"]["accuracy"] > 0.9 > results["baselines"]["test"]["accuracy"]
    rows = read_csv("predictions.csv")
    assert list(rows[0]) == ["customer", "class", "p_left", "p_stayed"]
    assert {row["customer"]: row["class"] for row in rows} == {"N1": "left", "N2": "stayed"}


@pytest.mark.slow
def test_the_labels_page_predicts_two_labels_and_a_price():
    follow("docs/labels.md")
    rows, fruit = read_csv("tags.csv"), read_csv("fruit.csv")
    assert list(rows[0]) == ["red", "large", "p_red", "p_large"]
    for name in ("red", "large"):
        pairs = zip(rows, fruit, strict=True)
        assert np.mean([(a[name] == "1") == (b[name] == "True") for a, b in pairs]) > 0.9


@pytest.mark.slow
def test_the_predictions_page_finds_the_rare_class():
    found = follow("docs/predictions.md")["found"]
    assert found["auc"] > 0.9 and found["per_class"]["broken"]["recall"] > 0.4


@pytest.mark.slow
def test_the_images_recipe_labels_new_files():
    follow("docs/how-to/images.md")
    assert cli_json("eval", "runs/pictures")["metrics"]["test"]["accuracy"] > 0.9
    labels = {row["file"]: row["class"] for row in read_csv("predictions.csv")}
    assert labels == {"zero.png": "zero", "one.png": "one", "two.png": "two"}


@pytest.mark.slow
def test_the_segmentation_recipe_draws_the_spots_of_new_images():
    follow("docs/how-to/segmentation.md")
    said, true = (
        np.concatenate([np.ravel(Image.open(f"{folder}/{n}.png")) for n in range(50, 60)])
        for folder in ("predicted", "new/masks")
    )
    assert jaccard_score(true, said, pos_label=255) > 0.7


@pytest.mark.slow
def test_the_multi_label_recipe_names_the_labels_of_rows_and_of_images():
    follow("docs/how-to/multi-label.md")
    true = [set(row["tags"].split(";")) for row in read_csv("fruit.csv")]
    of_rows = [set(row["tags"].split(";")) for row in read_csv("tags.csv")]
    by_file = {row["file"]: set(row["tags"].split(";")) for row in read_csv("pictures.csv")}
    for said in (of_rows, [by_file[f"{number}.png"] for number in range(300)]):
        assert np.mean([a == b for a, b in zip(said, true, strict=True)]) > 0.85


@pytest.mark.slow
def test_the_custom_layers_learn_a_quantile_as_a_plugin_and_from_python(monkeypatch):
    page = "docs/how-to/custom-layer.md"
    (module, data, program), (job,) = examples(page, "python"), examples(page, "yaml")
    write(file_name(module), module)
    write(file_name(job), job)
    exec(data, {})
    assert 'unknown type "snake"' in cli("check", "job.yaml").output

    # A reader's two ways are two processes, and one process cannot register a type twice.
    with monkeypatch.context() as patch:
        patch.setattr(LAYERS, "_members", dict(LAYERS))
        run_commands(*examples(page, "sh"))
    monkeypatch.syspath_prepend(Path.cwd())
    exec(program, variables := {})
    del sys.modules["my_layers"]

    results = variables["run"].evaluate()["test"]
    assert results["coverage"] == pytest.approx(0.9, abs=0.04)
    assert results["loss"] < 0.03  # the best constant bound has 0.1, and the noise alone 0.018
    assert records("runs/bound", "test")[-1]["metrics"] == pytest.approx(results, rel=1e-5)
    assert np.ptp(variables["run"].params["snake.a"]) > 0


@pytest.mark.slow
def test_the_training_loop_recipe_learns_weights_that_a_job_can_start_from(in_the_clone):
    results = follow("docs/how-to/training-loop.md")["results"]
    assert results["accuracy"] > 0.95
    changes = {"train.init_from": "weights.npz", "train.steps": 1, "updater.lr": 0}
    run = singax.train(singax.load_job(DIGITS, changes), progress=False)
    assert run.summary.metrics["test"] == pytest.approx(results, rel=1e-4)


@pytest.mark.slow
def test_the_memory_recipes_estimates_are_true_and_remat_keeps_fewer_activations():
    follow("docs/how-to/out-of-memory.md")

    def kept_for_the_backward_pass(overrides):
        net = singax.compile(singax.load_job("job.yaml", overrides), {"x": (64, 512), "y": ()})
        batch = {"x": np.zeros((256, 64, 512), np.float32), "y": np.zeros(256, np.int32)}

        def residuals(key, batch):
            params, state = net.init(key)
            return jax.vjp(lambda params: net.loss(params, state, batch)[0], params)[1]

        shapes = jax.eval_shape(residuals, jax.random.key(0), batch)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    assert kept_for_the_backward_pass({"net.body.remat": True}) < kept_for_the_backward_pass({}) / 4


def test_every_key_type_and_command_is_documented():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text() for page in ("jobs", "training", "cluster")
    )
    words = {word for code in re.findall("`(.+?)`", text) for word in re.findall(r"\w+", code)}
    parts = {**UPDATERS, **SCHEDULES, **ALGORITHMS}
    classes = [
        Entry,
        ParamOptions,
        RuleOptions,
        TrainSection,
        InitFrom,
        ClusterSection,
        *parts.values(),
    ]
    keys = {field.alias or key for kind in classes for key, field in kind.model_fields.items()}
    assert {*keys, *parts, *(command.name for command in app.registered_commands)} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
        headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_an_example_compiles_and_is_listed(path):
    copy_examples()
    job = singax.load_job(f"configs/{path.name}")
    job.train.algorithm.check(net := singax.compile(job, example_shapes(job)))
    assert "loss" in net.metrics("train") and path.stem in (ROOT / "docs/examples.md").read_text()


@pytest.mark.slow
def test_the_page_on_text_trains_a_classifier_that_reads_new_texts():
    things = {"food": ["soup", "bread", "salad"], "tech": ["battery", "screen", "phone"]}
    rows = [
        f"The {thing} was {verdict}.,{topic}"
        for topic, names in things.items()
        for thing in names * 8
        for verdict in ("cold", "fine", "new", "dear")
    ]
    write("reviews.csv", "\n".join(["review,topic", *rows]))
    write("new.txt", "The bread was old.\nThe screen was old.\n")
    job, plain = examples("docs/text.md", "yaml")[:2]
    write("reviews.yaml", job)
    run_commands(examples("docs/text.md", "sh")[0])
    assert [row["class"] for row in read_csv("topics.csv")] == ["food", "tech"]
    exec(next(text for text in examples("docs/text.md", "python") if "predict_table" in text), {})
    write("plays.txt", "\n".join(rows))
    net = "net: [{type: embed, vocab: $data.vocab, units: $data.vocab}, softmax_loss]\n"
    assert (
        cli(
            "check", write("plays.yaml", plain + net + "train: {steps: 1, batch_size: 2}")
        ).exit_code
        == 0
    )
