"""docs/tutorial.md is true."""

import json
import re
import shlex
from pathlib import Path

from small_jobs import ROOT, cli, write

PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_tutorial_leads_from_an_empty_folder_to_a_model_that_reads_digits(capsys):
    (job,), (program,) = blocks("yaml"), blocks("python")
    write("job.yaml", job)
    results = {}
    for line in "".join(blocks("sh")).splitlines():
        _, command, *arguments = shlex.split(line)
        done = cli(command, *arguments, "--json")
        assert done.exit_code == 0, done.output
        results[command] = json.loads(done.stdout)

    assert (results["train"]["resumed_from"], results["train"]["step"]) == (2 * 40, 5 * 40)
    assert results["eval"]["metrics"]["test"]["accuracy"] > 0.95
    assert "logits" in Path("net.svg").read_text()
    assert "confusion matrix" in Path("report.html").read_text().lower()
    exec(program, {})
    assert capsys.readouterr().out == "1\n"


def test_the_tutorials_mistake_is_named_with_its_line_and_its_cure():
    done = cli("check", write("job.yaml", blocks("yaml")[0].replace("relu", "rleu")))
    assert done.exit_code == 2
    assert "job.yaml:8" in done.output and 'did you mean "relu"' in done.output
