import re
from pathlib import Path

import pytest
import yaml
from small_jobs import ROOT, cli, example_shapes, write

import singax
from singax.algorithms import ALGORITHMS
from singax.cli.app import app
from singax.graph import ParamOptions
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import Entry
from singax.job.sections.train import InitFrom, TrainSection
from singax.updaters import SCHEDULES, UPDATERS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/jobs.md", "docs/training.md", "docs/cluster.md", "docs/asynchronous.md"],
)
def test_the_jobs_are_sound(page):
    assert examples(page, "yaml")
    for text in examples(page, "yaml"):
        if "net" in yaml.safe_load(text):
            assert cli("check", write("job.yaml", text)).exit_code == 0
        else:
            singax.load_job(write("part.yaml", f"extends: {ROOT}/configs/digits.yaml\n{text}"))


def test_the_readmes_picture_is_of_its_job():
    picture = singax.draw(write("job.yaml", examples("README.md", "yaml")[0])).to_svg()
    assert picture == (ROOT / "docs/images/readme.svg").read_text("utf-8")


def test_the_library_guide_runs():
    Path("configs").symlink_to(ROOT / "configs")
    names = {"__name__": "guide"}
    for code in examples("docs/library.md", "python"):
        exec(code, names)
    assert names["run"].path == Path("runs/student").absolute()


def test_the_readmes_commands_run():
    from sklearn.datasets import load_iris

    iris = load_iris()
    rows = [
        f"{a},{b},{c},{d},{iris.target_names[y]}"
        for (a, b, c, d), y in zip(iris.data, iris.target, strict=True)
    ]
    write("iris.csv", "\n".join(["a,b,c,d,species", *rows]))
    write("new.csv", "d,c,b,a\n0.2,1.4,3.5,5.1\n")
    for line in examples("README.md", "sh")[1].splitlines():
        assert cli(*line.partition("#")[0].split()[1:]).exit_code == 0, line
    assert Path("predictions.csv").read_text().splitlines()[1].startswith("setosa,")


def test_every_key_type_and_command_is_documented():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text() for page in ("jobs", "training", "cluster")
    )
    words = {word for code in re.findall("`(.+?)`", text) for word in re.findall(r"\w+", code)}
    parts = {**UPDATERS, **SCHEDULES, **ALGORITHMS}
    classes = [Entry, ParamOptions, TrainSection, InitFrom, ClusterSection, *parts.values()]
    keys = {field.alias or key for kind in classes for key, field in kind.model_fields.items()}
    assert {*keys, *parts, *(command.name for command in app.registered_commands)} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_an_example_compiles_and_is_listed(path):
    job = singax.load_job(path)
    job.train.algorithm.check(net := singax.compile(job, example_shapes(job)))
    assert "loss" in net.metrics("train") and path.stem in (ROOT / "docs/examples.md").read_text()
