"""Whatever happens to a job file, the answer is a job or an error that says where.

SINGAX_MUTATIONS sets how many mutants each example gets.
"""

import cProfile
import os
import pstats
import random
import re
import shutil
from pathlib import Path

import pytest
from small_jobs import ROOT, cli, example_shapes, write

import singax
from singax.data.sources import mnist
from singax.prepare import prepare

EXAMPLES = sorted(ROOT.glob("configs/*.yaml"))
VALUES = [
    *["0", "-1", "1e9", "1e999", "99999999999999999999", "0.5", ".nan", "true", "null", "''", "x"],
    *["[]", "{}", "[[1]]", "[1, 2, 3]", "{a: 1}", "*a", "&a [*a]", "!!python/none", "é\0", "y:1"],
]


def mutant(text, rng):
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    first, second = rng.randrange(len(lines)), rng.randrange(len(lines))
    words = list(re.finditer(r"[\w./-]+", lines[first]))
    start, end = rng.choice(words).span() if words else (0, 0)
    kind = rng.randrange(10)
    if kind == 0:
        del lines[first]
    elif kind == 1:
        lines.insert(second, lines[first])
    elif kind == 2:
        lines[first], lines[second] = lines[second], lines[first]
    elif kind == 3:
        at = rng.randrange(len(lines[first]))
        lines[first] = (
            lines[first][:at] + rng.choice(["", *"{}[]:,-\t '\"$"]) + lines[first][at + 1 :]
        )
    else:
        new = rng.choice(VALUES if kind < 8 else re.findall(r"[\w./-]+", "\n".join(lines)))
        lines[first] = lines[first][:start] + new + lines[first][end:]
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_mutant_is_a_job_or_a_located_error(path, monkeypatch):
    monkeypatch.setattr(mnist, "SYSTEM_FOLDER", Path("absent"))  # or each mutant would read it
    shutil.copytree(ROOT / "configs", "configs")
    original, rng = singax.load_job(path), random.Random(path.name)
    offline = original.data.train.type_name in ("digits", "random")

    def check(path):
        job = singax.load_job(path)
        return prepare(job) if offline else singax.compile(job, example_shapes(original))

    check(f"configs/{path.name}")
    refused = 0
    for _ in range(int(os.environ.get("SINGAX_MUTATIONS", 8))):
        Path("configs/mutant.yaml").write_text(text := mutant(path.read_text(), rng))
        try:
            check("configs/mutant.yaml")
        except singax.InputError as error:
            refused += 1
            assert all(problem.position for problem in error.problems), f"{error}\n{text}"
        except Exception as error:
            raise AssertionError(text) from error
    assert refused


@pytest.mark.slow
def test_the_work_of_check_grows_with_the_layers_and_no_faster():
    def calls(blocks):
        job = write(
            "deep.yaml",
            f"""\
            data: {{train: {{type: random, shape: [8], classes: 8, rows: 64}}}}
            blocks:
              step:
                - {{type: dense, units: 8}}
                - batch_norm
                - {{name: bent, type: relu}}
                - {{type: add, from: [bent, input]}}
            net: [{{type: step, repeat: {blocks}}}, softmax_loss]
            train: {{steps: 1}}
            """,
        )
        with cProfile.Profile() as profile:
            assert cli("check", job).exit_code == 0
        return pstats.Stats(profile).total_calls

    _, few, hundreds, thousand = map(calls, (2, 2, 50, 250))
    assert thousand - few < 5.5 * (hundreds - few)
