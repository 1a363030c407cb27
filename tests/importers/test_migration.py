"""docs/migration.md is true."""

import re
import shlex
from pathlib import Path

from caffe_files import DEPLOY, IMAGES, LABELS, write_model, write_project
from data.shorthand import image, write
from small_jobs import ROOT, cli


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.S)


def test_the_examples_run():
    write_project()
    write_model()
    write("deploy.prototxt", DEPLOY)
    write("fork.prototxt", DEPLOY.replace("TanH", "Squash"))
    write("names.txt", "blue\ngreen\nred\n")
    write("mine.yaml", *examples("yaml"))
    for number, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        write(f"pictures/{label}/{number}.png", image(pixels.transpose(1, 2, 0)))
    for line in "".join(examples("sh")).splitlines():
        result = cli(*shlex.split(line)[1:])
        assert result.exit_code == 0, (line, result.stderr)
    names = {}
    exec(*examples("python"), names)
    assert names["outputs"]["prob"].shape == (2, 3)
    assert Path("predictions.csv").read_text().startswith("file,class,p_blue,p_green,p_red")
