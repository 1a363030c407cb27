"""The examples of docs/migration.md and docs/caffe.md run."""

import re
import shlex
from pathlib import Path

import pytest
from caffe_files import DEPLOY, IMAGES, LABELS, write_model, write_project
from data.shorthand import image, write
from small_jobs import ROOT, cli


def examples(language, page="migration.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def run_commands(page):
    for line in "".join(examples("sh", page)).splitlines():
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, (line, result.stderr)


@pytest.mark.slow
def test_the_examples_run():
    write_project()
    write_model()
    write("deploy.prototxt", DEPLOY)
    write("fork.prototxt", DEPLOY.replace("TanH", "Squash"))
    write("names.txt", "blue\ngreen\nred\n")
    write("mine.yaml", *examples("yaml"))
    for number, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        write(f"pictures/{label}/{number}.png", image(pixels.transpose(1, 2, 0)))
    run_commands("migration.md")
    names = {}
    exec(*examples("python"), names)
    assert names["outputs"]["prob"].shape == (2, 3)
    assert Path("predictions.csv").read_text().startswith("file,class,p_blue,p_green,p_red")


def test_the_caffe_reference_converts_a_net_without_weights():
    write("deploy.prototxt", DEPLOY)
    run_commands("caffe.md")
    assert "type: dense" in Path("converted/job.yaml").read_text()
